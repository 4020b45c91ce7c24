"""What splitting a cluster would gain, and what merging two would cost.

These only propose: whoever makes a move judges it by the inertia of all rows. Gains and costs are
in the engine's scaled weights. Each step runs on the host unless it is large enough to repay a
GPU's launches, waits and first compilation, and gives the same bits either way.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from scipy.spatial import KDTree

from gpukmeans.algorithms.narrowing import AsFeatures, sparse_offsets
from gpukmeans.algorithms.rounding import rounded
from gpukmeans.core import arrays, distances
from gpukmeans.core.arrays import convert, module_of, to_host, to_module, widened_on_gpu
from gpukmeans.core.interfaces import Assignment, Dataset
from gpukmeans.core.sampling import spread_shares
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Floats, Indices, Matrix

_MAX_VALUES_ON_HOST = 2**19
"""Under a millisecond of work, which is about what a step's launches would take."""
_LARGEST_CODE = 2**14
"""Sums of up to 2²⁵ products of such whole numbers are exact in float64."""
_MAX_DIRECT_WORK = 2**19
_SCREEN_ERROR = 1e-3
_MAX_FEATURES_IN_TREE = 8
_PARTNERS_IN_TREE = 16


class Splits(NamedTuple):
    """Each cluster's best cut across its principal axis."""

    gains: Floats
    """By how much the inertia would fall."""
    axes: Matrix
    steps: Array
    """Of shape (n_clusters, 2): how far along the axis the centres of the halves lie."""

    def halves(self, centers: Matrix, clusters: Indices) -> Array:
        """The centres of the given clusters' halves, shaped (2, len(clusters), n_features)."""
        xp = module_of(self.axes)
        steps, chosen = xp.asarray(self.steps[clusters].T[:, :, None]), xp.asarray(clusters)
        points = widened_on_gpu(to_module(centers, xp)[chosen]) + steps * self.axes[chosen]
        return to_module(convert(points, centers.dtype), module_of(centers))


class Merges(NamedTuple):
    """Each cluster's cheapest merger, by Ward's formula."""

    costs: Floats
    """By how much the inertia would rise before any row changed cluster."""
    partners: Indices


class Move(NamedTuple):
    """Merge `freed` into `partner`, and give its centre to half of `split`."""

    split: int
    freed: int
    partner: int


def _placed(centers: Matrix, n_values: int) -> Matrix:
    """The centres, where a step that works through so many values is best run."""
    return to_host(centers) if n_values <= _MAX_VALUES_ON_HOST else centers


def sample_by_weight(data: Dataset, size: int) -> Indices:
    """The indices of up to `size` rows that stand for equal weights, the same ones every time."""
    if not data.is_weighted:
        return data.sample(size)
    if data.n_positive <= size:
        weights = to_host(cast(Floats, data.weights_of(everyone := data.sample(size))))
        if weights.min() == weights.max():
            return everyone
    return data.draw(data.xp.asarray(spread_shares(size)))


