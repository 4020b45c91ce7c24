"""Lloyd's algorithm (1982): assign each row to its nearest centre, and move each centre to the mean
of its rows, until nothing is left to gain."""

from collections.abc import Generator
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from gpukmeans.core.arrays import count_true, to_host
from gpukmeans.core.distances import squared_distances_by_pairs, summation_slack
from gpukmeans.core.interfaces import Assignment, Engine
from gpukmeans.core.threads import copied
from gpukmeans.core.types import Labels, Matrix

Stop = Literal["strict", "tolerance"]
Result = TypeVar("Result")

OUTLIER_RADII = 10
"""A row this many times farther out than nine tenths of the rows doesn't count for `tol`."""


class Tolerance(NamedTuple):
    """When a move is too small to go on from. Both must hold."""

    shift: float
    """On the centres' total squared shift."""
    gain: float = np.inf
    """On the share of the inertia that the move saves. Far groups of rows inflate the variance
    that scales `shift`, but not this."""


class Iteration(NamedTuple):
    """One assignment, and the move that follows it."""

    number: int
    """From 1."""
    assignment: Assignment
    centers: Matrix
    """After the move."""
    n_changed: int
    shift: float
    stop: Stop | None


class Clustering(NamedTuple):
    """The end of a loop, in arrays that later steps leave alone."""

    centers: Matrix
    labels: Labels
    inertia: float
    n_iter: int
    converged: bool
    n_filled: int
    """How many clusters have rows of positive weight."""


def lloyd(
    assignment: Assignment,
    centers: Matrix,
    max_iter: int,
    tolerance: Tolerance,
    *,
    every_pass: bool = False,
) -> Generator[Iteration, None, Clustering]:
    """Iterate from `centers`, and from any labels that the assignment has. Yields after each step,
    which is one pass if `every_pass`, and otherwise as many as the engine likes. The assignment
    ends with the labels of the result."""
    n_iter, min_shift = 0, tolerance.shift
    margin = 1 + summation_slack(centers.size)  # engines add up the shift in their own order
    stop: Stop | None = None
    while stop is None and n_iter < max_iter:
        max_passes = 1 if every_pass else max_iter - n_iter
        found = assignment.step(centers, min_shift=min_shift * margin, max_passes=max_passes)
        n_changed, n_filled, shift = to_host(found.signals).tolist()
        centers, n_iter = found.means, n_iter + found.n_passes
        if n_filled < len(centers) and (refilled := _refill_empty_clusters(assignment)) is not None:
            centers = refilled
        elif n_changed == 0:
            stop = "strict"
        elif shift <= min_shift * margin:
            shift = total_shift(assignment.centers, centers)
            if 0 < shift <= min_shift and tolerance.gain < np.inf:
                min_shift = min(min_shift, tolerance.gain * _shift_worth_all(assignment))
            stop = "tolerance" if shift <= min_shift else None
        yield Iteration(n_iter, assignment, centers, int(n_changed), shift, stop)
    centers = centers.copy()
    # Label for the last move. Compared by their bits, since CuPy takes subnormal float32 for zero.
    if count_true(centers.view(np.int32) != assignment.centers.view(np.int32)):
        n_filled = to_host(assignment.step(centers).signals)[1]
    labels = assignment.labels
    inertia = assignment.engine.inertia(centers, labels)
    return Clustering(centers, copied(labels), inertia, n_iter, stop is not None, int(n_filled))


def converge(
    assignment: Assignment, centers: Matrix, max_iter: int, tolerance: Tolerance
) -> Clustering:
    """`lloyd`, for its result alone."""
    return finish(lloyd(assignment, centers, max_iter, tolerance))


def finish(steps: Generator[object, None, Result]) -> Result:
    """Run a generator to its end, for its result alone."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def total_shift(before: Matrix, after: Matrix) -> float:
    """The sum of the centres' squared shifts, with the same bits on every device."""
    return float(to_host(squared_distances_by_pairs(before, after)).sum())


def _shift_worth_all(assignment: Assignment) -> float:
    """The shift that would save the whole inertia, in clusters of equal weight."""
    engine = assignment.engine
    mean_weight = float(to_host(assignment.cluster_weights()).mean()) * engine.inertia_scale
    return engine.inertia(assignment.centers, assignment.labels) / mean_weight


def _refill_empty_clusters(assignment: Assignment) -> Matrix | None:
    """The means once each empty cluster has taken a far row, or None if all rows are on centres."""
    empty = assignment.engine.xp.flatnonzero(assignment.cluster_weights() == 0)
    taken = assignment.farthest(len(empty))
    return assignment.means_if_moved(taken, empty[: len(taken)]) if len(taken) else None


def shift_tolerance(engine: Engine, tol: float) -> float:
    """`tol` times the columns' mean variance in the pilot sample, without its far outliers."""
    if tol == 0:
        return 0.0
    rows, origin, squares = pilot = engine.pilot
    inliers = np.flatnonzero(squares <= (OUTLIER_RADII * pilot.radius(0.9)) ** 2)
    if len(inliers) < len(squares):
        rows, squares = rows[inliers], squares[inliers]
    # The origin is a median, and so near enough to the mean that little cancels.
    offset = rows.mean(axis=0, dtype=np.float64) - to_host(origin)
    variance = float(squares.sum()) / len(squares) - float(np.square(offset).sum())
    return tol * max(variance, 0) / engine.data.n_features
