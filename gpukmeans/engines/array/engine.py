"""Lloyd's passes by matmul distances, argmin and scatter-add, behind Hamerly's bounds."""

import threading
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpukmeans.core import arrays, distances, sums
from gpukmeans.core.arrays import chunks, convert, squared_norms, to_host, widened_on_gpu
from gpukmeans.core.interfaces import Neighbors, Pass
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.threads import map_chunks
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.array import hamerly, neighbors, ties
from gpukmeans.engines.array.screen import Screen, two_lowest
from gpukmeans.engines.array.seeder import Measure, ScreeningSeeder
from gpukmeans.engines.base import LocalAssignment, LocalEngine
from gpukmeans.engines.seeder import StepwiseSeeder

MAX_FLOAT32_TERMS = 2**15
"""In a product whose error bound holds."""
_MIN_VALUES_TO_SCREEN_AGAIN = 2**14
"""Of tied rows. In float64, far sooner than exact distances would, a product parts nearly all."""
_MAX_SHARE_TO_GATHER = 0.8
"""Of the rows. With more to label, it is quicker to read all in order."""


class ArrayEngine(LocalEngine):
    """Screens with a matrix product, and rechecks by exact distances where it can't decide."""

    name = "array"
    _last_screen: Screen | None = None

    def assignment(self, centers: Matrix) -> LocalAssignment:
        return ArrayAssignment(self, len(centers), self.n_features)

    def seeder_at(self, seeds: Matrix) -> StepwiseSeeder:
        return ScreeningSeeder(self, self.nearest_squares(seeds), self._screen())

    def _scan_values(self) -> ValueRange:
        # As unsigned integers, a zero less one is above all else, and so is NaN above infinity.
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        all_but_sign = 2 ** (8 * unsigned.itemsize - 1) - 1

        def scan(chunk: slice) -> tuple[int, int]:
            sizes = self.rows[chunk].astype(self.dtype, copy=False).view(unsigned) & all_but_sign
            largest = int(sizes.max())
            sizes -= unsigned.type(1)
            return int(sizes.min()) + 1, largest

        of_no_values = np.array([np.inf, 0], self.dtype).view(unsigned).tolist()
        found = map_chunks(scan, self.xp, self.n_rows, self.n_features)
        smallest, largest = zip(of_no_values, *found, strict=True)
        bits = np.array([min(smallest), max(largest)], unsigned)
        return ValueRange(*bits.view(self.dtype).tolist())

    @cached_property
    def screen_dtype(self) -> type:
        """float32, unless squares would leave its range or its error bound would not hold."""
        is_in_range = 2.0**-30 < self.value_range.largest < 2.0**50
        return np.float32 if is_in_range and self.n_features <= MAX_FLOAT32_TERMS else np.float64

    def _screen(self) -> Screen:
        dtype = self.screen_dtype if arrays.multiplies_in_full(self.xp) else np.float64
        if self._last_screen is None or self._last_screen.dtype != dtype:
            self._last_screen = Screen(self, dtype)
        return self._last_screen

    def nearest(self, centers: Matrix) -> Labels:
        self.check_values()
        labels = self.xp.empty(self.n_rows, np.int32)
        self.relabel(centers, None, labels)
        return labels

    def relabel(
        self, centers: Matrix, chosen: Indices | None, labels: Labels, gaps: Floats | None = None
    ) -> None:
        """Write the exact labels of the chosen rows or of all, and their Hamerly gaps."""
        screen, n_chosen = self._screen(), self.n_rows if chosen is None else len(chosen)
        factor, is_tied = screen.factor_of(centers), self.xp.empty(n_chosen, bool)
        if gaps is not None:
            screen.keep_norms()

        @np.errstate(over="ignore", invalid="ignore")
        def label(chunk: slice) -> None:
            rows = chunk if chosen is None else chosen[chunk]
            scores, norms = screen.scores(factor, rows)
            labels[rows], lowest, second = two_lowest(scores)
            growth, allowances = distances.screen_margins(norms, self.n_features)
            is_tied[chunk] = ~(second > lowest * growth + allowances)  # as with an overflow's NaN
            if gaps is not None:
                upper, lower = lowest + norms + allowances, second + norms - allowances
                gaps[rows] = hamerly.find_gaps(upper * growth, lower / growth)

        map_chunks(label, self.xp, n_chosen, self._width(len(centers)))
        tied = is_tied.nonzero()[0]
        if len(tied):
            self._break_ties(screen, centers, tied if chosen is None else chosen[tied], labels)

    def _break_ties(self, screen: Screen, centers: Matrix, tied: Indices, labels: Labels) -> None:
        """Many ties may come from a lattice, on which the screen is exact, or from twin centres."""
        if len(tied) > self.n_rows // 16 + 256:
            points = convert(centers, np.float64, copy=False)
            largest = max(float(abs(points).max()), self.value_range.largest)
            terms = [points, self.pilot.origin[None], self.rows]
            if ties.are_scores_exact(terms, largest, screen.dtype):
                return
            originals = ties.find_originals(points, squared_norms(points)).nonzero()[0]
            if len(originals) < len(centers):
                self.relabel(centers[originals], tied, labels)
                labels[tied] = originals[labels[tied]]
                return
        if len(tied) * self.n_features >= _MIN_VALUES_TO_SCREEN_AGAIN:
            screen = Screen(self, np.float64)
        factor = screen.factor_of(centers)

        @np.errstate(over="ignore", invalid="ignore")
        def recheck(chunk: slice) -> None:
            scores, norms = screen.scores(factor, rows := tied[chunk])
            margins = distances.screen_margins(norms, self.n_features)
            is_candidate = ~(scores > distances.score_limits(scores, *margins))
            labels[rows] = ties.recheck(self.rows, rows, centers, is_candidate)

        map_chunks(recheck, self.xp, len(tied), self._width(len(centers)))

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
        fits_float32 = float(abs(centers).max()) < 2.0**50
        screen = self._screen() if fits_float32 else Screen(self, np.float64)
        factor = screen.factor_of(centers)
        for chunk in chunks(self.xp, self.n_rows, self._width(len(centers))):
            scores, norms = screen.scores(factor, chunk)
            growth, allowances = distances.screen_margins(norms, self.n_features)
            errors = scores * (growth - 1) + allowances
            owners, clusters = neighbors.list_candidates(scores, errors, m, prices)
            squares = self.exact_distances(owners + chunk.start, centers, clusters)
            yield chunk, owners, clusters, squares

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        squares, centers = self.xp.empty(self.n_rows), convert(centers, np.float64, copy=False)

        def measure(chunk: slice) -> None:
            own = centers.take(labels[chunk], axis=0)
            squares[chunk] = distances.paired_distances(self.rows[chunk], own)

        map_chunks(measure, self.xp, self.n_rows, 4 * self.n_features)
        return squares

    def measure_to(self, centers: Matrix, tolerance: float) -> Measure:
        """Its squared distances are each within `tolerance`, relatively."""
        origin = convert(self.pilot.origin, np.float64, copy=False)
        left = distances.shift_centers(centers, origin, np.float64)

        def measure(chunk: slice) -> Matrix:
            rows = widened_on_gpu(self.rows[chunk])
            right = distances.shift_rows(rows, origin, np.float64)
            return distances.distance_matrix(rows, right, centers, left, tolerance)

        return measure

    def distances(self, centers: Matrix) -> Matrix:
        dtype = np.promote_types(self.dtype, centers.dtype)
        result = self.xp.empty((self.n_rows, len(centers)), dtype)
        measure = self.measure_to(centers, 1e-9 if dtype == np.float64 else 1e-5)

        def fill(chunk: slice) -> None:
            squares = measure(chunk)
            arrays.store(result[chunk], self.xp.sqrt(squares, out=squares).T)

        self.map_rows(fill, len(centers))
        return result


