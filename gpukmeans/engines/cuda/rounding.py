"""Rows and centres rounded to float16, with the norms and errors that `scores` derives from."""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from gpukmeans.engines.cuda.frame import Frame, into_frame
from gpukmeans.engines.cuda.launcher import Later, Launch, Multiple
from gpukmeans.engines.cuda.lists import span
from gpukmeans.engines.cuda.rows import (
    Rows,
    Source,
    describe_rows,
    load_centers,
    load_rows,
    n_blocks,
    sum_by_pairs,
)

TABLE_TILE = tl.constexpr(128)
"""A table has a whole number of these slots."""

TABLE_DEPTH = tl.constexpr(64)
"""And a whole number of these columns."""

SLOTS_PER_PROGRAM = tl.constexpr(16)
_NORM_OF_PADDING = 2.0**100


class Rounded(NamedTuple):
    """The rows, as the screen reads them."""

    rows: Rows
    """A float16 copy in the frame, or X itself where that needs no rounding."""
    frame: Frame
    norms: Any
    errors: Any
    """Upper bounds on ‖x − x̃‖."""
    gamma: Any
    inflation: Any
    floor: Any
    """What rounding to subnormal numbers can add to ‖c − c̃‖."""


class Table(NamedTuple):
    """The centres, as the screen reads them: one in each slot, and then padding."""

    factors: Any
    """−2 c̃, of shape (n_slots, width)."""
    norms: Any
    clusters: Any
    """Of each slot; `n_clusters` for padding."""
    rho: Any
    """The bits of rho, which only grows."""
    n_clusters: Any
    width: Any


def new_rounded(source: Source, frame: Frame, n_rows: int, rows: Rows | None = None) -> Rounded:
    """Room for `n_rows` rows, or only for their norms if they are read in place as `rows`."""
    xp, n_features = source.xp, source.n_features
    gamma = (1.5 * n_features + 64) * 2.0**-23
    return Rounded(
        rows or describe_rows(xp.empty((n_rows, n_blocks(n_features, 8) * 8), np.float16)),
        frame,
        xp.empty(n_rows, np.float32),
        xp.empty(n_rows, np.float32),
        np.float32(gamma),
        np.float32(2 * gamma / (1 - 2 * gamma)),
        np.float32(math.sqrt(n_features) * 2.0**-24),
    )


def round_rows(source: Source, frame: Frame, is_read_in_place: bool) -> Rounded:
    rounded = new_rounded(source, frame, source.n_rows, source.rows if is_read_in_place else None)
    tile = source.tile(1024)
    n_programs = n_blocks(source.n_rows, tile["ROWS"])
    source.bind(fill_rounded, n_programs, source.rows, rounded, COPY=not is_read_in_place, **tile)()
    return rounded


def new_table(source: Source, order: np.ndarray) -> Table:
    """Room for centres in the given order."""
    xp, n_clusters = source.xp, len(order)
    n_slots = n_blocks(n_clusters, TABLE_TILE.value) * TABLE_TILE.value
    width = n_blocks(source.n_features, TABLE_DEPTH.value) * TABLE_DEPTH.value
    clusters = np.full(n_slots, n_clusters, np.int32)
    clusters[:n_clusters] = order
    return Table(
        xp.zeros((n_slots, width), np.float16),
        xp.asarray(np.full(n_slots, _NORM_OF_PADDING, np.float32)),
        xp.asarray(clusters),
        xp.zeros(1, np.int32),
        n_clusters,
        Multiple(width, TABLE_DEPTH.value),
    )


def table_programs(table: Table) -> int:
    return n_blocks(table.n_clusters, SLOTS_PER_PROGRAM.value)


def bind_table(source: Source, rounded: Rounded, table: Table, dtype: np.dtype) -> Launch:
    """Fills the table with the centres, of type `dtype`, that it is called with."""
    arguments = Later(dtype), source.n_features, rounded, table
    return source.bind(fill_table, table_programs(table), *arguments)


