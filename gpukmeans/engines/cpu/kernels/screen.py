"""Screening a block of rows against the centres' codes.

Both screens give each row's best position in `winners`, and list the rows whose second best is
too close to call.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cpu.kernels.centers import Panels, largest_of
from gpukmeans.engines.cpu.kernels.codes import (
    FAR,
    ceiling_of,
    floor_of,
    lower_bound,
    min_lead,
    upper_bound,
)
from gpukmeans.engines.cpu.kernels.lines import multiply_lines
from gpukmeans.engines.cpu.kernels.memory import LIST, MAX_ROWS
from gpukmeans.engines.cpu.kernels.tiles import (
    PANEL,
    TILE_LANES,
    TILE_ROWS,
    add_products,
    append_rows,
    as_runs,
    best_two_across_runs,
    best_two_in_each_four,
    best_two_in_each_run,
    first_bits,
    in_every_run,
    per_run,
    pick,
    run_totals,
)
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, gather, load, local, prefetch, store
from gpukmeans.engines.jit.simd import (
    bits,
    convert,
    full,
    lane_numbers,
    maximum,
    minimum,
    subtract_to_zero,
    where,
)

_ROWS_AHEAD = 256
_WORDS_PER_FETCH = 32
_WORST = 2**31 - 1
_RESTING = 65535
"""The home group of a row that its bounds have settled."""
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


@routine
def screen_in_lanes(
    block: Block, panels: Panels, rounding: float, winners: Ptr, undecided: Ptr
) -> int:
    """Narrow rows, 16 to a vector, against every centre: with few centres, bounds cost more."""
    n_clusters, n_words = panels.labels.shape[0], block.n_words
    index_mask = (1 << panels.group_bits) - 1
    center_slacks = at(panels.slacks, 0)
    is_any_moved = False
    for position in range(n_clusters):
        is_any_moved |= center_slacks[position] > FAR
    n_undecided = 0
    for row in range(0, block.n_rows, PANEL):
        ahead = row + _ROWS_AHEAD
        for word in range(0, PANEL * n_words, 16):
            prefetch(block.words, ahead * n_words + word)
        prefetch(block.half_norms, ahead)
        prefetch(block.slacks, ahead)
        prefetch(block.positions, ahead)
        firsts, seconds = full(64, _WORST, np.int32), full(64, _WORST, np.int32)
        for position in range(0, n_clusters, 4):
            scores = add_products(
                per_run(at(panels.half_norms, position), 1, 4),
                at(panels.words, (position & -PANEL) * n_words + (position & (PANEL - 1))),
                (0, 1, 2, 3),
                PANEL,
                at(block.words, row * n_words),
                n_words,
            )
            scores = (scores & ~index_mask) | per_run(at(_INDICES, position), 1, 4)
            seconds = minimum(seconds, maximum(firsts, scores))
            firsts = minimum(firsts, scores)
        first, second = best_two_across_runs(firsts, seconds)
        best = first & index_mask
        store(winners, row, best)
        half_norms = load(block.half_norms, row, PANEL)
        slacks = gather(center_slacks, best) if is_any_moved else full(PANEL, rounding, np.float32)
        limits = upper_bound(first + half_norms, index_mask, load(block.slacks, row, PANEL), slacks)
        is_close = lower_bound(second + half_norms, index_mask, rounding) <= limits
        mask = bits(is_close) & first_bits(block.n_rows - row)
        if mask:
            n_undecided = append_rows(undecided, n_undecided, mask, row, PANEL)
    return n_undecided


@routine
def loosen_bounds(block: Block, panels: Panels, is_fresh: bool, homes: Ptr, active: Ptr) -> int:
    """Move the bounds by the centres' drift, and list the rows that they no longer settle.

    `homes` gets the group of each such row's centre, where its search starts.
    """
    lowest = local(np.uint16, MAX_ROWS)
    for row in range(0, block.n_rows, 32):
        store(lowest, row, full(32, FAR, np.uint16))
    for group in range(panels.group_drifts.shape[0]):
        drift = FAR if is_fresh else at(panels.group_drifts, 0)[group]
        bounds = at(block.lower_bounds, group * block.size)
        for row in range(0, block.n_rows, 32):
            loosened = subtract_to_zero(load(bounds, row, 32), drift)
            store(bounds, row, loosened)
            prefetch(bounds, row + 2 * block.size)
            store(lowest, row, minimum(load(lowest, row, 32), loosened))
    n_active = 0
    for row in range(0, (block.n_rows + 31) & -32, PANEL):  # lists are made 32 rows at a time
        positions = load(block.positions, row, PANEL)
        grown = convert(load(block.upper_bounds, row, PANEL), np.int32)
        upper = convert(minimum(grown + gather(at(panels.drifts, 0), positions), FAR), np.uint16)
        is_present = lane_numbers(PANEL, np.int32) < block.n_rows - row
        is_active = (load(lowest, row, PANEL) <= upper) & is_present
        store(block.upper_bounds, row, where(is_active, full(PANEL, FAR, np.uint16), upper))
        groups = convert(positions >> panels.group_bits, np.uint16)
        store(homes, row, where(is_active, groups, _RESTING))
        n_active = append_rows(active, n_active, bits(is_active), row, PANEL)
    return n_active


@routine
def _score_group(
    block: Block,
    panels: Panels,
    group: int,
    listed: Ptr,
    count: int,
    is_cold: bool,
    firsts: Ptr,
    seconds: Ptr,
) -> None:
    """The two best scores of each listed row in one group, with their indices in the group."""
    index_mask = (1 << panels.group_bits) - 1
    begin = group << panels.group_bits
    end = minimum(begin + index_mask + 1, panels.labels.shape[0])
    for tile in range(0, count, TILE_ROWS):
        starts = pick(block.starts, at(listed, tile), TILE_ROWS)
        half_norms = pick(block.half_norms, at(listed, tile), TILE_ROWS)
        first, second = full(TILE_LANES, _WORST, np.int32), full(TILE_LANES, _WORST, np.int32)
        for position in range(begin, end, PANEL):
            center_norms = load(at(panels.half_norms, 0), position, PANEL)
            products = full(TILE_LANES, 0, np.int32)
            # Rows that aren't in the cache yet are fetched a tile ahead, a few lines at a time.
            word = 0
            while is_cold and position == begin:
                words = at(block.words, word * block.step)
                for line in range(
                    0, minimum(block.n_words - word, _WORDS_PER_FETCH) * block.step, 16
                ):
                    for start in pick(block.starts, at(listed, tile + TILE_ROWS), TILE_ROWS):
                        prefetch(words, start + line)
                if block.n_words - word <= _WORDS_PER_FETCH:
                    break
                panel = at(panels.words, position * block.n_words + word * PANEL)
                products = add_products(
                    products, words, starts, block.step, panel, _WORDS_PER_FETCH
                )
                word += _WORDS_PER_FETCH
            words = at(block.words, word * block.step)
            panel = at(panels.words, position * block.n_words + word * PANEL)
            products = add_products(
                products, words, starts, block.step, panel, block.n_words - word
            )
            shifts = in_every_run(load(at(panels.shifts, 0), position, PANEL), TILE_ROWS)
            scores = (
                (products >> shifts) + in_every_run(center_norms, TILE_ROWS) + as_runs(half_norms)
            )
            indices = lane_numbers(PANEL, np.int32) + (position - begin)
            scores = (scores & ~index_mask) | in_every_run(indices, TILE_ROWS)
            second = minimum(second, maximum(first, scores))
            first = minimum(first, scores)
        best, next_best = best_two_in_each_run(first, second)
        store(firsts, tile, best)
        store(seconds, tile, next_best)


@routine
def _score_lines(
    block: Block, panels: Panels, listed: Ptr, count: int, firsts: Ptr, seconds: Ptr
) -> None:
    """`_score_group` for a sole group that has lines: 16 rows against 4 centres at a time."""
    index_mask = (1 << panels.group_bits) - 1
    n_lines, length = panels.lines.shape
    parts, half_norms = local(np.int32, 256), local(np.int32, 64)
    for tile in range(0, count, PANEL):
        first, second = full(64, _WORST, np.int32), full(64, _WORST, np.int32)
        for position in range(0, n_lines, 4):
            lines = at(panels.lines, position * length)
            for index in range(minimum(count - tile, PANEL)):
                row, later = listed[tile + index], listed[minimum(tile + index + 6, count - 1)]
                words, coming = (
                    at(block.words, block.starts[row]),
                    at(block.words, block.starts[later]),
                )
                store(parts, PANEL * index, multiply_lines(words, coming, lines, length))
                store(half_norms, 4 * index, full(4, block.half_norms[row], np.int32))
            shifts = in_every_run(load(at(panels.shifts, 0), position, 4), PANEL)
            center_norms = in_every_run(load(at(panels.half_norms, 0), position, 4), PANEL)
            products = run_totals(load(parts, 0, 256), 64)
            scores = (products >> shifts) + (center_norms + load(half_norms, 0, 64))
            scores = (scores & ~index_mask) | in_every_run(
                lane_numbers(4, np.int32) + position, PANEL
            )
            second = minimum(second, maximum(first, scores))
            first = minimum(first, scores)
        best, next_best = best_two_in_each_four(first, second)
        store(firsts, tile, best)
        store(seconds, tile, next_best)


@inlined
def _list_rows(block: Block, homes: Ptr, group: int, is_home: bool, listed: Ptr) -> int:
    """The rows whose home is this group, or the others that its bound doesn't rule out."""
    count = 0
    for row in range(0, block.n_rows, 32):
        groups = load(homes, row, 32)
        if is_home:
            mask = bits(groups == group)
        else:
            bounds = load(block.lower_bounds, group * block.size + row, 32)
            is_open = bounds <= load(block.upper_bounds, row, 32)
            mask = bits(is_open & (groups != group) & (groups != _RESTING))
        count = append_rows(listed, count, mask, row, 32)
    return count


