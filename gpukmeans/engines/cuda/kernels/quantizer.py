"""The coordinates in which both screens work: shifted, scaled by a power of two, and clipped.

Clipping to a box never lengthens a distance, so lower bounds hold for outliers too. An upper
bound holds only where neither point can have been clipped.

Wide rows and their centres are also rounded to float16, with what `scoring` needs to know of that.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import span
from gpukmeans.engines.cuda.kernels.rows import Rows, load_centers, load_rows, sum_by_pairs

BOX = tl.constexpr(2.0**14)  # twice this fits float16
BYTE_SCALE = tl.constexpr(1 / 16)  # for 8-bit rows, whose differences float16 then holds exactly
TABLE_DEPTH = tl.constexpr(64)  # a table has a whole number of these columns
SLOTS_PER_PROGRAM = tl.constexpr(16)


class Quantizer(NamedTuple):
    origin: Any
    scale: Any


class Rounded(NamedTuple):
    """The rows, as the screen reads them."""

    rows: Rows  # a float16 copy of the quantized rows, or X itself if that needs no rounding
    quantizer: Quantizer
    norms: Any
    errors: Any  # upper bounds on ‖x − x̃‖
    gamma: Any
    inflation: Any
    floor: Any  # what rounding to subnormal numbers can add to ‖c − c̃‖


class Table(NamedTuple):
    """The centres, as the screen reads them: one in each slot, and then padding."""

    factors: Any  # −2 c̃, of shape (n_slots, width)
    norms: Any
    clusters: Any  # of each slot; `n_clusters` for padding
    rho: Any  # the bits of rho, which only grows
    n_clusters: Any
    width: Any


@triton.jit
def quantize(quantizer: Quantizer, values: Block, columns: Block, n_features: Scalar) -> Block:
    """float32 coordinates, each within 2⁻²³ of the true one, relatively."""
    origin = tl.load(quantizer.origin + columns, mask=columns < n_features, other=0)
    scaled = ((values - origin.to(values.dtype)) * quantizer.scale.to(values.dtype)).to(tl.float32)
    return tl.minimum(tl.maximum(scaled, -BOX), BOX)


@triton.jit
def may_be_clipped(length: Block, distance: Block) -> Block:
    """Of a point `length` from the origin, and any other within `distance` of it."""
    return length + distance >= 0.99 * BOX


@triton.jit
def _round(points: Block, norms: Block, errors: Block) -> tuple[Block, Block, Block]:
    """Round some columns, adding to running squares of the result and of what it lost."""
    halves = points.to(tl.float16)
    kept = halves.to(tl.float32)
    return halves, tl.fma(kept, kept, norms), tl.fma(points - kept, points - kept, errors)


@triton.jit
def _total(rounded: Rounded, norms: Block, errors: Block) -> tuple[Block, Block]:
    """From `_round`'s squares, the norms to store and the bounds on the rounding errors."""
    norms = sum_by_pairs(norms)
    errors = tl.sqrt(sum_by_pairs(errors)) * (1 + rounded.gamma) + tl.sqrt(norms) * 2.0**-22
    return norms * (1 - rounded.gamma), errors


@triton.jit
def round_tile(
    rows: Rows,
    indices: Block,
    is_row: Block,
    rounded: Rounded,
    places: Block,  # of those rows in `rounded`
    COPY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    norms = tl.zeros((indices.shape[0], COLUMNS), tl.float32)
    errors = tl.zeros((indices.shape[0], COLUMNS), tl.float32)
    copies = rounded.rows.start + places[:, None].to(tl.int64) * rounded.rows.strides[0]
    for start in range(0, rows.n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = load_rows(rows, indices[:, None], columns)
        points = quantize(rounded.quantizer, values, columns, rows.n_features)
        halves, norms, errors = _round(points, norms, errors)
        if COPY:
            cells = copies + columns
            tl.store(cells, halves, is_row[:, None] & (columns < rounded.rows.n_features))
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
def stage_rows(rows: Rows, indices: Block, stage: Rounded) -> Block:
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
    centers: Pointer, n_features: Scalar, rounded: Rounded, table: Table
) -> tuple[Block, Block]:
    """Fill this program's part of the table. Returns its clusters, and which are not padding."""
    start = tl.program_id(0) * SLOTS_PER_PROGRAM
    slots, is_center = span(start, table.n_clusters, SLOTS_PER_PROGRAM)
    clusters = tl.load(table.clusters + slots)
    norms = tl.zeros((SLOTS_PER_PROGRAM, TABLE_DEPTH), tl.float32)
    errors = tl.zeros((SLOTS_PER_PROGRAM, TABLE_DEPTH), tl.float32)
    for column in range(0, table.width, TABLE_DEPTH):
        columns = column + tl.arange(0, TABLE_DEPTH)[None, :]
        values = load_centers(centers, n_features, clusters[:, None], columns)
        points = quantize(rounded.quantizer, values, columns, n_features)
        halves, norms, errors = _round(points, norms, errors)
        cells = table.factors + slots[:, None].to(tl.int64) * table.width + columns
        tl.store(cells, halves * -2, mask=is_center[:, None])
    slot_norms, slot_errors = _total(rounded, norms, errors)
    tl.store(table.norms + slots, slot_norms, mask=is_center)
    rho = tl.maximum(slot_errors - rounded.floor, 0.0) / tl.maximum(tl.sqrt(slot_norms), 2.0**-30)
    tl.atomic_max(table.rho, tl.max(rho).to(tl.int32, bitcast=True), sem="relaxed")
    return clusters, is_center


@triton.jit
def fill_table(centers: Pointer, n_features: Scalar, rounded: Rounded, table: Table) -> None:
    fill_slots(centers, n_features, rounded, table)