@triton.jit
def _round(
    points: tl.tensor, norms: tl.tensor, errors: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Round some columns, adding to running squares of the result and of what it lost."""
    halves = points.to(tl.float16)
    kept = halves.to(tl.float32)
    return halves, tl.fma(kept, kept, norms), tl.fma(points - kept, points - kept, errors)


@triton.jit
def _total(rounded: Rounded, norms: tl.tensor, errors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From `_round`'s squares, the norms to store and the bounds on the rounding errors."""
    norms = sum_by_pairs(norms)
    errors = tl.sqrt(sum_by_pairs(errors)) * (1 + rounded.gamma) + tl.sqrt(norms) * 2.0**-22
    return norms * (1 - rounded.gamma), errors


@triton.jit
def round_tile(
    rows: Rows,
    indices: tl.tensor,
    is_row: tl.tensor,
    rounded: Rounded,
    places: tl.tensor,  # of those rows in `rounded`
    COPY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    norms = tl.zeros((indices.shape[0], COLUMNS), tl.float32)
    errors = tl.zeros((indices.shape[0], COLUMNS), tl.float32)
    copies = rounded.rows.start + places[:, None].to(tl.int64) * rounded.rows.strides[0]
    for start in range(0, rows.n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = load_rows(rows, indices[:, None], columns)
        points = into_frame(rounded.frame, values, columns, rows.n_features)
        halves, norms, errors = _round(points, norms, errors)
        if COPY:
            tl.store(
                copies + columns, halves, is_row[:, None] & (columns < rounded.rows.n_features)
            )
    row_norms, row_errors = _total(rounded, norms, errors)
    tl.store(rounded.norms + places, row_norms, mask=is_row)
    tl.store(rounded.errors + places, row_errors, mask=is_row)


@triton.jit
def fill_rounded(
    rows: Rows, rounded: Rounded, COPY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    round_tile(rows, indices, is_row, rounded, indices, COPY, COLUMNS)


@triton.jit
def stage_rows(rows: Rows, indices: tl.tensor, stage: Rounded) -> tl.tensor:
    """Round some rows into this program's part of `stage`, and return their places there.

    A stage is small and used again at once, so it stays in the cache.
    """
    places = tl.program_id(0) * indices.shape[0] + tl.arange(0, indices.shape[0])
    tl.debug_barrier()
    round_tile(rows, indices, tl.full(indices.shape, 1, tl.int1), stage, places, True, 32)
    tl.debug_barrier()
    return places


@triton.jit
def fill_slots(
    centers: tl.tensor, n_features: tl.tensor, rounded: Rounded, table: Table
) -> tuple[tl.tensor, tl.tensor]:
    """Fill this program's part of the table. Returns its clusters, and which are not padding."""
    start = tl.program_id(0) * SLOTS_PER_PROGRAM
    slots, is_center = span(start, table.n_clusters, SLOTS_PER_PROGRAM)
    clusters = tl.load(table.clusters + slots)
    norms = tl.zeros((SLOTS_PER_PROGRAM, TABLE_DEPTH), tl.float32)
    errors = tl.zeros((SLOTS_PER_PROGRAM, TABLE_DEPTH), tl.float32)
    for column in range(0, table.width, TABLE_DEPTH):
        columns = column + tl.arange(0, TABLE_DEPTH)[None, :]
        values = load_centers(centers, n_features, clusters[:, None], columns)
        points = into_frame(rounded.frame, values, columns, n_features)
        halves, norms, errors = _round(points, norms, errors)
        cells = table.factors + slots[:, None].to(tl.int64) * table.width + columns
        tl.store(cells, halves * -2, mask=is_center[:, None])
    slot_norms, slot_errors = _total(rounded, norms, errors)
    tl.store(table.norms + slots, slot_norms, mask=is_center)
    rho = tl.maximum(slot_errors - rounded.floor, 0.0) / tl.maximum(tl.sqrt(slot_norms), 2.0**-30)
    tl.atomic_max(table.rho, tl.max(rho).to(tl.int32, bitcast=True), sem="relaxed")
    return clusters, is_center


@triton.jit
def fill_table(centers: tl.tensor, n_features: tl.tensor, rounded: Rounded, table: Table) -> None:
    fill_slots(centers, n_features, rounded, table)
