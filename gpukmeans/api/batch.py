"""Many independent fits in one call."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpukmeans.algorithms.batch import Fits, fit_batch
from gpukmeans.algorithms.one_column import suits_one_column
from gpukmeans.api import parameters
from gpukmeans.api.kmeans import KMeans
from gpukmeans.core.arrays import center_dtype, is_on_gpu, module_of
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.problems import Problems, naming, read_problems
from gpukmeans.placement.job import Placement, like_input
from gpukmeans.placement.run import run

_MAX_VALUES_IN_A_PROBLEM = 2**21
"""With 8 for each row's own arrays. A batch copies its rows, where a fit reads them in place."""
_FEW_ROWS, _SLOWDOWN = 2048, 3
"""The array engine takes so many times as long for each row of such small problems."""


def batch_k_means(
    X: Any, n_clusters: int, *, sample_weight: Any = None, **params: Any
) -> tuple[Array, Array, Array]:
    """Cluster many problems of one shape, such as a product quantiser's subspaces.

    From the same starting centres, each problem gets the bits of its own `KMeans` fit.

    Parameters
    ----------
    X : array of shape (n_problems, n_samples, n_features)
        On the host or a GPU, with any strides.
    n_clusters : int
    sample_weight : array of shape (n_samples,) or (n_problems, n_samples), optional
        Problems with fewer rows can be padded with rows of zero weight.
    **params
        As for `KMeans`, but an array `init` has the shape (n_problems, n_clusters, n_features), or
        serves all problems. `refine="auto"` solves a single column exactly, but swaps no centres.
        Swaps (`refine=True`), `metric="cosine"`, `max_samples`, `verbose`, `max_iter=0` and a
        callable `init` take the problems one at a time, as do problems that are large.

    Returns
    -------
    centers : array of shape (n_problems, n_clusters, n_features)
    labels : int32 array of shape (n_problems, n_samples)
    inertias : float64 array of shape (n_problems,)
        All are CuPy's if X was on a GPU, otherwise NumPy's.

    Examples
    --------
    >>> X = [[[0.0], [1.0], [10.0]], [[0.0], [8.0], [10.0]]]
    >>> batch_k_means(X, 2)[0][..., 0].tolist()
    [[0.5, 10.0], [0.0, 9.0]]
    """
    model = KMeans(n_clusters := parameters.check_integer("n_clusters", n_clusters), **params)
    model.random_state = parameters.make_rng(model.random_state)  # one stream for all problems
    problems = read_problems(X, sample_weight, model.init, n_clusters)
    xp, (n_problems, n_rows, n_features) = module_of(problems.rows), problems.rows.shape
    parameters.check_n_clusters(n_clusters, n_rows)
    size = _prepare(model, problems)
    with beside(problems.rows):
        centers = xp.empty((n_problems, n_clusters, n_features), center_dtype(problems.rows.dtype))
        labels, inertias = xp.empty((n_problems, n_rows), np.int32), np.empty(n_problems)
    n_filled = np.empty(n_problems, np.int64)
    for first in range(0, n_problems, size or 1):
        part = slice(first, first + (size or 1))
        found = _fit_together(model, problems, part) if size else _fit_alone(model, problems, first)
        with beside(problems.rows):
            centers[part], labels[part], inertias[part], n_filled[part] = found
    if len(short := np.flatnonzero(n_filled < n_clusters)):
        warnings.warn(
            f"Number of distinct clusters found smaller than n_clusters ({n_clusters}) in "
            f"{len(short):,} of the problems, first in problem {short[0]}. Possibly due to "
            "duplicate points in X.",
            ConvergenceWarning,
            stacklevel=2,
        )
    with beside(problems.rows):
        return centers, labels, xp.asarray(inertias)


def _prepare(model: KMeans, problems: Problems) -> int:
    """Settle what is "auto". Returns how many problems to fit together, or 0 for one at a time."""
    _, n_rows, n_features = problems.rows.shape
    is_seeded = isinstance(model.init, str)
    is_exact = model._refines() and is_seeded and suits_one_column(n_features, model.n_clusters)
    if model.refine == "auto":
        model.refine = is_exact
    is_plain = model.metric == "euclidean" and model.max_samples is None and model.max_iter != 0
    is_plain = is_plain and not (model.verbose or callable(model.init))
    n_values = n_rows * (n_features + 8)
    if not is_plain or model.refine != is_exact or n_values > _MAX_VALUES_IN_A_PROBLEM:
        return 0
    if is_exact and model.device == "auto":
        model.device = "cpu"  # where the dynamic programme runs in any case
    is_for_gpu = is_on_gpu(problems.rows) if model.device == "auto" else model.device != "cpu"
    return max((2**23 if is_for_gpu else 2**20) // n_values, 1)


def _fit_alone(model: KMeans, problems: Problems, index: int) -> tuple[Array, Array, float, int]:
    """It warns of too few clusters itself."""
    if problems.starts is not None:
        model.init = problems.starts[index]
    with naming(index):
        model.fit(problems.rows[index], sample_weight=problems.weights_of(index))
    return model.cluster_centers_, model.labels_, model.inertia_, model.n_clusters


def _fit_together(model: KMeans, problems: Problems, part: slice) -> Fits:
    rows, starts = problems.checked_rows(part), problems.checked_starts(part)
    is_random = isinstance(model.init, str) and model.init == "random" and not model.refine
    weights, scales = problems.scaled_weights(part, model.n_clusters if is_random else 1)
    data, count = Data(rows, None, None), len(rows) // problems.rows.shape[1]

    def work(engine: Engine, _: Placement) -> Fits:
        found = fit_batch(engine, count, weights, model._plan(engine, data), starts)
        centers, labels = like_input(found.centers, data), like_input(found.labels, data)
        return Fits(centers, labels, found.inertias * scales, found.n_filled)

    # Whether kernels repay their wait goes by all the problems that are left.
    job, (n_problems, n_rows, _) = model._fitting_job(data), problems.rows.shape
    factor = (_SLOWDOWN if n_rows <= _FEW_ROWS else 1) * (n_problems - part.start) // count
    return run(job._replace(n_passes=job.n_passes * factor), work)
