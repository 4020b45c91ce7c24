"""Each row's few nearest centres: bound all distances from below, and measure the lowest.

If codes are s apart and their roundings add up to r, the squared distance is at least
(s − r)² ≥ (1 − η) s² − r² / η, for any η. That takes no root, so a price can be added to it. A
*bound* here is half of its first term and the price, in the codes' unit, less the row's own norm.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.types import Array, Floats
from gpukmeans.engines.cpu.kernels import layout, measure, tiles
from gpukmeans.engines.cpu.kernels.centers import Panels, largest_of
from gpukmeans.engines.cpu.kernels.codes import Codes, encode_rows
from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, Layout
from gpukmeans.engines.cpu.kernels.tiles import LONGEST_RUN, PANEL, TILE_ROWS
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import empty, round_up
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, row_at, store
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

MAX_NEIGHBORS = 32
"""The lanes in which a row's bounds are scanned. Each offers its lowest."""
_STRIP = 32
"""Rows that meet a panel while it is in the first-level cache."""
_LANES = TILE_ROWS * LONGEST_RUN
_ETA = 2.0**-11
_BLUR, _SCORE_BLUR = 2.0**-20, 512
"""They cover float32's rounding: of a price or a limit, relatively, and of what an int32 adds."""
_HIGHEST = 1e38


class Search(NamedTuple):
    squares: Array
    """float64, (n_rows, m): the result, with `indices`."""
    indices: Array
    prices: Floats
    coded_prices: Array
    """float32, padded with infinity: their part of each bound."""
    bounds: Array
    """float32, (n_workers, _STRIP, n_padded)."""
    listed: Array
    """int32, (n_workers, n_padded + 8): the centres to measure."""


def allocate_search(n_rows: int, m: int, prices: Floats, scale: float, n_workers: int) -> Search:
    n_padded = round_up(len(prices), MAX_NEIGHBORS)
    coded, bounds = np.full(n_padded, np.inf), empty((n_workers, _STRIP, n_padded), np.float32)
    with np.errstate(over="ignore"):
        coded[: len(prices)] = np.minimum((prices - _BLUR * abs(prices)) * (scale**2 / 2), _HIGHEST)
        coded = coded.astype(np.float32)
    result = np.empty((n_rows, m)), np.empty((n_rows, m), np.int32)
    return Search(*result, prices, coded, bounds, np.zeros((n_workers, n_padded + 8), np.int32))