def find_splits(assignment: Assignment, weights: Floats) -> Splits:
    """For the assignment's clusters, whose `weights` are given, from a few rows of each.

    Half of those rows give the axis and the others the gain: in many dimensions, a few rows
    always seem to split well along an axis of their own.
    """
    data, (n_clusters, n_features) = assignment.engine.data, assignment.centers.shape
    n_each = max(data.n_positive // n_clusters, 1)
    half = min(max(2**16 // assignment.centers.size, 16), 128, n_each + 1)
    members, is_seen = _members(assignment, 2 * half)
    if data.is_remote:  # fetched at once, and not chunk by chunk
        data = assignment.engine.subset(members.reshape(-1)).data
        members = np.arange(members.size).reshape(members.shape)
    centers = _placed(assignment.centers, members.size * n_features)
    xp = module_of(centers)
    axes, positions = xp.empty(centers.shape), xp.empty((n_clusters, half))
    for chunk in arrays.chunks(xp, n_clusters, 2 * half * n_features):
        offsets, as_features = _offsets(data, data.xp.asarray(members[chunk]), centers[chunk])
        codes, units = rounded(offsets, _LARGEST_CODE)
        found = _principal_axes(codes[:, :half])
        lengths = xp.sqrt(xp.maximum(arrays.squared_norms(found), 1))[:, None]
        axes[chunk] = as_features(found / lengths)
        # The sign is fixed, so that sparse rows order a cluster's halves as dense ones do.
        totals = xp.rint(axes[chunk] * _LARGEST_CODE).sum(axis=1)
        signs = xp.copysign(1.0, totals + 0.5)[:, None]
        axes[chunk] *= signs
        heights = (codes[:, half:] @ found[:, :, None])[:, :, 0]
        positions[chunk] = heights * (units[:, 0] * signs / lengths)
    gains, steps = _best_cuts(to_host(positions))
    return Splits(gains * weights * is_seen, axes, steps)


def _offsets(data: Dataset, members: Array, origins: Matrix) -> tuple[Array, AsFeatures]:
    """Each set of rows, a row of `members`, less its origin, in float64 where the origins lie."""
    xp = module_of(origins)
    if data.is_sparse:
        return sparse_offsets(cast(SparseRows, data.read(members.reshape(-1))).to(xp), origins)
    rows = widened_on_gpu(to_module(data.take(members.reshape(-1)), xp))
    rows = rows.reshape(*members.shape, data.n_features)
    return xp.subtract(rows, widened_on_gpu(origins)[:, None], dtype=np.float64), lambda axes: axes


def _members(assignment: Assignment, count: int) -> tuple[Array, Array]:
    """`count` rows of each cluster, drawn by weight, and whether the draw met the cluster."""
    n_clusters = len(assignment.centers)
    pool = to_host(sample_by_weight(assignment.engine.data, 4 * count * n_clusters))
    labels = arrays.gather_to_host(assignment.labels, pool)
    counts = np.bincount(labels, minlength=n_clusters)
    ranks = (counts[:, None] * spread_shares(count)).astype(np.int64)
    ranks += (counts.cumsum() - counts)[:, None]
    order = labels.astype(np.min_scalar_type(n_clusters)).argsort(kind="stable")  # a radix sort
    return pool[order.take(ranks, mode="clip")], counts > 0


def _principal_axes(codes: Array) -> Array:
    """Power iteration on each set of rows, from its farthest row, in whole numbers."""
    n_sets, n_rows, n_features = codes.shape
    norms = arrays.squared_norms(codes.reshape(-1, n_features)).reshape(n_sets, n_rows)
    axes = codes[module_of(codes).arange(n_sets), norms.argmax(axis=1)][:, None]
    for _ in range(3):
        heights, _ = rounded(axes @ codes.transpose(0, 2, 1), _LARGEST_CODE)
        axes, _ = rounded(heights @ codes, _LARGEST_CODE)
    return axes[:, 0]


def _best_cuts(positions: Array) -> tuple[Array, Array]:
    """Two-means of each row of `positions`: the fall in mean squared error, and the two means."""
    n_sets, count = positions.shape
    running = np.sort(positions, axis=1).cumsum(axis=1)
    below, n_low = running[:, :-1], np.arange(1.0, count)
    n_high = count - n_low
    means = np.array([below / n_low, (running[:, -1:] - below) / n_high])
    gains = np.square(means[1] - means[0]) * (n_low * n_high / count**2)
    sets, cuts = np.arange(n_sets), gains.argmax(axis=1)
    return gains[sets, cuts], means[:, sets, cuts].T


def find_merges(centers: Matrix, weights: Floats) -> Merges:
    """For two clusters or more, of positive `weights`."""
    n_clusters, inverses = len(centers), 1 / weights
    if n_clusters <= 8 or n_clusters * (centers.size + 4 * n_clusters) <= _MAX_DIRECT_WORK:
        table = distances.direct_distances(centers := to_host(centers), centers)
        table /= inverses[:, None] + inverses
        np.fill_diagonal(table, np.inf)
        return Merges(table.min(axis=1), table.argmin(axis=1))
    if centers.shape[1] <= _MAX_FEATURES_IN_TREE:
        own, others = _nearby_pairs(centers := to_host(centers))
    else:
        centers = widened_on_gpu(_placed(centers, 2 * n_clusters**2 + 8 * centers.size))
        if centers.shape[1] > 2**16:  # most columns of hashed features are zero in every centre
            centers = centers[:, (centers != 0).any(axis=0)]
        own, others = np.concatenate(list(_cheapest_pairs(centers, inverses)), axis=1)
    costs = squared_gaps(centers, own, others) / (inverses[own] + inverses[others])
    order = np.lexsort((others, costs, own))
    best = order[own[order].searchsorted(np.arange(n_clusters))]
    return Merges(costs[best], others[best])


def _nearby_pairs(centers: Matrix) -> tuple[Indices, Indices]:
    """Each centre with its nearest few, which in few dimensions needs no table of all pairs."""
    others = KDTree(centers).query(centers, _PARTNERS_IN_TREE)[1]
    own, ranks = np.nonzero(others != np.arange(len(centers))[:, None])
    return own, others[own, ranks]


def _cheapest_pairs(centers: Matrix, inverses: Floats) -> Iterator[Array]:
    """Each centre with all that may be its cheapest partner, whatever the products' rounding."""
    xp, origin = module_of(centers), centers[0].astype(np.float64)
    inverses = xp.asarray(inverses)
    shifted = distances.shift_rows(centers, origin, np.float64)
    left = distances.shift_centers(centers, origin, np.float64)
    for chunk in arrays.chunks(xp, len(centers), 4 * len(centers), min_rows=128):
        factors = centers[chunk], left[chunk]
        table = distances.distance_matrix(centers, shifted, *factors, _SCREEN_ERROR)
        table /= inverses[chunk, None] + inverses
        xp.fill_diagonal(table[:, chunk], np.inf)
        limits = table.min(axis=1)[:, None] * (1 + 3 * _SCREEN_ERROR)
        own, others = np.divmod(to_host(xp.flatnonzero(table <= limits)), len(centers))
        yield np.array([own + chunk.start, others])


def squared_gaps(centers: Matrix, own: Indices, others: Indices) -> Floats:
    xp, squares = module_of(centers), np.empty(len(own))
    for pairs in arrays.chunks(xp, len(own), centers.shape[1]):
        ends = centers[xp.asarray(own[pairs])], centers[xp.asarray(others[pairs])]
        squares[pairs] = to_host(distances.squared_distances_by_pairs(*ends))
    return squares


def pair_moves(splits: Splits, merges: Merges, lasting_cost: float) -> list[Move]:
    """Match the best splits with the cheapest mergers, touching no cluster twice."""
    moves: list[Move] = []
    touched: set[int] = set()
    cheapest = deque(merges.costs.argsort(kind="stable").tolist())
    partners = merges.partners.tolist()
    for split in (-splits.gains).argsort(kind="stable").tolist():
        if split in touched:
            continue
        while cheapest and not touched.isdisjoint((cheapest[0], partners[cheapest[0]])):
            cheapest.popleft()
        options = (Move(split, freed, partners[freed]) for freed in cheapest)
        move = next((m for m in options if len(set(m) - touched) == 3), None)
        if move is None or splits.gains[split] <= lasting_cost * merges.costs[move.freed]:
            break
        moves.append(move)
        touched.update(move)
    return moves


def apply_moves(moves: list[Move], centers: Matrix, weights: Floats, splits: Splits) -> Matrix:
    xp = module_of(centers)
    split, *pairs = np.array(moves).T
    # A merger costs the same from either side, and rounding mustn't choose the centre that goes.
    partner, freed = np.sort(pairs, axis=0)
    shares = xp.asarray(weights[freed] / (weights[freed] + weights[partner]))[:, None]
    halves = splits.halves(centers, split)
    split, freed, partner = xp.asarray(split), xp.asarray(freed), xp.asarray(partner)
    swapped = centers.copy()
    kept, absorbed = widened_on_gpu(centers[partner]), widened_on_gpu(centers[freed])
    swapped[partner] = convert(kept * (1 - shares) + absorbed * shares, centers.dtype)
    swapped[split], swapped[freed] = halves[0], halves[1]
    return swapped
