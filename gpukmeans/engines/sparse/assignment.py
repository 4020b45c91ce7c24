"""The clusters' sums and means over sparse rows, for SciPy or CuPy."""

import numpy as np

from gpukmeans.core import sums
from gpukmeans.core.arrays import widened_on_gpu
from gpukmeans.core.interfaces import Pass
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Indices, Matrix
from gpukmeans.engines.array.engine import ArrayAssignment, ArrayEngine


class SparseAssignment(ArrayAssignment):
    """Its sums hold only the used columns, which `narrowed` gives with the rows in them."""

    _means: Matrix

    def __init__(
        self, engine: ArrayEngine, narrowed: tuple[Indices, SparseRows], n_clusters: int
    ) -> None:
        self._used, self._rows = narrowed
        super().__init__(engine, n_clusters, len(self._used))
        self._row_length = self._rows.mean_length

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        found = super().step(centers)
        self._means = found.means
        return found

    def _move(self, totals: Array, rows: Indices, targets: Array, sources: Array | None) -> None:
        """`sums.scatter_add` for the given rows, into contiguous sums."""
        xp, moved, weights = self.engine.xp, self._rows[rows], self.engine.data.weights_of(rows)
        # The weights' column comes last: one more entry for each row.
        numbers, units = xp.arange(len(moved)), xp.full(len(moved), self.binning.unit)
        owners = xp.concatenate([moved.spread(numbers), numbers])
        columns = xp.concatenate([moved.columns, xp.full(len(moved), moved.n_columns, np.int32)])
        values = xp.concatenate([widened_on_gpu(moved.entries), units])[:, None]
        terms = sums.split_rows(self.binning, values, None if weights is None else weights[owners])
        for clusters, sign in [(targets, 1)] + ([] if sources is None else [(sources, -1)]):
            cells = clusters.astype(np.int64)[owners] * (moved.n_columns + 1) + columns
            with self._adding:
                for index in range(self.binning.n_bins):
                    xp.add.at(totals[index].reshape(-1), cells, sign * terms[index, :, 0])

    def _divide(self, totals: Array, centers: Matrix) -> tuple[Matrix, Array]:
        """Only in the columns where these clusters have entries."""
        xp = self.engine.xp
        columns = xp.flatnonzero((totals[:, :, :-1] != 0).any(axis=(0, 1)))
        places, and_weights = self._used[columns], xp.append(columns, len(self._used))
        narrow, filled = super()._divide(totals.take(and_weights, 2), centers.take(places, 1))
        means = xp.zeros_like(centers)
        means[~filled] = centers[~filled]
        means[:, places] = narrow
        return means, filled

    def means_if_moved(self, indices: Indices, clusters: Indices) -> Matrix:
        xp, means = self.engine.xp, self._means.copy()
        ends = xp.concatenate([clusters, self.labels[indices]])
        involved, ends = xp.unique(ends, return_inverse=True)
        totals = xp.ascontiguousarray(self._sums[:, involved])
        self._move(totals, indices, ends[: len(indices)], ends[len(indices) :])
        means[involved] = self._find_means(totals, self.centers[involved])[0]
        return means
