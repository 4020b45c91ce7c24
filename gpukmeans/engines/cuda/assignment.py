"""Lloyd's passes for one number of centres: a search, and the launches that follow it."""

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.interfaces import Pass
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.base import LocalAssignment, LocalEngine
from gpukmeans.engines.cuda.dataset import CudaDataset
from gpukmeans.engines.cuda.kernels import update
from gpukmeans.engines.cuda.launcher import Graph, Launch
from gpukmeans.engines.cuda.search import Search
from gpukmeans.engines.cuda.tiles import n_blocks, round_up

_MAX_CONTENDED_CELLS = 2**14
"""Sums with fewer cells are kept in several copies, so that atomics don't queue on them."""


class CudaAssignment(LocalAssignment):
    """A pass is two launches: the search's opening, and a graph of all the rest."""

    def __init__(self, engine: LocalEngine, data: CudaDataset, search: Search) -> None:
        super().__init__(engine)
        xp, self._data, self._search = data.xp, data, search
        self.centers, self.labels = search.centers, search.state.labels
        self._means, self._sums = xp.empty(self.centers.shape, data.dtype), self._new_sums()
        # Three signals, a count of passes and three limits: one upload resets the last four.
        self._numbers, self._not_halted = xp.zeros(7), xp.zeros(1, bool)
        self._progress = update.Progress(self._numbers[:4], self._numbers[4:], xp.zeros(1, bool))
        self._found = Pass(self._means, self._numbers[:3])
        updating = self._bind_move_rows(), self._bind_close_pass()
        self._rest_of_pass = Graph(*search.screening, *search.rechecking, *updating)

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        """Several passes are queued at once. Those after one that meets a limit do nothing."""
        # Fewer for huge data, so that Ctrl-C never waits long for the queue.
        count = min(max_passes, 8, max(2**33 // self._data.rows.size, 1))
        if count > 1:
            limits = np.array([0, 0, len(centers) - 1, min_shift], np.float64)
            self._numbers[3:] = self._data.xp.asarray(limits)
        self._search.opening(convert(centers, self._data.dtype, "C", copy=False), self._not_halted)
        self._rest_of_pass()
        if count == 1:
            return self._found
        for _ in range(count - 1):
            self._search.opening(self._means, self._progress.is_done)
            self._rest_of_pass()
        report = to_host(self._progress.report)
        return Pass(self._means, report[:3], int(report[3]))

    def sums(self) -> Array:
        return self._sums.cells[..., : self._data.n_features + 1].sum(axis=0)

    def _new_sums(self) -> update.Sums:
        xp, binning, n_clusters = self._data.xp, self.binning, len(self.centers)
        width = round_up(self._data.n_features + 1, 4)
        stride = np.int64(n_clusters * width)
        n_copies = 16 if stride <= _MAX_CONTENDED_CELLS else 1
        cells = xp.zeros((n_copies, binning.n_bins, n_clusters, width), np.float64)
        rounders = xp.asarray(np.array([*binning.rounders, 0.0]))
        return update.Sums(cells, rounders, binning.unit, n_copies, binning.n_bins, stride, width)

    def _bind_move_rows(self) -> Launch:
        data, n_programs = self._data, n_blocks(self._data.n_rows, update.BLOCK)
        summed = data.xp.full(data.n_rows, -1, np.int32)
        lists = data.xp.empty((n_programs, update.BLOCK.value), np.int16)
        arguments = data.view, data.weights, summed, lists, self._sums, self._search.state
        constants = data.tile(512) | {"EXACT_PRODUCTS": self.binning.exact_products}
        return data.bind(update.move_rows, n_programs, arguments, **constants)

    def _bind_close_pass(self) -> Launch:
        sums, centers, state = self._sums, self.centers, self._search.state
        n_programs = n_blocks(len(centers), update.CLUSTERS)
        shifts = self._data.xp.empty(n_programs, np.float64)
        arguments = sums, centers, *centers.shape, self._means, shifts, self._progress, state
        constants = {"COPIES": sums.n_copies, "COLUMNS": 32 if sums.n_copies > 1 else 64}
        return self._data.bind(update.close_pass, n_programs, arguments, **constants)