@routine
def _find_bounds(
    codes: Codes, stored: int, first: int, panels: Panels, search: Search, bounds: Ptr
) -> None:
    """Of the strip of a block that starts at the row `first`."""
    words, n_padded = row_at(codes.words, stored), search.coded_prices.shape[0]
    for position in range(0, n_padded, LONGEST_RUN):
        panel = row_at(panels.words, position // PANEL)
        norms = simd.tile(load(panels.half_norms, position, LONGEST_RUN), TILE_ROWS)
        prices = simd.tile(load(search.coded_prices, position, LONGEST_RUN), TILE_ROWS)
        for tile in range(0, _STRIP, TILE_ROWS):
            starts = tiles.pick(at(codes.starts, 0), at(IN_ORDER, first + tile))
            scores = tiles.add_products(norms, words, starts, codes.step, panel, codes.n_words)
            factors = simd.full(_LANES, 1 - _ETA, np.float32)
            found = simd.multiply_add(simd.convert(scores, np.float32), factors, prices)
            tiles.store_runs(at(bounds, tile * n_padded + position), n_padded, found)


@inlined
def _limit_that_admits(m: int, bounds: Ptr, n_padded: int) -> np.float32:
    """At least `m` bounds, and seldom many more: the m-th of the lanes' lowest."""
    lowest, lanes = load(bounds, 0, MAX_NEIGHBORS), local(np.float32, MAX_NEIGHBORS)
    for position in range(MAX_NEIGHBORS, n_padded, MAX_NEIGHBORS):
        lowest = simd.minimum(lowest, load(bounds, position, MAX_NEIGHBORS))
    store(lanes, 0, lowest)
    limit = np.float32(np.inf)
    for lane in range(MAX_NEIGHBORS):
        is_enough = simd.count_bits(simd.bits(lowest <= lanes[lane])) >= m
        limit = simd.minimum(limit, lanes[lane] if is_enough else np.float32(np.inf))
    return limit


@inlined
def _list_up_to(limit: np.float32, bounds: Ptr, n_padded: int, listed: Ptr) -> int:
    """Strike the centres with such bounds off, and count them."""
    count = 0
    for first in range(0, n_padded, MAX_NEIGHBORS):
        mask = simd.bits(load(bounds, first, MAX_NEIGHBORS) <= limit)
        while mask:
            listed[count] = first + simd.lowest_bit(mask)
            bounds[listed[count]] = np.inf
            mask, count = mask & (mask - 1), count + 1
    return count


@routine
def _find_nearest(
    row: int, point: Ptr, panels: Panels, search: Search, bounds: Ptr, listed: Ptr, limits: tuple
) -> None:
    """Measure the likeliest centres, and then any whose bound the m-th of those doesn't beat."""
    n_features, unit, allowance = limits
    m, n_padded, pitch = search.squares.shape[1], search.bounds.shape[2], panels.points.shape[1]
    squares, indices = row_at(search.squares, row), row_at(search.indices, row)
    keys, measured = local(np.float64, MAX_NEIGHBORS), local(np.float64, 8)
    limit, n_kept, points = _limit_that_admits(m, bounds, n_padded), 0, at(panels.points, 0)
    for _ in range(2):
        for index in range(_list_up_to(limit, bounds, n_padded, listed)):
            if index % 8 == 0:
                eight = measure.exact_squares(point, points, at(listed, index), pitch, n_features)
                store(measured, 0, eight)
            center, square, place = listed[index], measured[index % 8], n_kept
            key, n_kept = square + at(search.prices, 0)[center], simd.minimum(n_kept + 1, m)
            while place and (key, center) < (keys[place - 1], indices[place - 1]):
                if place < m:
                    keys[place], squares[place] = keys[place - 1], squares[place - 1]
                    indices[place] = indices[place - 1]
                place -= 1
            if place < m:
                keys[place], squares[place], indices[place] = key, square, center
        last = (keys[m - 1] + _BLUR * abs(keys[m - 1])) * unit + allowance
        limit = np.float32(simd.minimum(last, 2 * _HIGHEST))


@kernel
def find_neighbors(
    queue: Queue, rows: Layout, codes: Codes, panels: Panels, search: Search
) -> None:
    """The values must have been checked, positions must be labels, and the panels padded like the
    prices."""
    values, quantizer = own_buffer(queue), codes.quantizer
    bounds, listed = row_at(search.bounds, queue.worker), row_at(search.listed, queue.worker)
    center_rounding, everyone = largest_of(panels.group_roundings), at(IN_ORDER, 0)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        stored = block if codes.is_kept else queue.worker
        if not codes.is_ready:
            encode_rows(rows, block, everyone, n_rows, codes, stored, values)
        for first in range(0, n_rows, rows.batch):
            for index in range(layout.read_rows(rows, start, everyone, first, n_rows, values)):
                row, point = first + index, at(values, index * rows.pitch)
                if row % _STRIP == 0:
                    _find_bounds(codes, stored, row, panels, search, bounds)
                rounding = simd.minimum(quantizer.worst_rounding, row_at(codes.slacks, stored)[row])
                allowance = (rounding + center_rounding) ** 2 / (2 * _ETA) + _SCORE_BLUR
                allowance -= (1 - _ETA) * row_at(codes.half_norms, stored)[row]
                limits = rows.n_columns, quantizer.scale**2 / 2, allowance
                own = at(bounds, row % _STRIP * search.bounds.shape[2])
                _find_nearest(start + row, point, panels, search, own, listed, limits)
