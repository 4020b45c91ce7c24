"""The array engine for a few rows on the host, where the number of NumPy calls sets the speed."""

from functools import cached_property, partial

import numpy as np

from gpukmeans.core import distances, sums
from gpukmeans.core.formulas import corrected_mean_by_count, sum_error
from gpukmeans.core.interfaces import BatchMeans, Pass
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.array.engine import MAX_FLOAT32_TERMS, ArrayEngine
from gpukmeans.engines.array.seeder import Measure, MeasuringSeeder
from gpukmeans.engines.array.ties import sole_candidates
from gpukmeans.engines.base import LocalAssignment
from gpukmeans.engines.seeder import StepwiseSeeder

_LARGEST_SQUARE = 2.0**100
"""With squared norms below this, no score overflows float32."""
_MAX_SCORES = 2**19
_MAX_BINS_KEPT = 4
_MIN_VALUES_TO_SCREEN = 2**15
_MAX_TERMS_TO_RECHECK_ALL = 2**11
"""So few take less time than listing the candidates does."""
_MINUS_TWO = np.array(-2.0)
"""NumPy takes longer to convert a Python number than to multiply a small array."""


class SmallEngine(ArrayEngine):
    def assignment(self, centers: Matrix) -> LocalAssignment:
        if self.binning.n_bins <= _MAX_BINS_KEPT and self._is_few(centers):
            return SmallAssignment(self, len(centers))
        return super().assignment(centers)

    def seeder_at(self, seeds: Matrix) -> StepwiseSeeder:
        if self.rows.size >= _MIN_VALUES_TO_SCREEN:
            return super().seeder_at(seeds)
        return MeasuringSeeder(self, self.nearest_squares(seeds), self._measure_directly)

    def _measure_directly(self, centers: Matrix) -> Measure:
        return lambda chunk: distances.direct_distances(self.doubles[chunk], centers)

    def _is_few(self, centers: Matrix) -> bool:
        return len(centers) * self.n_rows <= _MAX_SCORES and self.n_features <= MAX_FLOAT32_TERMS

    @cached_property
    def doubles(self) -> Matrix:
        return np.ascontiguousarray(self.rows[:], np.float64)

    def shifted_rows(self, dtype: type) -> tuple[Matrix, Array]:
        """As `distances.shift_rows` gives them. They are kept."""
        if dtype not in self._shifted:
            origin = self.pilot.origin.astype(np.promote_types(self.dtype, dtype), copy=False)
            self._shifted[dtype] = distances.shift_rows(self.rows[:], origin, dtype)
        return self._shifted[dtype]

    @cached_property
    def _shifted(self) -> dict[type, tuple[Matrix, Array]]:
        return {}

    @cached_property
    def terms(self) -> Array:
        return sums.split_rows(self.binning, self.rows[:], self.weights)

    def nearest(self, centers: Matrix) -> Labels:
        """First about the origin 0, which needs no pilot sample and no copy of the rows."""
        is_candidate = self._screen_unshifted(centers) if self._is_few(centers) else None
        n_allowed = self.n_rows + self.n_rows // 16 + 8
        if is_candidate is None or np.count_nonzero(is_candidate) > n_allowed:
            return super().nearest(centers)
        marks = np.arange(len(centers), 2 * len(centers), dtype=np.float32)
        labels, undecided = sole_candidates(is_candidate, marks)
        labels -= len(centers)
        if len(undecided):
            labels[undecided] = self.recheck(undecided, centers, is_candidate[:, undecided])
        return labels.astype(np.int32)

    def _screen_unshifted(self, centers: Matrix) -> Array | None:
        """None if any value is huge or not finite."""
        dtype = np.promote_types(self.dtype, centers.dtype)
        rows, points = self.rows[:].astype(dtype, copy=False), centers.astype(dtype, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            norms, center_norms = np.vecdot(rows, rows), np.vecdot(points, points)
        if not (norms.max() < _LARGEST_SQUARE and center_norms.max() < _LARGEST_SQUARE):
            return None
        factors = np.multiply(points.T, -2, order="C")
        # BLAS multiplies small matrices much sooner if neither is transposed.
        products = (rows @ factors).T if self.n_features > len(centers) else factors.T @ rows.T
        scores = np.ascontiguousarray(products)
        scores += center_norms[:, None]
        margins = distances.screen_margins(norms, self.n_features)
        return scores <= distances.score_limits(scores, *margins)

    def recheck(self, indices: Indices, centers: Matrix, is_candidate: Array) -> Array:
        """The exact labels of some rows, each a column of `is_candidate`."""
        if len(indices) * centers.size > _MAX_TERMS_TO_RECHECK_ALL:
            clusters, columns = is_candidate.nonzero()
            exact = np.full(is_candidate.shape, np.inf)
            exact[clusters, columns] = self.exact_distances(indices[columns], centers, clusters)
            return exact.argmin(axis=0)
        differences = np.subtract(self.rows[indices][:, None], centers, dtype=np.float64)
        return distances.squared_norms_in_order(differences).argmin(axis=1)

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        if len(centers) == 1:
            return distances.direct_distances(self.doubles, centers)[0]
        return super().squared_distances(centers, labels)

    def total_potential(self, centers: Matrix, labels: Labels) -> float:
        if self.weights is not None:
            return super().total_potential(centers, labels)
        offsets = centers.astype(np.float64).take(labels, axis=0)
        offsets -= self.rows[:]
        if 64 <= self.n_features <= 2**13:  # BLAS is quicker, and still on one thread
            return float(np.vecdot(offsets, offsets).sum())
        return float(np.square(offsets, out=offsets).sum())

    def measure_to(self, centers: Matrix, tolerance: float) -> Measure:
        if distances.is_direct_quicker(self.rows, centers):
            return self._measure_directly(centers)
        return super().measure_to(centers, tolerance)

    def batch_means(self, centers: Matrix) -> BatchMeans:
        """Without the pilot sample and the shifted rows, which only later passes repay."""
        binning = self.binning
        if binning.n_bins > _MAX_BINS_KEPT:
            return super().batch_means(centers)
        labels = self.nearest(centers)
        totals = np.zeros((binning.n_bins, len(centers), self.n_features + 1))
        sums.scatter_add(totals, self.terms, labels)
        weights = sums.weights_in(binning, totals) * self.data.weight_scale
        means = sums.cluster_means(binning, totals, centers)[0]
        return BatchMeans(weights, means, partial(self.inertia, centers, labels), self.label)


class SmallAssignment(LocalAssignment):
    """Keeps the clusters' members as a 0/1 matrix of clusters × rows.

    The difference of two such matrices, times the rows' terms, is the change in the sums.
    """

    engine: SmallEngine

    def __init__(self, engine: SmallEngine, n_clusters: int) -> None:
        super().__init__(engine)
        # Very few scores take no longer in float64, and need no conversions.
        is_tiny = n_clusters * engine.n_rows <= 2**12
        self._right, norms = engine.shifted_rows(np.float64 if is_tiny else engine.screen_dtype)
        factor, allowances = distances.screen_margins(norms, engine.n_features)
        self._margins: tuple[Array, Array] = np.array(factor, norms.dtype), allowances
        self._left = np.empty((n_clusters, width := engine.n_features + 1), norms.dtype)
        self._factors, self._norms = self._left[:, :-1], self._left[:, -1]
        # Of the full shape, since a broadcast costs more than the arithmetic.
        self._origins = engine.pilot.origin[None].astype(np.float64).repeat(n_clusters, axis=0)
        self._weight_cells = np.arange(width - 1, self._left.size, width)[:, None].repeat(width, 1)
        self._unit = np.array(self.binning.unit)
        self._members: Array | None = None
        self._means: Matrix | None = None

    @cached_property
    def labels(self) -> Labels:  # type: ignore[override]
        assert self._members is not None
        numbers = np.arange(len(self.centers), dtype=np.float32)
        return numbers.dot(self._members.astype(np.float32)).astype(np.int32)

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        goes_on = centers is self._means  # which lie among the rows, and which nobody writes to
        self.centers, shifted = centers if goes_on else centers.copy(), centers - self._origins
        if goes_on or self._left.itemsize == 8 or np.vdot(shifted, shifted) < _LARGEST_SQUARE:
            is_candidate = self._screen(shifted)
        else:
            is_candidate = np.arange(len(centers))[:, None] == self.engine.nearest(centers)
        before, members = self._members, is_candidate.view(np.int8)
        n_changed = self._add_all(members) if before is None else self._move(before, members)
        self._members = members
        vars(self).pop("labels", None)  # which are found only on demand
        if goes_on and not n_changed:
            return Pass(centers, np.array([0.0, len(centers), 0.0]))
        means, n_filled = self._divide(self._sums, centers)
        self._means = means if n_filled == len(means) else None
        shifts = np.subtract(means, centers, dtype=np.float64)
        return Pass(means, np.array([n_changed, n_filled, np.vdot(shifts, shifts)]))

    def _screen(self, shifted: Array) -> Array:
        self._factors[:], self._norms[:] = shifted * _MINUS_TWO, np.vecdot(shifted, shifted)
        scores = self._left.dot(self._right)
        return scores <= distances.score_limits(scores, *self._margins)

    def _keep_winners(self, members: Array, listed: Indices) -> None:
        """Leave one candidate to each listed row."""
        winners = self.engine.recheck(listed, self.centers, members.take(listed, 1))
        members[:, listed] = np.arange(len(members))[:, None] == winners

    def _add_all(self, members: Array) -> int:
        if np.count_nonzero(members) > self.engine.n_rows:
            self._keep_winners(members, (members.sum(axis=0) > 1).nonzero()[0])
        self._sums: Array = members.astype(np.float64) @ self.engine.terms
        return self.engine.data.n_positive

    def _move(self, before: Array, members: Array) -> int:
        """A row with two candidates has at least one new one, so only such rows need a recheck."""
        entries = members - before
        changed = np.maximum.reduce(entries).view(bool).nonzero()[0]
        if not len(changed):
            return 0
        signs = entries.take(changed, 1).astype(np.float64)
        if np.add.reduce(signs, None):
            self._keep_winners(members, changed[np.add.reduce(signs) > 0])
            signs[:] = members.take(changed, 1) - before.take(changed, 1)
        self._sums += signs @ self.engine.terms.take(changed, 1)
        if self.engine.weights is not None:
            signs *= self.engine.weights[changed]
        return int(np.count_nonzero(signs)) // 2

    def _divide(self, totals: Array, centers: Matrix) -> tuple[Matrix, int]:
        """`sums.cluster_means`, in fewer steps where every cluster's weight is a count of rows."""
        total, error, is_float64 = totals[0], 0.0, centers.itemsize == 8
        for index in range(1, len(totals)):
            part = totals[index]
            if is_float64:
                error = sum_error(total, part) if index == 1 else error + sum_error(total, part)
            total = total + part
        counts = total.take(self._weight_cells) / self._unit
        if self.engine.weights is not None or np.count_nonzero(counts) < counts.size:
            means, filled = sums.cluster_means(self.binning, totals, centers)
            return means, int(np.count_nonzero(filled))
        means = total / counts
        if is_float64:
            means = corrected_mean_by_count(means, total, error, counts)
        return means[:, :-1].astype(centers.dtype), len(centers)

    def sums(self) -> Array:
        return self._sums.copy()
