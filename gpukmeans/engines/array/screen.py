"""Scoring rows against centres by a matrix product, whose error `core.distances` bounds."""

import numpy as np

from gpukmeans.core import distances
from gpukmeans.core.arrays import convert, module_of, squared_norms, widened_on_gpu
from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.threads import map_chunks
from gpukmeans.core.types import Array, Indices, Matrix
from gpukmeans.engines.base import LocalEngine

_MAX_NARROW_FEATURES = 12
"""NumPy pays for each run of values, so shorter rows are turned into columns."""
_MIN_CLUSTERS_IN_A_RUN = 48
"""With fewer, a row's scores are too short a run for `argmin`."""


class Screen:
    """A row's *score* for a centre is their squared distance less the row's squared norm, both
    about an origin among the rows."""

    def __init__(self, engine: LocalEngine, dtype: type) -> None:
        self.dtype, self._data, self._rows, xp = dtype, engine.data, engine.rows, engine.xp
        self._origin = convert(engine.pilot.origin, np.promote_types(engine.dtype, dtype))
        self._widens = dtype == np.float64 and engine.value_range.smallest < 2.0**-126
        self._is_by_columns = xp is not np or engine.n_features <= _MAX_NARROW_FEATURES
        self._is_shifted = self._is_by_columns or _is_offset(engine.pilot)
        if not self._is_shifted:  # the bounds are about as tight, and no row is copied
            self._origin = np.zeros_like(self._origin)
        self._norms: Array | None = None

    def keep_norms(self) -> None:
        """For many passes. Finding them again would be up to a third of each."""
        if self._norms is None:
            xp = self._data.xp
            parts = map_chunks(lambda chunk: self._shift(chunk)[1], xp, *self._rows.shape)
            self._norms = xp.concatenate(parts)

    def factor_of(self, centers: Matrix) -> Matrix:
        """What `scores` takes for these centres."""
        with np.errstate(over="ignore"):
            factor = distances.shift_centers(centers, self._origin, self.dtype)
        return factor if self._is_by_columns else np.asfortranarray(factor)

    def scores(self, factor: Matrix, chosen: slice | Indices) -> tuple[Matrix, Array]:
        """Shaped (n_clusters, n_chosen), and the chosen rows' squared norms."""
        shifted, norms = self._shift(chosen)
        if self._is_by_columns:
            return factor @ shifted, norms
        # BLAS is quicker this way round.
        scores = in_reducible_order((shifted @ factor[:, :-1].T).T)
        scores += factor[:, -1:]
        return scores, norms

    def _shift(self, chosen: slice | Indices) -> tuple[Matrix, Array]:
        rows = self._rows[chosen] if isinstance(chosen, slice) else self._data.take(chosen)
        norms = None if self._norms is None else self._norms[chosen]
        if self._is_by_columns:
            rows = widened_on_gpu(rows) if self._widens else rows
            return distances.shift_rows(rows, self._origin, self.dtype, norms)
        if self._is_shifted:
            rows = np.subtract(rows, self._origin, out=np.empty_like(rows, self.dtype))
        rows = rows.astype(self.dtype, copy=False)
        return rows, squared_norms(rows) if norms is None else norms


def _is_offset(pilot: PilotSample) -> bool:
    """Whether most rows lie nearer to their origin than zero does."""
    origin = pilot.origin.astype(np.float64)
    return bool((pilot.squared_radii < origin @ origin).mean() > 0.5)


def in_reducible_order(scores: Matrix) -> Matrix:
    """Laid out so that a minimum over the clusters, the first axis, reads long runs."""
    xp = module_of(scores)
    is_long = xp is np and len(scores) >= _MIN_CLUSTERS_IN_A_RUN
    return scores if is_long else xp.ascontiguousarray(scores)


def two_lowest(scores: Matrix) -> tuple[Array, Array, Array]:
    """Of each column: the first place of its lowest score, that score, and the second lowest.

    It overwrites the lowest. A column with NaN has NaN for its lowest, and any place.
    """
    xp, (n_clusters, n_rows) = module_of(scores), scores.shape
    if xp is np and not scores.flags.c_contiguous:
        runs, starts = scores.T, np.arange(0, scores.size, n_clusters)
        places = runs.argmin(axis=1)
        lowest = runs.take(starts + places)
        runs.put(starts + places, np.inf)
        return places, lowest, runs.take(starts + runs.argmin(axis=1))
    lowest = scores.min(axis=0)
    if xp is np:  # whose `argmin` along this axis takes many times as long
        marks = np.arange(n_clusters, dtype=np.min_scalar_type(n_clusters))[::-1]
        places = marks[0] - ((scores == lowest).view(np.uint8) * marks[:, None]).max(axis=0)
    else:
        places = scores.argmin(axis=0)
    scores.reshape(-1)[places.astype(np.int64, copy=False) * n_rows + xp.arange(n_rows)] = np.inf
    return places, lowest, scores.min(axis=0)
