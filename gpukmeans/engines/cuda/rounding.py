"""Rows and centres rounded to float16, their scores on tensor cores, and what a score proves.

Let x and c be a row and a centre in the frame, x̃ and c̃ their roundings, and δ̃ = ‖x̃ − c̃‖.

Products of float16 are exact. Tensor cores truncate as they add them, which loses under
1.25 · 2⁻²³ of ‖x̃‖² + ‖c̃‖² for each column. With the norms' own rounding, the sum
‖x̃‖² + ‖c̃‖² − 2 x̃·c̃ is within γ (‖x̃‖² + ‖c̃‖²) of δ̃², for γ = (1.5 d + 64) 2⁻²³. Norms are
stored times 1 − γ, so that the *score* s made from them, with the stored norms N, has

    s  ≤  δ̃²  ≤  s + inflation (Nx + Nc),    where inflation = 2γ / (1 − 2γ).

By the triangle inequality, ‖x − c‖ is within ‖x − x̃‖ + ‖c − c̃‖ of δ̃. The first term is measured
for each row. The second is at most rho ‖c̃‖ + floor, with rho measured over all centres, and
‖c̃‖ ≤ ‖x̃‖ + δ̃. So a far centre loosens no other centre's bound, and

    |‖x − c‖ − δ̃|  ≤  rate δ̃ + slack,    where slack = ‖x − x̃‖ + rho ‖x̃‖ + floor.

The rate is rho + 2⁻¹⁴, which covers the index bits packed into scores and these formulas' rounding.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from gpukmeans.engines.cuda.frame import BYTE_SCALE, Frame, into_frame, may_be_clipped
from gpukmeans.engines.cuda.launcher import Multiple
from gpukmeans.engines.cuda.lists import span
from gpukmeans.engines.cuda.rows import (
    INFINITY,
    Rows,
    Source,
    describe_rows,
    load_centers,
    load_rows,
    load_stored,
    n_blocks,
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


def round_rows(source: Source, frame: Frame, is_read_in_place: bool) -> Rounded:
    xp, n_rows, n_features = source.xp, source.n_rows, source.n_features
    gamma = (1.5 * n_features + 64) * 2.0**-23
    shape = n_rows, n_blocks(n_features, 8) * 8
    rounded = Rounded(
        source.rows if is_read_in_place else describe_rows(xp.empty(shape, np.float16)),
        frame,
        xp.empty(n_rows, np.float32),
        xp.empty(n_rows, np.float32),
        np.float32(gamma),
        np.float32(2 * gamma / (1 - 2 * gamma)),
        np.float32(math.sqrt(n_features) * 2.0**-24),
    )
    tile = source.tile(1024)
    n_programs = n_blocks(n_rows, tile["ROWS"])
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
    norms = tl.sum(norms, 1)
    errors = tl.sqrt(tl.sum(errors, 1)) * (1 + rounded.gamma) + tl.sqrt(norms) * 2.0**-22
    return norms * (1 - rounded.gamma), errors


@triton.jit
def fill_rounded(
    rows: Rows, rounded: Rounded, COPY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    norms = tl.zeros((ROWS, COLUMNS), tl.float32)
    errors = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows.n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = load_rows(rows, indices[:, None], columns)
        points = into_frame(rounded.frame, values, columns, rows.n_features)
        halves, norms, errors = _round(points, norms, errors)
        if COPY:
            cells = (
                rounded.rows.start
                + indices[:, None].to(tl.int64) * rounded.rows.strides[0]
                + columns
            )
            tl.store(cells, halves, mask=is_row[:, None] & (columns < rounded.rows.n_features))
    row_norms, row_errors = _total(rounded, norms, errors)
    tl.store(rounded.norms + indices, row_norms, mask=is_row)
    tl.store(rounded.errors + indices, row_errors, mask=is_row)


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
def load_halves(rounded: Rounded, indices: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """x̃, of shape (indices, columns)."""
    values = load_stored(rounded.rows, indices[:, None], columns[None, :])
    if values.dtype != tl.float16:
        is_column = columns < rounded.rows.n_features
        origin = tl.load(rounded.frame.origin + columns, mask=is_column, other=0)
        values = (values.to(tl.float16) - origin.to(tl.float16)[None, :]) * BYTE_SCALE
    return values


@triton.jit
def load_factors(table: Table, slots: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """−2 c̃, of shape (columns, slots)."""
    return tl.load(table.factors + slots[None, :].to(tl.int64) * table.width + columns[:, None])


@triton.jit
def score_tile(
    rounded: Rounded, table: Table, indices: tl.tensor, slots: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """The scores of rows against slots, DEPTH columns at a time."""
    products = tl.zeros((indices.shape[0], slots.shape[0]), tl.float32)
    for start in range(0, rounded.rows.n_features, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        halves = load_halves(rounded, indices, columns)
        products = tl.dot(halves, load_factors(table, slots, columns), products)
    products += tl.load(table.norms + slots)[None, :]
    return products + tl.load(rounded.norms + indices)[:, None]


@triton.jit
def load_margins(
    rounded: Rounded, table: Table, indices: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rate, and each row's slack and an upper bound on its ‖x̃‖."""
    rho = tl.load(table.rho).to(tl.float32, bitcast=True)
    lengths = tl.sqrt(tl.load(rounded.norms + indices) * (1 + rounded.inflation))
    slack = (tl.load(rounded.errors + indices) + rho * lengths + rounded.floor) * 1.01
    return rho + 2.0**-14, slack, lengths


@triton.jit
def lower_bound(scores: tl.tensor, rate: tl.tensor, slack: tl.tensor) -> tl.tensor:
    """On the distance to any centre with at least these scores."""
    return tl.sqrt(tl.maximum(scores, 0.0)) * (1 - rate) - slack


@triton.jit
def score_limit(distances: tl.tensor, rate: tl.tensor, slack: tl.tensor) -> tl.tensor:
    """The highest score of a centre that is no farther than `distances`."""
    root = (distances + slack) / (1 - rate)
    return root * root


@triton.jit
def upper_bound(
    rounded: Rounded,
    scores: tl.tensor,
    center_norms: tl.tensor,
    rate: tl.tensor,
    slack: tl.tensor,
    lengths: tl.tensor,
) -> tl.tensor:
    squares = tl.maximum(scores, 0.0) + rounded.inflation * (lengths * lengths + center_norms)
    distances = tl.sqrt(squares) * (1 + rate) + slack
    return tl.where(may_be_clipped(lengths, distances), INFINITY, distances)
