"""The half of a pass that follows the labelling: the rows' moves, the sums and the means."""

import math
from abc import abstractmethod

import numpy as np

from gpukmeans.core.interfaces import Pass
from gpukmeans.core.sums import Binning
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.base import LocalAssignment, LocalEngine
from gpukmeans.engines.cpu.dataset import NONE, CpuDataset
from gpukmeans.engines.cpu.kernels import update
from gpukmeans.engines.cpu.kernels.layout import locate
from gpukmeans.engines.jit.thread_pool import CYCLES_PER_WAVE

_NO_SUMS = update.allocate_sums(Binning((), 1.0, False), 0, 0, NONE, 1)
NO_MOVES = update.allocate_moves(_NO_SUMS, 0, 0, np.empty(0, np.int32))
"""For a pass that only labels."""


class CpuAssignment(LocalAssignment):
    """`names` gives the label of the centre at each of the kernel's positions."""

    def __init__(
        self, engine: LocalEngine, data: CpuDataset, centers: Matrix, names: Array
    ) -> None:
        super().__init__(engine)
        self._data, weights = data, data.weights_or_none
        self._sums = update.allocate_sums(self.binning, *centers.shape, weights, data.pool.size)
        self._moves = update.allocate_moves(self._sums, data.n_blocks, data.layout.block, names)
        self.centers, self._means = np.empty_like(centers), np.empty_like(centers)
        self._center_layout, self._mean_layout = locate(self.centers), locate(self._means)
        self._outcomes = np.zeros((3, len(centers)))

    @abstractmethod
    def _label(self) -> None:
        """Label the rows by `centers`, and record their moves."""

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        self.centers[:] = centers
        self._label()
        if self._moves.is_first:
            self._moves = self._moves._replace(is_first=False)
        n_changed = np.add.reduce(self._moves.counts)
        if not self._sums.is_per_worker:
            self._make_moves(n_changed)
        cycles = 60 + self._sums.cells.size / (2 * len(centers))
        arguments = self._center_layout, self._sums, self._mean_layout, self._outcomes[1:]
        self._data.pool.run(update.find_means, len(centers), cycles, *arguments)
        signals = np.add.reduce(self._outcomes, axis=1)
        signals[0] = n_changed
        return Pass(self._means, signals)

    def _make_moves(self, count: int) -> None:
        data, per_item = self._data, -(-len(self.centers) // self._data.pool.size)
        n_items = -(-len(self.centers) // per_item)
        cycles = (count + 1) * (20 + data.n_features) / n_items
        step = -(-data.n_blocks // math.ceil(cycles / CYCLES_PER_WAVE))
        for first in range(0, data.n_blocks, step):
            arguments = data.layout, self._moves, per_item, first, min(first + step, data.n_blocks)
            data.pool.run(update.make_moves, n_items, cycles, *arguments)

    def sums(self) -> Array:
        return self._sums.cells[0, :, :, : self._data.n_features + 1].transpose(1, 0, 2).copy()
