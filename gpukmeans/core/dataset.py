"""The dataset of rows that lie in this process, on one device."""

from functools import cached_property
from typing import TypeAlias

import numpy as np

from gpukmeans.core import sampling
from gpukmeans.core.arrays import ScaledRows, center_dtype, module_of
from gpukmeans.core.interfaces import Dataset
from gpukmeans.core.sampling import largest_weight
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.threads import map_parts
from gpukmeans.core.totals import exact_total
from gpukmeans.core.types import Array, Floats, Indices, Matrix

Rows: TypeAlias = Array | ScaledRows | SparseRows


class LocalDataset(Dataset):
    """Rows and weights in one array module.

    Parameters
    ----------
    rows : array of shape (n_rows, n_features)
        Floats, or integers of 8 or 16 bits, with any strides. Never written to.
    weights : float64 array of shape (n_rows,), optional
        Finite and not negative. Only a shard's may all be zero.
    weight_scale : float, optional
        For a shard, that of the whole. By default it brings the largest weight into [1, 2).
    """

    def __init__(
        self, rows: Rows, weights: Floats | None = None, weight_scale: float | None = None
    ) -> None:
        self.rows, self.xp = rows, module_of(rows)
        self.n_rows, self.n_features = rows.shape
        self.dtype, self.is_sparse = center_dtype(rows.dtype), isinstance(rows, SparseRows)
        self.is_weighted, self.weight_scale = weights is not None, weight_scale or 1.0
        self.weights: Floats | None = None
        if weights is not None:
            scale = self.weight_scale = weight_scale or sampling.scale_for(largest_weight(weights))
            self.weights = self.xp.empty(self.n_rows)
            map_parts(lambda part, out: self.xp.divide(part, scale, out=out), weights, self.weights)

    @cached_property
    def n_positive(self) -> int:
        return self.n_rows if self.weights is None else sum(sampling.count_positive(self.weights))

    def total_weight(self) -> float:
        if self.weights is None:
            return self.n_rows
        return float(sum(map_parts(exact_total, self.weights))) * self.weight_scale

    def take(self, indices: Indices) -> Matrix:
        rows = self.rows
        if isinstance(rows, SparseRows):
            return rows[indices].to_dense(self.dtype)
        # Thrice as quick as indexing on short rows, but it would first copy any other layout.
        if type(rows) is np.ndarray and rows.flags.c_contiguous and rows.flags.aligned:
            return rows.take(indices, axis=0).astype(self.dtype, copy=False)
        return self.xp.ascontiguousarray(rows[indices], dtype=self.dtype)

    def read(self, rows: Indices | slice) -> Array | SparseRows:
        return self.rows[rows]

    def weights_of(self, indices: Indices) -> Floats | None:
        return None if self.weights is None else self.weights[indices]

    def weighted(self, values: Floats) -> Floats:
        """A value for each row, times its weight."""
        return values if self.weights is None else values * self.weights

    def sample(self, size: int) -> Indices:
        ranks = sampling.spread_positions(self.n_positive, size)
        if self.weights is None or self.n_positive == self.n_rows:
            return self.xp.asarray(ranks)
        return sampling.find_positive(self.weights, ranks)

    def draw(self, uniforms: Floats, skipped: Indices | None = None) -> Indices:
        if self.weights is None:
            return sampling.draw_evenly(self.n_rows, uniforms, skipped)
        return sampling.draw_weighted(sampling.without(self.weights, skipped), uniforms)
