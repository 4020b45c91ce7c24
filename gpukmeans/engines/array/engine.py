"""Lloyd's passes by matmul distances, argmin and scatter-add, and those of k-means++."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from gpukmeans.core import arrays, distances, sums
from gpukmeans.core.arrays import chunks, convert, squared_norms, widened_on_gpu
from gpukmeans.core.dataset import Rows
from gpukmeans.core.interfaces import Neighbors, Pass
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.array import neighbors, ties
from gpukmeans.engines.array.seeder import ScreeningSeeder
from gpukmeans.engines.base import LocalAssignment, LocalEngine, SharedStats
from gpukmeans.engines.seeder import StepwiseSeeder

MAX_FLOAT32_TERMS = 2**15
"""In a product whose error bound holds."""
_MAX_VALUES_KEPT = 2**20
"""Shifted rows are kept between passes only for data this small."""

Shifted = tuple[Matrix, Array]
"""What `shift_rows` gives."""
Norms = dict[tuple[int, int], Array]
"""The shifted rows' squared norms, by their chunk's ends."""


class ArrayEngine(LocalEngine):
    """Screens with a matrix product, and rechecks by exact distances where it can't decide."""

    name = "array"

    def __init__(
        self, rows: Rows, weights: Floats | None = None, shared: SharedStats | None = None
    ) -> None:
        super().__init__(rows, weights, shared)
        self._kept: dict[type, Shifted] = {}

    def assignment(self, centers: Matrix) -> LocalAssignment:
        return ArrayAssignment(self, len(centers), self.n_features)

    def seeder_at(self, seeds: Matrix) -> StepwiseSeeder:
        dtype = self.screen_dtype if arrays.multiplies_in_full(self.xp) else np.float64
        norms: Norms = {}  # finding them again would be half of each seed's work
        scores = partial(self._scores, dtype=dtype, known=norms)
        return ScreeningSeeder(self, self.nearest_squares(seeds), scores)

    def _scan_values(self) -> ValueRange:
        # As unsigned integers, a zero less one is above all else, and so is NaN above infinity.
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        smallest, largest = np.array([np.inf, 0], self.dtype).view(unsigned).tolist()
        all_but_sign = 2 ** (8 * unsigned.itemsize - 1) - 1
        for chunk in chunks(self.xp, self.n_rows, self.n_features):
            sizes = self.rows[chunk].astype(self.dtype, copy=False).view(unsigned) & all_but_sign
            largest = max(largest, int(sizes.max()))
            sizes -= unsigned.type(1)
            smallest = min(smallest, int(sizes.min()) + 1)
        return ValueRange(*np.array([smallest, largest], unsigned).view(self.dtype).tolist())

    @cached_property
    def screen_dtype(self) -> type:
        """float32, unless squares would leave its range or its error bound would not hold."""
        is_in_range = 2.0**-30 < self.value_range.largest < 2.0**50
        return np.float32 if is_in_range and self.n_features <= MAX_FLOAT32_TERMS else np.float64

    def _shifted_chunks(
        self, n_clusters: int, dtype: type, known: Norms | None = None
    ) -> Iterator[tuple[slice, Shifted]]:
        for chunk in chunks(self.xp, self.n_rows, max(n_clusters, self.n_features)):
            if self.rows.size <= _MAX_VALUES_KEPT:
                right, norms = self.shifted_rows(dtype)
                yield chunk, (right[:, chunk], norms[chunk])
            elif known is None:
                yield chunk, self._shift(chunk, dtype)
            else:
                right, norms = self._shift(chunk, dtype, known.get((chunk.start, chunk.stop)))
                known[chunk.start, chunk.stop] = norms
                yield chunk, (right, norms)

    def _shift(self, chunk: slice, dtype: type, norms: Array | None = None) -> Shifted:
        origin = convert(self.pilot.origin, np.promote_types(self.dtype, dtype), copy=False)
        rows = self.rows[chunk]
        if self.xp is not np and dtype == np.float64 and self.value_range.smallest < 2.0**-126:
            rows = widened_on_gpu(rows)
        return distances.shift_rows(rows, origin, dtype, norms)

    def shifted_rows(self, dtype: type) -> Shifted:
        """All of them, which are then kept."""
        if dtype not in self._kept:
            self._kept[dtype] = self._shift(slice(None), dtype)
        return self._kept[dtype]

    def _scores(
        self, centers: Matrix, dtype: type, known: Norms | None = None
    ) -> Iterator[tuple[slice, Matrix, Array]]:
        """Of each chunk, shaped (n_clusters, n_rows), and its shifted rows' squared norms."""
        left = distances.shift_centers(centers, self.pilot.origin, dtype)
        for chunk, (right, norms) in self._shifted_chunks(len(centers), dtype, known):
            yield chunk, left @ right, norms

    def nearest(self, centers: Matrix) -> Labels:
        self.check_values()
        xp = self.xp
        dtype = self.screen_dtype if arrays.multiplies_in_full(xp) else np.float64
        labels = xp.empty(self.n_rows, np.int32)
        marks: Array = xp.arange(len(centers), 2 * len(centers), dtype=dtype)
        undecided, has_sought_cause = ties.Undecided(self.rows, centers, labels), False
        with np.errstate(over="ignore", invalid="ignore"):
            for chunk, scores, norms in self._scores(centers, dtype):
                margins = distances.screen_margins(norms, self.n_features)
                # True for the NaN of an overflow.
                is_candidate = ~(scores > distances.score_limits(scores, *margins))
                del scores
                marked, tied = ties.sole_candidates(is_candidate, marks)
                xp.subtract(marked, len(centers), out=labels[chunk], casting="unsafe")
                if len(tied) > len(norms) // 16 + 256 and not has_sought_cause:
                    has_sought_cause = True
                    if (found := self._nearest_without_ties(centers, dtype)) is not None:
                        return found
                if len(tied):
                    undecided.add(chunk.start, tied, is_candidate)
            undecided.recheck()
        return labels

    def _nearest_without_ties(self, centers: Matrix, dtype: type) -> Labels | None:
        """`nearest`, if its many ties come from a lattice or from repeated centres."""
        points = convert(centers, np.float64, copy=False)
        largest = max(float(abs(points).max()), self.value_range.largest)
        if ties.are_scores_exact([points, self.pilot.origin[None], self.rows], largest, dtype):
            labels = self.xp.empty(self.n_rows, np.int32)
            for chunk, scores, _ in self._scores(centers, dtype):
                labels[chunk] = scores.argmin(axis=0)
            return labels
        originals = ties.find_originals(points, squared_norms(points)).nonzero()[0].astype(np.int32)
        if len(originals) == len(centers):
            return None
        return originals[ArrayEngine.nearest(self, centers[originals])]

    def nearest_m(self, centers: Matrix, m: int, prices: Floats | None = None) -> Neighbors:
        xp, shape = self.xp, (self.n_rows, m)
        found = Neighbors(xp.empty(shape), xp.empty(shape, np.int32))
        for chunk, owners, clusters, squares in self._measure_candidates(centers, m, prices):
            keys = squares if prices is None else squares + prices[clusters]
            places = neighbors.first_of_each(owners, keys, chunk.stop - chunk.start, m)
            found.squares[chunk], found.indices[chunk] = squares[places], clusters[places]
        return found

    def _measure_candidates(
        self, centers: Matrix, m: int, prices: Floats | None
    ) -> Iterator[tuple[slice, Indices, Indices, Floats]]:
        """For each chunk, the pairs that `list_candidates` gives, and their squared distances."""
        self.check_values()
        fits_float32 = float(abs(centers).max()) < 2.0**50 and arrays.multiplies_in_full(self.xp)
        dtype = self.screen_dtype if fits_float32 else np.float64
        for chunk, scores, norms in self._scores(centers, dtype):
            factor, allowances = distances.screen_margins(norms, self.n_features)
            errors = scores * (factor - 1) + allowances
            owners, clusters = neighbors.list_candidates(scores, errors, m, prices)
            squares = self.exact_distances(owners + chunk.start, centers, clusters)
            yield chunk, owners, clusters, squares

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        squares, centers = self.xp.empty(self.n_rows), widened_on_gpu(centers)
        for chunk in chunks(self.xp, self.n_rows, self.n_features):
            own = centers.take(labels[chunk], axis=0)
            squares[chunk] = distances.paired_distances(self.rows[chunk], own)
        return squares

    def distance_chunks(self, centers: Matrix, tolerance: float) -> Iterator[tuple[slice, Matrix]]:
        """Squared distances, shaped (n_clusters, n_rows), each within `tolerance`, relatively."""
        left = distances.shift_centers(centers, self.pilot.origin, np.float64)
        for chunk, right in self._shifted_chunks(len(centers), np.float64):
            rows = self.rows[chunk]
            yield chunk, distances.distance_matrix(rows, right, centers, left, tolerance)

    def distances(self, centers: Matrix) -> Matrix:
        dtype = np.promote_types(self.dtype, centers.dtype)
        result = self.xp.empty((self.n_rows, len(centers)), dtype)
        for chunk, squares in self.distance_chunks(centers, 1e-9 if dtype == np.float64 else 1e-5):
            arrays.store(result[chunk], self.xp.sqrt(squares, out=squares).T)
        return result