@routine
def screen_by_groups(
    block: Block,
    panels: Panels,
    rounding: float,
    homes: Ptr,
    active: Ptr,
    n_active: int,
    winners: Ptr,
    undecided: Ptr,
) -> int:
    """Active rows against their home groups, then against the groups that could still win.

    A row's lower bound for a group leaves out the row's own centre.
    """
    index_mask = (1 << panels.group_bits) - 1
    n_groups, center_slacks = panels.group_drifts.shape[0], at(panels.slacks, 0)
    # For each row: its best score, the next in that score's group, and the best in other groups.
    bests, mates, rivals = (
        local(np.int32, MAX_ROWS),
        local(np.int32, MAX_ROWS),
        local(np.int32, MAX_ROWS),
    )
    listed, bounds = local(np.uint16, LIST), local(np.uint16, LIST)
    ceilings = local(np.uint16, LIST)
    firsts, seconds = local(np.int32, LIST), local(np.int32, LIST)
    for row in range(0, block.n_rows, PANEL):
        store(winners, row, load(block.positions, row, PANEL))
        store(rivals, row, full(PANEL, _WORST, np.int32))
        prefetch(block.slacks, row)
    for visit in range(2 * n_groups):
        is_home = visit < n_groups
        group = visit if is_home else visit - n_groups
        count = _list_rows(block, homes, group, is_home, listed)
        if count == 0:
            continue
        store(listed, count, full(16, listed[count - 1], np.uint16))
        if panels.lines.shape[0]:
            _score_lines(block, panels, listed, count, firsts, seconds)
        else:
            _score_group(block, panels, group, listed, count, is_home, firsts, seconds)
        for index in range(0, count, PANEL):
            lower = lower_bound(load(firsts, index, PANEL), index_mask, rounding)
            store(bounds, index, floor_of(lower))
        group_bounds = at(block.lower_bounds, group * block.size)
        begin = group << panels.group_bits
        if is_home:  # each row's first scores, which need no comparing
            for index in range(0, count, PANEL):
                scores = load(firsts, index, PANEL)
                positions = minimum((scores & index_mask) + begin, panels.labels.shape[0] - 1)
                slacks = gather(block.slacks, load(listed, index, PANEL))
                uppers = upper_bound(scores, index_mask, slacks, gather(center_slacks, positions))
                store(ceilings, index, ceiling_of(uppers))
            for index in range(count):
                row = listed[index]
                group_bounds[row] = bounds[index]
                bests[row], mates[row] = firsts[index], seconds[index]
                winners[row] = begin + (firsts[index] & index_mask)
                block.upper_bounds[row] = ceilings[index]
            continue
        for index in range(count):
            row = listed[index]
            group_bounds[row] = bounds[index]
            if bounds[index] > block.upper_bounds[row]:
                continue
            score = firsts[index]
            if score < bests[row]:
                position = begin + (score & index_mask)
                rivals[row], bests[row], mates[row] = bests[row], score, seconds[index]
                winners[row] = position
                upper = upper_bound(score, index_mask, block.slacks[row], center_slacks[position])
                block.upper_bounds[row] = ceiling_of(upper)
            else:
                rivals[row] = minimum(rivals[row], score)
    radius, n_undecided = largest_of(panels.group_radii), 0
    for row in range(0, block.n_rows, PANEL):
        mate = load(mates, row, PANEL)
        store(bounds, row, floor_of(lower_bound(mate, index_mask, rounding)))
        second = minimum(mate, load(rivals, row, PANEL))
        upper = convert(load(block.upper_bounds, row, PANEL), np.float32)
        needed = min_lead(upper, index_mask, load(block.slacks, row, PANEL), rounding, radius)
        is_close = convert(second - load(bests, row, PANEL), np.float32) <= needed
        is_close = is_close & (lower_bound(second, index_mask, rounding) <= upper)
        mask = bits(is_close) & bits(load(homes, row, PANEL) != _RESTING)
        n_undecided = append_rows(undecided, n_undecided, mask, row, PANEL)
    for index in range(n_active):
        row = active[index]
        block.lower_bounds[(winners[row] >> panels.group_bits) * block.size + row] = bounds[row]
    return n_undecided
