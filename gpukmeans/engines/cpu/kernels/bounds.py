"""What the distances between 16-bit codes prove about the true ones.

A point's *code* is `rint((point − origin) · scale)`. A point farther out than `RADIUS` is first
moved straight in to that sphere. The *score* of a row and a centre is half the squared distance
between their codes, which integer arithmetic gives exactly but for the halving. Bounds are in the
codes' unit, and follow from the triangle inequality:

- A point's *rounding* is the distance from its code to the unrounded point, at most √d / 2. The
  true distance differs from that of the codes by at most the two roundings.
- Moving points in to a sphere brings none farther apart, so lower bounds hold for moved points
  too. Upper bounds don't: a point's *slack* is its rounding, or infinite if it was moved.
- A centre near the origin is coded on a finer grid, by a power of two that its products are then
  shifted back by. Its rounding shrinks alike. The shifts and halvings lower a score by at most 3.
- A score may carry a centre's index in its low bits, under `index_mask`, which blurs it by that.

A row's own rounding is left out of its lower bounds, and counted twice in its upper bound.
"""

import numpy as np

from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined
from gpukmeans.engines.jit.simd import Vec

RADIUS = 32000.0
"""With rounding, codes lie within 32,500, so that scores fit int32 and distances uint16."""
PADDING_SCORE = 1_600_000_000
"""Of a panel's unused lanes, before the row's norm is added: above 1.5 · 32,500²."""
WORST_SCORE = 2**31 - 1
FAR = 65535
"""An upper bound that rules nothing out."""
FLOAT32_ERROR = 0.05
"""Added to each rounding. Covers all float32 arithmetic on codes and bounds, whose values are
below 2¹⁶, and the exact distance's own rounding."""


@inlined
def lower(scores: Vec, index_mask: int, center_rounding: float) -> Vec:
    """A bound on the distance, given its score. May be negative."""
    halves = simd.convert(simd.maximum(scores - index_mask, 0), np.float32)
    return simd.sqrt(halves + halves) - center_rounding


@inlined
def upper(scores: Vec, index_mask: int, row_slacks: Vec, center_slacks: Vec) -> Vec:
    """A bound on the distance, given its score. Also on scalars."""
    halves = simd.convert(simd.maximum(scores + (index_mask + 3), 0), np.float32)
    return simd.sqrt(halves + halves) + center_slacks + (row_slacks + row_slacks)


@inlined
def min_margin(
    upper: Vec, index_mask: int, row_slacks: Vec, center_rounding: float, center_radius: float
) -> Vec:
    """By how much a score must beat another to prove its centre the nearer, given `upper`.

    Where the centres are much closer to each other than to the rows, this asks far less than the
    bounds do. A row's rounding e changes the difference of two squared distances by at most 2 e
    times the distance between the centres, which is at most twice their radius. The centres'
    rounding r is outweighed once that difference exceeds (upper + 2 r)² − upper².
    """
    margin = row_slacks * center_radius + (upper + center_rounding) * center_rounding
    return simd.where(upper < FAR, margin * 2.01 + (2 * index_mask + 4), np.inf)


@inlined
def floor(bounds: Vec) -> Vec:
    """Lower bounds as they are stored."""
    return simd.convert(simd.convert(simd.maximum(bounds, 0), np.int32), np.uint16)


@inlined
def ceiling(bound: float) -> int:
    """An upper bound as it is stored."""
    return simd.convert(simd.convert(simd.minimum(bound, FAR - 1), np.int32) + 1, np.uint16)
