"""Moving the centres that mini-batches make poor use of."""

import numpy as np

from gpukmeans.algorithms.narrowing import narrow_points, narrowed
from gpukmeans.algorithms.split_merge import find_merges, find_splits, pair_moves
from gpukmeans.core.arrays import convert, module_of, to_host, widened_on_gpu
from gpukmeans.core.directions import sum_by_pairs
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Floats, Matrix

_ROWS_TO_REVIEW_A_CENTER = 128
_ROWS_THAT_SPLIT_BY_CHANCE = 10
_LASTING_COST = 0.7
_SKETCH_WIDTH = 2048


def with_far_rows(batch: Engine, centers: Matrix, is_empty: Array) -> Matrix:
    """The centres, with rows drawn by potential in place of the empty ones."""
    xp, empty = batch.xp, np.flatnonzero(is_empty)[: batch.data.n_positive // 2]
    shares = (np.arange(len(empty)) + 0.5) / max(len(empty), 1)
    rows = np.unique(to_host(batch.draw_by_distance(centers, xp.asarray(shares))))
    rows = rows[rows < batch.data.n_rows]
    if len(rows):
        centers = centers.copy()
        centers[xp.asarray(empty[: len(rows)])] = batch.take(xp.asarray(rows))
    return centers


def swap(batch: Engine, means: Matrix, counts: Floats) -> None:
    """In place, merge clusters and split others with the freed centres, wherever that gains.

    Merging a far cluster is dear, however rare it is. A starved one nearby costs next to nothing.
    """
    xp = batch.xp
    if batch.data.n_positive < max(len(counts), _ROWS_THAT_SPLIT_BY_CHANCE):
        return
    chosen = batch.data.sample(_ROWS_TO_REVIEW_A_CENTER * max(len(counts), 64))
    sample, columns = narrowed(batch.subset(chosen, batch.data.weights_of(chosen)))
    assignment = sample.assignment(centers := convert(narrow_points(means, columns), sample.dtype))
    assignment.step(centers)
    shares, seen = (
        np.maximum(counts / counts.sum(), 2.0**-200),
        to_host(assignment.cluster_weights()),
    )
    splits = find_splits(assignment, shares)
    n_seen = np.maximum(seen / seen.sum() * sample.data.n_rows, _ROWS_THAT_SPLIT_BY_CHANCE)
    splits.gains[:] *= 1 - _ROWS_THAT_SPLIT_BY_CHANCE / n_seen
    for split, *pair in pair_moves(splits, find_merges(_sketch(means), shares), _LASTING_COST):
        kept, freed = sorted(pair)
        share = shares[freed] / (shares[freed] + shares[kept])
        merged = widened_on_gpu(means[kept]) * (1 - share) + widened_on_gpu(means[freed]) * share
        means[kept] = convert(merged, means.dtype)
        counts[kept] += counts[freed]

        # Rounded, since the last bits of the axes differ between devices.
        low, high = steps = splits.steps[split]
        unit = 2.0 ** (np.frexp(np.abs(steps).max() * 0.9)[1] - 16)
        offsets = xp.asarray(np.rint(steps[:, None] / unit * to_host(splits.axes[split])) * unit)
        used = slice(None) if columns is None else columns
        parent = widened_on_gpu(means[split][used])
        halves = convert(parent + offsets[:, : len(parent)], means.dtype)
        means[freed] = means[split]
        means[split][used], means[freed][used] = halves[0], halves[1]
        share = np.clip(np.rint(64 * abs(low) / (abs(low) + abs(high))), 1, 63) / 64
        counts[split], counts[freed] = counts[split] * (1 - share), counts[split] * share


def _sketch(points: Matrix) -> Matrix:
    """Wide points in fewer columns, at nearly the same distances: blocks add up with signs."""
    xp, n_blocks = module_of(points), points.shape[1] // _SKETCH_WIDTH
    if n_blocks < 4:
        return points
    signs = xp.asarray(np.random.RandomState(0).choice([-1.0, 1.0], n_blocks))
    blocks = points[:, : n_blocks * _SKETCH_WIDTH].reshape(len(points), n_blocks, -1)
    sums = [sum_by_pairs(widened_on_gpu(own).T * signs) for own in blocks]
    return xp.concatenate([xp.stack(sums), widened_on_gpu(points[:, blocks[0].size :])], axis=1)
