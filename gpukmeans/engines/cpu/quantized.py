"""Passes over 16-bit codes of the rows, which skip what Yinyang bounds rule out."""

import math

import numpy as np

from gpukmeans.core.arrays import is_mapped, stored
from gpukmeans.core.interfaces import Seeder
from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cpu.assignment import NO_MOVES, NO_SUMS, CpuAssignment
from gpukmeans.engines.cpu.dataset import CpuDataset
from gpukmeans.engines.cpu.kernels import seeds
from gpukmeans.engines.cpu.kernels.assign import State, allocate_state, assign_rows
from gpukmeans.engines.cpu.kernels.centers import Panels, allocate_panels, update_panels
from gpukmeans.engines.cpu.kernels.codes import Codes, allocate_codes, fit_frame, laid_out
from gpukmeans.engines.cpu.kernels.memory import (
    MAX_COLUMNS_IN_LANES,
    MAX_NARROW_COLUMNS,
    Layout,
    locate,
)
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.cpu.kernels.update import Moves, Sums
from gpukmeans.engines.grouping import order_in_groups
from gpukmeans.engines.jit.allocation import zeros

_MAX_WORK_IN_LANES = 900
"""Vector operations for 16 rows against all centres. Beyond this, bounds pay."""
_MAX_WIDE_WORK_IN_LANES = 500
"""The same for longer rows, whose bounds also spare reading them."""
_GROUP_WORK = 800
"""Centres × words that a group needs to outweigh the cost of its bound."""
_MAX_GROUPS = 256
_MIN_ROWS_TO_GROUP = 5000
"""With fewer, finding nearby centres costs more than their tighter bounds save."""


