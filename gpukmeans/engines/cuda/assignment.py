"""Lloyd's passes for one number of centres: a search, and the launches that follow it."""

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.interfaces import Pass
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.base import LocalAssignment, LocalEngine
from gpukmeans.engines.cuda import update
from gpukmeans.engines.cuda.launcher import Graph
from gpukmeans.engines.cuda.rows import Source, n_blocks
from gpukmeans.engines.cuda.search import Search

_MAX_CONTENDED_CELLS = 2**14
"""Sums with fewer cells are kept in several copies, so that atomics don't queue on them."""


class CudaAssignment(LocalAssignment):
    def __init__(self, engine: LocalEngine, source: Source, search: Search) -> None:
        super().__init__(engine)
        xp, n_rows, (n_clusters, n_features) = source.xp, source.n_rows, search.centers.shape
        self.centers, self.labels, binning = search.centers, search.labels, self.binning
        # Fewer for huge data, so that Ctrl-C never waits long for the queue.
        self._max_queued = min(max(2**33 // engine.rows.size, 1), 8)
        width = n_blocks(n_features + 1, 4) * 4
        n_copies, columns = (16, 32) if n_clusters * width <= _MAX_CONTENDED_CELLS else (1, 64)
        self._cells = xp.zeros((n_copies, binning.n_bins, n_clusters, width), np.float64)
        rounders, bin_stride = xp.asarray(np.array([*binning.rounders, 0.0])), n_clusters * width
        sums = update.Sums(
            self._cells,
            rounders,
            binning.unit,
            n_copies,
            binning.n_bins,
            np.int64(bin_stride),
            width,
        )
        # In one array, so that one upload zeroes the count of passes and sets the limits.
        self.search, self._numbers = search, xp.zeros(7)
        self._progress = update.Progress(self._numbers[:4], self._numbers[4:], xp.zeros(1, bool))
        self._not_halted = xp.zeros(1, bool)
        self._found = Pass(xp.empty((n_clusters, n_features), source.dtype), self._numbers[:3])
        n_programs = n_blocks(n_rows, update.BLOCK.value)
        moving = source.bind(
            update.move_rows,
            n_programs,
            *(source.rows, source.weights, search.labels, xp.full(n_rows, -1, np.int32)),
            *(xp.empty((n_programs, update.BLOCK.value), np.int16), sums, search.status),
            EXACT_PRODUCTS=binning.exact_products,
            **source.tile(512),
        )
        n_programs = n_blocks(n_clusters, update.CLUSTERS.value)
        closing = source.bind(
            update.close_pass,
            n_programs,
            *(sums, search.centers, n_clusters, n_features, self._found.means),
            *(xp.empty(n_programs, np.float64), self._progress, search.status),
            COPIES=n_copies,
            COLUMNS=columns,
        )
        self._rest_of_pass = Graph(*search.steps, moving, closing)

    def step(self, centers: Matrix, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        """Several passes are queued at once. Those after one that meets a limit do nothing."""
        count, found = min(max_passes, self._max_queued), self._found
        if count > 1:
            limits = np.array([0, 0, len(centers) - 1, min_shift], np.float64)
            self._numbers[3:] = self.engine.xp.asarray(limits)
        self.search.opening(convert(centers, self.engine.dtype, "C", copy=False), self._not_halted)
        self._rest_of_pass()
        if count == 1:
            return found
        for _ in range(count - 1):
            self.search.opening(found.means, self._progress.is_done)
            self._rest_of_pass()
        report = to_host(self._progress.report)
        return Pass(found.means, report[:3], int(report[3]))

    def sums(self) -> Array:
        return self._cells[..., : self.engine.n_features + 1].sum(axis=0)
