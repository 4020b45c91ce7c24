"""The sparse engine on all cores: compiled quick passes, and Hamerly bounds."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpukmeans.core.arrays import chunks
from gpukmeans.core.distances import summation_slack
from gpukmeans.core.interfaces import Pass
from gpukmeans.core.sparse.pairs import Centers, slack
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.threads import Result
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.array import hamerly
from gpukmeans.engines.base import LocalAssignment
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.simd import DOUBLES
from gpukmeans.engines.jit.thread_pool import ThreadPool
from gpukmeans.engines.sparse import calls, kernels
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.engines.sparse.assignment import SparseAssignment
from gpukmeans.engines.sparse.calls import frozen


class SparseCpuEngine(SparseEngine):
    """Multiplies each entry with up to 64 centres at once. Centres that stay put cost little."""

    name = "cpu"

    @cached_property
    def pool(self) -> ThreadPool:
        return ThreadPool()

    @cached_property
    def _arrays(self) -> kernels.Rows:
        return calls.arrays_of(self.rows)

    @cached_property
    def narrow_arrays(self) -> kernels.Rows:
        return self._arrays._replace(columns=frozen(self.narrowed[1].columns))

    @cached_property
    def _row_sizes(self) -> kernels.Sizes:
        norms = self.nearest_squares(np.zeros((1, self.n_features), self.dtype))
        return kernels.Sizes(norms, slack(self.rows.lengths, norms))

    def assignment(self, centers: Matrix) -> LocalAssignment:
        return SparseCpuAssignment(self, centers)

    def map_rows(self, function: Callable[[slice], Result], n_clusters: int) -> list[Result]:
        """On this thread, since the kernels share out their own work."""
        return [function(chunk) for chunk in chunks(np, self.n_rows, n_clusters)]

    def _widened(self, points: Matrix) -> Matrix:
        return frozen(points, np.promote_types(points.dtype, self.dtype))

    def compare(self, points: Matrix, others: Matrix) -> Array:
        """For each point, its squared distance from the other, and in how many columns."""
        found = np.empty((2, len(points)))
        arguments = frozen(points), frozen(others), found
        self.pool.run(kernels.compare_centers, len(points), 20 + self.n_features, *arguments)
        return found

    def measure(self, points: Matrix) -> Centers:
        points = self._widened(points)
        norms, lengths = self.compare(points, np.zeros((1, self.n_features), points.dtype))
        return Centers(points, norms, lengths, slack(lengths, norms))

    def tabulate(self, points: Matrix) -> Matrix:
        points = self._widened(points)
        table = zeros((len(self.narrowed[0]), kernels.table_width(len(points))), points.dtype)
        self.fill(table, points, np.arange(len(points)))
        return table

    def fill(self, table: Matrix, points: Matrix, clusters: Indices) -> None:
        arguments = frozen(points), clusters, self.narrowed[0], table
        calls.run(self.pool, kernels.fill_table, len(table), 1 + 3 * len(clusters), *arguments)

    def _multiply(self, kernel: object, count: int, table: Matrix, *arguments: object) -> None:
        pool = ThreadPool(table.shape[1] + 16)  # padded, so that workers share no cache line
        cycles = (self.rows.mean_length + 10) * (3 + table.shape[1] / 8)
        calls.run(pool, kernel, count, cycles, self.narrow_arrays, table, *arguments)

    def _estimate_squares(
        self, chosen: slice | Indices, centers: Centers, table: Matrix, tolerance: float
    ) -> Matrix:
        indices = np.arange(chosen.start, chosen.stop) if isinstance(chosen, slice) else chosen
        squares = np.empty((len(centers.points), len(indices)))
        arguments = indices, self._row_sizes, centers, tolerance, squares
        self._multiply(kernels.estimate_squares, len(indices), table, *arguments)
        return squares

    def _estimate_pairs(
        self, indices: Indices, centers: Centers, clusters: Array, tolerance: float
    ) -> Floats:
        squares, cycles = np.empty(len(indices)), 20 + 5 * self.rows.mean_length
        pairs = self._arrays, frozen(indices, np.int64), centers, frozen(clusters, np.int32)
        calls.run(
            self.pool, kernels.estimate_distances, len(squares), cycles, *pairs, tolerance, squares
        )
        return squares

    def _exact_on_host(
        self, rows: SparseRows, indices: Indices, centers: SparseRows, clusters: Indices
    ) -> Floats:
        floats = replace(rows, entries=self._arrays.entries)
        return calls.exact_distances(floats, indices, centers, clusters)

    def assign(
        self, centers: Centers, table: Matrix, squared_drifts: Floats, gaps: Floats, labels: Labels
    ) -> None:
        """Bring the labels and their Hamerly gaps up to date for centres that have moved."""
        rounding = summation_slack(self.n_features)
        losses = hamerly.find_losses(squared_drifts)
        floors = np.full(table.shape[1], np.inf)
        floors[: len(losses)] = centers.norms - centers.slacks
        arguments = self._row_sizes, floors, centers.slacks, rounding, losses, gaps, labels
        self._multiply(kernels.screen_rows, self.n_rows, table, *arguments)
        self._recheck(np.flatnonzero(labels < 0), centers, table, labels)

    def _nearest(self, centers: Centers) -> Labels:
        drifts, gaps = np.zeros(len(centers.points)), np.zeros(self.n_rows)
        labels = np.zeros(self.n_rows, np.int32)
        self.assign(centers, self.tabulate(centers.points), drifts, gaps, labels)
        return labels


class SparseCpuAssignment(SparseAssignment):
    engine: SparseCpuEngine

    def __init__(self, engine: SparseCpuEngine, centers: Matrix) -> None:
        # The kernels lay the sums out in their own way.
        super().__init__(engine, engine.narrowed, n_clusters=0)
        n_clusters, n_used = len(centers), len(self._used)
        width = round_up(n_used + DOUBLES, DOUBLES)
        self._cells = zeros((n_clusters, self.binning.n_bins, width), np.float64)
        self._sums = self._cells[:, :, : n_used + 1].transpose(1, 0, 2)
        self._means, self._outcomes = np.empty_like(centers), np.zeros((2, n_clusters))

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        engine = self.engine
        if self._is_first:
            self.centers, self._table = centers.copy(), engine.tabulate(centers)
            before, drifts, is_new = None, np.zeros(len(centers)), np.ones(len(centers), bool)
        else:
            squares, n_different = engine.compare(centers, self.centers)
            before, drifts, is_new = self.labels.copy(), squares, n_different > 0
            np.copyto(self.centers, centers, where=True if is_new.all() else is_new[:, None])
            engine.fill(self._table, centers, np.flatnonzero(is_new))
        engine.assign(engine.measure(self.centers), self._table, drifts, self._gaps, self.labels)
        changed, self._is_first = self._changed_rows(before, self.labels), False
        self._update(self._list_moves(changed, before), is_new)
        return Pass(self._means, np.array([len(changed), *self._outcomes.sum(axis=1)]))

    def _list_moves(self, rows: Indices, before: Labels | None) -> kernels.Moves:
        clusters, n_clusters = self.labels[rows], len(self.centers)
        weights = np.ones(len(rows)) if self.engine.weights is None else self.engine.weights[rows]
        if before is not None:
            clusters = np.concatenate([before[rows], clusters])
            rows, weights = np.concatenate([rows, rows]), np.concatenate([-weights, weights])
        order = clusters.astype(np.min_scalar_type(n_clusters)).argsort(kind="stable")
        starts = np.bincount(clusters + 1, minlength=n_clusters + 1).cumsum()
        return kernels.Moves(rows[order], weights[order], starts)

    def _update(self, moves: kernels.Moves, is_new: Array) -> None:
        """Find the sums, mean and shift of each cluster whose rows or centre have changed."""
        engine, binning = self.engine, self.binning
        clusters = np.flatnonzero(is_new | (np.diff(moves.starts) > 0))
        rounders = np.array(binning.rounders, np.float64)
        sums = kernels.Sums(self._cells, self._used, rounders, *binning[1:])
        n_entries = len(moves.rows) * self._row_length / max(len(clusters), 1)
        cycles = 100 + engine.n_features + binning.n_bins * (self._cells.shape[2] + 5 * n_entries)
        arguments = engine.narrow_arrays, moves, sums, clusters, self.centers, self._means
        engine.pool.run(kernels.update_clusters, len(clusters), cycles, *arguments, self._outcomes)
