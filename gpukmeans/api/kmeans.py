"""The KMeans estimator."""

import warnings
from collections.abc import Generator, Iterator
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from gpukmeans.algorithms.lloyd import Clustering, Iteration, Tolerance, finish, shift_tolerance
from gpukmeans.algorithms.refine import Swap
from gpukmeans.algorithms.regions import MIN_CLUSTERS
from gpukmeans.algorithms.restarts import Event, Plan, Start, best_of_restarts
from gpukmeans.api import parameters
from gpukmeans.api.model import CentersModel
from gpukmeans.api.parameters import RandomStateLike
from gpukmeans.api.progress import fit_with_progress
from gpukmeans.api.starts import count_starts, read_init
from gpukmeans.core.arrays import center_dtype, convert
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Labels, Matrix
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.matrix import read_dense
from gpukmeans.inputs.read import read_data
from gpukmeans.inputs.values import check_centers
from gpukmeans.placement.job import Job, Placement, like_input
from gpukmeans.placement.run import run

_N_RANDOM_STARTS = 10
_PASSES_TO_START = 8
"""About what seeding and the first sums cost."""


class Step(NamedTuple):
    """One pass of `KMeans.iter_fit`, or one kept swap. Its arrays are its own.

    Attributes
    ----------
    restart : int
        Which start this belongs to, from 0.
    iteration : int
        From 1 in each start. Swaps carry on the count.
    centers : array of shape (n_clusters, n_features)
        After the move.
    labels : int32 array of shape (n_samples,)
        From the assignment before the move.
    inertia : float
        Of these labels and these centres.
    n_changed : int
        How many rows of positive weight changed cluster since the step before; at first, all.
        With `max_samples`, a pass counts only those of the sample.
    is_swap : bool
    """

    restart: int
    iteration: int
    centers: Matrix
    labels: Labels
    inertia: float
    n_changed: int
    is_swap: bool


