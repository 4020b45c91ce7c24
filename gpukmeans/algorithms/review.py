"""Moving the centres that mini-batches make poor use of."""

import numpy as np

from gpukmeans.algorithms.moves import find_merges, find_splits
from gpukmeans.algorithms.refine import pair_moves
from gpukmeans.engines.arrays import (
    Array,
    chunks,
    convert,
    module_of,
    squared_norms,
    to_host,
    widened_on_gpu,
)
from gpukmeans.engines.base import Engine

_ROWS_TO_REVIEW_A_CENTER = 128
_ROWS_THAT_SPLIT_BY_CHANCE = 10
_LASTING_COST = 0.7
_SKETCH_WIDTH = 2048


def with_far_rows(batch: Engine, centers: Array, is_empty: np.ndarray) -> Array:
    """The centres, with rows drawn by error in place of the empty ones."""
    xp, empty = batch.xp, np.flatnonzero(is_empty)[: batch.n_present // 2]
    shares = (np.arange(len(empty)) + 0.5) / max(len(empty), 1)
    rows = np.unique(to_host(batch.draw_by_error(centers, xp.asarray(shares))))
    rows = rows[rows < batch.n_rows]
    if len(rows):
        centers = centers.copy()
        centers[xp.asarray(empty[: len(rows)])] = batch.take(xp.asarray(rows))
    return centers


def swap(batch: Engine, means: Array, counts: np.ndarray) -> None:
    """In place, merge clusters and split others with the freed centres, wherever that gains.

    Merging a far cluster is dear, however rare it is. A starved one nearby costs next to nothing.
    """
    xp = batch.xp
    if batch.n_present < max(len(counts), _ROWS_THAT_SPLIT_BY_CHANCE):
        return
    chosen = batch.sample(_ROWS_TO_REVIEW_A_CENTER * max(len(counts), 64))
    sample, columns = batch.subset(chosen, is_weighted=True).narrowed()
    sample.reassign(convert(_narrow(means, columns), sample.dtype))
    shares, seen = np.maximum(counts / counts.sum(), 2.0**-200), to_host(sample.cluster_weights())
    splits = find_splits(sample, shares)
    n_seen = np.maximum(seen / seen.sum() * sample.n_rows, _ROWS_THAT_SPLIT_BY_CHANCE)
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


def _narrow(points: Array, columns: Array | None) -> Array:
    """For a narrowed engine, with the same distances to its rows."""
    if columns is None:
        return points
    xp, part = module_of(points), points.take(columns, axis=1)
    rest = xp.empty(len(points))
    for chunk in chunks(xp, len(points), points.shape[1], least=1):
        others = convert(points[chunk], np.float64)
        others[:, columns] = 0
        rest[chunk] = xp.sqrt(squared_norms(others))
    return xp.concatenate([part, convert(rest, part.dtype)[:, None]], axis=1)


def _sketch(points: Array) -> Array:
    """Wide points in fewer columns, at nearly the same distances: blocks add up with signs."""
    xp, n_blocks = module_of(points), points.shape[1] // _SKETCH_WIDTH
    if n_blocks < 4:
        return points
    signs = np.random.RandomState(0).choice([-1.0, 1.0], n_blocks)
    blocks = points[:, : n_blocks * _SKETCH_WIDTH].reshape(len(points), n_blocks, -1)
    sums = xp.asarray(signs.astype(points.dtype)) @ blocks
    return xp.concatenate([sums, points[:, n_blocks * _SKETCH_WIDTH :]], axis=1)
