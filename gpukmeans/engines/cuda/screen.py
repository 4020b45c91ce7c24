"""The first tier for wide rows: each group's best two scores, and the labels that they prove.

A *key* is a score's bits, as an integer, with the centre's place in its tile for the lowest ones.
Keys order as scores do, but among negative scores, which all prove the same.
"""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.bounds import CHUNK, Bounds, lower_cells
from gpukmeans.engines.cuda.lists import HALTED, N_DOUBTFUL, REST, append, span
from gpukmeans.engines.cuda.rounding import (
    Rounded,
    Table,
    load_factors,
    load_halves,
    load_margins,
    lower_bound,
    score_tile,
    upper_bound,
)
from gpukmeans.engines.cuda.tiles import MOST_GROUPS

NO_KEY = tl.constexpr(0x7F800000)
"""The bits of infinity."""

MERGED_ROWS = tl.constexpr(512)
_MOST_GROUPS = tl.constexpr(MOST_GROUPS)


@triton.jit
def _best_two(scores: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    keys = (scores.to(tl.int32, bitcast=True) & -WIDTH) | tl.arange(0, WIDTH)[None, :]
    best = tl.min(keys, 1)
    # Counted without sign from just above the best key, that key itself comes last.
    gaps = (keys + (~best)[:, None]).to(tl.uint32, bitcast=True)
    return best, tl.min(gaps, 1).to(tl.int32, bitcast=True) + best + 1


@triton.jit
def screen_groups(
    rounded: Rounded,
    table: Table,
    bounds: Bounds,
    bests: tl.tensor,  # (n_groups, n_rows)
    status: tl.tensor,
    n_parts: tl.tensor,  # programs that share a list
    tile_mask: tl.tensor,  # the second key's low bits, which give the best key's tile in its group
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_RESIDENT: tl.constexpr,
) -> None:
    """Score the active rows of one chunk against one group."""
    if tl.load(status + HALTED) != 0:
        return
    n_rows = rounded.rows.n_rows
    place, part = tl.program_id(0) // n_parts, tl.program_id(0) % n_parts
    first_row, group = place // bounds.n_groups * CHUNK, place % bounds.n_groups
    first_slot = group * bounds.group_size
    is_listed = tl.load(status + REST) == 0
    length = tl.minimum(n_rows - first_row, CHUNK)
    if is_listed:
        length = tl.load(bounds.lengths + place)
    if part * ROWS >= length:
        return
    entries = bounds.lists + place.to(tl.int64) * CHUNK
    if IS_RESIDENT:
        factors = load_factors(table, first_slot + tl.arange(0, WIDTH), tl.arange(0, DEPTH))
        center_norms = tl.load(table.norms + first_slot + tl.arange(0, WIDTH))
    for start in range(part * ROWS, length, n_parts * ROWS):
        places, is_row = span(start, length, ROWS)
        listed = tl.load(entries + places, mask=is_listed, other=0).to(tl.int32)
        indices = first_row + tl.where(is_listed, listed, places)
        if IS_RESIDENT:
            products = tl.dot(load_halves(rounded, indices, tl.arange(0, DEPTH)), factors)
            row_norms = tl.load(rounded.norms + indices)
            best, second = _best_two(products + center_norms[None, :] + row_norms[:, None], WIDTH)
        else:
            best = tl.full((ROWS,), NO_KEY, tl.int32)
            second = tl.full((ROWS,), NO_KEY, tl.int32)
            best_tile = tl.zeros((ROWS,), tl.int32)
            n_slots = tl.minimum(bounds.group_size, table.n_clusters - first_slot)
            for tile in range(tl.cdiv(n_slots, WIDTH)):
                slots = first_slot + tile * WIDTH + tl.arange(0, WIDTH)
                key, next_key = _best_two(score_tile(rounded, table, indices, slots, DEPTH), WIDTH)
                second = tl.minimum(tl.minimum(second, next_key), tl.maximum(best, key))
                best_tile = tl.where(key < best, tile, best_tile)
                best = tl.minimum(best, key)
            second = (second & ~tile_mask) | best_tile
        tl.store(bests + (n_rows.to(tl.int64) * group + indices), best, mask=is_row)
        seconds = lower_cells(bounds, n_rows, group, indices)
        tl.store(seconds, second.to(tl.float32, bitcast=True), mask=is_row)


@triton.jit
def merge_groups(
    rounded: Rounded,
    table: Table,
    bounds: Bounds,
    bests: tl.tensor,
    status: tl.tensor,
    labels: tl.tensor,
    doubtful: tl.tensor,  # (n_rows,), a list
    width: tl.tensor,
    tile_mask: tl.tensor,
) -> None:
    """Label the rows whose best score is proven nearest, list the others, and renew the bounds."""
    if tl.load(status + HALTED) != 0:
        return
    if tl.program_id(0) == 0:
        tl.store(bounds.group_drifts + tl.arange(0, _MOST_GROUPS), 0)
    n_rows, rest = rounded.rows.n_rows, tl.load(status + REST)
    indices, is_row = span(tl.program_id(0) * MERGED_ROWS, n_rows, MERGED_ROWS)
    active = tl.load(bounds.active + indices, mask=is_row & (rest == 0), other=0)
    active = tl.where(is_row & (rest != 0), -1, active)
    is_live = active != 0

    best = tl.full((MERGED_ROWS,), NO_KEY, tl.int32)
    runner_up = tl.full((MERGED_ROWS,), NO_KEY, tl.int32)
    best_group = tl.zeros((MERGED_ROWS,), tl.int32)
    for group in range(bounds.n_groups):
        cells = bests + (n_rows.to(tl.int64) * group + indices)
        key = tl.load(cells, mask=(active >> group) & 1 != 0, other=NO_KEY)
        runner_up = tl.minimum(runner_up, tl.maximum(best, key))
        best_group = tl.where(key < best, group, best_group)
        best = tl.minimum(best, key)
    second = tl.load(lower_cells(bounds, n_rows, best_group, indices), mask=is_live, other=0)
    second = second.to(tl.int32, bitcast=True)
    slots = best_group * bounds.group_size + (second & tile_mask) * width + (best & (width - 1))
    second &= ~tile_mask

    rate, slack, lengths = load_margins(rounded, table, indices)
    scores = best.to(tl.float32, bitcast=True)
    upper = upper_bound(rounded, scores, tl.load(table.norms + slots), rate, slack, lengths)
    rival = tl.minimum(runner_up, second).to(tl.float32, bitcast=True)
    is_doubtful = is_live & (lower_bound(rival, rate, slack) <= upper)
    tl.debug_barrier()
    tl.store(labels + indices, tl.load(table.clusters + slots), mask=is_live)
    tl.store(bounds.active + indices, slots, mask=is_doubtful)
    append(doubtful, status + N_DOUBTFUL, indices, is_doubtful)

    if rest <= 1:
        tl.store(bounds.upper + indices, upper, mask=is_live)
        for group in range(bounds.n_groups):
            is_active = (active >> group) & 1 != 0
            key = tl.load(bests + (n_rows.to(tl.int64) * group + indices), mask=is_active, other=0)
            key = tl.where(best_group == group, second, key)
            lower = lower_bound(key.to(tl.float32, bitcast=True), rate, slack)
            tl.store(lower_cells(bounds, n_rows, group, indices), lower, mask=is_active)
