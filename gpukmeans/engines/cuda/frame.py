"""The coordinates in which both screens work: shifted, scaled by a power of two, and clipped.

Clipping to a box never lengthens a distance, so lower bounds hold for outliers too. An upper
bound holds only where neither point can have been clipped.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from gpukmeans.engines.arrays import to_host
from gpukmeans.engines.cuda.rows import Source, is_aligned
from gpukmeans.engines.sums import Magnitudes
from gpukmeans.engines.survey import Survey

BOX = tl.constexpr(2.0**14)
"""Twice this fits float16."""

BYTE_SCALE = tl.constexpr(1 / 16)
"""For 8-bit rows, whose differences float16 then holds exactly."""

# Within these powers of two, a difference that overflows lies outside the box, and one whose
# float64 square underflows is far below the screens' absolute margins.
_WIDEST_SCALING = {4: 100, 8: 480}


class Frame(NamedTuple):
    origin: Any
    scale: Any


def choose_frame(source: Source, survey: Survey, magnitudes: Magnitudes) -> tuple[Frame, bool]:
    """The frame, and whether the screen can read the rows in place."""
    xp, dtype = source.xp, source.array.dtype
    radius = survey.radius(0.9) or survey.radius(1.0) or magnitudes.largest
    if dtype.itemsize == 1:
        return Frame(survey.origin.copy(), BYTE_SCALE.value), True
    if (
        dtype == np.float16
        and is_aligned(source.rows)
        and magnitudes.largest <= BOX.value
        and max(float(np.linalg.norm(to_host(survey.origin))), 2.0**-6) <= radius <= 2.0**9
    ):
        return Frame(xp.zeros(source.n_features, source.dtype), 1.0), True
    widest = _WIDEST_SCALING[source.dtype.itemsize]
    exponent = min(max(2 - math.frexp(radius)[1], -widest), widest)
    return Frame(survey.origin.copy(), 2.0**exponent), False


@triton.jit
def into_frame(
    frame: Frame, values: tl.tensor, columns: tl.tensor, n_features: tl.tensor
) -> tl.tensor:
    """float32 coordinates, each within 2⁻²³ of the true one, relatively."""
    origin = tl.load(frame.origin + columns, mask=columns < n_features, other=0)
    scaled = ((values - origin.to(values.dtype)) * frame.scale.to(values.dtype)).to(tl.float32)
    return tl.minimum(tl.maximum(scaled, -BOX), BOX)


@triton.jit
def may_be_clipped(length: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """Of a point `length` from the origin, and any other within `distance` of it."""
    return length + distance >= 0.99 * BOX
