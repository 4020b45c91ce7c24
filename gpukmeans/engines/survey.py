"""Where the bulk of the rows lies, from a sample that outliers don't sway."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.arrays import Array, ArrayModule, module_of, squared_norms, to_host

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Survey(NamedTuple):
    sample: Array
    """Rows of positive weight in the centres' type; all of them, if they are few. Dense ones are
    on the host."""
    origin: Array
    """A median of each column, in the centres' type. Screens work about this point."""
    squared_radii: np.ndarray
    """From the origin to each sampled row, on the host."""

    def radius(self, share: float) -> float:
        """The distance from the origin within which this share of the sample lies."""
        rank = int(share * (len(self.squared_radii) - 1))
        return float(np.partition(self.squared_radii, rank)[rank]) ** 0.5


def _golden_shares(count: int) -> np.ndarray:
    multiples = np.arange(count) * _GOLDEN_RATIO
    return multiples - np.floor(multiples)


_FIRST_SHARES = _golden_shares(4096)
_FIRST_SHARES.flags.writeable = False


def spread_shares(count: int) -> np.ndarray:
    """Numbers in [0, 1), of which every run is evenly spread."""
    return _FIRST_SHARES[:count] if count <= len(_FIRST_SHARES) else _golden_shares(count)


def spread_positions(n_rows: int, size: int) -> np.ndarray:
    """Up to `size` positions spread over the rows, in step with no period that they may have."""
    return np.arange(n_rows) if n_rows <= size else (spread_shares(size) * n_rows).astype(np.int64)


def median_positions(n_sampled: int) -> np.ndarray:
    """The part of a sample whose median is the origin."""
    return spread_positions(n_sampled, max(n_sampled // 4, 32) - 1)


def column_medians(rows: Array) -> Array:
    """On the host: one small download costs less than a sort on a GPU."""
    return module_of(rows).asarray(np.sort(to_host(rows), axis=0)[len(rows) // 2])


def take_survey(sample: np.ndarray, xp: ArrayModule = np) -> Survey:
    """With its origin in the module `xp`."""
    origin = column_medians(sample[median_positions(len(sample))])
    offsets = np.subtract(sample, origin, dtype=np.float64)
    return Survey(sample, xp.asarray(origin), squared_norms(offsets))
