"""The scores of rounded rows and centres on tensor cores, and what a score proves.

Let x and c be a quantized row and centre, x̃ and c̃ their roundings, and δ̃ = ‖x̃ − c̃‖.

Products of float16 are exact. Tensor cores start from ‖x̃‖² + ‖c̃‖², and truncate as they add the
terms of −2 x̃·c̃. No partial sum exceeds M = ‖x̃‖² + ‖c̃‖² + δ̃², and each column loses under
1.25 · 2⁻²³ M. With the norms' own rounding, the result is within γ M of δ̃², for
γ = (1.5 d + 64) 2⁻²³. Norms are stored times 1 − γ, so that the *score* s made from them, with the
stored norms N, has

    s  ≤  (1 + γ) δ̃²,    (1 − γ) δ̃²  ≤  s + inflation (Nx + Nc),    where inflation = 2γ / (1 − 2γ).

By the triangle inequality, ‖x − c‖ is within ‖x − x̃‖ + ‖c − c̃‖ of δ̃. The first term is measured
for each row. The second is at most rho ‖c̃‖ + floor, with rho measured over all centres, and
‖c̃‖ ≤ ‖x̃‖ + δ̃. So a far centre loosens no other centre's bound, and

    |‖x − c‖ − δ̃|  ≤  rate δ̃ + slack,    where slack = ‖x − x̃‖ + rho ‖x̃‖ + floor.

The rate is rho + γ + 2⁻¹⁴. Beyond rho, that covers the factors 1 ± γ above, the index bits packed
into scores, and these formulas' rounding.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Scalar
from gpukmeans.engines.cuda.kernels.blocks import INFINITY
from gpukmeans.engines.cuda.kernels.quantizer import BYTE_SCALE, Rounded, Table, may_be_clipped
from gpukmeans.engines.cuda.kernels.rows import load_stored


@triton.jit
def load_halves(rounded: Rounded, indices: Block, columns: Block) -> Block:
    """x̃, of shape (indices, columns)."""
    values = load_stored(rounded.rows, indices[:, None], columns[None, :])
    if values.dtype != tl.float16:
        is_column = columns < rounded.rows.n_features
        origin = tl.load(rounded.quantizer.origin + columns, mask=is_column, other=0)
        values = (values.to(tl.float16) - origin.to(tl.float16)[None, :]) * BYTE_SCALE
    return values


@triton.jit
def fetch_rows(
    rounded: Rounded, first_row: Scalar, listed: Block, DEPTH: tl.constexpr, AS_WORDS: tl.constexpr
) -> tuple[Block, Block]:
    """Whole rows, counted from `first_row`, for `as_halves`; and their norms.

    A loop takes pairs of float16 apart to carry them, but not words.
    """
    rows = rounded.rows
    if AS_WORDS and rows.start.dtype.element_ty == tl.float16:
        start = rows.start + first_row.to(tl.int64) * rows.strides[0]
        # Past the end, the row begins again: those columns meet factors of zero.
        columns = tl.arange(0, DEPTH // 2) % (rows.n_features >> 1)
        cells = start.to(tl.pointer_type(tl.int32)) + columns[None, :]
        fetched = tl.load(cells + listed[:, None] * (rows.strides[0] >> 1))
    else:
        fetched = load_halves(rounded, first_row + listed, tl.arange(0, DEPTH))
    return fetched, tl.load(rounded.norms + first_row + listed)


@triton.jit
def as_halves(fetched: Block) -> Block:
    if fetched.dtype == tl.int32:
        pairs = tl.join(fetched.to(tl.int16), (fetched >> 16).to(tl.int16))
        halves = tl.reshape(pairs, (fetched.shape[0], 2 * fetched.shape[1]))
        fetched = halves.to(tl.float16, bitcast=True)
    return fetched


@triton.jit
def load_factors(table: Table, slots: Block, columns: Block) -> Block:
    """−2 c̃, of shape (columns, slots)."""
    return tl.load(table.factors + slots[None, :].to(tl.int64) * table.width + columns[:, None])


@triton.jit
def score_tile(
    rounded: Rounded, table: Table, indices: Block, slots: Block, DEPTH: tl.constexpr
) -> Block:
    """The scores of rows against slots, DEPTH columns at a time."""
    scores = tl.load(rounded.norms + indices)[:, None] + tl.load(table.norms + slots)[None, :]
    for start in range(0, rounded.rows.n_features, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        halves = load_halves(rounded, indices, columns)
        scores = tl.dot(halves, load_factors(table, slots, columns), scores)
    return scores


class Margins(NamedTuple):
    """Of some rows, as derived above."""

    rate: Any
    slack: Any
    inflation: Any
    lengths: Any  # upper bounds on ‖x̃‖


@triton.jit
def load_margins(rounded: Rounded, table: Table, indices: Block) -> Margins:
    rho = tl.load(table.rho).to(tl.float32, bitcast=True)
    lengths = tl.sqrt(tl.load(rounded.norms + indices) * (1 + rounded.inflation))
    slack = (tl.load(rounded.errors + indices) + rho * lengths + rounded.floor) * 1.01
    return Margins(rho + rounded.gamma + 2.0**-14, slack, rounded.inflation, lengths)


@triton.jit
def lower_bound(scores: Block, margins: Margins) -> Block:
    """On the distance to any centre with at least these scores."""
    return tl.sqrt(tl.maximum(scores, 0.0)) * (1 - margins.rate) - margins.slack


@triton.jit
def score_limit(distances: Block, margins: Margins) -> Block:
    """The highest score of a centre that is no farther than `distances`."""
    root = (distances + margins.slack) / (1 - margins.rate)
    return root * root


@triton.jit
def upper_bound(scores: Block, center_norms: Block, margins: Margins) -> Block:
    lengths = margins.lengths
    squares = tl.maximum(scores, 0.0) + margins.inflation * (lengths * lengths + center_norms)
    distances = tl.sqrt(squares) * (1 + margins.rate) + margins.slack
    return tl.where(may_be_clipped(lengths, distances), INFINITY, distances)
