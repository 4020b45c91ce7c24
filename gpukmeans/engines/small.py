"""The array engine for a few rows on the host, where the number of NumPy calls sets the speed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpukmeans.engines.array import MOST_FLOAT32_TERMS, ArrayEngine
from gpukmeans.engines.base import Pass
from gpukmeans.engines.distances import (
    direct_distances,
    is_direct_quicker,
    score_limits,
    screen_margins,
    squared_norms_in_order,
)
from gpukmeans.engines.formulas import corrected_mean_by_count, sum_error
from gpukmeans.engines.sums import cluster_means, split_rows

_LARGEST_SQUARE = 2.0**100
"""With squared norms below this, no score overflows float32."""
_MOST_SCORES = 2**19
_MOST_LIMBS_KEPT = 4
_MOST_TERMS_TO_SETTLE_ALL = 2**11
"""So few take less time than listing the candidates does."""
_MOST_SCORES_IN_FLOAT64 = 2**12
"""So few take no longer than in float32, and leave nothing to settle."""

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
            return self._choose(is_candidate, centers, 0, np.float32).astype(np.int32)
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
        scores = points @ rows.T
        scores *= -2
        scores += center_norms[:, None]
        return scores <= score_limits(scores, *screen_margins(norms, self.n_features))

    def _settle(
        self, indices: np.ndarray, centers: np.ndarray, is_candidate: np.ndarray
    ) -> np.ndarray:
        if len(indices) * centers.size > _MOST_TERMS_TO_SETTLE_ALL:
            return super()._settle(indices, centers, is_candidate)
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
        return float(np.einsum("ij->", np.square(offsets, out=offsets)))

    def _distance_chunks(
        self, centers: np.ndarray, tolerance: float
    ) -> Iterator[tuple[slice, np.ndarray]]:
        if is_direct_quicker(self.rows, centers):
            return iter([(slice(None), direct_distances(self._doubles, centers))])
        return super()._distance_chunks(centers, tolerance)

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
        self._margins = screen_margins(norms, self.n_features)
        width = self.n_features + 1
        self._left = np.empty((n_clusters, width), dtype)
        # Of the full shape, since a broadcast costs more than the arithmetic.
        self._origins = self.survey.origin[None].astype(np.float64).repeat(n_clusters, axis=0)
        self._units = np.full(self._left.shape, self.grid.unit)
        self._weight_cells = np.arange(width - 1, self._left.size, width)[:, None].repeat(width, 1)

    def _find_candidates(self, centers: np.ndarray) -> np.ndarray:
        """As a matrix of int8, of which each column has a 1."""
        shifted = centers - self._origins
        if self._left.itemsize == 4 and not np.vdot(shifted, shifted) < _LARGEST_SQUARE:
            return (np.arange(len(centers))[:, None] == super().nearest(centers)).view(np.int8)
        self._left[:, :-1], self._left[:, -1] = shifted * -2.0, np.vecdot(shifted, shifted)
        scores = self._left @ self._right
        return (scores <= score_limits(scores, *self._margins)).view(np.int8)

    def _keep_winners(self, members: np.ndarray, centers: np.ndarray, listed: np.ndarray) -> None:
        """Leave one candidate to each listed row."""
        winners = self._settle(listed, centers, members.take(listed, 1))
        members[:, listed] = np.arange(len(centers))[:, None] == winners

    def _add_all(self, members: np.ndarray, centers: np.ndarray) -> int:
        if np.count_nonzero(members) > self.n_rows:
            self._keep_winners(members, centers, (members.sum(axis=0) > 1).nonzero()[0])
        self._sums = members.astype(np.float64) @ self._limbs
        return self.n_present

    def _move_changed(self, members: np.ndarray, centers: np.ndarray) -> int:
        """A row with two candidates has at least one new one, so only such rows need settling."""
        entries = members - self._members
        changed = np.maximum.reduce(entries).view(bool).nonzero()[0]
        if not len(changed):
            return 0
        signs = entries.take(changed, 1).astype(np.float64)
        if np.add.reduce(signs, None):
            self._keep_winners(members, centers, changed[np.add.reduce(signs) > 0])
            signs[:] = members.take(changed, 1) - self._members.take(changed, 1)
        self._sums += signs @ self._limbs.take(changed, 1)
        if self.weights is not None:
            signs *= self.weights[changed]
        return int(np.count_nonzero(signs)) // 2

    def reassign(self, centers: np.ndarray, halted: np.ndarray | None = None) -> Pass:
        last = self._last_pass
        if halted and last is not None:
            return last
        if len(self.grid.rounders) >= _MOST_LIMBS_KEPT or not self._is_few(centers):
            return super().reassign(centers)
        if last is None or len(centers) != len(self.centers):
            self._start_afresh(len(centers))
            members = self._find_candidates(centers)
            n_changed = self._add_all(members, centers)
            means, n_filled = self._divide(centers)
        else:
            members = self._find_candidates(centers)
            n_changed = self._move_changed(members, centers)
            is_same = not n_changed and last.signals[1] == len(centers)
            means, n_filled = (last.means, len(centers)) if is_same else self._divide(centers)
        self.centers, self._members = centers.copy(), members
        self.__dict__.pop("labels", None)
        shifts = np.subtract(means, centers, dtype=np.float64)
        self._last_pass = Pass(means, np.array([n_changed, n_filled, np.vdot(shifts, shifts)]))
        return self._last_pass

    def _divide(self, centers: np.ndarray) -> tuple[np.ndarray, int]:
        """`sums.cluster_means`, in fewer steps where every cluster's weight is a count of rows."""
        total, error, is_float64 = self._sums[0], 0.0, centers.itemsize == 8
        for index in range(1, len(self._sums)):
            limb = self._sums[index]
            if is_float64:
                error = sum_error(total, limb) if index == 1 else error + sum_error(total, limb)
            total = total + limb
        counts = total.take(self._weight_cells) / self._units
        if self.weights is not None or np.count_nonzero(counts) < counts.size:
            means, filled = cluster_means(self.grid, self._sums, centers)
            return means, int(np.count_nonzero(filled))
        means = total / counts
        if is_float64:
            means = corrected_mean_by_count(means, total, error, counts)
        return means[:, :-1].astype(centers.dtype), len(centers)
