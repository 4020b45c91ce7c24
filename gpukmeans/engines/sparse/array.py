"""The array engine for sparse rows, written once for SciPy and CuPy."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import (
    Array,
    chunks,
    convert,
    module_of,
    squared_norms,
    to_host,
    widened_on_gpu,
)
from gpukmeans.engines.base import Engine, Tally
from gpukmeans.engines.distances import summation_slack
from gpukmeans.engines.loading import LoadError, preload
from gpukmeans.engines.sparse import pairs
from gpukmeans.engines.sparse.pairs import TOLERANCE, Centers
from gpukmeans.engines.sparse.rows import SparseRows
from gpukmeans.engines.sums import Magnitudes, cluster_means, scatter_add, split_rows
from gpukmeans.engines.survey import Survey, column_medians, median_positions
from gpukmeans.engines.ties import find_originals

_MOST_ENTRIES_PER_COLUMN_TO_NARROW = 32
"""With more, work on the columns without entries is too little to be worth avoiding."""
_LEAST_TIES_TO_COMPILE = 2**18


class SparseEngine(ArrayEngine):
    """Screens with a sparse product in float64, and settles ties by exact distances.

    Its rows are `SparseRows`. The sums, and the centres' *table* that the product reads, hold
    only the used columns.
    """

    rows: SparseRows

    @cached_property
    def magnitudes(self) -> Magnitudes:
        if self.rows.size == 0:
            return Magnitudes(np.inf, 0.0)
        return ArrayEngine(self.rows.entries[:, None]).magnitudes

    @cached_property
    def survey(self) -> Survey:
        """That of the dense rows, with a sample that stays sparse."""
        xp = self.xp
        sample = self.rows[self._rows_to_survey()]
        used, few = sample[xp.asarray(median_positions(len(sample)))].narrowed()
        origin = xp.zeros(self.n_features, self.dtype)
        origin[used] = column_medians(few.to_dense(self.dtype))
        radii = type(self)(sample).errors(origin[None], xp.zeros(len(sample), np.int32))
        return Survey(sample, origin, to_host(radii))

    def take(self, indices: Array) -> Array:
        return self.rows[indices].to_dense(self.dtype)

    def offsets(self, members: Array, origins: Array) -> tuple[Array, Callable[[Array], Array]]:
        """In the columns that each set of rows uses, and one more axis for all the others.

        There, every row of a set has the same offset: minus the origin.
        """
        xp, (n_sets, n_members) = module_of(origins), members.shape
        rows, owners = self.rows[members.reshape(-1)].to(xp), xp.arange(members.size)
        cells, places = xp.unique(rows.cells(owners // n_members), return_inverse=True)
        sets = cells // self.n_features
        ranks = xp.arange(len(cells)) - xp.searchsorted(sets, sets)
        rest = convert(origins, np.float64)
        shared = xp.zeros((n_sets, int(ranks.max()) + 2 if len(cells) else 1))
        shared[sets, ranks] = rest.take(cells)
        rest.reshape(-1)[cells] = 0
        shared[:, -1] = xp.sqrt(squared_norms(rest))
        offsets = -shared.repeat(n_members, axis=0)
        offsets[rows.spread(owners), ranks[places]] += widened_on_gpu(rows.entries)

        def restore(vectors: Array) -> Array:
            wide = rest * (vectors[:, -1:] / xp.where(shared[:, -1:] > 0, shared[:, -1:], 1.0))
            wide.reshape(-1)[cells] = vectors[sets, ranks]
            return wide

        return offsets.reshape(n_sets, n_members, -1), restore

    @cached_property
    def _narrowed(self) -> tuple[Array, SparseRows]:
        """The used columns, which include all that have entries, and the rows in them."""
        if self.rows.size > _MOST_ENTRIES_PER_COLUMN_TO_NARROW * self.n_features:
            return self.xp.arange(self.n_features), self.rows
        return self.rows.narrowed()

    def narrowed(self) -> tuple[Engine, Array | None]:
        used, rows = self._narrowed
        if 2 * len(used) > self.n_features:
            return self, None
        weights = None if self.weights is None else self.weights * self.weight_scale
        return self.over(replace(rows, n_columns=len(used) + 1), weights), used

    def reweighted(self, weights: Array) -> Engine:
        return self.over(self.rows, weights)

    # The quick passes, which the compiled engine replaces. NaN and -1 mark what they leave open.

    @cached_property
    def _factor(self) -> tuple[SparseRows, Array, Array]:
        rows = self._narrowed[1].astype(np.float64, copy=False)
        norms = rows.row_sums(rows.entries * rows.entries)
        return rows, norms, pairs.slack(rows.lengths, norms)

    def _measure(self, points: Array) -> Centers:
        return pairs.measure_centers(points)

    def _tabulate(self, points: Array) -> Array:
        """In the order that each library's product reads without a copy."""
        table = widened_on_gpu(points.take(self._narrowed[0], axis=1)).T
        return table.astype(np.float64, order="C" if self.xp is np else "F", copy=False)

    def _estimate_squares(
        self, chosen: slice | Array, centers: Centers, table: Array, tolerance: float
    ) -> Array:
        """The squared distances of the chosen rows, shaped (n_clusters, n_chosen)."""
        rows, norms, slacks = self._factor
        squares = self.xp.ascontiguousarray((rows[chosen].matrix @ table).T)
        squares *= -2
        squares += centers.norms[:, None]
        squares += norms[chosen]
        is_sure = squares * tolerance > centers.slacks[:, None] + slacks[chosen]
        return self.xp.where(is_sure, squares, np.nan)

    def _estimate_errors(self, indices: Array, centers: Centers, clusters: Array) -> Array:
        errors = self.xp.empty(len(indices))
        for chunk in chunks(self.xp, len(indices), self.rows.mean_length):
            errors[chunk] = pairs.estimate_errors(
                self.rows[indices[chunk]], centers, clusters[chunk]
            )
        return errors

    def _walk(
        self, rows: SparseRows, indices: np.ndarray, centers: SparseRows, clusters: np.ndarray
    ) -> np.ndarray:
        if self.xp is not np and len(indices) >= _LEAST_TIES_TO_COMPILE:
            with suppress(LoadError):
                engine = preload("gpukmeans.engines.sparse.cpu").SparseCpuEngine(rows)
                return engine._walk(rows, indices, centers, clusters)
        return pairs.exact_errors(rows, indices, centers, clusters)

    # Measuring

    def _pair_errors(self, indices: Array, centers: Centers, clusters: Array) -> Array:
        xp = self.xp
        errors = self._estimate_errors(indices, centers, clusters)
        doubtful = xp.flatnonzero(xp.isnan(errors))
        if len(doubtful):
            doubtful = doubtful[clusters[doubtful].argsort()]  # so that a chunk meets few centres
        for chunk in chunks(xp, len(doubtful), self.rows.mean_length):
            listed = doubtful[chunk]
            errors[listed] = pairs.errors_without_cancellation(
                self.rows[indices[listed]], centers.points, clusters[listed]
            )
        return errors

    def _squares(
        self, chosen: slice | Array, centers: Centers, table: Array, tolerance: float
    ) -> Array:
        xp = self.xp
        squares = self._estimate_squares(chosen, centers, table, tolerance)
        doubtful = xp.flatnonzero(xp.isnan(squares))
        if len(doubtful):
            clusters, places = xp.divmod(doubtful, squares.shape[1])
            indices = places + chosen.start if isinstance(chosen, slice) else chosen[places]
            squares[clusters, places] = self._pair_errors(indices, centers, clusters)
        return squares

    def exact_errors(self, indices: Array, centers: Array, clusters: Array) -> Array:
        """For the listed pairs, the distance that defines a label.

        Adding in column order is serial work, which the host does for a GPU too.
        """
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
        return xp.asarray(self._walk(rows, to_host(indices), sparse_centers, ranks))

    @property
    def _tie_margin(self) -> float:
        """Squared distances within this factor may be in another order when they are exact."""
        return 1 + 3 * TOLERANCE + summation_slack(self.n_features)

    def _label(self, chosen: Array | None, centers: Centers, table: Array, labels: Array) -> None:
        """Write the exact labels of the chosen rows, or of all."""
        xp, n_clusters = self.xp, len(centers.points)
        is_original = None
        # The centres are read again for each batch of ties, so batches grow with them.
        width = max(n_clusters // (1 + centers.points.size // 2**19), 1)
        for chunk in chunks(xp, self.n_rows if chosen is None else len(chosen), width):
            listed = chunk if chosen is None else chosen[chunk]
            squares = self._squares(listed, centers, table, TOLERANCE)
            is_candidate = squares <= squares.min(axis=0) * self._tie_margin
            if xp.count_nonzero(is_candidate) > squares.shape[1]:
                if is_original is None:
                    is_original = find_originals(centers.points, centers.norms)
                is_candidate &= is_original[:, None]
                squares[~is_candidate] = np.inf
                places, clusters = xp.nonzero((is_candidate & (is_candidate.sum(axis=0) > 1)).T)
                if len(places):
                    indices = places + chunk.start if chosen is None else chosen[chunk][places]
                    squares[clusters, places] = self.exact_errors(indices, centers.points, clusters)
            labels[listed] = squares.argmin(axis=0).astype(np.int32)

    def nearest(self, centers: Array) -> Array:
        measured = self._measure(centers)
        if not float(measured.norms.max()) < np.inf:
            raise ValueError("cluster_centers_ contains NaN, infinity or a value beyond 1e140.")
        labels = self._nearest(measured)
        self._labelled = labels, centers, measured
        return labels

    def _nearest(self, centers: Centers) -> Array:
        labels = self.xp.empty(self.n_rows, np.int32)
        self._label(None, centers, self._tabulate(centers.points), labels)
        return labels

    def errors(self, centers: Array, labels: Array) -> Array:
        """Straight after `nearest`, its measures spare a pass over the centres."""
        last_labels, last_centers, measured = vars(self).pop("_labelled", (None, None, None))
        if labels is not last_labels or centers is not last_centers:
            measured = self._measure(centers)
        return self._pair_errors(self.xp.arange(self.n_rows), measured, labels)

    def _distance_chunks(self, centers: Array, tolerance: float) -> Iterator[tuple[slice, Array]]:
        measured, table = self._measure(centers), self._tabulate(centers)
        for chunk in chunks(self.xp, self.n_rows, len(centers)):
            yield chunk, self._squares(chunk, measured, table, tolerance)

    def gains(self, candidates: Array) -> Array:
        """Rounded, so that the last bits, which vary from run to run on a GPU, break no tie."""
        gains = super().gains(candidates)
        gains /= self.xp.maximum(gains.max(), np.finfo(np.float64).smallest_subnormal)
        return gains.astype(np.float32)

    # Lloyd's loop

    def _summed_sizes(self) -> tuple[int, int]:
        return len(self._narrowed[0]), self.rows.mean_length

    def _move(self, sums: Array, indices: Array, targets: Array, sources: Array | None) -> None:
        """`sums.scatter_add` for the given rows, into contiguous sums."""
        xp, rows, weights = self.xp, self._narrowed[1][indices], self.weights_of(indices)
        # The weights' column comes last: one more entry for each row.
        numbers = xp.arange(len(rows))
        owners = xp.concatenate([rows.spread(numbers), numbers])
        columns = xp.concatenate([rows.columns, xp.full(len(rows), rows.n_columns, np.int32)])
        values = xp.concatenate([widened_on_gpu(rows.entries), xp.full(len(rows), self.grid.unit)])
        limbs = split_rows(self.grid, values[:, None], None if weights is None else weights[owners])
        for clusters, sign in [(targets, 1)] + ([] if sources is None else [(sources, -1)]):
            cells = clusters.astype(np.int64)[owners] * (rows.n_columns + 1) + columns
            for index in range(self.grid.n_limbs):
                xp.add.at(sums[index].reshape(-1), cells, sign * limbs[index, :, 0])

    def _find_means(self, sums: Array, centers: Array) -> tuple[Array, Array]:
        """`sums.cluster_means`, from sums of the used columns."""
        used = self._narrowed[0]
        if len(used) == self.n_features:
            return cluster_means(self.grid, sums, centers)
        narrow_means, filled = cluster_means(self.grid, sums, centers.take(used, axis=1))
        means = self.xp.where(filled[:, None], centers.dtype.type(0), centers)
        means[:, used] = narrow_means
        return means, filled

    def tally(self, centers: Array) -> Tally:
        """With a sum for each entry, if those are fewer than the centres' values."""
        xp, grid, (used, rows) = self.xp, self.grid, self._narrowed
        if 4 * rows.size > centers.size:
            return super().tally(centers)
        labels = self.nearest(centers)
        totals = xp.zeros((grid.n_limbs, len(centers), 1))
        scatter_add(totals, split_rows(grid, xp.empty((len(rows), 0)), self.weights), labels)
        # Of the entries that meet in a cell, any one may hold the sum.
        clusters, cells = rows.spread(labels), rows.cells(labels)
        holders = xp.empty(len(centers) * len(used), np.int64)
        holders[cells] = xp.arange(rows.size)
        holders = holders[cells]
        weights = None if self.weights is None else rows.spread(self.weights)
        sums = xp.zeros((grid.n_limbs, rows.size, 2))
        limbs = split_rows(grid, rows.entries[:, None], weights)
        for index in range(grid.n_limbs):
            xp.add.at(sums[index].reshape(-1), 2 * holders, limbs[index, :, 0])
        sums[:, :, 1] = totals[:, :, 0].take(clusters, axis=1)
        means = cluster_means(grid, sums, xp.zeros((rows.size, 1), centers.dtype))[0]
        won = to_host(totals.sum(axis=0))[:, 0] / grid.unit * self.weight_scale
        return Tally(labels, won, means.take(holders), (clusters, self.rows.columns))

    def sums(self) -> Array:
        sums = self.xp.zeros((*self._sums.shape[:2], self.n_features + 1))
        sums[:, :, self._narrowed[0]], sums[:, :, -1] = self._sums[:, :, :-1], self._sums[:, :, -1]
        return sums

    def means_if_moved(self, indices: Array, clusters: Array) -> Array:
        assert self._last_pass is not None
        xp, means = self.xp, self._last_pass.means.copy()
        ends = xp.concatenate([clusters, self.labels[indices]])
        involved, ends = xp.unique(ends, return_inverse=True)
        sums = xp.ascontiguousarray(self._sums[:, involved])
        self._move(sums, indices, ends[: len(indices)], ends[len(indices) :])
        means[involved] = self._find_means(sums, self.centers[involved])[0]
        return means
