"""Where the bulk of the rows lies, from a pilot sample that outliers don't sway."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import module_of, squared_norms, to_host
from gpukmeans.core.sampling import spread_positions
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Floats, Indices, Matrix


class PilotSample(NamedTuple):
    rows: Matrix | SparseRows
    """Of positive weight; all of them, if they are few. They are on the host."""
    origin: Array
    """A median of each column, in the centres' type. Screens work about this point."""
    squared_radii: Floats
    """From the origin to each sampled row, on the host."""

    def radius(self, share: float) -> float:
        """The distance from the origin within which this share of the sample lies."""
        rank = int(share * (len(self.squared_radii) - 1))
        return float(np.partition(self.squared_radii, rank)[rank]) ** 0.5


def pilot_size(n_rows: int, n_features: int) -> int:
    return min(max(2**14 // n_features, n_rows // 64, 128), 1024)


def median_positions(n_sampled: int) -> Indices:
    """The part of a sample whose median is the origin."""
    return spread_positions(n_sampled, max(n_sampled // 4, 32) - 1)


def column_medians(rows: Matrix) -> Array:
    """On the host: one small download costs less than a sort on a GPU."""
    return module_of(rows).asarray(np.sort(to_host(rows), axis=0)[len(rows) // 2])


def describe_pilot(rows: Matrix, xp: ModuleType = np) -> PilotSample:
    """For rows on the host. The origin goes to the module `xp`."""
    origin = column_medians(rows[median_positions(len(rows))])
    offsets = np.subtract(rows, origin, dtype=np.float64)
    return PilotSample(rows, xp.asarray(origin), squared_norms(offsets))