class ArrayAssignment(LocalAssignment):
    """Labels all rows anew in each pass. Only those that changed cluster touch the sums."""

    def __init__(self, engine: LocalEngine, n_clusters: int, n_columns: int) -> None:
        super().__init__(engine)
        self._sums = engine.xp.zeros((self.binning.n_bins, n_clusters, n_columns + 1))
        self._row_length, self._is_first = n_columns + 1, True

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        xp, before = self.engine.xp, None if self._is_first else self.labels
        labels = self.engine.nearest(centers)
        changed = self._changed_rows(before, labels)
        for chunk in chunks(xp, len(changed), self.binning.n_bins * self._row_length):
            rows = changed[chunk]
            self._move(self._sums, rows, labels[rows], None if before is None else before[rows])
        self.centers, self.labels, self._is_first = centers.copy(), labels, False
        means, filled = self._find_means(self._sums, centers)
        signals = xp.empty(3)
        signals[0] = len(changed)
        signals[1] = xp.count_nonzero(filled)
        signals[2] = distances.paired_distances(means, centers).sum()
        return Pass(means, signals)

    def _changed_rows(self, before: Labels | None, after: Labels) -> Indices:
        """Those of positive weight."""
        xp, weights = self.engine.xp, self.engine.weights
        changed = xp.arange(len(after)) if before is None else (before != after).nonzero()[0]
        return changed if weights is None else changed[weights[changed] > 0]

    def _move(self, totals: Array, rows: Indices, targets: Array, sources: Array | None) -> None:
        weights = self.engine.data.weights_of(rows)
        terms = sums.split_rows(self.binning, self.engine.rows[rows], weights)
        sums.scatter_add(totals, terms, targets, sources)

    def _find_means(self, totals: Array, centers: Matrix) -> tuple[Matrix, Array]:
        return sums.cluster_means(self.binning, totals, centers)

    def sums(self) -> Array:
        return self._sums.copy()

    def cluster_weights(self) -> Floats:
        return sums.weights_in(self.binning, self._sums)
