"""Bounds that carry over from pass to pass, and spare the screen (rows × group) tiles.

In the frame's units, each row has an upper bound on the distance to its own centre and, for each
group of centres, a lower bound on the distance to all others in it. When centres move, the bounds
loosen by as much. A group stays *active* for a row if its lower bound is not above the upper.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.lists import HALTED, LAST, N_ACTIVE, REST, count_true, span, write_list
from gpukmeans.engines.cuda.rounding import (
    SLOTS_PER_PROGRAM,
    TABLE_DEPTH,
    Rounded,
    Table,
    fill_slots,
)
from gpukmeans.engines.cuda.rows import load_centers
from gpukmeans.engines.cuda.tiles import MAX_GROUPS

GROUP_BITS = tl.constexpr(MAX_GROUPS)
CHUNK = tl.constexpr(2048)
"""Rows are listed chunk by chunk, so that the groups' programs find them in the L2 cache."""

_PASSES_OF_REST = tl.constexpr(3)


class Bounds(NamedTuple):
    upper: Any
    """(n_rows,)"""
    lower: Any
    """(n_groups, n_rows). From screening to merging, it holds each group's second-best score."""
    active: Any
    """(n_rows,), a bit for each group. After merging, a doubtful row's best slot."""
    n_groups: Any
    group_size: Any
    """In slots."""


class Drifts(NamedTuple):
    """How far the centres have just moved."""

    by_cluster: Any
    by_group: Any
    """(MAX_GROUPS,): the bits of the largest in each. Zero between passes."""
    groups: Any
    """(n_clusters,): the group of each."""


class ActiveRows(NamedTuple):
    """Counted from their chunk's first. Entries past a list's end are rows of the chunk too."""

    lists: Any
    """(n_chunks, n_groups, CHUNK)"""
    lengths: Any
    """(n_chunks, n_groups)"""
    every_row: Any
    """(2, CHUNK): the lists while the bounds rest, for a whole chunk and for a short last one."""


@triton.jit
def open_pass(halted: tl.tensor, status: tl.tensor, max_active: tl.tensor) -> tl.tensor:
    """Tell later kernels whether the pass is halted, and whether the bounds rest.

    They do for a while after leaving more than `max_active`, with which they would still pay.
    """
    is_halted = tl.load(halted) != 0
    if tl.program_id(0) == 0:
        tl.store(status + HALTED, is_halted.to(tl.int64))
        pause = tl.where(tl.load(status + LAST + N_ACTIVE) > max_active, _PASSES_OF_REST, 0)
        rest = tl.load(status + REST)
        tl.debug_barrier()
        tl.store(status + REST, tl.where(rest > 0, rest - 1, pause), mask=~is_halted)
    return is_halted


@triton.jit
def hold_centers(
    centers: tl.tensor,
    held: tl.tensor,  # the last pass's centres, and then these
    n_features: tl.tensor,
    clusters: tl.tensor,
    is_center: tl.tensor,
    scale: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Copy some centres. Returns upper bounds on how far they have moved, in the frame's units."""
    squares = tl.zeros((clusters.shape[0], COLUMNS), centers.dtype.element_ty)
    for start in range(0, n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = load_centers(centers, n_features, clusters[:, None], columns)
        cells = held + clusters[:, None].to(tl.int64) * n_features + columns
        is_cell = is_center[:, None] & (columns < n_features)
        steps = (values - tl.load(cells, mask=is_cell, other=0)) * scale.to(values.dtype)
        squares = tl.fma(steps, steps, squares)
        tl.debug_barrier()
        tl.store(cells, values, mask=is_cell)
    margin = 1 + (n_features + 64) * 2.0**-23
    drifts = tl.sqrt(tl.sum(squares, 1)).to(tl.float32) * margin + 2.0**-50
    return tl.where(is_center, drifts, 0.0)


@triton.jit
def take_centers(
    centers: tl.tensor,
    halted: tl.tensor,
    held: tl.tensor,
    n_features: tl.tensor,
    rounded: Rounded,
    table: Table,
    group_size: tl.tensor,
    drifts: Drifts,
    status: tl.tensor,
    max_tiles: tl.tensor,
) -> None:
    """Open a pass: round the centres, and measure their drift."""
    if open_pass(halted, status, max_tiles):
        return
    clusters, is_center = fill_slots(centers, n_features, rounded, table)
    scale = rounded.frame.scale
    moved = hold_centers(centers, held, n_features, clusters, is_center, scale, TABLE_DEPTH)
    tl.store(drifts.by_cluster + clusters, moved, mask=is_center)
    group = tl.program_id(0) * SLOTS_PER_PROGRAM // group_size
    tl.store(drifts.groups + clusters, group, mask=is_center)
    tl.atomic_max(drifts.by_group + group, tl.max(moved).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def lower_cells(
    bounds: Bounds, n_rows: tl.tensor, group: tl.tensor, indices: tl.tensor
) -> tl.tensor:
    return bounds.lower + (n_rows.to(tl.int64) * group + indices)


@triton.jit
def list_active_rows(
    n_rows: tl.tensor,
    labels: tl.tensor,
    bounds: Bounds,
    drifts: Drifts,
    listed: ActiveRows,
    status: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Loosen one chunk's bounds, and list its active rows for each group."""
    if (tl.load(status + HALTED) != 0) | (tl.load(status + REST) != 0):
        return
    chunk = tl.program_id(0)
    indices, is_row = span(chunk * CHUNK, n_rows, CHUNK)
    clusters = tl.load(labels + indices)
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
    tl.atomic_add(status + N_ACTIVE, n_tiles, sem="relaxed")
