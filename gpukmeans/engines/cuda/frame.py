"""The coordinates in which both screens work: shifted, scaled by a power of two, and clipped.

Clipping to a box never lengthens a distance, so lower bounds hold for outliers too. An upper
bound holds only where neither point can have been clipped.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from gpukmeans.core.arrays import to_host
from gpukmeans.core.pilot import PilotSample
from gpukmeans.engines.cuda.lists import SAW_CLIPPED
from gpukmeans.engines.cuda.rows import Source, is_aligned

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


def choose_frame(source: Source, pilot: PilotSample, find_largest: Callable[[], float]) -> Frame:
    """`find_largest` gives the largest magnitude in the rows, and is seldom called."""
    if source.array.dtype.itemsize == 1:
        return Frame(pilot.origin, BYTE_SCALE.value)
    radius = pilot.radius(0.9) or pilot.radius(1.0) or find_largest()
    if _is_framed_already(source, pilot, radius):
        return Frame(source.xp.zeros(source.n_features, source.dtype), 1.0)
    widest = _WIDEST_SCALING[source.dtype.itemsize]
    exponent = min(max(2 - math.frexp(radius)[1], -widest), widest)
    return Frame(pilot.origin, 2.0**exponent)


def _is_framed_already(source: Source, pilot: PilotSample, radius: float) -> bool:
    if source.array.dtype != np.float16:
        return False
    return max(float(np.linalg.norm(to_host(pilot.origin))), 2.0**-6) <= radius <= 2.0**9


def is_read_in_place(source: Source, frame: Frame, largest: float) -> bool:
    """Whether the stored rows need no rounding or clipping, so that the screen needs no copy."""
    array = source.array
    if array.dtype != np.float16:
        return array.dtype.itemsize == 1
    is_compact = is_aligned(source.rows) and abs(array.strides[0]) < 2**20  # see `fetch_rows`
    is_in_box = frame.scale == 1 and largest <= BOX.value
    return is_compact and is_in_box and not to_host(frame.origin).any()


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


@triton.jit
def report_clipped(status: tl.tensor, lengths: tl.tensor) -> None:
    """Only rows that reach the box can hold a value that is out of range, or not a number."""
    cells = status + SAW_CLIPPED + tl.zeros(lengths.shape, tl.int32)
    tl.atomic_or(cells, 1, mask=~(lengths < 0.99 * BOX), sem="relaxed")
