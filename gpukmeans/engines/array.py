"""The array engine: matmul distances, argmin and scatter-add, written once for NumPy and CuPy."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpukmeans.engines.arrays import (
    Array,
    chunks,
    convert,
    multiplies_in_full,
    squared_norms,
    store,
    widened_on_gpu,
)
from gpukmeans.engines.base import Engine, Pass
from gpukmeans.engines.distances import (
    distance_matrix,
    paired_distances,
    score_limits,
    screen_margins,
    shift_centers,
    shift_rows,
)
from gpukmeans.engines.masses import draw_by_mass
from gpukmeans.engines.sums import Magnitudes, cluster_means, scatter_add, split_rows
from gpukmeans.engines.ties import Ties, are_scores_exact, find_originals, sole_candidates

MOST_FLOAT32_TERMS = 2**15
"""In a product whose error bound holds."""
_MOST_VALUES_KEPT = 2**20
"""Shifted rows are kept between passes only for data this small."""


class ArrayEngine(Engine):
    """Screens with a matrix product, and settles by exact distances where it can't decide."""

    name = "array"

    def __init__(self, rows: Array, weights: Array | None = None) -> None:
        super().__init__(rows, weights)
        self._kept: dict[type, tuple[Array, Array]] = {}
        self._last_pass: Pass | None = None
        self._trial_errors: Array = None
        self._seeding_norms: dict[tuple[int, int], Array] | None = None

    @cached_property
    def magnitudes(self) -> Magnitudes:
        # As unsigned integers, a zero less one is above all else, and so is NaN above infinity.
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        smallest, largest = np.array([np.inf, 0], self.dtype).view(unsigned).tolist()
        all_but_sign = 2 ** (8 * unsigned.itemsize - 1) - 1
        for chunk in chunks(self.xp, self.n_rows, self.n_features):
            sizes = self.rows[chunk].astype(self.dtype, copy=False).view(unsigned) & all_but_sign
            largest = max(largest, int(sizes.max()))
            sizes -= unsigned.type(1)
            smallest = min(smallest, int(sizes.min()) + 1)
        return Magnitudes(*np.array([smallest, largest], unsigned).view(self.dtype).tolist())

    @cached_property
    def _screen_dtype(self) -> type:
        """float32, unless squares would leave its range or its error bound would not hold."""
        is_in_range = 2.0**-30 < self.magnitudes.largest < 2.0**50
        return np.float32 if is_in_range and self.n_features <= MOST_FLOAT32_TERMS else np.float64

    def _shifted_chunks(
        self, n_clusters: int, dtype: type
    ) -> Iterator[tuple[slice, tuple[Array, Array]]]:
        for chunk in chunks(self.xp, self.n_rows, max(n_clusters, self.n_features)):
            if self.rows.size <= _MOST_VALUES_KEPT:
                right, norms = self._kept_rows(dtype)
                yield chunk, (right[:, chunk], norms[chunk])
            else:
                yield chunk, self._shift(chunk, dtype)

    def _shift(self, chunk: slice, dtype: type) -> tuple[Array, Array]:
        origin = convert(self.survey.origin, np.promote_types(self.dtype, dtype), copy=False)
        rows = self.rows[chunk]
        if self.xp is not np and dtype == np.float64 and self.magnitudes.smallest < 2.0**-126:
            rows = widened_on_gpu(rows)
        if self._seeding_norms is None or dtype != np.float64:
            return shift_rows(rows, origin, dtype)
        # Finding the norms again would be half of each seed's work.
        span = chunk.start, chunk.stop
        right, norms = shift_rows(rows, origin, dtype, self._seeding_norms.get(span))
        self._seeding_norms[span] = norms
        return right, norms

    def _kept_rows(self, dtype: type) -> tuple[Array, Array]:
        if dtype not in self._kept:
            self._kept[dtype] = self._shift(slice(None), dtype)
        return self._kept[dtype]

    def _scores(self, centers: Array, dtype: type) -> Iterator[tuple[slice, Array, Array]]:
        """Of each chunk, shaped (n_clusters, n_rows), and its shifted rows' squared norms."""
        left = shift_centers(centers, self.survey.origin, dtype)
        for chunk, (right, norms) in self._shifted_chunks(len(centers), dtype):
            yield chunk, left @ right, norms

    def nearest(self, centers: Array) -> Array:
        xp = self.xp
        dtype = self._screen_dtype if multiplies_in_full(xp) else np.float64
        labels = xp.empty(self.n_rows, np.int32)
        marks = xp.arange(len(centers), 2 * len(centers), dtype=dtype)
        ties, has_sought_cause = Ties(self.rows, centers, labels), False
        with np.errstate(over="ignore", invalid="ignore"):
            for chunk, scores, norms in self._scores(centers, dtype):
                limits = score_limits(scores, *screen_margins(norms, self.n_features))
                is_candidate = ~(scores > limits)  # true for the NaN of an overflow
                del scores
                marked, undecided = sole_candidates(is_candidate, marks)
                xp.subtract(marked, len(centers), out=labels[chunk], casting="unsafe")
                if len(undecided) > len(norms) // 16 + 256 and not has_sought_cause:
                    has_sought_cause = True
                    if (found := self._nearest_without_ties(centers, dtype)) is not None:
                        return found
                if len(undecided):
                    ties.add(chunk.start, undecided, is_candidate)
            ties.settle()
        return labels

    def _nearest_without_ties(self, centers: Array, dtype: type) -> Array | None:
        """`nearest`, if its many ties come from a lattice or from repeated centres."""
        points = convert(centers, np.float64, copy=False)
        largest = max(float(abs(points).max()), self.magnitudes.largest)
        if are_scores_exact([points, self.survey.origin[None], self.rows], largest, dtype):
            labels = self.xp.empty(self.n_rows, np.int32)
            for chunk, scores, _ in self._scores(centers, dtype):
                labels[chunk] = scores.argmin(axis=0)
            return labels
        originals = find_originals(points, squared_norms(points)).nonzero()[0].astype(np.int32)
        if len(originals) == len(centers):
            return None
        return originals[ArrayEngine.nearest(self, centers[originals])]

    def errors(self, centers: Array, labels: Array) -> Array:
        errors, centers = self.xp.empty(self.n_rows), widened_on_gpu(centers)
        for chunk in chunks(self.xp, self.n_rows, self.n_features):
            errors[chunk] = paired_distances(self.rows[chunk], centers.take(labels[chunk], axis=0))
        return errors

    def _distance_chunks(self, centers: Array, tolerance: float) -> Iterator[tuple[slice, Array]]:
        left = shift_centers(centers, self.survey.origin, np.float64)
        for chunk, shifted in self._shifted_chunks(len(centers), np.float64):
            yield chunk, distance_matrix(self.rows[chunk], shifted, centers, left, tolerance)

    def distances(self, centers: Array) -> Array:
        dtype = np.promote_types(self.dtype, centers.dtype)
        result = self.xp.empty((self.n_rows, len(centers)), dtype)
        for chunk, squares in self._distance_chunks(centers, 1e-9 if dtype == np.float64 else 1e-5):
            store(result[chunk], self.xp.sqrt(squares, out=squares).T)
        return result

    def forget_labels(self) -> None:
        self._last_pass = None
        self._trial_errors = self._seeding_norms = None  # frees what seeding left

    def reassign(self, centers: Array, halted: Array | None = None) -> Pass:
        xp = self.xp
        if halted and self._last_pass is not None:
            return self._last_pass
        labels = self.nearest(centers)
        is_first = self._last_pass is None or len(centers) != len(self.centers)
        n_summed, row_length = self._summed_sizes()
        if is_first:
            self._sums = xp.zeros((self.grid.n_limbs, len(centers), n_summed + 1))
        changed = self._moved(labels, None if is_first else self.labels)
        for chunk in chunks(xp, len(changed), self.grid.n_limbs * row_length):
            indices = changed[chunk]
            sources = None if is_first else self.labels[indices]
            self._move(self._sums, indices, labels[indices], sources)
        self.centers, self.labels = centers.copy(), labels
        means, filled = self._find_means(self._sums, centers)
        signals = xp.empty(3)
        signals[0] = len(changed)
        signals[1] = xp.count_nonzero(filled)
        signals[2] = paired_distances(means, centers).sum()
        self._last_pass = Pass(means, signals)
        return self._last_pass

    def _summed_sizes(self) -> tuple[int, int]:
        """How many columns have sums, and how many terms a typical row adds to them."""
        return self.n_features, self.n_features + 1

    def _moved(self, labels: Array, before: Array | None) -> Array:
        """The rows of positive weight whose label isn't the one before."""
        moved = self.xp.arange(self.n_rows) if before is None else (labels != before).nonzero()[0]
        return moved if self.weights is None else moved[self.weights[moved] > 0]

    def _move(self, sums: Array, indices: Array, targets: Array, sources: Array | None) -> None:
        limbs = split_rows(self.grid, self.rows[indices], self.weights_of(indices))
        scatter_add(sums, limbs, targets, sources)

    def _find_means(self, sums: Array, centers: Array) -> tuple[Array, Array]:
        return cluster_means(self.grid, sums, centers)

    def sums(self) -> Array:
        return self._sums.copy()

    def cluster_weights(self) -> Array:
        return self._sums[:, :, -1].sum(axis=0) / self.grid.unit

    def start_seeding(self, seed: Array) -> None:
        self._seeding_norms = {}
        self._seed_errors = self.errors(seed, self.xp.zeros(self.n_rows, np.int32))

    def draw(self, uniforms: Array) -> Array:
        errors = self._seed_errors
        return draw_by_mass(errors if self.weights is None else errors * self.weights, uniforms)

    def gains(self, candidates: Array) -> Array:
        xp = self.xp
        self._trial_errors = xp.empty((len(candidates), self.n_rows))
        gains = xp.zeros(len(candidates))
        for chunk, squares in self._distance_chunks(candidates, 1e-7):
            errors = self._seed_errors[chunk]
            savings = errors - xp.minimum(squares, errors, out=self._trial_errors[:, chunk])
            gains += savings.sum(axis=1) if self.weights is None else savings @ self.weights[chunk]
        return gains

    def add_seed(self, candidates: Array, choice: Array) -> None:
        self._seed_errors = self._trial_errors.take(choice, axis=0)
        self._trial_errors = None
