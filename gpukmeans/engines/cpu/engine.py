"""The cpu engine: which kernels make each pass."""

import numpy as np

from gpukmeans.core.interfaces import Neighbors
from gpukmeans.core.pilot import describe_pilot
from gpukmeans.core.sampling import spread_positions
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.types import Array, Floats, Labels, Matrix
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalAssignment, LocalEngine
from gpukmeans.engines.cpu import batch, direct, quantized
from gpukmeans.engines.cpu.dataset import NONE, CpuDataset
from gpukmeans.engines.cpu.kernels import measure
from gpukmeans.engines.cpu.kernels.layout import locate
from gpukmeans.engines.cpu.kernels.neighbors import MAX_NEIGHBORS
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.cpu.quantized import QuantizedRows
from gpukmeans.engines.cpu.seeder import CpuSeeder, QuantizedSeeder
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.simd import DOUBLES


class CpuEngine(LocalEngine):
    """Screens in vector tiles: the rows as they are where that is quicker, or else their codes."""

    name = "cpu"
    dataset_type = CpuDataset
    batch_type = batch.CpuBatch
    last_segments = staticmethod(batch.last_segments)
    data: CpuDataset
    _kept: QuantizedRows | None = None

    def _quantized(self, step: int) -> QuantizedRows:
        if not self._kept or self._kept.codes.step != step:
            self._kept = None  # freed before its successor is made
            self._kept = QuantizedRows(self.data, self.pilot, step, is_reused=True)
        return self._kept

    def _quantized_for_one_pass(self, step: int) -> QuantizedRows:
        if self._kept and self._kept.codes.step == step:
            return self._kept
        # It takes a sample of its own, since the pilot sample needs checked values.
        sample = self.take(spread_positions(self.n_rows, min(32 + self.n_rows // 256, 256)))
        if not float(np.abs(sample).max()) * self.n_features < measure.PLAINLY_IN_RANGE:
            self.check_values()
        return QuantizedRows(self.data, describe_pilot(sample), step, is_reused=False)

    def assignment(self, centers: Matrix) -> LocalAssignment:
        if direct.is_quicker_in_a_loop(self.data, centers, self.value_range):
            return direct.DirectAssignment(self, self.data, centers)
        rows = self._quantized(quantized.step_for(self.n_features, len(centers)))
        return quantized.QuantizedAssignment(self, rows, centers)

    def seeder_at(self, seeds: Matrix) -> CpuSeeder:
        squares = zeros((self.data.n_blocks * self.data.layout.block,), np.float64)
        potentials = self._measure(seeds, self.labels_for_seeds(seeds), squares)
        if direct.is_quicker_to_seed(self.data):
            return direct.DirectSeeder(self, self.data, squares, potentials)
        rows = self._kept or self._quantized(quantized.step_for(self.n_features))
        return QuantizedSeeder(self, rows, squares)

    def _scan_values(self) -> ValueRange:
        extremes = np.concatenate([_find_extremes(part) for part in _as_long_rows(self.data)])
        smallest, largest = extremes[:, 0].min() + 1, extremes[:, 1].max()
        return ValueRange(float(smallest.view(np.float64)), float(largest.view(np.float64)))

    def nearest(self, centers: Matrix) -> Labels:
        if direct.is_quicker_once(self.data, centers):
            return direct.nearest(self.data, centers, self.check_values)
        rows = self._quantized_for_one_pass(quantized.step_for(self.n_features, len(centers)))
        labels = rows.nearest(centers)
        if rows.codes.quantizer.alarm[0]:
            self.check_values()
        return labels

    def nearest_m(self, centers: Matrix, m: int, prices: Floats | None = None) -> Neighbors:
        if m > MAX_NEIGHBORS:
            return ArrayEngine(self.rows).nearest_m(centers, m, prices)
        self.check_values()
        rows = self._quantized_for_one_pass(quantized.step_for(self.n_features))
        return rows.nearest_m(centers, m, np.zeros(len(centers)) if prices is None else prices)

    def label(self, centers: Matrix) -> tuple[Labels, float]:
        if not direct.is_quicker_once(self.data, centers):
            return super().label(centers)
        potentials = np.empty(self.data.n_blocks)
        labels = direct.nearest(self.data, centers, self.check_values, potentials)
        return labels, self.as_inertia(float(potentials.sum()), centers, labels)

    def _measure(self, centers: Matrix, labels: Labels, squares: Floats) -> Floats:
        """Each block's potential. `squares` is filled in, unless it is empty."""
        data, potentials = self.data, np.empty(self.data.n_blocks)
        labels = np.require(labels, np.int32, ["C", "A", "W"])
        arguments = data.weights_or_none, data.padded(centers), labels, squares, potentials
        data.run(measure.find_squares, 8 + self.n_features / 2, *arguments)
        return potentials

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        squares = np.empty(self.n_rows)
        self._measure(centers, labels, squares)
        return squares

    def total_potential(self, centers: Matrix, labels: Labels) -> float:
        return float(self._measure(centers, labels, NONE).sum())

    def distances(self, centers: Matrix) -> Matrix:
        n_clusters = len(centers)
        result = np.empty((self.n_rows, n_clusters), np.promote_types(self.dtype, centers.dtype))
        padded = np.zeros((round_up(n_clusters, PANEL), self.n_features))
        padded[:n_clusters] = centers
        panels = zeros((len(padded) // PANEL, self.n_features, PANEL), np.float64)
        panels[:] = padded.reshape(-1, PANEL, self.n_features).transpose(0, 2, 1)
        cycles = len(padded) * (1.5 + self.n_features / 12)
        self.data.run(measure.find_distances, cycles, panels, locate(result), by_sixteen=True)
        return result


def _find_extremes(data: CpuDataset) -> Array:
    extremes = np.zeros((data.pool.size, 2, DOUBLES), np.uint64)
    extremes[:, 0] = np.float64(np.inf).view(np.uint64) - 1
    data.run(measure.find_value_range, data.layout.pitch / 3, extremes)
    return extremes


def _as_long_rows(data: CpuDataset, length: int = 120) -> list[CpuDataset]:
    """The same values in any order, and if they are many, in rows that fill whole vectors."""
    if not isinstance(data.rows, np.ndarray) or not data.rows.flags.forc or data.rows.size < 2**17:
        return [data]
    values = data.rows.ravel("K")
    whole = values[: len(values) // length * length].reshape(-1, length)
    return [CpuDataset(whole), CpuDataset(values[None, -length:])]
