"""Scoring a block's rows against the centres' codes, in one of three tiles."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cpu.kernels import bounds, dot_tile, tiles
from gpukmeans.engines.cpu.kernels.bounds import WORST_SCORE
from gpukmeans.engines.cpu.kernels.centers import Panels
from gpukmeans.engines.cpu.kernels.tiles import PANEL, TILE_LANES, TILE_ROWS
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, gather, load, local, prefetch, row_at, store
from gpukmeans.engines.jit.simd import Vec

_ROWS_AHEAD = 256
_WORDS_PER_FETCH = 32
_INDICES = np.arange(1024, dtype=np.int32)
"""More than the centres that are ever screened in lanes."""


class Block(NamedTuple):
    """Pointers to one block's codes and state. See `Codes` and `assign.State`."""

    n_rows: int
    size: int
    """The rows of a whole block."""
    words: Ptr
    half_norms: Ptr
    slacks: Ptr
    starts: Ptr
    step: int
    n_words: int
    positions: Ptr
    upper_bounds: Ptr
    lower_bounds: Ptr


@inlined
def _best_two(firsts: Vec, seconds: Vec, scores: Vec, indices: Vec, mask: int) -> tuple[Vec, Vec]:
    """Each lane's two best scores so far, with the centres' indices in their low bits."""
    scores = (scores & ~mask) | indices
    return simd.minimum(firsts, scores), simd.minimum(seconds, simd.maximum(firsts, scores))


@routine
def screen_in_lanes(
    block: Block, panels: Panels, rounding: float, winners: Ptr, undecided: Ptr
) -> int:
    """Narrow rows, 16 to a vector, against every centre: with few centres, bounds cost more.

    It gives each row's best position, and lists and counts the rows that are too close to call.
    """
    n_clusters, n_words = panels.labels.shape[0], block.n_words
    index_mask, is_any_moved, n_undecided = (1 << panels.group_bits) - 1, False, 0
    for position in range(n_clusters):
        is_any_moved |= at(panels.slacks, 0)[position] > bounds.FAR
    for row in range(0, block.n_rows, PANEL):
        points, ahead = at(block.words, row * n_words), row + _ROWS_AHEAD
        for word in range(0, PANEL * n_words, 16):
            prefetch(block.words, ahead * n_words + word)
        prefetch(block.half_norms, ahead)
        prefetch(block.slacks, ahead)
        prefetch(block.positions, ahead)
        firsts = seconds = simd.full(64, WORST_SCORE, np.int32)
        for position in range(0, n_clusters, 4):
            scores = tiles.per_run(at(panels.half_norms, position), 1, 4)
            centers = at(panels.words, (position & -PANEL) * n_words + (position & (PANEL - 1)))
            scores = tiles.add_products(scores, centers, (0, 1, 2, 3), PANEL, points, n_words)
            indices = tiles.per_run(at(_INDICES, position), 1, 4)
            firsts, seconds = _best_two(firsts, seconds, scores, indices, index_mask)
        first, second = tiles.best_two_across_runs(firsts, seconds)
        store(winners, row, first & index_mask)
        half_norms, slacks = load(block.half_norms, row, PANEL), simd.full(16, rounding, np.float32)
        if is_any_moved:
            slacks = gather(panels.slacks, first & index_mask)
        upper = bounds.upper(first + half_norms, index_mask, load(block.slacks, row, PANEL), slacks)
        is_close = bounds.lower(second + half_norms, index_mask, rounding) <= upper
        mask = simd.bits(is_close) & tiles.first_bits(block.n_rows - row)
        if mask:
            n_undecided = tiles.append_rows(undecided, n_undecided, mask, row, PANEL)
    return n_undecided


@routine
def score_by_panels(
    block: Block, panels: Panels, group: int, listed: Ptr, count: int, is_cold: bool, found: Ptr
) -> None:
    """Listed rows against one group. `found` gets their best scores, and then, a block's size on,
    their second best. If `is_cold`, the rows aren't in the cache yet."""
    index_mask, begin = (1 << panels.group_bits) - 1, group << panels.group_bits
    end = simd.minimum(begin + index_mask + 1, panels.labels.shape[0])
    for tile in range(0, count, TILE_ROWS):
        starts = tiles.pick(block.starts, at(listed, tile))
        half_norms = tiles.pick(block.half_norms, at(listed, tile))
        firsts = seconds = simd.full(TILE_LANES, WORST_SCORE, np.int32)
        for position in range(begin, end, PANEL):
            products, word = simd.full(TILE_LANES, 0, np.int32), 0
            while word < block.n_words:
                words, n_words = at(block.words, word * block.step), block.n_words - word
                if is_cold and position == begin:  # fetch the next tile, a few lines at a time
                    n_words = simd.minimum(n_words, _WORDS_PER_FETCH)
                    for line in range(0, n_words * block.step, 16):
                        for start in tiles.pick(block.starts, at(listed, tile + TILE_ROWS)):
                            prefetch(words, start + line)
                panel = at(panels.words, position * block.n_words + word * PANEL)
                products = tiles.add_products(products, words, starts, block.step, panel, n_words)
                word += n_words
            shifts = simd.tile(load(panels.shifts, position, PANEL), TILE_ROWS)
            center_norms = simd.tile(load(panels.half_norms, position, PANEL), TILE_ROWS)
            scores = (products >> shifts) + center_norms + tiles.as_runs(half_norms)
            indices = simd.tile(simd.lane_numbers(PANEL, np.int32) + (position - begin), TILE_ROWS)
            firsts, seconds = _best_two(firsts, seconds, scores, indices, index_mask)
        first, second = tiles.best_two_of_each_run(firsts, seconds, TILE_ROWS)
        store(found, tile, first)
        store(found, block.size + tile, second)


@routine
def score_by_dots(block: Block, panels: Panels, listed: Ptr, count: int, found: Ptr) -> None:
    """`score_by_panels` for a sole group, in the dot-product tile: 16 rows by 4 centres."""
    index_mask, (n_centers, length) = (1 << panels.group_bits) - 1, panels.dot_words.shape
    parts, half_norms = local(np.int32, 256), local(np.int32, 64)
    for tile in range(0, count, PANEL):
        firsts = seconds = simd.full(64, WORST_SCORE, np.int32)
        for position in range(0, n_centers, 4):
            centers = row_at(panels.dot_words, position)
            for index in range(simd.minimum(count - tile, PANEL)):
                row, later = listed[tile + index], listed[simd.minimum(tile + index + 6, count - 1)]
                words = at(block.words, block.starts[row])
                coming = at(block.words, block.starts[later])
                store(parts, PANEL * index, dot_tile.multiply(words, coming, centers, length))
                store(half_norms, 4 * index, simd.full(4, block.half_norms[row], np.int32))
            shifts = simd.tile(load(panels.shifts, position, 4), PANEL)
            norms = simd.tile(load(panels.half_norms, position, 4), PANEL) + load(half_norms, 0, 64)
            scores = (simd.run_totals(load(parts, 0, 256), 64) >> shifts) + norms
            indices = simd.tile(simd.lane_numbers(4, np.int32) + position, PANEL)
            firsts, seconds = _best_two(firsts, seconds, scores, indices, index_mask)
        first, second = tiles.best_two_of_each_run(firsts, seconds, PANEL)
        store(found, tile, first)
        store(found, block.size + tile, second)
