"""Silhouettes (Rousseeuw, 1987) from tiles of the distance matrix, each used for both its sides."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.core.arrays import chunks, module_of, squared_norms, widened_on_gpu
from gpukmeans.core.distances import distance_matrix, shift_centers, shift_rows
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.sparse.between import distances_from
from gpukmeans.core.types import Array, Floats, Indices, Matrix

_TINY = np.finfo(np.float64).smallest_normal
_TILES_AT_ONCE = 64

DistancesTo = Callable[[Any], Matrix]
"""Gives the distances from some rows to the given ones."""
MapTiles = Callable[..., Iterable[Array]]
"""`map`, or one that runs on threads and keeps the order."""


class _Block(NamedTuple):
    """Consecutive rows, in the order of their clusters."""

    span: slice
    clusters: Array
    """Those that have rows here, as a column."""
    n_ended: int
    """How many of them have no rows in later blocks: all, or all but the last."""


class _Totals:
    """Each row's distances to the clusters, which must arrive block by block, in order."""

    def __init__(self, codes: Array, sizes: Array) -> None:
        self.xp = xp = module_of(codes)
        self.codes, self.sizes = codes, sizes
        self.own_totals = xp.zeros(len(codes))
        self.open_totals = xp.zeros(len(codes))  # to the last block's unfinished cluster
        self.nearest_means = xp.full(len(codes), np.inf)

    def sum_by_cluster(self, source: _Block, distances: Array) -> Array:
        return (self.codes[source.span] == source.clusters).astype(np.float64) @ distances

    def add(self, source: _Block, target: _Block, totals: Array) -> None:
        """Take in the total distances from the source's clusters to each of the target's rows."""
        xp, span, clusters, n_ended = self.xp, target.span, source.clusters, source.n_ended
        totals[0] += self.open_totals[span]
        self.open_totals[span] = totals[-1] if n_ended < len(totals) else 0
        if n_ended:
            is_own = self.codes[span] == clusters[:n_ended]
            self.own_totals[span] += (totals[:n_ended] * is_own).sum(axis=0)
            means = xp.where(is_own, np.inf, totals[:n_ended] / self.sizes[clusters[:n_ended]])
            self.nearest_means[span] = xp.minimum(self.nearest_means[span], means.min(axis=0))

    def silhouettes(self) -> Floats:
        xp, n_others = self.xp, self.sizes[self.codes] - 1
        within, between = self.own_totals / xp.maximum(n_others, 1), self.nearest_means
        silhouettes = (between - within) / xp.maximum(xp.maximum(within, between), _TINY)
        return xp.where(n_others > 0, silhouettes, 0.0)


def silhouettes(
    engine: Engine, indices: Indices, codes: Indices, is_cosine: bool, map_tiles: MapTiles
) -> Floats:
    """Of the rows at `indices`, whose clusters are `codes`: sorted, and numbered from 0."""
    xp = engine.xp
    sizes = np.bincount(codes)
    ends = sizes.cumsum()
    # A square tile holds about as many values as one of the engine's chunks.
    side = int(next(chunks(xp, 2**30, 1)).stop ** 0.5)
    blocks = []
    for start in range(0, len(codes), side):
        stop = min(start + side, len(codes))
        first, last = int(codes[start]), int(codes[stop - 1])
        n_ended = last - first + int(ends[last] == stop)
        blocks.append(_Block(slice(start, stop), xp.arange(first, last + 1)[:, None], n_ended))
    sums, on_device = _Totals(xp.asarray(codes), xp.asarray(sizes)), xp.asarray(indices)
    fetch: Callable[[Indices], Any] = partial(_take_wide, engine)
    measure_from: Callable[[Any], DistancesTo] = _cosine_from if is_cosine else _euclidean_from
    if engine.data.is_sparse:
        fetch, measure_from = engine.data.read, partial(distances_from, is_cosine=is_cosine)

    def take_tile(block: _Block, measure: DistancesTo, other: _Block) -> Array:
        """Tell the other's rows of the block, and return what the block's must hear in turn."""
        distances = measure(fetch(on_device[other.span]))
        if other is block:
            xp.fill_diagonal(distances, 0)
        else:
            sums.add(block, other, sums.sum_by_cluster(block, distances))
        return sums.sum_by_cluster(other, distances.T)

    for position, block in enumerate(blocks):
        take = partial(take_tile, block, measure_from(fetch(on_device[block.span])))
        for start in range(position, len(blocks), _TILES_AT_ONCE):
            others = blocks[start : start + _TILES_AT_ONCE]
            for other, totals in zip(others, map_tiles(take, others), strict=True):
                sums.add(other, block, totals)
    return sums.silhouettes()


def _take_wide(engine: Engine, indices: Array) -> Array:
    return widened_on_gpu(engine.take(indices))


def _euclidean_from(rows: Matrix) -> DistancesTo:
    origin = rows[len(rows) // 2].astype(np.float64)
    left = shift_centers(rows, origin, np.float64)

    def measure(others: Matrix) -> Array:
        squares = distance_matrix(others, shift_rows(others, origin, np.float64), rows, left, 1e-7)
        return module_of(squares).sqrt(squares, out=squares)

    return measure


def _cosine_from(rows: Matrix) -> DistancesTo:
    xp = module_of(rows)

    def directions(given: Matrix) -> Array:
        given = given.astype(np.float64)
        return given / xp.maximum(xp.sqrt(squared_norms(given)), _TINY)[:, None]

    left = directions(rows)

    def measure(others: Matrix) -> Array:
        distances = left @ directions(others).T
        return xp.maximum(xp.subtract(1, distances, out=distances), 0, out=distances)

    return measure
