"""The cpu engine as users get it: by direct differences wherever they are quicker than codes."""

from functools import cached_property

import numpy as np

from gpukmeans.engines.cpu import direct
from gpukmeans.engines.cpu.columns import SPAN, is_read_in_place
from gpukmeans.engines.cpu.engine import NO_MOVES, NO_SUMS, NONE, CpuEngine
from gpukmeans.engines.cpu.jit import Kernel
from gpukmeans.engines.cpu.measure import PLAINLY_IN_RANGE
from gpukmeans.engines.cpu.memory import Matrix, empty, locate, round_up

_CYCLES_TO_PREPARE_CODES = 600_000
"""The survey and the panels, which come before a single pass over codes."""
_MOST_CYCLES_IN_A_LOOP = 4.5
"""For a row. Beyond this, passes over kept codes are quicker."""
_MOST_BYTES_TO_SEED = 32
"""Of a row. Longer ones are better not read again for each seed."""


class DirectEngine(CpuEngine):
    """Which way a pass takes changes no label, sum or error.

    Seeding rounds differently by each, so there the choice ignores how the rows are stored.
    """

    def _lane_size(self, center_type: np.dtype, smallest: float, largest: float) -> int:
        """In bytes: float32, if that holds the values and the squares of their differences."""
        is_in_range = smallest > 2.0**-38 and largest < 2.0**50
        return 4 if is_in_range and self.dtype == center_type == np.float32 else 8

    def _cycles_per_row(self, n_clusters: int, lane_size: int) -> float:
        return lane_size * (n_clusters + 3) * (self.n_features + 2) / 100

    def _allocate_lanes(self, lane_size: int) -> direct.Lanes:
        columns = empty((self._team.size, self._matrix.pitch * SPAN), f"f{lane_size}")
        margins = direct.margins(columns.dtype, self.n_features)
        return direct.Lanes(columns, *margins, np.zeros(1, np.int64))

    def _allocate_for_rows(self, dtype: type) -> np.ndarray:
        return np.empty(round_up(self.n_rows, SPAN), dtype)

    @cached_property
    def _reader(self) -> tuple[Matrix, np.ndarray]:
        """The rows in batches of 16, and buffers for them."""
        if self._matrix.batch == 16:
            return self._matrix, self._buffers
        rows = locate(self.rows, least_batch=16)
        return rows, self._allocate_buffers(rows)

    def _run_in_lanes(
        self, kernels: dict[int, Kernel], lanes: direct.Lanes, centers: np.ndarray, *rest: object
    ) -> None:
        size = lanes.columns.itemsize
        cycles = self._matrix.block * (2 + self._cycles_per_row(len(centers), size))
        arguments = *self._reader, lanes, centers.astype(lanes.columns.dtype, order="C"), *rest
        self._team.run(kernels[size], self._n_blocks, cycles, *arguments)

    # Measuring

    def _is_direct_quicker_once(self, n_clusters: int, lane_size: int) -> bool:
        fits_cache = self.n_features * lane_size <= 512
        if fits_cache and n_clusters * lane_size <= (256 if self.n_features <= 12 else 128):
            return True
        return self.n_rows * self._cycles_per_row(n_clusters, lane_size) <= _CYCLES_TO_PREPARE_CODES

    def _label_once(self, centers: np.ndarray, totals: np.ndarray) -> np.ndarray | None:
        """None if codes would be quicker."""
        if not self._is_direct_quicker_once(len(centers), self.dtype.itemsize):
            return None
        largest = float(np.abs(centers).max())
        if not largest < PLAINLY_IN_RANGE:
            self._pending_check(self)
        lanes = self._allocate_lanes(self._lane_size(centers.dtype, largest, largest))
        labels, sums = self._allocate_for_rows(np.int32), NO_SUMS._replace(weights=self._weights)
        arguments = self._padded(centers), labels, True, NO_MOVES, sums, totals
        self._run_in_lanes(direct.label_directly, lanes, centers, *arguments)
        if lanes.alarm[0]:
            self._pending_check(self)
        return labels[: self.n_rows]

    def nearest(self, centers: np.ndarray) -> np.ndarray:
        labels = self._label_once(centers, NONE)
        return super().nearest(centers) if labels is None else labels

    def nearest_inertia(self, centers: np.ndarray) -> float:
        totals = np.empty(self._n_blocks)
        if self._label_once(centers, totals) is None:
            return super().nearest_inertia(centers)
        return float(totals.sum()) * self.weight_scale

    # Lloyd's loop

    def _start_screening(self, centers: np.ndarray) -> np.ndarray:
        lane_size = self._lane_size(centers.dtype, *self.magnitudes)
        cycles = self._cycles_per_row(len(centers), lane_size) * lane_size / 4
        self._lanes: direct.Lanes | None = None
        if cycles > _MOST_CYCLES_IN_A_LOOP or not is_read_in_place.py_func(self._matrix):
            return super()._start_screening(centers)
        self._lanes, self._points = self._allocate_lanes(lane_size), self._padded(centers)
        self._padded_labels = self._allocate_for_rows(np.int32)
        self.labels = self._padded_labels[: self.n_rows]
        return np.arange(len(centers), dtype=np.int32)

    def _screen(self, is_fresh: bool) -> None:
        if self._lanes is None:
            return super()._screen(is_fresh)
        self._points[:, : self.n_features] = self.centers
        arguments = self._points, self._padded_labels, is_fresh, self._moves, self._sums, NONE
        self._run_in_lanes(direct.label_directly, self._lanes, self.centers, *arguments)

    # Seeding

    @property
    def _seeds_directly(self) -> bool:
        return self.n_features * self.dtype.itemsize <= _MOST_BYTES_TO_SEED

    def _try_seeds(self, seeds: np.ndarray, stage: int) -> np.ndarray:
        totals = np.empty((len(seeds), self._n_blocks))
        arguments = self._weights, self._seed_errors, stage, totals
        self._run_in_lanes(direct.try_seeds, self._seed_lanes, seeds, *arguments)
        return totals

    def start_seeding(self, seed: np.ndarray) -> None:
        if not self._seeds_directly:
            return super().start_seeding(seed)
        self._seed_lanes = self._allocate_lanes(self._lane_size(seed.dtype, *self.magnitudes))
        self._seed_errors = self._allocate_for_rows(np.float64)
        self._potentials = self._try_seeds(seed, direct.START)[0]

    def gains(self, candidates: np.ndarray) -> np.ndarray:
        if not self._seeds_directly:
            return super().gains(candidates)
        gains = np.empty(len(candidates))
        for first in range(0, len(candidates), direct.MOST_SEEDS):
            some = slice(first, first + direct.MOST_SEEDS)
            np.add.reduce(self._try_seeds(candidates[some], direct.TRY), axis=1, out=gains[some])
        return gains

    def add_seed(self, candidates: np.ndarray, choice: np.ndarray) -> None:
        if not self._seeds_directly:
            return super().add_seed(candidates, choice)
        self._potentials = self._try_seeds(candidates[choice][None], direct.ADD)[0]
