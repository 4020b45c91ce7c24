"""Values as small whole numbers, whose sums and products are exact in any order, on any device."""

import numpy as np

from gpukmeans.core.arrays import module_of
from gpukmeans.core.types import Array

_SMALLEST_PEAK = 1e-290


def rounded(values: Array, largest: float) -> tuple[Array, Array]:
    """Each of a stack of float64 matrices in whole units, up to `largest`; and those units."""
    xp = module_of(values)
    peaks = xp.abs(values).reshape(len(values), -1).max(axis=1)
    units = xp.maximum(peaks, _SMALLEST_PEAK)[:, None, None] / np.float64(largest)
    steps = values / units
    return xp.rint(steps, out=steps), units
