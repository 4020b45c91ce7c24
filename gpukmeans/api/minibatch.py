"""The MiniBatchKMeans estimator."""

import warnings
from collections import deque
from typing import Any, Self

import numpy as np

from gpukmeans.algorithms import minibatch
from gpukmeans.algorithms.coreset import coreset, polish, rows_to_polish
from gpukmeans.algorithms.lloyd import finish, shift_tolerance
from gpukmeans.algorithms.minibatch import Running, Schedule
from gpukmeans.algorithms.restarts import starting_centers
from gpukmeans.api import parameters
from gpukmeans.api.model import CentersModel, warn_if_too_few
from gpukmeans.api.parameters import RandomStateLike
from gpukmeans.api.progress import batches_with_progress
from gpukmeans.api.starts import count_starts, read_init
from gpukmeans.core.arrays import center_dtype, convert, to_host, to_module, widened_on_gpu
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import Engine, Labeller
from gpukmeans.core.types import Matrix
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.read import read_data
from gpukmeans.placement.job import LABEL_BYTES, Job, Placement, like_input
from gpukmeans.placement.run import run

_PASSES_PER_FIT = 5
"""About what the batches, the sampling and the labelling cost, in passes over all rows."""


class MiniBatchKMeans(CentersModel):
    """K-means from small random batches: rougher centres, sooner, and exact labels for them.

    Parameters
    ----------
    n_clusters, init, verbose, random_state, device, engine, metric
        As for `KMeans`.
    max_iter : int, default=100
        The most rows to draw, in multiples of the number of rows.
    batch_size : int, default=1024
    compute_labels : bool, default=True
        Whether to label all rows at the end. If not, `inertia_` is an estimate from the batches.
    tol : float, default=0.0
        As for `KMeans`, on the shift in one step. 0 turns this test off.
    max_no_improvement : int or None, default=10
        Stop after this many steps without a new low of the smoothed inertia. After "auto" or
        "k-means++", stop after this many times 100 rows for each cluster, or as many tenths of the
        rows.
    init_size : int or None, default=None
        How many rows to seed from: by default 3 batches, or 3 for each cluster if that is too few.
        "auto" and "k-means++" take their whole coreset.
    n_init : "auto" or int, default="auto"
        How many seedings to compare on a sample; only the best is fitted. "auto" is 3 for
        "random" or a callable, and otherwise 1.
    reassignment_ratio : float, default=0.01
        A centre with less than this share of the busiest one's weight is starved, and is soon
        offered a better place. At 0 none is ever moved, and each is the plain mean of its rows.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, converged_, device_, engine_, n_features_in_, \
feature_names_in_
        As for `KMeans`. After `partial_fit`, `labels_` and `inertia_` are of its rows.
    n_steps_ : int
        How many batches the model has learnt from.
    n_iter_ : int
        How many passes over the rows the batches of `fit` amount to, rounded up.
    counts_ : array of shape (n_clusters,)
        The weight that each centre has won, on the host.
    """

    _format_version = 2  # 1 also held the state of random reassignment, which nothing reads now

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "auto",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: RandomStateLike = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        device: str = "auto",
        engine: str = "auto",
        metric: str = "euclidean",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.device = device
        self.engine = engine
        self.metric = metric

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters afresh. The arguments are those of `KMeans.fit`."""
        data = read_data(X, sample_weight)

        def work(engine: Engine, placement: Placement) -> None:
            rng, schedule = parameters.make_rng(self.random_state), self._schedule(engine)
            centers, sample = self._start(engine, data, schedule, count_starts(self, 3), rng)
            if sample:
                running, schedule = minibatch.start_polished(engine, sample, centers, schedule)
            else:
                running = Running(centers, centers, np.zeros(len(centers)))
                sample = minibatch.draw_rows(
                    engine, rows_to_polish(engine.data.n_rows, len(centers)), rng
                )
            steps = minibatch.minibatches(engine, running, schedule, rng)
            if parameters.check_verbose(self.verbose):
                steps = batches_with_progress(steps, schedule)
            last = deque(steps, maxlen=1).pop()
            running, n_filled = minibatch.fill(
                engine, sample, last.running, schedule.reassignment_ratio
            )
            warn_if_too_few(n_filled, len(centers))
            total_weight = engine.data.total_weight()
            # Drawn rows count as 1 each, whatever scale the weights of `partial_fit` will have.
            running = running._replace(counts=running.counts * (total_weight / engine.data.n_rows))
            fitted = {
                "inertia_": last.smoothed_inertia * total_weight,
                "n_steps_": last.number,
                "n_iter_": -(-last.number * schedule.batch_size // engine.data.n_rows),
                "converged_": last.stop is not None,
            }
            fitted |= self._describe(engine.label, data, running)
            self._become(fitted, data, placement)

        run(self._fitting_job(data), work)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step, with all of `X` as the batch. The first call also seeds from it."""
        if self.__sklearn_is_fitted__():
            return self._carry_on(self._read_like_training_data(X, sample_weight))
        data = read_data(X, sample_weight)

        def work(engine: Engine, placement: Placement) -> None:
            rng, schedule = parameters.make_rng(self.random_state), self._schedule(engine)
            centers, _ = self._start(engine, data, schedule, 1, rng)
            running = Running(centers, centers, np.zeros(len(centers)))
            running, found = minibatch.learn(engine, running, 1, schedule.reassignment_ratio)
            if isinstance(self.init, str):  # given centres may await later batches
                warn_if_too_few(int(np.count_nonzero(running.counts)), len(centers))
            fitted = {"n_steps_": 1} | self._describe(found.label, data, running)
            self._become(fitted, data, placement)

        run(self._fitting_job(data), work)
        return self

    def _carry_on(self, data: Data) -> Self:
        dtype = center_dtype(self._given_centers().dtype)
        if center_dtype(data.rows.dtype).itemsize < dtype.itemsize:
            rows = data.rows
            with beside(rows):  # sparse and chunked rows convert themselves
                rows = convert(rows, dtype) if hasattr(rows, "strides") else rows.astype(dtype)
            data = data._replace(rows=rows)
        ratio = parameters.check_non_negative("reassignment_ratio", self.reassignment_ratio)

        def work(engine: Engine, placement: Placement) -> None:
            # The sparse engine checks them in a pass that it makes anyway, unless they are scaled.
            if engine.data.is_sparse and self.metric != "cosine":
                centers = to_module(self._given_centers(), engine.xp)
            else:
                centers = self._centers_in(engine.xp)
            centers = means = convert(centers, engine.dtype, "C", copy=False)
            if self._remainders.ndim:
                means = widened_on_gpu(centers) + engine.xp.asarray(self._remainders)
            number = self.n_steps_ + 1
            running = Running(centers, means, self.counts_)
            running, found = minibatch.learn(engine, running, number, ratio)
            running = running._replace(centers=convert(running.centers, dtype, copy=False))
            fitted = self._fitted_attributes() | {"n_steps_": number}
            for stale in "labels_", "inertia_":
                fitted.pop(stale, None)
            fitted |= self._describe(found.label, data, running)
            self._become(fitted, data._replace(source=None), placement)

        run(self._measuring_job(data, _PASSES_PER_FIT), work)
        return self

    def _fitting_job(self, data: Data) -> Job:
        result_bytes = LABEL_BYTES * parameters.check_flag("compute_labels", self.compute_labels)
        job = super()._fitting_job(data)
        # The start is a whole fit, but of a sample.
        share = min(rows_to_polish(len(data.rows), job.n_clusters) / len(data.rows), 1)
        n_passes = _PASSES_PER_FIT + round(share * job.n_passes)
        return job._replace(n_passes=n_passes, result_bytes=result_bytes)

    def _schedule(self, engine: Engine) -> Schedule:
        batch_size = min(
            parameters.check_integer("batch_size", self.batch_size), engine.data.n_rows
        )
        patience = self.max_no_improvement
        return Schedule(
            batch_size,
            parameters.check_integer("max_iter", self.max_iter) * engine.data.n_rows // batch_size,
            shift_tolerance(engine, parameters.check_non_negative("tol", self.tol)),
            None
            if patience is None
            else parameters.check_integer("max_no_improvement", patience, lowest=0),
            parameters.check_non_negative("reassignment_ratio", self.reassignment_ratio),
        )

    def _start(
        self,
        engine: Engine,
        data: Data,
        schedule: Schedule,
        n_init: int,
        rng: np.random.RandomState,
    ) -> tuple[Matrix, Engine | None]:
        """The first centres, and the sample that they are polished on, if any."""
        if not (isinstance(self.init, str) and self.init in ("auto", "k-means++")):
            return self._seed(engine, data, 3 * schedule.batch_size, n_init, rng), None
        sample = coreset(engine, int(self.n_clusters), rng)
        seeds = self._seed(sample, data, sample.data.n_rows, n_init, rng)
        return polish(sample, seeds, self.max_iter), sample

    def _seed(
        self, engine: Engine, data: Data, size: int, n_init: int, rng: np.random.RandomState
    ) -> Matrix:
        """The best of `n_init` seedings, each from a sample, as judged on another."""
        n_clusters = int(self.n_clusters)
        if self.init_size is not None:
            size = parameters.check_integer("init_size", self.init_size)
        if size < n_clusters:
            if self.init_size is not None:
                warnings.warn(
                    f"init_size={size} should be larger than n_clusters={n_clusters}. "
                    "Setting it to min(3*n_clusters, n_samples)",
                    RuntimeWarning,
                    stacklevel=2,
                )
            size = 3 * n_clusters

        def sample() -> Engine:
            return minibatch.draw_rows(engine, size, rng) if size < engine.data.n_rows else engine

        init = read_init(self, engine, data)
        starts = [finish(starting_centers(sample(), n_clusters, init, rng)) for _ in range(n_init)]
        if n_init == 1:
            return starts[0]
        judge = sample()
        return min(starts, key=lambda centers: judge.label(centers)[1])

    def _describe(self, label: Labeller, data: Data, running: Running) -> dict[str, Any]:
        centers, means = running.centers, running.means
        rest = np.zeros(()) if means is centers else widened_on_gpu(means) - widened_on_gpu(centers)
        fitted: dict[str, Any] = {
            "cluster_centers_": like_input(centers, data),
            "counts_": running.counts,
            "_remainders": to_host(rest),
        }
        if parameters.check_flag("compute_labels", self.compute_labels):
            labels, fitted["inertia_"] = label(running.centers)
            fitted["labels_"] = like_input(labels, data)
        return fitted