def _squared_shifts(before: Matrix, after: Matrix) -> Floats:
    def measure(some: slice) -> Floats:
        return distances.paired_distances(after[some], before[some])

    xp = arrays.module_of(before)
    return xp.concatenate(map_chunks(measure, xp, len(before), 2 * before.shape[1], min_rows=1))


class ArrayAssignment(LocalAssignment):
    """Labels the rows that Hamerly's bounds leave open. Those that moved update the sums."""

    engine: ArrayEngine

    def __init__(self, engine: ArrayEngine, n_clusters: int, n_columns: int) -> None:
        super().__init__(engine)
        xp = engine.xp
        self.labels, self._gaps = xp.zeros(engine.n_rows, np.int32), xp.zeros(engine.n_rows)
        self._sums = xp.zeros((self.binning.n_bins, n_clusters, n_columns + 1))
        self._row_length, self._is_first = n_columns + 1, True
        self._adding = threading.Lock()

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        xp, labels = self.engine.xp, self.labels
        before = None if self._is_first else labels.copy()
        chosen = None if self._is_first else self._open_rows(centers)
        self.engine.relabel(centers, chosen, labels, self._gaps)
        changed = self._changed_rows(before, labels)

        def move(chunk: slice) -> None:
            rows = changed[chunk]
            self._move(self._sums, rows, labels[rows], None if before is None else before[rows])

        map_chunks(move, xp, len(changed), 2 * self.binning.n_bins * self._row_length)
        self.centers, self._is_first = centers.copy(), False
        means, filled = self._find_means(self._sums, centers)
        signals = xp.empty(3)
        signals[0] = len(changed)
        signals[1] = xp.count_nonzero(filled)
        signals[2] = _squared_shifts(centers, means).sum()
        return Pass(means, signals)

    def _open_rows(self, centers: Matrix) -> Indices | None:
        """Those whose gaps close as the centres move here, or None for all."""
        xp, n_rows = self.engine.xp, self.engine.n_rows
        losses = xp.asarray(hamerly.find_losses(to_host(_squared_shifts(self.centers, centers))))

        def narrow(chunk: slice) -> Indices:
            gaps = self._gaps[chunk]
            gaps -= losses.take(self.labels[chunk])
            return (~(gaps > 0)).nonzero()[0] + chunk.start

        chosen = xp.concatenate(map_chunks(narrow, xp, n_rows, 4))
        return chosen if len(chosen) <= _MAX_SHARE_TO_GATHER * n_rows else None

    def _changed_rows(self, before: Labels | None, after: Labels) -> Indices:
        """Those of positive weight."""
        xp, weights = self.engine.xp, self.engine.weights
        changed = xp.arange(len(after)) if before is None else (before != after).nonzero()[0]
        return changed if weights is None else changed[weights[changed] > 0]

    def _move(self, totals: Array, rows: Indices, targets: Array, sources: Array | None) -> None:
        data = self.engine.data
        terms = sums.split_rows(self.binning, data.take(rows), data.weights_of(rows))
        with self._adding:
            sums.scatter_add(totals, terms, targets, sources)

    def _find_means(self, totals: Array, centers: Matrix) -> tuple[Matrix, Array]:
        """As `sums.cluster_means`, a few clusters at a time."""
        xp = self.engine.xp
        means, filled = xp.empty_like(centers), xp.empty(len(centers), bool)

        def divide(some: slice) -> None:
            means[some], filled[some] = self._divide(totals[:, some], centers[some])

        map_chunks(divide, xp, len(centers), 4 * totals.shape[2], min_rows=1)
        return means, filled

    def _divide(self, totals: Array, centers: Matrix) -> tuple[Matrix, Array]:
        return sums.cluster_means(self.binning, totals, centers)

    def sums(self) -> Array:
        return self._sums.copy()

    def cluster_weights(self) -> Floats:
        return sums.weights_in(self.binning, self._sums)
