"""What splitting a cluster would gain, and what merging two would cost.

These only propose: whoever makes a move judges it by the inertia of all rows. Gains and costs are
in the engine's scaled weights. Each step runs on the host unless it is large enough to repay a
GPU's launches, waits and first compilation.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gpukmeans.engines.arrays import (
    Array,
    chunks,
    convert,
    gather_to_host,
    module_of,
    squared_norms,
    to_host,
    to_module,
    widened_on_gpu,
)
from gpukmeans.engines.base import Engine
from gpukmeans.engines.distances import (
    direct_distances,
    distance_matrix,
    is_direct_quicker,
    shift_centers,
    shift_rows,
)
from gpukmeans.engines.survey import spread_shares

_TINY = np.finfo(np.float64).smallest_normal
_MOST_VALUES_ON_HOST = 2**19
"""Under a millisecond of work, which is about what a step's launches would take."""


class Splits(NamedTuple):
    """Each cluster's best cut across its principal axis."""

    gains: np.ndarray
    """By how much the inertia would fall."""
    axes: Array
    steps: np.ndarray
    """Of shape (n_clusters, 2): how far along the axis the centres of the halves lie."""

    def halves(self, centers: Array, clusters: np.ndarray) -> Array:
        """The centres of the given clusters' halves, shaped (2, len(clusters), n_features)."""
        xp = module_of(self.axes)
        steps, chosen = xp.asarray(self.steps[clusters].T[:, :, None]), xp.asarray(clusters)
        points = widened_on_gpu(to_module(centers, xp)[chosen]) + steps * self.axes[chosen]
        return to_module(convert(points, centers.dtype), module_of(centers))


class Merges(NamedTuple):
    """Each cluster's cheapest merger, by Ward's formula."""

    costs: np.ndarray
    """By how much the inertia would rise before any row changed cluster."""
    partners: np.ndarray


def _placed(centers: Array, n_values: int) -> Array:
    """The centres, where a step that works through so many values is best run."""
    return to_host(centers) if n_values <= _MOST_VALUES_ON_HOST else centers


def sample_by_weight(engine: Engine, size: int) -> Array:
    """The indices of up to `size` rows that stand for equal weights, the same ones every time."""
    if not engine.is_weighted:
        return engine.sample(size)
    if engine.n_present <= size:
        everyone = engine.sample(size)
        weights = to_host(engine.weights_of(everyone))
        if weights.min() == weights.max():
            return everyone
    return engine.draw_by_weight(engine.xp.asarray(spread_shares(size)))


def find_splits(engine: Engine, weights: np.ndarray) -> Splits:
    """For the clusters that the engine holds, whose `weights` are given, from a few rows of each.

    Half of those rows give the axis and the others the gain: in many dimensions, a few rows
    always seem to split well along an axis of their own.
    """
    n_clusters, n_features = engine.centers.shape
    half = min(max(2**16 // engine.centers.size, 16), 128, engine.n_present // n_clusters + 1)
    members, is_seen = _members(engine, 2 * half)
    centers = _placed(engine.centers, members.size * n_features)
    xp = module_of(centers)
    axes, positions = xp.empty(centers.shape), xp.empty((n_clusters, half))
    for chunk in chunks(xp, n_clusters, 2 * half * n_features):
        offsets, as_features = engine.offsets(engine.xp.asarray(members[chunk]), centers[chunk])
        found = _principal_axes(offsets[:, :half])
        axes[chunk] = as_features(found)
        # The sign is fixed, or rounding would choose it where two rows are equally far.
        signs = xp.copysign(1.0, axes[chunk].sum(axis=1))[:, None]
        axes[chunk] *= signs
        positions[chunk] = (offsets[:, half:] @ found[:, :, None])[:, :, 0] * signs
    gains, steps = _best_cuts(to_host(positions))
    return Splits(gains * weights * is_seen, axes, steps)


def _members(engine: Engine, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` rows of each cluster, drawn by weight, and whether the draw met the cluster."""
    n_clusters = len(engine.centers)
    pool = to_host(sample_by_weight(engine, 4 * count * n_clusters))
    labels = gather_to_host(engine.labels, pool)
    counts = np.bincount(labels, minlength=n_clusters)
    ranks = (counts[:, None] * spread_shares(count)).astype(np.int64)
    ranks += (counts.cumsum() - counts)[:, None]
    order = labels.astype(np.min_scalar_type(n_clusters)).argsort(kind="stable")  # a radix sort
    return pool[order.take(ranks, mode="clip")], counts > 0


def _principal_axes(offsets: Array) -> Array:
    """Power iteration on each set of rows, from its farthest row."""
    xp = module_of(offsets)
    n_sets, n_rows, n_features = offsets.shape
    norms = squared_norms(offsets.reshape(-1, n_features)).reshape(n_sets, n_rows)
    # Dividing by the largest squared norm keeps every product in range.
    scales = 1 / (norms.max(axis=1) + _TINY)[:, None, None]
    axes = offsets[xp.arange(n_sets), norms.argmax(axis=1)][:, None]
    for _ in range(3):
        axes = (axes @ offsets.transpose(0, 2, 1) * scales) @ offsets
    axes = axes[:, 0]
    return axes / xp.sqrt(squared_norms(axes) + _TINY)[:, None]


def _best_cuts(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two-means of each row of `positions`: the fall in mean squared error, and the two means."""
    n_sets, count = positions.shape
    running = np.sort(positions, axis=1).cumsum(axis=1)
    n_low, n_high, shares = _cut_sizes(count)
    below = running[:, :-1]
    means = np.array([below / n_low, (running[:, -1:] - below) / n_high])
    gains = np.square(means[1] - means[0]) * shares
    sets, cuts = np.arange(n_sets), gains.argmax(axis=1)
    return gains[sets, cuts], means[:, sets, cuts].T


@cache
def _cut_sizes(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n_low = np.arange(1.0, count)
    return n_low, count - n_low, n_low * (count - n_low) / count**2


def _distances_between(centers: Array) -> Iterator[tuple[slice, Array]]:
    if is_direct_quicker(centers, centers):
        yield slice(None), direct_distances(centers, centers)
        return
    origin = centers[0].astype(np.float64)
    shifted = shift_rows(centers, origin, np.float64)
    left = shift_centers(centers, origin, np.float64)
    for chunk in chunks(module_of(centers), len(centers), 4 * len(centers)):
        yield chunk, distance_matrix(centers, shifted, centers[chunk], left[chunk], 1e-3)


def find_merges(centers: Array, weights: np.ndarray) -> Merges:
    """For two clusters or more, of positive `weights`."""
    centers = widened_on_gpu(_placed(centers, 2 * len(centers) ** 2 + 8 * centers.size))
    if centers.shape[1] > 2**16:  # most columns of hashed features are zero in every centre
        centers = centers[:, (centers != 0).any(axis=0)]
    xp = module_of(centers)
    inverses = xp.asarray(1 / weights)
    costs, partners = xp.empty(len(centers)), xp.empty(len(centers), np.int64)
    for chunk, table in _distances_between(centers):
        table /= inverses[chunk, None] + inverses
        xp.fill_diagonal(table[:, chunk], np.inf)
        costs[chunk], partners[chunk] = table.min(axis=1), table.argmin(axis=1)
    return Merges(to_host(costs), to_host(partners))
