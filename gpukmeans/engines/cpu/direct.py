"""Passes by direct differences, for rows too short or centres too few to repay quantising.

Which way a pass takes changes no label, sum or distance.
"""

from collections.abc import Callable

import numpy as np

from gpukmeans.core.sums import ValueRange
from gpukmeans.core.totals import running_totals
from gpukmeans.core.types import Floats, Labels, Matrix
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cpu.assignment import NO_MOVES, CpuAssignment
from gpukmeans.engines.cpu.dataset import NONE, CpuDataset
from gpukmeans.engines.cpu.kernels import direct
from gpukmeans.engines.cpu.kernels.columns import SPAN, is_read_in_place
from gpukmeans.engines.cpu.kernels.direct import Lanes
from gpukmeans.engines.cpu.kernels.measure import PLAINLY_IN_RANGE
from gpukmeans.engines.cpu.seeder import CpuSeeder
from gpukmeans.engines.jit.allocation import empty, round_up
from gpukmeans.engines.jit.compiler import Kernel

_CYCLES_TO_PREPARE_CODES = 600_000
"""The pilot sample and the panels, which come before a single pass over codes."""
_MAX_CYCLES_IN_A_LOOP = 4.5
"""For a row. Beyond this, passes over kept codes are quicker."""
_MAX_BYTES_TO_SEED = 16
"""Of a row. Longer ones are better not read again for each seed."""


def _lane_size(data: CpuDataset, centers: Matrix, smallest: float, largest: float) -> int:
    """In bytes: float32, if that holds the values and the squares of their differences."""
    is_in_range = smallest > 2.0**-38 and largest < 2.0**50
    return 4 if is_in_range and data.dtype == centers.dtype == np.float32 else 8


def _cycles_per_row(centers: Matrix, lane_size: int) -> float:
    return lane_size * (len(centers) + 3) * (centers.shape[1] + 2) / 100


def is_quicker_once(data: CpuDataset, centers: Matrix) -> bool:
    size, n_features = data.dtype.itemsize, data.n_features
    if n_features * size <= 512 and len(centers) * size <= (256 if n_features <= 12 else 128):
        return True
    return data.n_rows * _cycles_per_row(centers, size) <= _CYCLES_TO_PREPARE_CODES


def is_quicker_in_a_loop(data: CpuDataset, centers: Matrix, values: ValueRange) -> bool:
    size = _lane_size(data, centers, *values)
    is_short = _cycles_per_row(centers, size) * size / 4 <= _MAX_CYCLES_IN_A_LOOP
    return is_short and is_read_in_place.py_func(data.layout)


def is_quicker_to_seed(data: CpuDataset) -> bool:
    return data.n_features * data.dtype.itemsize <= _MAX_BYTES_TO_SEED


def _allocate_lanes(data: CpuDataset, lane_size: int) -> Lanes:
    columns = empty((data.pool.size, data.layout.pitch * SPAN), f"f{lane_size}")
    margins = direct.margins(columns.dtype, data.n_features)
    return Lanes(columns, *margins, np.zeros(1, np.int64))


def _run(
    kernels: dict[int, Kernel], data: CpuDataset, lanes: Lanes, centers: Matrix, *rest: object
) -> None:
    size, centers = lanes.columns.itemsize, centers.astype(lanes.columns.dtype, order="C")
    cycles = 2 + _cycles_per_row(centers, size)
    data.run(kernels[size], cycles, lanes, centers, *rest, by_sixteen=True)


def nearest(
    data: CpuDataset, centers: Matrix, check: Callable[[], None], potentials: Floats = NONE
) -> Labels:
    """`check` is called if a value may be out of range. `potentials` gets each block's."""
    largest = float(np.abs(centers).max())
    if not largest < PLAINLY_IN_RANGE:
        check()
    lanes = _allocate_lanes(data, _lane_size(data, centers, largest, largest))
    labels = np.empty(round_up(data.n_rows, SPAN), np.int32)
    arguments = data.padded(centers), labels, NO_MOVES, data.weights_or_none, potentials
    _run(direct.label_directly, data, lanes, centers, *arguments)
    if lanes.alarm[0]:
        check()
    return labels[: data.n_rows]


class DirectAssignment(CpuAssignment):
    def __init__(self, engine: LocalEngine, data: CpuDataset, centers: Matrix) -> None:
        super().__init__(engine, data, centers, np.arange(len(centers), dtype=np.int32))
        self._lanes = _allocate_lanes(data, _lane_size(data, centers, *engine.value_range))
        self._points = data.padded(centers)
        self._padded_labels = np.empty(round_up(data.n_rows, SPAN), np.int32)
        self.labels = self._padded_labels[: data.n_rows]

    def _label(self) -> None:
        self._points[:, : self._data.n_features] = self.centers
        arguments = self._points, self._padded_labels, self._moves, NONE, NONE
        _run(direct.label_directly, self._data, self._lanes, self.centers, *arguments)


class DirectSeeder(CpuSeeder):
    """Screens all rows in the narrowest lanes that hold them, and measures them in float64."""

    def __init__(
        self, engine: LocalEngine, data: CpuDataset, squares: Floats, potentials: Floats
    ) -> None:
        super().__init__(engine, data, squares)
        self._trials, self._potentials = empty(squares.shape, np.float64), potentials
        self._running, self._doubles = running_totals(potentials), _allocate_lanes(data, 8)
        size = _lane_size(data, np.empty((0, 0), data.dtype), *engine.value_range)
        self._lanes = _allocate_lanes(data, size)

    def _try(self, lanes: Lanes, seeds: Matrix, trials: Floats = NONE) -> Floats:
        gains = np.empty((len(seeds), self._data.n_blocks))
        arguments = self._data.weights_or_none, self._squares, gains, trials, self._potentials
        _run(direct.try_seeds, self._data, lanes, seeds, *arguments)
        return np.add.reduce(gains, 1)

    def _screen(self, candidates: Matrix) -> Floats:
        self._candidates, size = candidates, direct.MAX_SEEDS
        parts = (candidates[first : first + size] for first in range(0, len(candidates), size))
        gains = np.concatenate([self._try(self._lanes, part) for part in parts])
        return gains + (self._lanes.factor - 1) * self.total()

    def _measure(self, choice: int) -> float:
        return float(self._try(self._doubles, self._candidates[choice][None], self._trials)[0])

    def _keep(self, choice: int) -> None:
        self._squares, self._trials = self._trials, self._squares
        self._running = running_totals(self._potentials)
