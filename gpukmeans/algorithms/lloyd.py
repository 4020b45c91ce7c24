"""Lloyd's loop: assign the rows, move the centres, and stop when nothing is left to gain."""

from collections.abc import Generator
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from gpukmeans.engines.arrays import Array, count_true, module_of, to_host
from gpukmeans.engines.base import Engine

Stop = Literal["strict", "tolerance"]
Result = TypeVar("Result")

_OUTLIER_RADII = 10
"""A row this many times farther out than nine tenths of the rows doesn't count for `tol`."""


class Tolerance(NamedTuple):
    """When a move is too small to go on from. Both must hold."""

    shift: float
    """On the centres' total squared shift."""
    gain: float = np.inf
    """On the share of the inertia that the move saves. Far groups of rows inflate the variance
    that scales `shift`, but not this."""


class Iteration(NamedTuple):
    """One assignment, which the engine still holds, and the move that follows it."""

    number: int
    """From 1."""
    centers: Array
    """After the move."""
    n_changed: int
    shift: float
    stop: Stop | None


class Run(NamedTuple):
    """The end of a loop. Until its next pass, the engine holds the labels of these centres."""

    centers: Array
    n_iter: int
    converged: bool
    n_filled: int
    """How many clusters have rows of positive weight."""


def lloyd(
    engine: Engine, centers: Array, max_iter: int, tolerance: Tolerance, *, every_pass: bool = False
) -> Generator[Iteration, None, Run]:
    """Iterate from `centers`, yielding whenever the host looks, or after `every_pass`.

    Rows count as changed against the labels that the engine holds, so a caller that isn't
    carrying on from them calls `engine.forget_labels()` first.
    """
    n_clusters = len(centers)
    # A pass needs the host if no row changed, a cluster is empty, or the centres barely moved.
    most_shift = tolerance.shift
    limits = np.array([0, n_clusters - 1, most_shift])
    n_iter = 0
    stop: Stop | None = None
    while stop is None and n_iter < max_iter:
        found, n_passes = engine.advance(centers, limits, 1 if every_pass else max_iter - n_iter)
        n_iter += n_passes
        n_changed, n_filled, shift = to_host(found.signals).tolist()
        centers = found.means
        if n_filled < n_clusters and (relocated := _relocate_empty_clusters(engine)) is not None:
            centers = relocated
        elif n_changed == 0:
            stop = "strict"
        elif shift <= most_shift:
            if shift and tolerance.gain < np.inf:
                limits[2] = most_shift = min(most_shift, tolerance.gain * _shift_worth_all(engine))
            stop = "tolerance" if shift <= most_shift else None
        yield Iteration(n_iter, centers, int(n_changed), shift, stop)
    centers = centers.copy()
    # By their bits, since CuPy compares subnormal float32 as zero.
    if count_true(centers.view(np.int32) != engine.centers.view(np.int32)):
        n_filled = to_host(engine.reassign(centers).signals)[1]
    return Run(centers, n_iter, stop is not None, int(n_filled))


def finish(steps: Generator[object, None, Result]) -> Result:
    """Run a generator such as `lloyd` to its end, for its result alone."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def _shift_worth_all(engine: Engine) -> float:
    """The shift that would save the whole inertia, in clusters of equal weight."""
    mean_weight = float(engine.cluster_weights().mean()) * engine.weight_scale
    return engine.inertia(engine.centers, engine.labels) / mean_weight


def _relocate_empty_clusters(engine: Engine) -> Array | None:
    """The means once each empty cluster has taken a far row, or None if all rows are on centres."""
    empty = engine.xp.flatnonzero(engine.cluster_weights() == 0)
    taken = engine.farthest(len(empty))
    return engine.means_if_moved(taken, empty[: len(taken)]) if len(taken) else None


def shift_tolerance(engine: Engine, tol: float) -> float:
    """`tol` times the columns' mean variance, without far outliers and rows of zero weight."""
    if tol == 0:
        return 0.0
    survey = engine.survey
    limit = (_OUTLIER_RADII * survey.radius(0.9)) ** 2
    inliers = survey.sample
    if survey.squared_radii.max() > limit:
        inliers = inliers[module_of(inliers).asarray(np.flatnonzero(survey.squared_radii <= limit))]
    mean = engine.xp.asarray(inliers.mean(axis=0, dtype=np.float64))
    total, count = engine.errors_within(mean, limit)
    return tol * total / max(count, 1) / engine.n_features
