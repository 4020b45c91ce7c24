"""The first tier for wide rows: each group's best two scores, and the labels that they prove.

A *key* is a score's bits, as an integer, with the centre's place in its tile for the lowest ones.
Keys order as scores do, but among negative scores, which all prove the same.
"""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.bounds import CHUNK, GROUP_BITS, Bounds, lower_cells
from gpukmeans.engines.cuda.lists import HALTED, N_DOUBTFUL, REST, count_true, span, write_list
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

NO_KEY = tl.constexpr(0x7F800000)
"""The bits of infinity."""

MERGED_ROWS = tl.constexpr(1024)
_MOST_UNSORTED = tl.constexpr(64)


@triton.jit
def _best_two(scores: tl.tensor, key_mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's two lowest keys.

    A tensor core leaves a row's scores with four threads, in turns of two. Each thread first ranks
    its own, whose places differ only in bits that the compiler knows.
    """
    N_ROWS: tl.constexpr = scores.shape[0]
    WIDTH: tl.constexpr = scores.shape[1]
    bits = tl.reshape(scores.to(tl.int32, bitcast=True), (N_ROWS, WIDTH // 8, 4, 2))
    places = tl.arange(0, WIDTH // 8)[:, None, None] * 8 + tl.arange(0, 2)[None, None, :]
    keys = (bits & key_mask) | places[None, :, :, :]
    firsts = tl.min(tl.min(keys, 3), 1)
    # Counted without sign from just above the first key, that key itself comes last.
    gaps = (keys + (~firsts)[:, None, :, None]).to(tl.uint32, bitcast=True)
    seconds = tl.min(tl.min(gaps, 3), 1).to(tl.int32, bitcast=True) + firsts + 1
    firsts |= tl.arange(0, 4)[None, :] * 2
    best = tl.min(firsts, 1)
    return best, tl.min(tl.where(firsts == best[:, None], seconds, firsts), 1)


@triton.jit
def _listed_rows(
    entries: tl.tensor,
    length: tl.tensor,
    is_listed: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of a chunk's list, or of all its rows, and which of them are not past the end."""
    places = start + tl.arange(0, ROWS)
    is_row = places < length
    listed = tl.load(entries + start + tl.arange(0, ROWS), mask=is_listed & is_row, other=0)
    return tl.where(is_row & ~is_listed, places, listed.to(tl.int32)), is_row


@triton.jit
def _best_of_tiles(
    rounded: Rounded,
    table: Table,
    indices: tl.tensor,
    first_slot: tl.tensor,
    n_slots: tl.tensor,
    key_mask: tl.tensor,
    tile_mask: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    best = tl.full(indices.shape, NO_KEY, tl.int32)
    second = tl.full(indices.shape, NO_KEY, tl.int32)
    best_tile = tl.zeros(indices.shape, tl.int32)
    for tile in range(tl.cdiv(n_slots, WIDTH)):
        slots = first_slot + tile * WIDTH + tl.arange(0, WIDTH)
        key, next_key = _best_two(score_tile(rounded, table, indices, slots, DEPTH), key_mask)
        second = tl.minimum(tl.minimum(second, next_key), tl.maximum(best, key))
        best_tile = tl.where(key < best, tile, best_tile)
        best = tl.minimum(best, key)
    return best, (second & ~tile_mask) | best_tile


@triton.jit
def screen_groups(
    rounded: Rounded,
    table: Table,
    bounds: Bounds,
    bests: tl.tensor,  # (n_groups, n_rows)
    status: tl.tensor,
    n_parts: tl.tensor,  # programs that share a list
    key_mask: tl.tensor,  # -WIDTH. As a constant, it would cost an instruction for each score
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
    entries, step = bounds.lists + place.to(tl.int64) * CHUNK, n_parts * ROWS
    if IS_RESIDENT:
        slots, columns = first_slot + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
        factors, center_norms = load_factors(table, slots, columns), tl.load(table.norms + slots)
        coming, _ = _listed_rows(entries, length, is_listed, part * ROWS, ROWS)
        halves = load_halves(rounded, first_row + coming, columns)
    for start in range(part * ROWS, length, step):
        listed, is_row = _listed_rows(entries, length, is_listed, start, ROWS)
        indices = first_row + listed
        if IS_RESIDENT:
            coming, _ = _listed_rows(entries, length, is_listed, start + step, ROWS)
            row_norms = tl.load(rounded.norms + indices)
            products = tl.dot(halves, factors)
            # The next tile arrives during this one's argmin.
            halves = load_halves(rounded, first_row + coming, columns)
            # A plain sum would become the product's start, and widen its rounding errors.
            scores = tl.fma(products, 1.0, center_norms[None, :]) + row_norms[:, None]
            best, second = _best_two(scores, key_mask)
        else:
            n_slots = tl.minimum(bounds.group_size, table.n_clusters - first_slot)
            best, second = _best_of_tiles(
                rounded, table, indices, first_slot, n_slots, key_mask, tile_mask, WIDTH, DEPTH
            )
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
        tl.store(bounds.group_drifts + tl.arange(0, GROUP_BITS), 0)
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
    n_doubtful = count_true(is_doubtful)

    if (rest <= 1) | (n_doubtful > 0):  # the second tier needs bounds, even if no later pass does
        is_kept = is_doubtful | (rest <= 1)
        tl.store(bounds.upper + indices, upper, mask=is_live & is_kept)
        for group in range(bounds.n_groups):
            is_active = is_kept & ((active >> group) & 1 != 0)
            key = tl.load(bests + (n_rows.to(tl.int64) * group + indices), mask=is_active, other=0)
            key = tl.where(best_group == group, second, key)
            lower = lower_bound(key.to(tl.float32, bitcast=True), rate, slack)
            tl.store(lower_cells(bounds, n_rows, group, indices), lower, mask=is_active)

    if n_doubtful > 0:
        # Many are listed group by group, so that neighbours in the list have the same rivals.
        end = tl.atomic_add(status + N_DOUBTFUL, n_doubtful.to(tl.int64), sem="relaxed")
        is_sorted = n_doubtful > _MOST_UNSORTED
        for group in range(tl.where(is_sorted, bounds.n_groups, 1)):
            is_member = is_doubtful & ((best_group == group) | ~is_sorted)
            write_list(doubtful + end, indices, is_member)
            end += count_true(is_member)