class QuantizedRows:
    """The codes of a dataset. If they are kept, the first pass over them fills them in."""

    def __init__(self, data: CpuDataset, pilot: PilotSample, *, is_reused: bool) -> None:
        self.data, self.frame = data, fit_frame(pilot, data.layout.pitch)
        self.n_words = (data.n_features + 1) // 2
        # Not if they would widen long rows, or pull a file into memory.
        rows, size = stored(data.dense), data.n_blocks * data.layout.block * 4 * self.n_words
        is_shorter = rows.itemsize > 1 or data.n_features <= 16
        is_kept = is_reused and is_shorter and (size <= 2**28 or not is_mapped(rows))
        n_blocks = data.n_blocks if is_kept else data.team.size
        self.codes = allocate_codes(n_blocks, data.layout, is_kept=is_kept)

    def note_filled(self) -> None:
        if self.codes.is_kept and not self.codes.is_ready:
            self.codes = self.codes._replace(is_ready=True)

    def is_screened_in_lanes(self, n_clusters: int) -> bool:
        work, n_features = n_clusters * (self.n_words + 5), self.data.n_features
        if n_features <= MAX_NARROW_COLUMNS:
            return work <= _MAX_WORK_IN_LANES
        return n_features <= MAX_COLUMNS_IN_LANES and work <= _MAX_WIDE_WORK_IN_LANES

    def update_panels(self, panels: Panels, centers: Layout) -> None:
        cycles = min(centers.n_rows, 1 << panels.group_bits) * (60 + 2 * self.data.n_features)
        arguments = centers, self.data.buffers, self.frame, panels
        self.data.team.run(update_panels, len(panels.group_drifts), cycles, *arguments)

    def assign(
        self, codes: Codes, panels: Panels, state: State, is_first: bool, moves: Moves, sums: Sums
    ) -> None:
        cycles = 2 + len(panels.labels) * (self.n_words + 5) / 40 + self.n_words / 2
        cycles += 0 if codes.is_ready else 20 + self.data.n_features
        self.data.run(assign_rows, cycles, self.frame, codes, panels, state, is_first, moves, sums)

    def nearest(self, centers: Matrix) -> Labels:
        n_clusters, rows, n_workers = len(centers), self.data.layout, self.data.team.size
        is_in_lanes = self.is_screened_in_lanes(n_clusters)
        # Without bounds to keep, a group is as many centres as the first-level cache holds.
        group_size = n_clusters if is_in_lanes else min(n_clusters, 2**13 // self.n_words, 256)
        group_bits = _bits_for(max(group_size, n_clusters / _MAX_GROUPS))
        panels = allocate_panels(np.arange(n_clusters), group_bits, rows, is_fine=not is_in_lanes)
        self.update_panels(panels, locate(centers))
        n_groups = 0 if is_in_lanes else len(panels.group_drifts)
        state, codes = allocate_state(rows, n_workers, n_groups, is_kept=False), self.codes
        if laid_out(codes, rows, is_in_lanes=is_in_lanes) is not codes:
            codes = allocate_codes(n_workers, rows, is_kept=False, is_in_lanes=is_in_lanes)
        self.assign(codes, panels, state, True, NO_MOVES, NO_SUMS)
        return state.labels


class QuantizedAssignment(CpuAssignment):
    def __init__(self, engine: LocalEngine, rows: QuantizedRows, centers: Matrix) -> None:
        data, n_clusters, self._rows = rows.data, len(centers), rows
        is_in_lanes = rows.is_screened_in_lanes(n_clusters)
        rows.codes = laid_out(rows.codes, data.layout, is_in_lanes=is_in_lanes)
        # Bounds may take 24 bytes a row and 32 MB, and what codes that aren't kept would take.
        affordable = 12 + 2**24 // data.n_rows + (0 if rows.codes.is_kept else rows.n_words // 4)
        size = max(n_clusters / min(affordable, _MAX_GROUPS), _GROUP_WORK / (rows.n_words + 6))
        group_bits, order = _bits_for(n_clusters if is_in_lanes else size), np.arange(n_clusters)
        if data.n_rows >= _MIN_ROWS_TO_GROUP:
            order = order_in_groups(centers, 1 << group_bits)
        self._panels = allocate_panels(order, group_bits, data.layout, is_fine=not is_in_lanes)
        n_groups = 0 if is_in_lanes else len(self._panels.group_drifts)
        self._state = allocate_state(data.layout, data.n_blocks, n_groups, is_kept=True)
        self.labels = self._state.labels
        super().__init__(engine, data, centers, self._panels.labels)

    def _label(self) -> None:
        rows = self._rows
        rows.update_panels(self._panels, self._center_layout)
        rows.assign(rows.codes, self._panels, self._state, self._is_first, self._moves, self._sums)
        rows.note_filled()


class QuantizedSeeder(Seeder):
    def __init__(self, engine: LocalEngine, rows: QuantizedRows, first: Matrix) -> None:
        self.engine, self._rows, self._data = engine, rows, rows.data
        self._state = seeds.allocate_seeding(rows.data.layout, rows.data.weights_or_none)
        self._candidates: Panels | None = None
        self._take_seed(rows.data.padded(first)[0], -1, 10 + rows.data.n_features / 2)

    def _take_seed(self, seed: Floats, choice: int, cycles_per_row: float) -> None:
        arguments = self._rows.frame, self._rows.codes, seed, choice, self._state
        self._data.run(seeds.take_seed, cycles_per_row, *arguments)

    def draw(self, uniforms: Floats) -> Indices:
        state, drawn = self._state, np.empty(len(uniforms), np.int64)
        seeds.draw_rows(
            self._data.layout, state.errors, state.weights, state.potentials, uniforms, drawn
        )
        return drawn

    def gains(self, candidates: Matrix) -> Floats:
        rows, data, panels = self._rows, self._data, self._candidates
        if panels is None or len(panels.labels) != len(candidates):
            labels = np.arange(len(candidates))
            panels = allocate_panels(labels, _bits_for(PANEL), data.layout, is_fine=False)
            openings = zeros((len(panels.words), len(self._state.errors)), np.uint16)
            self._candidates, self._state = panels, self._state._replace(openings=openings)
        rows.update_panels(panels, locate(candidates))
        gains = np.empty((len(panels.words), data.n_blocks, PANEL))
        for panel, block_gains in enumerate(gains):
            arguments = rows.frame, rows.codes, panels, panel, self._state, block_gains
            data.run(seeds.score_candidates, 4 + rows.n_words, *arguments)
            rows.note_filled()
        return gains.sum(axis=1).reshape(-1)[: len(candidates)]

    def add(self, candidates: Matrix, choice: Array) -> None:
        assert self._candidates is not None
        cycles = 1 + self._data.n_features / 32
        self._take_seed(self._candidates.points[choice], int(choice), cycles)


def _bits_for(group_size: float) -> int:
    """Of the smallest group that is a power of two, at least a panel, and at least this size."""
    return (max(math.ceil(group_size), PANEL) - 1).bit_length()
