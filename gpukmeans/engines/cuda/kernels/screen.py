"""The screen of wide rows: each group's best two scores, and the labels that they prove."""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar, passes, scoring, yinyang
from gpukmeans.engines.cuda.kernels.blocks import append, count_true, span, write_list
from gpukmeans.engines.cuda.kernels.passes import N_UNDECIDED, PassState
from gpukmeans.engines.cuda.kernels.quantizer import Rounded, Table, stage_rows
from gpukmeans.engines.cuda.kernels.ranking import NO_KEY, as_score, best_two, no_keys, rank
from gpukmeans.engines.cuda.kernels.rows import Rows
from gpukmeans.engines.cuda.kernels.yinyang import CHUNK, GROUP_BITS, Bounds, lower_cells

MERGED_ROWS = tl.constexpr(1024)
_MAX_UNSORTED = tl.constexpr(64)


@triton.jit
def _rank_group(
    rounded: Rounded,
    table: Table,
    indices: Block,
    first_slot: Scalar,
    group_size: Scalar,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OWNERS: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """The best two keys, and the tile of the best in its group."""
    best, second, best_tile = no_keys(indices.shape[0])
    for tile in range(tl.cdiv(tl.minimum(group_size, table.n_clusters - first_slot), WIDTH)):
        slots = tl.multiple_of(first_slot + tile * WIDTH, WIDTH) + tl.arange(0, WIDTH)
        scores = scoring.score_tile(rounded, table, indices, slots, DEPTH)
        key, next_key = best_two(scores, OWNERS)
        best, second, best_tile = rank(best, second, best_tile, key, next_key, tile)
    return best, second, best_tile


@triton.jit
def screen_once(
    rows: Rows,
    stage: Rounded,
    table: Table,
    bounds: Bounds,
    state: PassState,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OWNERS: tl.constexpr,
) -> None:
    """Round, score and label in one read of the rows. Bounds are kept only for the recheck."""
    for tile in range(tl.program_id(0), tl.cdiv(rows.n_rows, ROWS), tl.num_programs(0)):
        indices, is_row = span(tile * ROWS, rows.n_rows, ROWS)
        staged = stage_rows(rows, indices, stage)
        margins = scoring.load_margins(stage, table, staged)
        best, second, slots = no_keys(ROWS)
        for group in range(bounds.n_groups):
            first = group * bounds.group_size
            key, next_key, best_tile = _rank_group(
                stage, table, staged, first, bounds.group_size, WIDTH, DEPTH, OWNERS
            )
            lower = scoring.lower_bound(as_score(key), margins)
            tl.store(lower_cells(bounds, rows.n_rows, group, indices), lower, mask=is_row)
            tile_start = first + best_tile * WIDTH
            best, second, slots = rank(best, second, slots, key, next_key, tile_start)
        slots += best & WIDTH - 1
        center_norms = tl.load(table.norms + slots)
        upper = scoring.upper_bound(as_score(best), center_norms, margins)
        is_undecided = is_row & (scoring.lower_bound(as_score(second), margins) <= upper)
        tl.store(state.labels + indices, tl.load(table.clusters + slots), mask=is_row)
        tl.store(bounds.active + indices, slots, mask=is_undecided)
        append(state.undecided, state.status + N_UNDECIDED, indices, is_undecided)
        passes.report_clipped(state, margins.lengths)


@triton.jit
def _listed_rows(entries: Pointer, start: Scalar, ROWS: tl.constexpr) -> Block:
    return tl.load(entries + start + tl.arange(0, ROWS)).to(tl.int32)


@triton.jit
def _store_keys(outputs: tl.tuple, start: Scalar, keys: tl.tuple) -> None:
    """The best two keys of the tile of a list that begins at `start`."""
    bests, seconds, entries, length = outputs
    ROWS: tl.constexpr = keys[0].shape[0]
    listed, is_row = _listed_rows(entries, start, ROWS), start + tl.arange(0, ROWS) < length
    tl.store(bests + listed, keys[0], mask=is_row)
    tl.store(seconds + listed, as_score(keys[1]), mask=is_row)


@triton.jit
def screen_groups(
    rounded: Rounded,
    table: Table,
    bounds: Bounds,
    listed: yinyang.ActiveRows,
    bests: Pointer,  # (n_groups, n_rows)
    state: PassState,
    n_parts: Scalar,  # programs that share a list
    tile_mask: Scalar,  # the second key's low bits, which give the best key's tile in its group
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OWNERS: tl.constexpr,
    IS_RESIDENT: tl.constexpr,
    AS_WORDS: tl.constexpr,
) -> None:
    """Score the active rows of one chunk against one group."""
    if passes.is_halted(state):
        return
    n_rows = rounded.rows.n_rows
    place, part = tl.program_id(0) // n_parts, tl.program_id(0) % n_parts
    first_row, group = place // bounds.n_groups * CHUNK, place % bounds.n_groups
    first_slot = tl.multiple_of(group * bounds.group_size, WIDTH)
    length = tl.minimum(n_rows - first_row, CHUNK)
    entries = listed.every_row + tl.where(length < CHUNK, CHUNK, 0)
    if passes.load_rest(state) == 0:
        entries, length = listed.lists + place.to(tl.int64) * CHUNK, tl.load(listed.lengths + place)
    if part * ROWS >= length:
        return
    first, step = part * ROWS, n_parts * ROWS
    offset = n_rows.to(tl.int64) * group + first_row
    outputs = bests + offset, bounds.lower + offset, entries, length
    if IS_RESIDENT:
        slots, columns = first_slot + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
        factors = scoring.load_factors(table, slots, columns)
        center_norms = tl.load(table.norms + slots)
        coming = _listed_rows(entries, first, ROWS)
        fetched, row_norms = scoring.fetch_rows(rounded, first_row, coming, DEPTH, AS_WORDS)
        for start in range(first, length, step):
            following = tl.where(start + step < length, start + step, start)
            coming = _listed_rows(entries, following, ROWS)
            norms = row_norms[:, None] + center_norms[None, :]
            scores = tl.dot(scoring.as_halves(fetched), factors, norms)
            # The next tile arrives during this one's argmin.
            fetched, row_norms = scoring.fetch_rows(rounded, first_row, coming, DEPTH, AS_WORDS)
            _store_keys(outputs, start, best_two(scores, OWNERS))
    else:
        for start in range(first, length, step):
            indices, size = first_row + _listed_rows(entries, start, ROWS), bounds.group_size
            best, second, best_tile = _rank_group(
                rounded, table, indices, first_slot, size, WIDTH, DEPTH, OWNERS
            )
            _store_keys(outputs, start, (best, (second & ~tile_mask) | best_tile))


@triton.jit
def merge_groups(
    rounded: Rounded,
    table: Table,
    bounds: Bounds,
    drifts: yinyang.Drifts,
    bests: Pointer,
    state: PassState,
    width: Scalar,
    tile_mask: Scalar,
) -> None:
    """Label the rows whose best score is proven nearest, list the others, and renew the bounds."""
    if passes.is_halted(state):
        return
    if tl.program_id(0) == 0:
        tl.store(drifts.by_group + tl.arange(0, GROUP_BITS), 0)
    n_rows, rest = rounded.rows.n_rows, passes.load_rest(state)
    indices, is_row = span(tl.program_id(0) * MERGED_ROWS, n_rows, MERGED_ROWS)
    active = tl.load(bounds.active + indices, mask=is_row & (rest == 0), other=0)
    active = tl.where(is_row & (rest != 0), -1, active)
    is_live = active != 0

    best, runner_up, best_group = no_keys(MERGED_ROWS)
    for group in range(bounds.n_groups):
        cells = bests + (n_rows.to(tl.int64) * group + indices)
        key = tl.load(cells, mask=(active >> group) & 1 != 0, other=NO_KEY)
        best, runner_up, best_group = rank(best, runner_up, best_group, key, runner_up, group)
    second = tl.load(lower_cells(bounds, n_rows, best_group, indices), mask=is_live, other=0)
    second = second.to(tl.int32, bitcast=True)
    slots = best_group * bounds.group_size + (second & tile_mask) * width + (best & (width - 1))
    second &= ~tile_mask

    margins = scoring.load_margins(rounded, table, indices)
    upper = scoring.upper_bound(as_score(best), tl.load(table.norms + slots), margins)
    rival = as_score(tl.minimum(runner_up, second))
    is_undecided = is_live & (scoring.lower_bound(rival, margins) <= upper)
    tl.debug_barrier()
    tl.store(state.labels + indices, tl.load(table.clusters + slots), mask=is_live)
    tl.store(bounds.active + indices, slots, mask=is_undecided)
    n_undecided = count_true(is_undecided)

    if (rest <= 1) | (n_undecided > 0):  # the recheck needs bounds, even if no later pass does
        is_kept = is_undecided | (rest <= 1)
        tl.store(bounds.upper + indices, upper, mask=is_live & is_kept)
        for group in range(bounds.n_groups):
            is_active = is_kept & ((active >> group) & 1 != 0)
            key = tl.load(bests + (n_rows.to(tl.int64) * group + indices), mask=is_active, other=0)
            key = tl.where(best_group == group, second, key)
            lower = scoring.lower_bound(as_score(key), margins)
            tl.store(lower_cells(bounds, n_rows, group, indices), lower, mask=is_active)

    if n_undecided > 0:
        # Many are listed group by group, so that neighbours in the list have the same rivals.
        end = tl.atomic_add(state.status + N_UNDECIDED, n_undecided.to(tl.int64), sem="relaxed")
        is_sorted = n_undecided > _MAX_UNSORTED
        for group in range(tl.where(is_sorted, bounds.n_groups, 1)):
            is_member = is_undecided & ((best_group == group) | ~is_sorted)
            write_list(state.undecided + end, indices, is_member)
            end += count_true(is_member)
