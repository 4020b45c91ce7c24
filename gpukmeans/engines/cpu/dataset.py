"""The rows as the cpu engine's kernels read them, and the threads that do."""

from functools import cached_property

import numpy as np

from gpukmeans.core.dataset import LocalDataset, Rows
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Floats, Matrix
from gpukmeans.engines.cpu.kernels.memory import Layout, locate
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.team import Team

NONE = np.empty(0)
"""Stands for an absent array, so that kernels need one compilation."""


class CpuDataset(LocalDataset):
    def __init__(
        self, rows: Rows, weights: Floats | None = None, weight_scale: float | None = None
    ) -> None:
        super().__init__(rows, weights, weight_scale)
        assert not isinstance(rows, SparseRows)
        self.dense, self.layout, self.team = rows, locate(rows), Team()
        self.n_blocks = -(-self.n_rows // self.layout.block)
        self.weights_or_none = NONE if self.weights is None else self.weights
        self.buffers = self.allocate_buffers(self.layout)

    def allocate_buffers(self, rows: Layout) -> Array:
        return zeros((self.team.size, round_up(rows.batch, 4) * rows.pitch), np.float64)

    def run(
        self, kernel: object, cycles_per_row: float, *arguments: object, rows: Layout | None = None
    ) -> None:
        """Run a kernel that starts with the rows, or another view of them, and read buffers."""
        buffers = self.buffers if rows is None else self.allocate_buffers(rows)
        rows = rows or self.layout
        n_blocks = -(-rows.n_rows // rows.block)
        self.team.run(kernel, n_blocks, rows.block * cycles_per_row, rows, buffers, *arguments)

    def padded(self, centers: Matrix) -> Matrix:
        """In float64, and as long as the rows in the buffers."""
        padded = zeros((len(centers), self.layout.pitch), np.float64)
        padded[:, : self.n_features] = centers
        return padded

    @cached_property
    def by_sixteen(self) -> tuple[Layout, Array]:
        """The rows in batches of 16, and buffers for them."""
        if self.layout.batch == 16:
            return self.layout, self.buffers
        rows = locate(self.dense, min_batch=16)
        return rows, self.allocate_buffers(rows)
