"""The array engine for sparse rows, written once for SciPy and CuPy."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from gpukmeans.core import sums
from gpukmeans.core.arrays import chunks, convert, to_host, widened_on_gpu
from gpukmeans.core.distances import summation_slack
from gpukmeans.core.interfaces import BatchMeans
from gpukmeans.core.loading import LoadError, preload
from gpukmeans.core.pilot import PilotSample, column_medians, median_positions, pilot_size
from gpukmeans.core.sparse import pairs
from gpukmeans.core.sparse.pairs import TOLERANCE, Centers
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.threads import map_chunks
from gpukmeans.core.totals import SUM_SLACK, add_up, exact_total
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.array import hamerly, neighbors
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.screen import in_reducible_order, two_lowest
from gpukmeans.engines.array.seeder import Measure, MeasuringSeeder
from gpukmeans.engines.array.ties import find_originals
from gpukmeans.engines.base import LocalAssignment
from gpukmeans.engines.seeder import StepwiseSeeder
from gpukmeans.engines.sparse.assignment import SparseAssignment

_MIN_TIES_TO_COMPILE = 2**18
_CANCELLATION_IN_SEEDING = 32
"""A product serves k-means++ where the squared norms are at most so many squared distances."""


class SparseEngine(ArrayEngine):
    """Screens with a sparse product in float64, and rechecks ties by exact distances.

    The sums, and the centres' *table* that the product reads, hold only the used columns.
    """

    rows: SparseRows  # type: ignore[assignment]

    def assignment(self, centers: Matrix) -> LocalAssignment:
        return SparseAssignment(self, self.narrowed, len(centers))

    def seeder_at(self, seeds: Matrix) -> StepwiseSeeder:
        tolerance = _CANCELLATION_IN_SEEDING * self._row_slack
        measure_to = partial(self.measure_to, tolerance=tolerance)
        measure = measure_to(seeds)
        parts = self.map_rows(lambda chunk: measure(chunk).min(axis=0), len(seeds))
        return MeasuringSeeder(self, self.xp.concatenate(parts), measure_to, 2 * tolerance)

    @cached_property
    def _row_slack(self) -> float:
        """How far off `_without_cancellation` is at most, relatively."""
        return (int(self.rows.lengths.max()) + 256) * 2.0**-52

    def _scan_values(self) -> ValueRange:
        if self.rows.size == 0:
            return ValueRange(np.inf, 0.0)
        return ArrayEngine(self.rows.entries[:, None]).value_range

    @cached_property
    def pilot(self) -> PilotSample:
        """That of the dense rows, with a sample that stays sparse."""
        size = pilot_size(self.data.n_positive, self.n_features)
        sample = self.rows[self.data.sample(size)].to(np)
        used, few = sample[median_positions(len(sample))].narrowed()
        origin = np.zeros(self.n_features, self.dtype)
        origin[used] = column_medians(few.to_dense(self.dtype))
        squares = SparseEngine(sample).nearest_squares(origin[None])
        return PilotSample(sample, self.xp.asarray(origin), squares)

    @cached_property
    def narrowed(self) -> tuple[Indices, SparseRows]:
        return self.rows.narrowed()

    # The quick passes, which the compiled engine replaces. NaN and -1 mark what they leave open.

    @cached_property
    def _sizes(self) -> tuple[Floats, Floats]:
        """The rows' squared norms and their slacks."""

        def add_squares(chunk: slice) -> Floats:
            rows = self.rows[chunk]
            return rows.row_sums(self.xp.square(convert(rows.entries, np.float64, copy=False)))

        parts = map_chunks(add_squares, self.xp, self.n_rows, 2 * self.rows.mean_length)
        norms = self.xp.concatenate(parts)
        return norms, pairs.slack(self.rows.lengths, norms)

    def _products(self, chosen: slice | Indices, table: Matrix) -> Matrix:
        """In float64, shaped (n_clusters, n_chosen), though added up in the table's type."""
        rows = self.narrowed[1][chosen]
        if rows.dtype != table.dtype:
            rows = rows.astype(table.dtype)
        return (rows.matrix @ table).astype(np.float64, copy=False).T

    def measure(self, points: Matrix) -> Centers:
        return pairs.measure_centers(points)

    def tabulate(self, points: Matrix) -> Matrix:
        """In the order that each library's product reads without a copy."""
        used, _ = self.narrowed[0], self._sizes  # which threads would each find anew
        table = self.xp.empty((len(used), len(points)), order="C" if self.xp is np else "F")

        def fill(some: slice) -> None:
            table[some] = widened_on_gpu(points.take(used[some], axis=1)).T

        map_chunks(fill, self.xp, len(used), 4 * len(points))
        return table

    def _estimate_squares(
        self, chosen: slice | Indices, centers: Centers, table: Matrix, tolerance: float
    ) -> Matrix:
        """The squared distances of the chosen rows, shaped (n_clusters, n_chosen)."""
        norms, slacks = self._sizes
        squares = self.xp.ascontiguousarray(self._products(chosen, table))
        squares *= -2
        squares += centers.norms[:, None]
        squares += norms[chosen]
        is_sure = squares * tolerance > centers.slacks[:, None] + slacks[chosen]
        return self.xp.where(is_sure, squares, np.nan)

    def _estimate_pairs(
        self, indices: Indices, centers: Centers, clusters: Array, tolerance: float
    ) -> Floats:
        squares = self.xp.empty(len(indices))
        for chunk in chunks(self.xp, len(indices), self.rows.mean_length):
            rows = self.rows[indices[chunk]]
            squares[chunk] = pairs.estimate_distances(rows, centers, clusters[chunk], tolerance)
        return squares

    def _exact_on_host(
        self, rows: SparseRows, indices: Indices, centers: SparseRows, clusters: Indices
    ) -> Floats:
        if self.xp is not np and len(indices) >= _MIN_TIES_TO_COMPILE:
            with suppress(LoadError):
                compiled = preload("gpukmeans.engines.sparse.calls")
                return compiled.exact_distances(rows, indices, centers, clusters)
        return pairs.exact_distances(rows, indices, centers, clusters)

    # Measuring

    def _pair_squares(
        self, indices: Indices, centers: Centers, clusters: Array, tolerance: float = TOLERANCE
    ) -> Floats:
        xp = self.xp
        squares = self._estimate_pairs(indices, centers, clusters, tolerance)
        unsure = xp.flatnonzero(xp.isnan(squares))
        if len(unsure):
            squares[unsure] = self._without_cancellation(indices[unsure], centers, clusters[unsure])
        return squares

    def _without_cancellation(self, indices: Indices, centers: Centers, clusters: Array) -> Floats:
        squares, order = self.xp.empty(len(indices)), clusters.argsort()  # few centres a chunk
        for chunk in chunks(self.xp, len(order), self.rows.mean_length):
            listed = order[chunk]
            squares[listed] = pairs.distances_without_cancellation(
                self.rows[indices[listed]], centers.points, clusters[listed]
            )
        return squares

    def _squares(
        self, chosen: slice | Indices, centers: Centers, table: Matrix, tolerance: float
    ) -> Matrix:
        xp = self.xp
        squares = self._estimate_squares(chosen, centers, table, tolerance)
        unsure = xp.flatnonzero(xp.isnan(squares))
        if len(unsure):
            clusters, places = xp.divmod(unsure, squares.shape[1])
            indices = places + chosen.start if isinstance(chosen, slice) else chosen[places]
            squares[clusters, places] = self._pair_squares(indices, centers, clusters, tolerance)
        return squares

    def exact_distances(self, indices: Indices, centers: Matrix, clusters: Array) -> Floats:
        """Adding in column order is serial work, which the host does for a GPU too."""
        xp = self.xp
        involved = xp.zeros(len(centers), bool)
        involved[clusters] = True
        points = centers if involved.all() else centers[involved]
        sparse_centers = SparseRows.from_dense(points).to(np).astype(np.float64)
        ranks = to_host(involved).cumsum()[to_host(clusters)] - 1
        rows = self.rows
        if xp is not np:
            listed, indices = xp.unique(indices, return_inverse=True)
            rows = rows[listed].to(np)
        return xp.asarray(self._exact_on_host(rows, to_host(indices), sparse_centers, ranks))

    @property
    def tie_margin(self) -> float:
        return 1 + 3 * TOLERANCE + summation_slack(self.n_features)

    def _recheck(self, chosen: Indices, centers: Centers, table: Matrix, labels: Labels) -> None:
        """Write the exact labels of the chosen rows."""
        xp, n_clusters = self.xp, len(centers.points)
        is_original = None
        # The centres are read again for each batch of ties, so batches grow with them.
        width = max(n_clusters // (1 + centers.points.size // 2**19), 1)
        for chunk in chunks(xp, len(chosen), width):
            listed = chosen[chunk]
            squares = self._squares(listed, centers, table, TOLERANCE)
            is_candidate = squares <= squares.min(axis=0) * self.tie_margin
            if xp.count_nonzero(is_candidate) > squares.shape[1]:
                if is_original is None:
                    is_original = find_originals(centers.points, centers.norms)
                is_candidate &= is_original[:, None]
                squares[~is_candidate] = np.inf
                places, clusters = xp.nonzero((is_candidate & (is_candidate.sum(axis=0) > 1)).T)
                if len(places):
                    rows = listed[places]
                    squares[clusters, places] = self.exact_distances(rows, centers.points, clusters)
            labels[listed] = squares.argmin(axis=0).astype(np.int32)

    def _screen_rows(
        self, chosen: Indices | None, centers: Centers, table: Matrix, labels: Labels, gaps: Floats
    ) -> None:
        """Write the rows' Hamerly gaps, and labels that are right where the gap is positive."""
        norms, slacks = self._sizes
        floors = (centers.norms - centers.slacks)[:, None]
        n_chosen = self.n_rows if chosen is None else len(chosen)
        if self._screens_in_float32(centers, table, n_chosen):
            table = table.astype(np.float32)
            # A sum of m products is off by under 2 m u ‖x‖ ‖c‖, and by what underflows.
            sizes = np.sqrt(norms * centers.norms.max())
            slacks = slacks + self.rows.lengths * (sizes * 2.0**-22 + 2.0**-148)

        def screen(chunk: slice) -> None:
            listed = chunk if chosen is None else chosen[chunk]
            scores = in_reducible_order(self._products(listed, table))
            scores *= -2
            scores += floors
            places, lowest, second = two_lowest(scores)
            upper = lowest + norms[listed] + slacks[listed] + 2 * centers.slacks[places]
            lower = second + norms[listed] - slacks[listed]
            labels[listed], gaps[listed] = places, hamerly.find_gaps(upper, lower)

        map_chunks(screen, self.xp, n_chosen, self._width(len(floors)))

    def _screens_in_float32(self, centers: Centers, table: Matrix, n_chosen: int) -> bool:
        """The product waits for the table's rows, so one that outgrows the caches is halved."""
        if self.xp is not np or not self.rows.dtype == centers.points.dtype == np.float32:
            return False
        is_repaid = table.size > 2**19 and n_chosen * self.rows.mean_length > 8 * len(table)
        is_in_range = max(self._sizes[0].max(), centers.norms.max()) < 2.0**120
        return is_repaid and is_in_range and len(table) < 2**23

    def _relabel(
        self, centers: Centers, chosen: Indices | None, labels: Labels, gaps: Floats
    ) -> None:
        table = self.tabulate(centers.points)
        self._screen_rows(chosen, centers, table, labels, gaps)
        self._recheck(self.xp.flatnonzero(~(gaps > 0)), centers, table, labels)

    def relabel(
        self, centers: Matrix, chosen: Indices | None, labels: Labels, gaps: Floats | None = None
    ) -> None:
        assert gaps is not None
        self._relabel(self.measure(centers), chosen, labels, gaps)

    def _nearest(self, centers: Centers) -> Labels:
        labels = self.xp.empty(self.n_rows, np.int32)
        self._relabel(centers, None, labels, self.xp.empty(self.n_rows))
        return labels

    def _label(self, centers: Matrix) -> tuple[Labels, Callable[[], float]]:
        """The labels and their inertia share one pass over the centres, which also checks them."""
        self.check_values()
        measured = self.measure(centers)
        if not float(measured.norms.max()) < np.inf:
            raise ValueError("cluster_centers_ contains NaN, infinity or a value beyond 1e140.")
        labels = self._nearest(measured)
        return labels, partial(self._inertia, measured, labels)

    def inertia(self, centers: Matrix, labels: Labels) -> float:
        return self._inertia(self.measure(centers), labels)

    def _inertia(self, centers: Centers, labels: Labels) -> float:
        squares = self._pair_squares(self.xp.arange(self.n_rows), centers, labels)
        potential = float(add_up(self.data.weighted(squares)))
        # Weights are below 2, so this bounds what cancellation has cost. It seldom nears TOLERANCE.
        lost = 2 * self.n_rows * float(centers.slacks.max()) / (potential or 1.0)
        slack = min(lost, TOLERANCE) + 2 * self._row_slack + SUM_SLACK
        return self.as_inertia(potential, centers.points, labels, slack)

    def exact_potential(self, centers: Matrix, labels: Labels, stop: int | None = None) -> Fraction:
        """The distances that define labels would take a pass over a centre for each row."""
        host = SparseEngine(self.rows.to(np))
        measured = host.measure(to_host(centers))
        terms = host._without_cancellation(np.arange(self.n_rows), measured, to_host(labels))
        if self.weights is not None:
            terms *= to_host(self.weights)
        return exact_total(terms[:stop])

    def nearest(self, centers: Matrix) -> Labels:
        return self._label(centers)[0]

    def label(self, centers: Matrix) -> tuple[Labels, float]:
        labels, inertia = self._label(centers)
        return labels, inertia()

    def _measure_candidates(
        self, centers: Matrix, m: int, prices: Floats | None
    ) -> Iterator[tuple[slice, Indices, Indices, Floats]]:
        """An exact distance takes a pass over the centre, so only near ties get one."""
        assert prices is None
        self.check_values()
        measure = self.measure_to(centers, TOLERANCE)
        for chunk in chunks(self.xp, self.n_rows, len(centers)):
            rough = measure(chunk)
            errors = rough * (self.tie_margin - 1)
            owners, clusters = neighbors.list_candidates(rough, errors, m, None)
            squares: Array = rough[clusters, owners]
            if len(tied := neighbors.find_near_ties(owners, squares, self.tie_margin)):
                rows = owners[tied] + chunk.start
                squares[tied] = self.exact_distances(rows, centers, clusters[tied])
            yield chunk, owners, clusters, squares

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        return self._pair_squares(self.xp.arange(self.n_rows), self.measure(centers), labels)

    def measure_to(self, centers: Matrix, tolerance: float) -> Measure:
        measured, table = self.measure(centers), self.tabulate(centers)
        return lambda chunk: self._squares(chunk, measured, table, tolerance)

    def _width(self, n_clusters: int) -> int:
        return n_clusters + self.rows.mean_length // 4 + 4

    def batch_means(self, centers: Matrix) -> BatchMeans:
        """With a sum for each entry, if those are fewer than the centres' values."""
        xp, binning, (used, rows) = self.xp, self.binning, self.narrowed
        if 4 * rows.size > centers.size:
            return super().batch_means(centers)
        labels, inertia = self._label(centers)
        totals = xp.zeros((binning.n_bins, len(centers), 1))
        weighing = sums.split_rows(binning, xp.empty((len(rows), 0)), self.weights)
        sums.scatter_add(totals, weighing, labels)
        # Of the entries that meet in a cell, any one may hold the sum.
        clusters, cells = rows.spread(labels), rows.cells(labels)
        holders = xp.empty(len(centers) * len(used), np.int64)
        holders[cells] = xp.arange(rows.size)
        holders = holders[cells]
        weights = None if self.weights is None else rows.spread(self.weights)
        held = xp.zeros((binning.n_bins, rows.size, 2))
        terms = sums.split_rows(binning, rows.entries[:, None], weights)
        for index in range(binning.n_bins):
            xp.add.at(held[index].reshape(-1), 2 * holders, terms[index, :, 0])
        held[:, :, 1] = totals[:, :, 0].take(clusters, axis=1)
        means = sums.cluster_means(binning, held, xp.zeros((rows.size, 1), centers.dtype))[0]
        won = to_host(sums.weights_in(binning, totals)) * self.data.weight_scale
        places = clusters, self.rows.columns
        return BatchMeans(won, means.take(holders), inertia, self.label, places)
