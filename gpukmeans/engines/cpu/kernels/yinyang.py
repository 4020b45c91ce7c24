"""Screening with Yinyang bounds (Ding et al., 2015).

Each row has an upper bound on the distance to its centre and, for each group of centres, a lower
bound on the distance to the others. A row's *home* is the group of its centre.
"""

import numpy as np

from gpukmeans.engines.cpu.kernels import bounds, screen, tiles
from gpukmeans.engines.cpu.kernels.bounds import FAR, WORST_SCORE
from gpukmeans.engines.cpu.kernels.centers import Panels, largest_of
from gpukmeans.engines.cpu.kernels.layout import LIST, MAX_ROWS
from gpukmeans.engines.cpu.kernels.screen import Block
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, gather, load, local, prefetch, store

_RESTING = 65535
"""Stands for the home of a row whose bounds show that it stays."""
_TWO_BLOCKS = 2 * MAX_ROWS


@routine
def loosen_bounds(block: Block, panels: Panels, is_first: bool, homes: Ptr, active: Ptr) -> int:
    """Move the bounds by the centres' drift, and list and count the rows that may now change."""
    lowest = local(np.uint16, MAX_ROWS)
    for row in range(0, block.n_rows, 32):
        store(lowest, row, simd.full(32, FAR, np.uint16))
    for group in range(panels.group_drifts.shape[0]):
        drift = FAR if is_first else at(panels.group_drifts, 0)[group]
        lower = at(block.lower_bounds, group * block.size)
        for row in range(0, block.n_rows, 32):
            loosened = simd.subtract_to_zero(load(lower, row, 32), drift)
            store(lower, row, loosened)
            prefetch(lower, row + 2 * block.size)
            store(lowest, row, simd.minimum(load(lowest, row, 32), loosened))
    n_active, far = 0, simd.full(PANEL, FAR, np.uint16)
    for row in range(0, (block.n_rows + 31) & -32, PANEL):  # lists are made 32 rows at a time
        positions = load(block.positions, row, PANEL)
        grown = simd.convert(load(block.upper_bounds, row, PANEL), np.int32)
        upper = simd.convert(simd.minimum(grown + gather(panels.drifts, positions), FAR), np.uint16)
        is_present = simd.lane_numbers(PANEL, np.int32) < block.n_rows - row
        is_active = (load(lowest, row, PANEL) <= upper) & is_present
        store(block.upper_bounds, row, simd.where(is_active, far, upper))
        groups = simd.convert(positions >> panels.group_bits, np.uint16)
        store(homes, row, simd.where(is_active, groups, _RESTING))
        n_active = tiles.append_rows(active, n_active, simd.bits(is_active), row, PANEL)
    return n_active


@inlined
def _list_rows(block: Block, homes: Ptr, group: int, is_home: bool, listed: Ptr) -> int:
    """The rows whose home is this group, or the others that its bound doesn't rule out."""
    count = 0
    for row in range(0, block.n_rows, 32):
        groups = load(homes, row, 32)
        if is_home:
            mask = simd.bits(groups == group)
        else:
            lower = load(block.lower_bounds, group * block.size + row, 32)
            is_open = lower <= load(block.upper_bounds, row, 32)
            mask = simd.bits(is_open & (groups != group) & (groups != _RESTING))
        count = tiles.append_rows(listed, count, mask, row, 32)
    return count


@routine
def screen_by_groups(
    block: Block, panels: Panels, homes: Ptr, active: Ptr, n_active: int, winners: Ptr, listed: Ptr
) -> int:
    """Active rows against their homes, then against the groups that could still win.

    It gives each row's best position, and lists and counts the rows that are too close to call.
    """
    index_mask, n_groups = (1 << panels.group_bits) - 1, panels.group_drifts.shape[0]
    rounding, radius = largest_of(panels.group_roundings), largest_of(panels.group_radii)
    # For each row: its best score, the next in that score's group, and the best in other groups.
    bests, mates = local(np.int32, MAX_ROWS), local(np.int32, MAX_ROWS)
    rivals = local(np.int32, MAX_ROWS)
    found, lower = local(np.int32, _TWO_BLOCKS), local(np.uint16, LIST)
    for row in range(0, block.n_rows, PANEL):
        store(winners, row, load(block.positions, row, PANEL))
        store(bests, row, simd.full(PANEL, WORST_SCORE, np.int32))
        prefetch(block.slacks, row)

    for visit in range(2 * n_groups):
        is_home = visit < n_groups
        group = visit if is_home else visit - n_groups
        count = _list_rows(block, homes, group, is_home, listed)
        if count == 0:
            continue
        store(listed, count, simd.full(16, listed[count - 1], np.uint16))
        if panels.dot_words.shape[0]:
            screen.score_by_dots(block, panels, listed, count, found)
        else:
            screen.score_by_panels(block, panels, group, listed, count, is_home, found)
        for index in range(0, count, PANEL):
            scores = load(found, index, PANEL)
            store(lower, index, bounds.floor(bounds.lower(scores, index_mask, rounding)))
        for index in range(count):
            row, score = listed[index], found[index]
            block.lower_bounds[group * block.size + row] = lower[index]
            if lower[index] > block.upper_bounds[row]:
                continue
            if score < bests[row]:
                rivals[row], bests[row], mates[row] = bests[row], score, found[block.size + index]
                winners[row] = position = (group << panels.group_bits) + (score & index_mask)
                slack = at(panels.slacks, 0)[position]
                limit = bounds.upper(score, index_mask, block.slacks[row], slack)
                block.upper_bounds[row] = bounds.ceiling(limit)
            else:
                rivals[row] = simd.minimum(rivals[row], score)

    n_undecided = 0
    for row in range(0, block.n_rows, PANEL):
        mate, slacks = load(mates, row, PANEL), load(block.slacks, row, PANEL)
        store(lower, row, bounds.floor(bounds.lower(mate, index_mask, rounding)))
        second = simd.minimum(mate, load(rivals, row, PANEL))
        upper = simd.convert(load(block.upper_bounds, row, PANEL), np.float32)
        margin = simd.convert(second - load(bests, row, PANEL), np.float32)
        is_close = margin <= bounds.min_margin(upper, index_mask, slacks, rounding, radius)
        is_close = is_close & (bounds.lower(second, index_mask, rounding) <= upper)
        mask = simd.bits(is_close) & simd.bits(load(homes, row, PANEL) != _RESTING)
        n_undecided = tiles.append_rows(listed, n_undecided, mask, row, PANEL)
    for index in range(n_active):  # the new home's bound leaves the winner out
        row = active[index]
        block.lower_bounds[(winners[row] >> panels.group_bits) * block.size + row] = lower[row]
    return n_undecided
