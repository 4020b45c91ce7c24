"""Good starting centres for small k, by multistart: many trial runs on a coreset of the rows.

With few clusters, the best solution for k is often unlike the best for k − 1, and no single swap
leads from one to the other. Many starts find it, and on a coreset their cost doesn't grow with
the data. The trials are approximate, run side by side on the host, and only propose.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.seeding import gather_around, oversample
from gpukmeans.core.arrays import squared_norms, to_host
from gpukmeans.core.distances import distance_matrix, shift_centers, shift_rows
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Floats, Matrix

MAX_CLUSTERS = 32
"""Beyond this, a coreset has too few points for each cluster."""

_Heats = tuple[tuple[int, int], ...]
"""For each stage of a race, its number of passes and how many runs go through."""
_PARENTS = np.array([0, 0, 1, 0, 2, 0, 1, 3])
"""The ranks, among the runs for k − 1, that warm starts descend from."""
_N_TRIALS = 4


class Coreset(NamedTuple):
    """The means and weights of many small clusters, on the host."""

    points: Array
    """Relative to `origin`."""
    weights: Floats
    origin: Array


def gather_coreset(engine: Engine, size: int, rng: np.random.RandomState) -> Coreset:
    """Around up to `size` of the rows, drawn in part by potential so as to miss no outlier."""
    size = min(size, max(2**23 // engine.data.n_features, 48))  # the points are dense
    chosen = engine.data.sample(size + 1)
    if len(chosen) > size:
        chosen = oversample(engine, [size // 6, size // 3, size // 2], rng)
    means, totals = gather_around(engine, chosen)
    means, totals = to_host(means), to_host(totals)
    origin = to_host(engine.pilot.origin).astype(np.float64)
    return Coreset(means[totals > 0] - origin, totals[totals > 0], origin)


class _Runs(NamedTuple):
    """Solutions for one k, the best first."""

    centers: Array
    """Of shape (n_clusters, n_runs, n_features)."""
    squares: Array
    """Of shape (n_runs, n_points)."""
    inertia: float


class _Runner:
    """Lloyd's passes for many runs at once, over points no longer than 1 in any column."""

    def __init__(self, points: Array, weights: Floats, dtype: type) -> None:
        zero = np.zeros(points.shape[1])
        right, norms = shifted = shift_rows(points, zero, np.float64)
        left = shift_centers(points, zero, np.float64)
        self.between: Matrix = distance_matrix(points, shifted, points, left, 1e-3).astype(dtype)
        self.points, self.dtype = points, dtype
        self.weights: Floats = weights.astype(dtype)
        self.right: Array = np.ascontiguousarray(right, dtype)
        self.terms: Matrix = (right.T * weights[:, None]).astype(dtype)
        self.norms: Array = norms.astype(dtype)
        self.tiny = np.finfo(dtype).smallest_normal
        # Below this inertia, rounding would decide which run wins.
        self.resolution = 1e3 * float(np.finfo(dtype).eps) * float(norms @ weights)

    def add_seed(self, starts: _Runs, rng: np.random.RandomState) -> _Runs:
        """One step of greedy k-means++ in every run."""
        n_runs = len(starts.squares)
        running = (starts.squares * self.weights).cumsum(axis=1)
        targets = rng.random_sample((_N_TRIALS, n_runs, 1)).astype(running.dtype) * running[:, -1:]
        drawn = (running >= targets).argmax(axis=2)
        options = np.minimum(self.between[drawn], starts.squares)
        best = (options @ self.weights).argmin(axis=0), np.arange(n_runs)
        centers = np.concatenate([starts.centers, self.points[drawn[best]][None]])
        return _Runs(centers, options[best], np.inf)

    def race(self, starts: Array, heats: _Heats) -> _Runs:
        """Iterate from each start, dropping the runs that lag or repeat another."""
        n_clusters, _, n_features = starts.shape
        starts = starts.astype(self.dtype, copy=False)
        for n_passes, n_kept in heats:
            centers = starts.reshape(-1, n_features)
            left = np.empty((len(centers), n_features + 1), self.dtype)
            for _ in range(n_passes):
                np.multiply(centers, -2, out=left[:, :-1])
                left[:, -1] = squared_norms(centers)
                scores = (left @ self.right).reshape(n_clusters, -1, len(self.points))
                lowest = scores.min(axis=0)
                is_member = (scores == lowest).astype(self.dtype).reshape(len(left), -1)
                sums = is_member @ self.terms
                before, centers = centers, sums[:, :-1] / (sums[:, -1:] + self.tiny)
                if centers.tobytes() == before.tobytes():
                    break
            squares = np.maximum(lowest + self.norms, 0)
            totals = squares @ self.weights
            order = totals.argsort(kind="stable")
            is_new = np.ones(len(order), bool)
            is_new[1:] = totals[order[1:]] > totals[order[:-1]] * (1 + 1e-5)
            order = order[is_new][:n_kept]
            starts = centers.reshape(n_clusters, -1, n_features)[:, order]
        return _Runs(starts, squares[order], float(totals[order[0]]))


def _within_span(points: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Wide points along no more axes than there are points, and the way back."""
    if points.shape[1] <= 4 * len(points) or not points.any():
        return points, lambda centers: centers
    squares, vectors = np.linalg.eigh(points @ points.T)
    kept = squares > squares[-1] * 1e-14
    lengths, vectors = np.sqrt(squares[kept]), vectors[:, kept]
    return vectors * lengths, lambda centers: (centers / lengths) @ vectors.T @ points


def multistart(coreset: Coreset, n_runs: int, rng: np.random.RandomState) -> Iterator[Array]:
    """Yield the best centres found for k = 1, 2, ..., for as long as the coreset can tell.

    The starts for k are k-means++ seeds, good solutions for k − 1 with a centre added, and the
    best for k + 1 with each centre removed in turn.
    """
    scale = float(np.abs(coreset.points).max()) or 1.0
    points, weights = coreset.points / scale, coreset.weights / coreset.weights.sum()
    points, as_features = _within_span(points)
    runner = _Runner(points, weights, np.float32)

    def best_of(runs: _Runs) -> Array:
        return as_features(runs.centers[:, 0].astype(np.float64)) * scale + coreset.origin

    first = rng.choice(len(points), n_runs, p=weights)
    starts = _Runs(points[first][None], runner.between[first], np.inf)
    runs = runner.race(points[None, :1], ((2, 1),))
    ranks = np.resize(_PARENTS, n_runs // 3)
    for k in range(1, min(len(points), MAX_CLUSTERS)):
        parents = ranks % len(runs.squares)
        starts.centers[:, : len(parents)] = runs.centers[:, parents]
        starts.squares[: len(parents)] = runs.squares[parents]
        starts = runner.add_seed(starts, rng)
        # While k is small a pass costs little, so more runs stay in the race.
        heats = (3, max(n_runs // 3, 96 // k)), (8, 4)
        grown = runner.race(starts.centers, heats)
        if grown.inertia <= runner.resolution and runner.dtype == np.float32:
            runner = _Runner(points, weights, np.float64)
            starts = starts._replace(squares=starts.squares.astype(np.float64))
            grown = runner.race(starts.centers, heats)
        if k > 1:
            others = np.arange(k)[:, None] + (np.arange(k)[:, None] >= np.arange(k + 1))
            shrunk = runner.race(grown.centers[others, 0], ((2, n_runs // 12), (5, 1)))
            runs = min(runs, shrunk, key=lambda option: option.inertia)
        yield best_of(runs)
        runs = grown
        if runs.inertia <= runner.resolution:
            break
    yield best_of(runs)