class KMeans(CentersModel):
    """K-means clustering with exact labels, on a GPU or the CPU.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"auto", "k-means++", "random"}, array or callable, default="auto"
        "k-means++" is greedy k-means++, and "random" is distinct rows drawn by weight. Or give
        centres of shape (n_clusters, n_features), or `init(X, n_clusters, random_state=...)` that
        gives them. "auto" is "k-means++" for sparse X and below 512 clusters, or 128 in a sample of
        `max_samples`. Otherwise it finds too many clusters in each of a few regions and merges
        them, which is much quicker.
    n_init : "auto" or int, default="auto"
        How many starts to try; the lowest inertia wins. "auto" is 10 for "random" or a callable,
        and otherwise 1.
    max_iter : int, default=300
        The most iterations in one start. With 0, the rows are only labelled by the start.
    tol : float, default=1e-4
        Stop when the centres' total squared shift is at most this share of the columns' mean
        variance, which leaves out far outliers and rows of zero weight, and the move saves at most
        about this share of the inertia. Where `init="auto"` isn't k-means++, the latter is enough.
    verbose : int, default=0
        Show progress: a bar on a terminal or in a notebook, and scikit-learn's lines elsewhere.
    random_state : int, RandomState, Generator or None, default=None
        None draws a fresh seed; NumPy's global state is never used.
    copy_x : bool, default=True
        Has no effect: X is never written to.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Has no effect: the compiled engines skip work by bounds wherever that pays.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        "auto" leaves GPU data where it is, and moves host data to a working GPU when the job
        repays its start and the copy. "cuda" raises rather than fall back.
    engine : {"auto", "array", "compiled"}, default="auto"
        Plain NumPy or CuPy calls, or compiled kernels. "auto" takes the kernels once that repays
        loading or compiling them; see `precompile`. The result is the same.
    metric : {"euclidean", "cosine"}, default="euclidean"
        "cosine" is spherical k-means: centres are unit vectors, and 1 − cosine takes the place of
        the squared distance in the inertia, and of the distance in `transform`.
    refine : "auto" or bool, default="auto"
        Once Lloyd's loop has converged, move centres from where they are least needed to where
        they are most, and keep each swap that lowers the inertia. "auto" does so only after
        `init="auto"` or "k-means++". For one column and up to 1,024 clusters, it instead starts
        from the optimum, in rising order, unless `init` gives centres. Beyond 16,384 distinct
        values (8,192 at 1,024 clusters) or 2 million rows, that is the optimum of a summary.
    max_samples : int or None, default=None
        Find the centres from a copy of this many rows, drawn at random and by weight, which may
        miss a rare cluster. `labels_` and `inertia_` are still exact, and of all rows.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        float32 for float32 and for 8- and 16-bit input, otherwise float64. Arrays are CuPy's if
        X was on a GPU, otherwise NumPy's.
    labels_ : int32 array of shape (n_samples,)
        Equal to `predict(X)`.
    inertia_ : float
        The weighted sum of the squared distances from the rows to their centres.
    n_iter_ : int
        The best start's iterations before any swap.
    converged_ : bool
        False if the best start ended at `max_iter`.
    device_ : str
        "cpu" or "cuda:N".
    engine_ : str
        "array", "cpu" or "cuda".
    n_features_in_ : int
    feature_names_in_ : array of str
        Only if X was a table with text column names.

    Examples
    --------
    >>> model = KMeans(2, random_state=0).fit([[0.0], [1.0], [10.0], [11.0]])
    >>> model.inertia_
    1.0
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "auto",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: RandomStateLike = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        device: str = "auto",
        engine: str = "auto",
        metric: str = "euclidean",
        refine: bool | str = "auto",
        max_samples: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.device = device
        self.engine = engine
        self.metric = metric
        self.refine = refine
        self.max_samples = max_samples

    @classmethod
    def from_centers(cls, centers: Any, **params: Any) -> Self:
        """Give a fitted model with a copy of these centres, but no `labels_` or `inertia_`.

        Parameters
        ----------
        centers : array or table of shape (n_clusters, n_features)
            A table's column names go to `feature_names_in_`.
        **params
            As for `KMeans`. Pass the `metric` that the centres were found with.

        Examples
        --------
        >>> KMeans.from_centers([[0.0], [10.0]]).predict([[9.0], [2.0]]).tolist()
        [1, 0]
        """
        data = Data(given := read_dense(centers, "centers"), None, centers)
        model = cls(params.pop("n_clusters", len(given)), **params)
        if model.n_clusters != len(given):
            parameters.refuse(
                "n_clusters", f"{len(given)}, the number of centres", model.n_clusters
            )
        parameters.check_n_clusters(len(given), len(given))
        with beside(given):
            own = convert(given, center_dtype(given.dtype), "C")
        check_centers(own, centers, "centers", is_cosine=model.metric == "cosine")
        model._become({"cluster_centers_": own}, data, None)
        model._measuring_job(data, 1)  # checks the parameters
        return model

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
            On the host, or on a GPU (CuPy, cuDF, PyTorch, JAX, Numba).
        y : ignored
        sample_weight : array of shape (n_samples,), optional
            Not negative. A row of zero weight gets a label and has no other effect.
        """
        data = read_data(X, sample_weight)

        def work(engine: Engine, placement: Placement) -> None:
            self._adopt(finish(self._events(engine, data, every_pass=False)), data, placement)

        job = self._fitting_job(data)
        calls_nearest = job.n_clusters >= MIN_CLUSTERS or self.max_samples is not None
        run(job._replace(calls_nearest=calls_nearest), work)
        return self

    def iter_fit(self, X: Any, sample_weight: Any = None) -> Iterator[Step]:
        """Fit as `fit` does, yielding each pass (assign, then move) and then each kept swap.

        The estimator is fitted when the steps run out, and unchanged if they are abandoned.
        X must not be written to in the meantime.
        """
        data = read_data(X, sample_weight)

        def start(engine: Engine, placement: Placement) -> Iterator[Step]:
            steps = self._steps(engine, placement, data)
            # Taken here, so that bad input is refused at once and a failing GPU is left in time.
            return _resume(next(steps, None), steps, placement)

        return run(self._fitting_job(data), start)

    def _fitting_job(self, data: Data) -> Job:
        """With an estimate that heeds the limits on the work, and the number of starts."""
        job, n_rows = super()._fitting_job(data), len(data.rows)
        max_iter = parameters.check_integer("max_iter", self.max_iter, lowest=0)
        n_passes = float(min(job.n_passes, _PASSES_TO_START + max_iter))
        if isinstance(self.init, str) or callable(self.init):
            n_passes *= count_starts(self, _N_RANDOM_STARTS)
        if isinstance(self.max_samples, Integral):
            n_passes *= min(max(int(self.max_samples), 0) / n_rows, 1)
        return job._replace(n_passes=max(round(n_passes), 2))

    def _steps(self, engine: Engine, placement: Placement, data: Data) -> Iterator[Step]:
        events = self._events(engine, data, every_pass=True)
        restart = iteration = 0
        is_sampled = self.max_samples is not None
        while True:
            try:
                event = next(events)
            except StopIteration as end:
                self._adopt(end.value, data, placement)
                return
            if isinstance(event, Start):
                restart, iteration = event.restart, 0
            elif isinstance(event, Iteration | Swap):
                iteration += 1
                yield Step(restart, iteration, *_describe(event, engine, data, is_sampled))
            del event  # and its assignment, before the next start is seeded

    def _events(
        self, engine: Engine, data: Data, *, every_pass: bool
    ) -> Generator[Event, None, Clustering]:
        plan = self._plan(engine, data)
        if not self.verbose:
            return best_of_restarts(engine, plan, every_pass=every_pass)
        return fit_with_progress(best_of_restarts(engine, plan, every_pass=True), plan)

    def _plan(self, engine: Engine, data: Data) -> Plan:
        n_clusters = parameters.check_n_clusters(self.n_clusters, engine.data.n_rows)
        parameters.check_flag("copy_x", self.copy_x)
        parameters.check_verbose(self.verbose)
        algorithm = parameters.check_option("algorithm", self.algorithm, ("lloyd", "elkan"))
        if algorithm == "elkan" and n_clusters == 1:
            warnings.warn(
                "algorithm='elkan' doesn't make sense for a single cluster. Using 'lloyd' instead.",
                RuntimeWarning,
                stacklevel=2,
            )
        tol = parameters.check_non_negative("tol", self.tol)
        max_samples = self.max_samples
        if max_samples is not None:
            max_samples = parameters.check_integer("max_samples", max_samples, lowest=n_clusters)
        return Plan(
            n_clusters,
            read_init(self, engine, data),
            count_starts(self, _N_RANDOM_STARTS),
            parameters.check_integer("max_iter", self.max_iter, lowest=0),
            Tolerance(shift_tolerance(engine, tol), gain=tol),
            parameters.make_rng(self.random_state),
            self._refines(),
            max_samples,
        )

    def _refines(self) -> bool:
        if isinstance(self.refine, bool | np.bool_):
            return bool(self.refine)
        if not isinstance(self.refine, str) or self.refine != "auto":
            parameters.refuse("refine", "'auto', True or False", self.refine)
        return isinstance(self.init, str) and self.init in ("auto", "k-means++")


def _resume(step: Step | None, steps: Iterator[Step], placement: Placement) -> Iterator[Step]:
    """Go on from `step`. Whenever the caller runs, its own GPU is the current one."""
    while step is not None:
        yield step
        with placement.on_device():
            step = next(steps, None)


def _describe(
    event: Iteration | Swap, engine: Engine, data: Data, is_sampled: bool
) -> tuple[Matrix, Labels, float, int, bool]:
    """The fields of a `Step` after `iteration`."""
    if isinstance(event, Iteration):
        centers, labels, n_changed = event.centers, event.assignment.labels, event.n_changed
        if is_sampled:
            labels = engine.nearest(event.assignment.centers)
        inertia = engine.inertia(centers, labels)
    else:
        (centers, labels, inertia), before = event.after[:3], event.before.labels
        if is_sampled:
            (labels, inertia), before = engine.label(centers), engine.nearest(event.before.centers)
        n_changed = engine.count_changes(before, labels)
    centers, labels = like_input(centers.copy(), data), like_input(labels.copy(), data)
    return centers, labels, inertia, n_changed, isinstance(event, Swap)
