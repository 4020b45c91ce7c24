"""The rows as the cpu engine's kernels read them, and the threads that do."""

import numpy as np

from gpukmeans.core.dataset import LocalDataset, Rows
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Floats, Matrix
from gpukmeans.engines.cpu.kernels.layout import MAX_BATCH, locate
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.jit.compiler import Kernel
from gpukmeans.engines.jit.thread_pool import ThreadPool

NONE = np.empty(0)
"""Stands for an absent array, so that kernels need one compilation."""


class CpuDataset(LocalDataset):
    def __init__(
        self, rows: Rows, weights: Floats | None = None, weight_scale: float | None = None
    ) -> None:
        super().__init__(rows, weights, weight_scale)
        assert not isinstance(rows, SparseRows)
        self.dense, self.layout = rows, locate(rows)
        self.pool = ThreadPool(MAX_BATCH * self.layout.pitch)
        self.n_blocks = -(-self.n_rows // self.layout.block)
        self.weights_or_none = NONE if self.weights is None else self.weights

    def run(
        self, kernel: Kernel, cycles_per_row: float, *arguments: object, by_sixteen: bool = False
    ) -> None:
        """Call `kernel(queue, rows, *arguments)` for all blocks. Some need batches of 16 rows."""
        rows = self.layout
        if by_sixteen and rows.batch != MAX_BATCH:
            rows = rows._replace(batch=MAX_BATCH)
        self.pool.run(kernel, self.n_blocks, rows.block * cycles_per_row, rows, *arguments)

    def padded(self, centers: Matrix) -> Matrix:
        """In float64, and as long as the rows in the buffers."""
        padded = zeros((len(centers), self.layout.pitch), np.float64)
        padded[:, : self.n_features] = centers
        return padded
