"""Yinyang bounds (Ding et al., 2015), which spare the screen of wide rows (rows × group) tiles.

In the quantizer's units, each row has an upper bound on the distance to its own centre and, for
each group of centres, a lower bound on the distance to all others in it. When centres move, the
bounds loosen by as much. A group is *active* for a row if its lower bound is not above the upper.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar, passes, quantizer
from gpukmeans.engines.cuda.kernels.blocks import count_true, span, write_list
from gpukmeans.engines.cuda.kernels.passes import N_ACTIVE, PassState
from gpukmeans.engines.cuda.kernels.quantizer import SLOTS_PER_PROGRAM, TABLE_DEPTH, Rounded, Table

GROUP_BITS = tl.constexpr(32)  # a row's active groups are the bits of one word
CHUNK = tl.constexpr(2048)
"""Rows are listed chunk by chunk, so that the groups' programs find them in the L2 cache."""


class Bounds(NamedTuple):
    upper: Any  # (n_rows,)
    lower: Any  # (n_groups, n_rows); from screening to merging, each group's second-best score
    active: Any  # (n_rows,), a bit for each group; after merging, an undecided row's best slot
    n_groups: Any
    group_size: Any  # in slots


class Drifts(NamedTuple):
    """How far the centres have just moved."""

    by_cluster: Any
    by_group: Any  # (GROUP_BITS,): the bits of the largest in each, and zero between passes
    groups: Any  # (n_clusters,): the group of each
    group_size: Any


class ActiveRows(NamedTuple):
    """Counted from their chunk's first. Entries past a list's end are rows of the chunk too."""

    lists: Any  # (n_chunks, n_groups, CHUNK)
    lengths: Any  # (n_chunks, n_groups)
    every_row: Any  # (2, CHUNK): the lists of a whole chunk and the last, while the bounds rest


@triton.jit
def take_centers(
    centers: Pointer,
    halted: Pointer,
    held: Pointer,
    n_features: Scalar,
    rounded: Rounded,
    table: Table,
    drifts: Drifts,
    state: PassState,
    max_tiles: Scalar,
) -> None:
    """Open a pass: round the centres, and measure their drift."""
    if passes.open_pass(halted, state, max_tiles):
        return
    clusters, is_center = quantizer.fill_slots(centers, n_features, rounded, table)
    scale = rounded.quantizer.scale
    moved = passes.hold_centers(centers, held, n_features, clusters, is_center, scale, TABLE_DEPTH)
    tl.store(drifts.by_cluster + clusters, moved, mask=is_center)
    group = tl.program_id(0) * SLOTS_PER_PROGRAM // drifts.group_size
    tl.store(drifts.groups + clusters, group, mask=is_center)
    tl.atomic_max(drifts.by_group + group, tl.max(moved).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def lower_cells(bounds: Bounds, n_rows: Scalar, group: Block, indices: Block) -> Block:
    return bounds.lower + (n_rows.to(tl.int64) * group + indices)


@triton.jit
def list_active_rows(
    n_rows: Scalar,
    bounds: Bounds,
    drifts: Drifts,
    listed: ActiveRows,
    state: PassState,
    ROWS: tl.constexpr,
) -> None:
    """Loosen one chunk's bounds, and list its active rows for each group."""
    if passes.is_halted(state) | (passes.load_rest(state) != 0):
        return
    chunk = tl.program_id(0)
    indices, is_row = span(chunk * CHUNK, n_rows, CHUNK)
    clusters = tl.load(state.labels + indices)
    upper = tl.load(bounds.upper + indices) + tl.load(drifts.by_cluster + clusters)
    upper *= 1 + 2.0**-22
    active = tl.zeros((CHUNK,), tl.int32)
    for group in range(bounds.n_groups):
        cells = lower_cells(bounds, n_rows, group, indices)
        drift = tl.load(drifts.by_group + group).to(tl.float32, bitcast=True)
        lower = tl.maximum((tl.load(cells) - drift) * (1 - 2.0**-22), 0.0)
        active |= (is_row & (lower <= upper)).to(tl.int32) << group
        tl.debug_barrier()
        tl.store(cells, lower, mask=is_row)
    # Challengers must meet a fresh score of the row's own centre.
    active |= (active != 0).to(tl.int32) << tl.load(drifts.groups + clusters)
    tl.store(bounds.upper + indices, upper, mask=is_row)
    tl.store(bounds.active + indices, active, mask=is_row)
    n_tiles = tl.zeros((), tl.int64)
    for group in range(bounds.n_groups):
        is_active = (active >> group) & 1 != 0
        place = chunk.to(tl.int64) * bounds.n_groups + group
        write_list(listed.lists + place * CHUNK, tl.arange(0, CHUNK), is_active)
        length = count_true(is_active)
        tl.store(listed.lengths + place, length)
        n_tiles += tl.cdiv(length, ROWS)
    tl.atomic_add(state.status + N_ACTIVE, n_tiles, sem="relaxed")
