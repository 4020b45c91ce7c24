"""Bounds that carry over from pass to pass, and spare the screen (rows × group) tiles.

In the frame's units, each row has an upper bound on the distance to its own centre and, for each
group of centres, a lower bound on the distance to all others in it. When centres move, the bounds
loosen by as much. A group stays *active* for a row if its lower bound is not above the upper.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.lists import (
    HALTED,
    LAST,
    N_TILES,
    REST,
    count_true,
    span,
    write_list,
)
from gpukmeans.engines.cuda.rounding import (
    SLOTS_PER_PROGRAM,
    TABLE_DEPTH,
    Rounded,
    Table,
    fill_slots,
)
from gpukmeans.engines.cuda.rows import load_centers
from gpukmeans.engines.cuda.tiles import MOST_GROUPS

GROUP_BITS = tl.constexpr(MOST_GROUPS)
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
    lists: Any
    """(n_chunks, n_groups, CHUNK): the active rows, counted from the chunk's first."""
    lengths: Any
    """(n_chunks, n_groups)"""
    drifts: Any
    """(n_clusters,): how far each centre has just moved."""
    group_drifts: Any
    """(MOST_GROUPS,): the bits of the largest drift in each group. Zero between passes."""
    groups: Any
    """(n_clusters,): the group of each."""
    n_groups: Any
    group_size: Any
    """In slots."""


@triton.jit
def take_centers(
    centers: tl.tensor,
    halted: tl.tensor,
    held: tl.tensor,  # the last pass's centres, and then these
    n_features: tl.tensor,
    rounded: Rounded,
    table: Table,
    bounds: Bounds,
    status: tl.tensor,
    most_tiles: tl.tensor,  # that the bounds may leave and still pay
) -> None:
    """Open a pass: round the centres, measure their drift, and decide whether to use bounds."""
    is_halted = tl.load(halted) != 0
    if tl.program_id(0) == 0:
        tl.store(status + HALTED, is_halted.to(tl.int64))
        pause = tl.where(tl.load(status + LAST + N_TILES) > most_tiles, _PASSES_OF_REST, 0)
        rest = tl.load(status + REST)
        tl.debug_barrier()
        tl.store(status + REST, tl.where(rest > 0, rest - 1, pause), mask=~is_halted)
    if is_halted:
        return
    clusters, is_center = fill_slots(centers, n_features, rounded, table)
    squares = tl.zeros((SLOTS_PER_PROGRAM, TABLE_DEPTH), centers.dtype.element_ty)
    for start in range(0, n_features, TABLE_DEPTH):
        columns = start + tl.arange(0, TABLE_DEPTH)[None, :]
        values = load_centers(centers, n_features, clusters[:, None], columns)
        cells = held + clusters[:, None].to(tl.int64) * n_features + columns
        is_cell = is_center[:, None] & (columns < n_features)
        steps = (values - tl.load(cells, mask=is_cell, other=0)) * rounded.frame.scale.to(
            values.dtype
        )
        squares = tl.fma(steps, steps, squares)
        tl.debug_barrier()
        tl.store(cells, values, mask=is_cell)
    drifts = tl.sqrt(tl.sum(squares, 1)).to(tl.float32) * (1 + rounded.gamma) + 2.0**-50
    tl.store(bounds.drifts + clusters, drifts, mask=is_center)
    group = tl.program_id(0) * SLOTS_PER_PROGRAM // bounds.group_size
    tl.store(bounds.groups + clusters, group, mask=is_center)
    largest = tl.max(tl.where(is_center, drifts, 0.0)).to(tl.int32, bitcast=True)
    tl.atomic_max(bounds.group_drifts + group, largest, mask=largest > 0, sem="relaxed")


@triton.jit
def lower_cells(
    bounds: Bounds, n_rows: tl.tensor, group: tl.tensor, indices: tl.tensor
) -> tl.tensor:
    return bounds.lower + (n_rows.to(tl.int64) * group + indices)


@triton.jit
def list_active_rows(
    n_rows: tl.tensor, labels: tl.tensor, bounds: Bounds, status: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Loosen one chunk's bounds, and list its active rows for each group."""
    if (tl.load(status + HALTED) != 0) | (tl.load(status + REST) != 0):
        return
    chunk = tl.program_id(0)
    indices, is_row = span(chunk * CHUNK, n_rows, CHUNK)
    clusters = tl.load(labels + indices)
    upper = (tl.load(bounds.upper + indices) + tl.load(bounds.drifts + clusters)) * (1 + 2.0**-22)
    active = tl.zeros((CHUNK,), tl.int32)
    for group in range(bounds.n_groups):
        cells = lower_cells(bounds, n_rows, group, indices)
        drift = tl.load(bounds.group_drifts + group).to(tl.float32, bitcast=True)
        lower = tl.maximum((tl.load(cells) - drift) * (1 - 2.0**-22), 0.0)
        active |= (is_row & (lower <= upper)).to(tl.int32) << group
        tl.debug_barrier()
        tl.store(cells, lower, mask=is_row)
    # Challengers must meet a fresh score of the row's own centre.
    active |= (active != 0).to(tl.int32) << tl.load(bounds.groups + clusters)
    tl.store(bounds.upper + indices, upper, mask=is_row)
    tl.store(bounds.active + indices, active, mask=is_row)
    n_tiles = tl.zeros((), tl.int64)
    for group in range(bounds.n_groups):
        is_active = (active >> group) & 1 != 0
        place = chunk.to(tl.int64) * bounds.n_groups + group
        write_list(bounds.lists + place * CHUNK, tl.arange(0, CHUNK), is_active)
        length = count_true(is_active)
        tl.store(bounds.lengths + place, length)
        n_tiles += tl.cdiv(length, ROWS)
    tl.atomic_add(status + N_TILES, n_tiles, sem="relaxed")
