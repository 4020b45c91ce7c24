"""scikit-learn's k-means functions."""

from typing import Any

from gpukmeans.algorithms.lloyd import finish
from gpukmeans.algorithms.seeding import greedy_kmeans_plusplus
from gpukmeans.api import parameters
from gpukmeans.api.kmeans import KMeans
from gpukmeans.api.parameters import RandomStateLike
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Indices, Matrix
from gpukmeans.inputs.read import read_data
from gpukmeans.placement.job import PASSES_PER_FIT, Job, Placement, like_input
from gpukmeans.placement.memory import check_room_for_centers
from gpukmeans.placement.run import run


def k_means(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    return_n_iter: bool = False,
    **params: Any,
) -> tuple[Any, ...]:
    """Cluster `X`, as `KMeans(n_clusters, **params).fit(X, sample_weight=sample_weight)` does.

    Returns
    -------
    centers : array of shape (n_clusters, n_features)
    labels : int32 array of shape (n_samples,)
    inertia : float
    n_iter : int
        Only if `return_n_iter` is true.
    """
    model = KMeans(n_clusters, **params).fit(X, sample_weight=sample_weight)
    result = model.cluster_centers_, model.labels_, model.inertia_
    return (*result, model.n_iter_) if return_n_iter else result


def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: RandomStateLike = None,
    n_local_trials: int | None = None,
    device: str = "auto",
) -> tuple[Matrix, Indices]:
    """Choose rows of `X` as starting centres, by greedy k-means++.

    Parameters
    ----------
    X, n_clusters, sample_weight, random_state, device
        As for `KMeans`.
    x_squared_norms : array of shape (n_samples,), optional
        Only its length is checked: distances from raw norms lose their precision on offset data.
    n_local_trials : int, optional
        Candidates for each seed; 2 + ln(n_clusters) by default. 1 is plain k-means++.

    Returns
    -------
    centers : array of shape (n_clusters, n_features)
    indices : int64 array of shape (n_clusters,)
        Of the rows that were chosen.
    """
    data = read_data(X, sample_weight)
    n_clusters = parameters.check_n_clusters(n_clusters, len(data.rows))
    check_room_for_centers(n_clusters, data)
    if x_squared_norms is not None and len(x_squared_norms) != len(data.rows):
        raise ValueError(
            f"The length of x_squared_norms {len(x_squared_norms)} should be equal to the length "
            f"of n_samples {len(data.rows)}."
        )
    n_trials = (
        None
        if n_local_trials is None
        else parameters.check_integer("n_local_trials", n_local_trials)
    )
    rng = parameters.make_rng(random_state)

    def choose(engine: Engine, _: Placement) -> tuple[Matrix, Indices]:
        seeds = finish(greedy_kmeans_plusplus(engine, n_clusters, rng, n_trials))
        return like_input(engine.take(seeds), data), like_input(seeds, data)

    return run(
        parameters.checked(Job(data, n_clusters, PASSES_PER_FIT, device, random_state=rng)), choose
    )
