"""Passes over 16-bit codes of the rows, which skip what Yinyang bounds rule out."""

import math

import numpy as np

from gpukmeans.core.arrays import is_mapped, stored
from gpukmeans.core.interfaces import Neighbors
from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.types import Floats, Labels, Matrix
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cpu.assignment import NO_MOVES, CpuAssignment
from gpukmeans.engines.cpu.dataset import CpuDataset
from gpukmeans.engines.cpu.kernels import layout
from gpukmeans.engines.cpu.kernels.assign import State, allocate_state, assign_rows
from gpukmeans.engines.cpu.kernels.centers import Panels, allocate_panels, update_panels
from gpukmeans.engines.cpu.kernels.codes import allocate_codes, fit_quantizer
from gpukmeans.engines.cpu.kernels.neighbors import MAX_NEIGHBORS, allocate_search, find_neighbors
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.cpu.kernels.update import Moves
from gpukmeans.engines.grouping import order_in_groups

_MAX_WORK_IN_LANES = 900
"""Vector operations for 16 rows against all centres. Beyond this, bounds pay."""
_MAX_WIDE_WORK_IN_LANES = 500
"""The same for longer rows, whose bounds also spare reading them."""
_GROUP_WORK = 800
"""Centres × words that a group needs to outweigh the cost of its bound."""
_MAX_GROUPS = 256
_MIN_ROWS_TO_GROUP = 5000
"""With fewer, finding nearby centres costs more than their tighter bounds save."""


def _is_screened_in_lanes(n_features: int, n_clusters: float) -> bool:
    work = n_clusters * ((n_features + 1) // 2 + 5)
    if n_features <= layout.MAX_NARROW_COLUMNS:
        return work <= _MAX_WORK_IN_LANES
    return n_features <= layout.MAX_COLUMNS_IN_LANES and work <= _MAX_WIDE_WORK_IN_LANES


def step_for(n_features: int, n_clusters: float = math.inf) -> int:
    """The `Codes.step` that the screen for this many centres needs. Seeding takes either."""
    is_narrow = n_features <= layout.MAX_NARROW_COLUMNS
    return PANEL if is_narrow or _is_screened_in_lanes(n_features, n_clusters) else 1


class QuantizedRows:
    """The codes of a dataset. If they are kept, the first pass over them fills them in."""

    def __init__(self, data: CpuDataset, pilot: PilotSample, step: int, *, is_reused: bool) -> None:
        self.data, self.n_words = data, (data.n_features + 1) // 2
        # They aren't kept if they would widen long rows, or pull a file into memory.
        rows, size = stored(data.dense), data.n_blocks * data.layout.block * 4 * self.n_words
        is_shorter = rows.itemsize > 1 or data.n_features <= 16
        is_kept = is_reused and is_shorter and (size <= 2**28 or not is_mapped(rows))
        n_stored = data.n_blocks if is_kept else data.pool.size
        quantizer = fit_quantizer(pilot, data.layout.pitch)
        self.codes = allocate_codes(quantizer, n_stored, data.layout, step, is_kept=is_kept)

    def note_filled(self) -> None:
        if self.codes.is_kept and not self.codes.is_ready:
            self.codes = self.codes._replace(is_ready=True)

    def update_panels(self, panels: Panels, centers: layout.Layout) -> None:
        cycles = min(centers.n_rows, 1 << panels.group_bits) * (60 + 2 * self.data.n_features)
        arguments = centers, self.codes.quantizer, panels
        self.data.pool.run(update_panels, len(panels.group_drifts), cycles, *arguments)

    def assign(self, panels: Panels, state: State, moves: Moves) -> None:
        cycles = 2 + len(panels.labels) * (self.n_words + 5) / 40 + self.n_words / 2
        cycles += 0 if self.codes.is_ready else 20 + self.data.n_features
        self.data.run(assign_rows, cycles, self.codes, panels, state, moves)

    def nearest(self, centers: Matrix) -> Labels:
        n_clusters, rows, n_workers = len(centers), self.data.layout, self.data.pool.size
        is_in_lanes = _is_screened_in_lanes(self.data.n_features, n_clusters)
        # Without bounds to keep, a group is as many centres as the first-level cache holds.
        group_size = n_clusters if is_in_lanes else min(n_clusters, 2**13 // self.n_words, 256)
        group_bits = bits_for(max(group_size, n_clusters / _MAX_GROUPS))
        panels = allocate_panels(np.arange(n_clusters), group_bits, rows, is_fine=not is_in_lanes)
        self.update_panels(panels, layout.locate(centers))
        n_groups = 0 if is_in_lanes else len(panels.group_drifts)
        state = allocate_state(rows, n_workers, n_groups, is_kept=False)
        self.assign(panels, state, NO_MOVES)
        return state.labels

    def nearest_m(self, centers: Matrix, m: int, prices: Floats) -> Neighbors:
        data, n_clusters = self.data, len(centers)
        panels = allocate_panels(
            np.arange(n_clusters),
            bits_for(256),
            data.layout,
            is_fine=False,
            padded_to=MAX_NEIGHBORS,
        )
        self.update_panels(panels, layout.locate(centers))
        search = allocate_search(data.n_rows, m, prices, self.codes.quantizer.scale, data.pool.size)
        cycles = 300 + n_clusters * (self.n_words + 5) / 32 + (m + 8) * self.n_words / 2
        data.run(find_neighbors, cycles, self.codes, panels, search)
        return Neighbors(search.squares, search.indices)


class QuantizedAssignment(CpuAssignment):
    def __init__(self, engine: LocalEngine, rows: QuantizedRows, centers: Matrix) -> None:
        data, n_clusters, self._rows = rows.data, len(centers), rows
        is_in_lanes = _is_screened_in_lanes(data.n_features, n_clusters)
        # Bounds may take 24 bytes a row and 32 MB, and what codes that aren't kept would take.
        affordable = 12 + 2**24 // data.n_rows + (0 if rows.codes.is_kept else rows.n_words // 4)
        size = max(n_clusters / min(affordable, _MAX_GROUPS), _GROUP_WORK / (rows.n_words + 6))
        group_bits, order = bits_for(n_clusters if is_in_lanes else size), np.arange(n_clusters)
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
        rows.assign(self._panels, self._state, self._moves)
        rows.note_filled()

    def label(self, centers: Matrix) -> tuple[Labels, float]:
        if centers.dtype != self.centers.dtype:
            return super().label(centers)
        self.step(centers)
        return self.labels.copy(), self.engine.inertia(centers, self.labels)


def bits_for(group_size: float) -> int:
    """Of the smallest group that is a power of two, at least a panel, and at least this size."""
    return (max(math.ceil(group_size), PANEL) - 1).bit_length()
