"""The array engine for a few rows on the host, where the number of NumPy calls sets the speed."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from gpukmeans.engines.array import MOST_FLOAT32_TERMS, ArrayEngine
from gpukmeans.engines.base import Pass, Tally
from gpukmeans.engines.distances import (
    direct_distances,
    is_direct_quicker,
    score_limits,
    screen_margins,
    shift_centers,
    squared_norms_in_order,
)
from gpukmeans.engines.formulas import corrected_mean_by_count, sum_error
from gpukmeans.engines.sums import cluster_means, scatter_add, split_rows
from gpukmeans.engines.ties import sole_candidates

_LARGEST_SQUARE = 2.0**100
"""With squared norms below this, no score overflows float32."""
_MOST_SCORES = 2**19
_MOST_LIMBS_KEPT = 4
_MOST_ROUGHNESS = 2.0**-22
_LEAST_VALUES_TO_ESTIMATE = 2**15
_MOST_TERMS_TO_SETTLE_ALL = 2**11
"""So few take less time than listing the candidates does."""
_MOST_SCORES_IN_FLOAT64 = 2**12
"""So few take no longer than in float32, and leave nothing to settle."""
_MINUS_TWO = np.array(-2.0)
"""NumPy takes longer to convert a Python number than to multiply a small array."""

# glibc hands freed memory back to the system, beyond twice the largest block that it has seen.
# Without a large one, a small fit spends a third of its time getting those pages again.
np.empty(2**23, np.uint8)


class SmallEngine(ArrayEngine):
    """Keeps every row's limbs, and the clusters' members as a 0/1 matrix of clusters × rows.

    The difference of two such matrices, times the limbs, is the change in the sums.
    """

    sees_bad_values = True

    def nearest(self, centers: np.ndarray) -> np.ndarray:
        """First about the origin 0, which needs no survey and no copy of the rows."""
        is_candidate = self._screen_unshifted(centers) if self._is_few(centers) else None
        n_allowed = self.n_rows + self.n_rows // 16 + 8
        if is_candidate is not None and np.count_nonzero(is_candidate) <= n_allowed:
            marks = np.arange(len(centers), 2 * len(centers), dtype=np.float32)
            labels, undecided = sole_candidates(is_candidate, marks)
            labels -= len(centers)
            if len(undecided):
                labels[undecided] = self._settle(undecided, centers, is_candidate[:, undecided])
            return labels.astype(np.int32)
        self._pending_check(self)
        return super().nearest(centers)

    def _is_few(self, centers: np.ndarray) -> bool:
        return len(centers) * self.n_rows <= _MOST_SCORES and self.n_features <= MOST_FLOAT32_TERMS

    def _screen_unshifted(self, centers: np.ndarray) -> np.ndarray | None:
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
        return scores <= score_limits(scores, *screen_margins(norms, self.n_features))

    def _settle(
        self, indices: np.ndarray, centers: np.ndarray, is_candidate: np.ndarray
    ) -> np.ndarray:
        if len(indices) * centers.size > _MOST_TERMS_TO_SETTLE_ALL:
            clusters, columns = is_candidate.nonzero()
            exact = np.full(is_candidate.shape, np.inf)
            exact[clusters, columns] = self.exact_errors(indices[columns], centers, clusters)
            return exact.argmin(axis=0)
        differences = np.subtract(self.rows[indices][:, None], centers, dtype=np.float64)
        return squared_norms_in_order(differences).argmin(axis=1)

    @cached_property
    def _doubles(self) -> np.ndarray:
        return np.ascontiguousarray(self.rows[:], np.float64)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._doubles.take(indices, axis=0).astype(self.dtype, copy=False)

    def errors(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if len(centers) == 1:
            return direct_distances(self._doubles, centers)[0]
        return super().errors(centers, labels)

    def inertia(self, centers: np.ndarray, labels: np.ndarray) -> float:
        if self.is_weighted:
            return super().inertia(centers, labels)
        offsets = centers.astype(np.float64).take(labels, axis=0)
        offsets -= self.rows[:]
        if 64 <= self.n_features <= 2**13:  # BLAS is quicker, and still on one thread
            return float(np.vecdot(offsets, offsets).sum())
        return float(np.einsum("ij->", np.square(offsets, out=offsets)))

    def _distance_chunks(
        self, centers: np.ndarray, tolerance: float
    ) -> Iterator[tuple[slice, np.ndarray]]:
        if is_direct_quicker(self.rows, centers):
            return iter([(slice(None), direct_distances(self._doubles, centers))])
        return super()._distance_chunks(centers, tolerance)

    # Seeding

    @cached_property
    def _all_weights(self) -> np.ndarray:
        return np.ones(self.n_rows) if self.weights is None else self.weights

    def gains(self, candidates: np.ndarray) -> np.ndarray:
        if not is_direct_quicker(self.rows, candidates):
            return super().gains(candidates)
        if self.rows.size >= _LEAST_VALUES_TO_ESTIMATE and self._screen_dtype == np.float32:
            right, norms = self._kept_rows(np.float32)
            weights = self._all_weights.astype(np.float32)
            savings = shift_centers(candidates, self.survey.origin, np.float32) @ right
            np.subtract((self._seed_errors - norms).astype(np.float32), savings, out=savings)
            gains = np.maximum(savings, 0, out=savings) @ weights
            if gains.max() > 1e-3 * (norms @ weights):  # else the product's rounding could matter
                self._trial_errors = None
                return gains
        errors = self._seed_errors
        self._trial_errors = np.minimum(direct_distances(self._doubles, candidates), errors)
        return (errors - self._trial_errors).dot(self._all_weights)

    def add_seed(self, candidates: np.ndarray, choice: np.ndarray) -> None:
        if self._trial_errors is not None:
            return super().add_seed(candidates, choice)
        found = direct_distances(self._doubles, candidates[choice][None])[0]
        np.minimum(self._seed_errors, found, out=self._seed_errors)

    # Lloyd's loop

    @cached_property
    def labels(self) -> np.ndarray:
        numbers = np.arange(len(self._members), dtype=np.float32)
        return numbers.dot(self._members.astype(np.float32)).astype(np.int32)

    @cached_property
    def _limbs(self) -> np.ndarray:
        return split_rows(self.grid, self.rows[:], self.weights)

    def _start_afresh(self, n_clusters: int) -> None:
        is_tiny = n_clusters * self.n_rows <= _MOST_SCORES_IN_FLOAT64
        dtype = np.float64 if is_tiny else self._screen_dtype
        self._right, norms = self._kept_rows(dtype)
        blur = self._roughness if self._allows_rough_means else 0.0
        factor, allowances = screen_margins(norms, self.n_features, blur)
        self._margins: tuple[np.ndarray, np.ndarray] = np.array(factor, dtype), allowances
        width = self.n_features + 1
        self._left = np.empty((n_clusters, width), dtype)
        self._left_parts = self._left[:, :-1], self._left[:, -1]
        # Of the full shape, since a broadcast costs more than the arithmetic.
        self._origins = self.survey.origin[None].astype(np.float64).repeat(n_clusters, axis=0)
        self._weight_cells = np.arange(width - 1, self._left.size, width)[:, None].repeat(width, 1)

    @cached_property
    def _roughness(self) -> float:
        """How far a plain quotient of the sums can lie from the mean. Folding the limbs of a value
        and of a weight, and dividing, round at most 7 times. In float32 the two are the same."""
        longest = math.sqrt(self.n_features) * self.magnitudes.largest
        return 2.0**-49 * longest if self.dtype == np.float64 else 0.0

    @cached_property
    def _allows_rough_means(self) -> bool:
        """Not if a far offset or outlier would leave the screen nothing to decide."""
        return self._roughness <= _MOST_ROUGHNESS * self.survey.radius(0.5)

    def _find_candidates(self, shifted: np.ndarray) -> np.ndarray:
        """As a matrix of int8, of which each column has a 1."""
        factors, norms = self._left_parts
        factors[:], norms[:] = shifted * _MINUS_TWO, np.vecdot(shifted, shifted)
        scores = self._left.dot(self._right)
        return (scores <= score_limits(scores, *self._margins)).view(np.int8)

    def _keep_winners(self, members: np.ndarray, centers: np.ndarray, listed: np.ndarray) -> None:
        """Leave one candidate to each listed row."""
        winners = self._settle(listed, centers, members.take(listed, 1))
        members[:, listed] = np.arange(len(centers))[:, None] == winners

    def _add_all(self, members: np.ndarray, centers: np.ndarray) -> int:
        if np.count_nonzero(members) > self.n_rows:
            self._keep_winners(members, centers, (members.sum(axis=0) > 1).nonzero()[0])
        self._members, self._sums = members, members.astype(np.float64) @ self._limbs
        return self.n_present

    def _move_changed(self, members: np.ndarray, get_centers: Callable[[], np.ndarray]) -> int:
        """A row with two candidates has at least one new one, so only such rows need settling."""
        before, self._members = self._members, members
        entries = members - before
        changed = np.maximum.reduce(entries).view(bool).nonzero()[0]
        if not len(changed):
            return 0
        signs = entries.take(changed, 1).astype(np.float64)
        if np.add.reduce(signs, None):
            self._keep_winners(members, get_centers(), changed[np.add.reduce(signs) > 0])
            signs[:] = members.take(changed, 1) - before.take(changed, 1)
        self._sums = self._sums + signs @ self._limbs.take(changed, 1)
        if self.weights is not None:
            signs *= self.weights[changed]
        return int(np.count_nonzero(signs)) // 2

    def tally(self, centers: np.ndarray) -> Tally:
        """Without the survey and the shifted rows, which only later passes repay."""
        grid = self.grid
        if len(grid.rounders) >= _MOST_LIMBS_KEPT:
            return super().tally(centers)
        labels = self.nearest(centers)
        sums = np.zeros((grid.n_limbs, len(centers), self.n_features + 1))
        scatter_add(sums, self._limbs, labels)
        weights = sums[:, :, -1].sum(axis=0) / grid.unit * self.weight_scale
        return Tally(labels, weights, cluster_means(grid, sums, centers)[0])

    def reassign(self, centers: np.ndarray, halted: np.ndarray | None = None) -> Pass:
        if halted and self._last_pass is not None:
            return self._last_pass
        return self.advance(centers, np.zeros(3), 1)[0]

    def advance(
        self, centers: np.ndarray, limits: np.ndarray, most_passes: int
    ) -> tuple[Pass, int]:
        """Later passes screen against plain quotients, and find the true means only to settle."""
        if len(self.grid.rounders) >= _MOST_LIMBS_KEPT or not self._is_few(centers):
            return super().reassign(centers), 1
        n_changed, n_passes = self._first_pass(centers), 1
        most_shift = (math.sqrt(limits[2]) + 2 * len(centers) * self._roughness) ** 2 * 1.001
        least_changed, unit = float(limits[0]), np.array(self.grid.unit)
        rough, sources = centers.astype(np.float64), None

        def get_centers() -> np.ndarray:
            """Of the latest pass: the given ones, or the means of the sums before it."""
            return centers if sources is None else self._divide(sources, centers)[0]

        while n_changed > least_changed and n_passes < most_passes and self._allows_rough_means:
            total = np.add.reduce(self._sums)
            weights = total.take(self._weight_cells) / unit
            if np.count_nonzero(weights) < weights.size:
                break
            means = (total / weights)[:, :-1].astype(centers.dtype).astype(np.float64, copy=False)
            shifts = means - rough
            if np.vdot(shifts, shifts) <= most_shift:
                break
            rough, sources = means, self._sums
            members = self._find_candidates(rough - self._origins)
            n_changed, n_passes = self._move_changed(members, get_centers), n_passes + 1
        self.centers = get_centers().copy()
        self.__dict__.pop("labels", None)
        if sources is self._sums:  # no row moved, so the centres are the means
            means, n_filled = self.centers.copy(), len(centers)
        else:
            means, n_filled = self._divide(self._sums, self.centers)
        shifts = np.subtract(means, self.centers, dtype=np.float64)
        self._last_pass = Pass(means, np.array([n_changed, n_filled, np.vdot(shifts, shifts)]))
        return self._last_pass, n_passes

    def _first_pass(self, centers: np.ndarray) -> int:
        """From centres that may lie anywhere. Gives the number of rows that changed."""
        is_fresh = self._last_pass is None or len(centers) != len(self.centers)
        if is_fresh:
            self._start_afresh(len(centers))
        shifted = centers - self._origins
        if self._left.itemsize == 8 or np.vdot(shifted, shifted) < _LARGEST_SQUARE:
            members = self._find_candidates(shifted)
        else:
            members = (np.arange(len(centers))[:, None] == super().nearest(centers)).view(np.int8)
        if is_fresh:
            return self._add_all(members, centers)
        return self._move_changed(members, lambda: centers)

    def _divide(self, sums: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, int]:
        """`sums.cluster_means`, in fewer steps where every cluster's weight is a count of rows."""
        total, error, is_float64 = sums[0], 0.0, centers.itemsize == 8
        for index in range(1, len(sums)):
            limb = sums[index]
            if is_float64:
                error = sum_error(total, limb) if index == 1 else error + sum_error(total, limb)
            total = total + limb
        counts = total.take(self._weight_cells) / self.grid.unit
        if self.weights is not None or np.count_nonzero(counts) < counts.size:
            means, filled = cluster_means(self.grid, sums, centers)
            return means, int(np.count_nonzero(filled))
        means = total / counts
        if is_float64:
            means = corrected_mean_by_count(means, total, error, counts)
        return means[:, :-1].astype(centers.dtype), len(centers)
