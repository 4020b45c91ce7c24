"""Skipping rows whose label can't have changed (Hamerly, 2010).

A row's *gap* is a lower bound on its distance to the second nearest centre, less an upper bound on
that to the nearest. As centres move, the gap loses what its own centre moved and the most that any
other did. While some is left, the label stands.
"""

import numpy as np

from gpukmeans.core.arrays import module_of
from gpukmeans.core.types import Array, Floats

_ROOM = 2.0**-20
"""Relatively, for the rounding of the exact distances and of billions of subtractions."""
_MIN_DRIFT = 2.0**-500
"""Covers movements whose squares underflow."""


def find_gaps(nearest_at_most: Array, second_at_least: Array) -> Array:
    """From bounds on squared distances, of which the second may have overflowed."""
    xp = module_of(nearest_at_most)
    gaps = xp.sqrt(second_at_least.clip(0, float(np.finfo(second_at_least.dtype).max) / 4))
    gaps *= 1 - _ROOM
    gaps -= xp.sqrt(nearest_at_most)
    return gaps


def find_losses(squared_drifts: Floats) -> Floats:
    """What the rows of each cluster lose, on the host."""
    drifts = np.sqrt(squared_drifts)
    second, first = np.sort(np.append(drifts, 0))[-2:]
    rivals = np.where(drifts == first, second, first)
    return (drifts + rivals) * (1 + _ROOM) + _MIN_DRIFT
