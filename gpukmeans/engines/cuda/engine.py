"""The engine interface, over the kernels of this package."""

import weakref
from functools import cached_property

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.interfaces import LARGEST_VALUE, Neighbors
from gpukmeans.core.pilot import PilotSample, describe_pilot
from gpukmeans.core.sampling import spread_positions
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.types import Floats, Labels, Matrix
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cuda import quantizing, search, tiles
from gpukmeans.engines.cuda.assignment import CudaAssignment
from gpukmeans.engines.cuda.dataset import CudaDataset
from gpukmeans.engines.cuda.kernels import measures, passes
from gpukmeans.engines.cuda.kernels.quantizer import Quantizer, Rounded
from gpukmeans.engines.cuda.kernels.rows import Rows
from gpukmeans.engines.cuda.seeder import CudaSeeder
from gpukmeans.engines.cuda.tiles import n_blocks

_SAFE_SAMPLE = LARGEST_VALUE / 2**32
"""If a sample's values are below this, its quantizer's whole box is in range."""


class CudaEngine(LocalEngine):
    """Its kernels run on CuPy's current stream, and the rows' GPU must be the current one."""

    name = "cuda"
    dataset_type = CudaDataset
    data: CudaDataset

    def nearest(self, centers: Matrix) -> Labels:
        centers, quantizer = self._widened(centers), self._quantizer_for_one_pass()
        if self.data.is_narrow:
            found = search.narrow_search(self.data, quantizer, centers, is_single=True)
            found.opening(centers, self.xp.zeros(1, bool))
        else:
            stage = self._stage._replace(quantizer=quantizer)
            found = search.single_wide_search(self.data, stage, centers, self._affordable_groups())
            found.opening(centers)
        for launch in found.screening:
            launch()
        if to_host(found.state.status)[passes.SAW_CLIPPED.value]:
            self.check_values()  # first, since rows with bad values would be slow to recheck
        for launch in found.rechecking:
            launch()
        return found.state.labels

    def nearest_m(self, centers: Matrix, m: int, prices: Floats | None = None) -> Neighbors:
        return ArrayEngine(self.rows).nearest_m(centers, m, prices)

    def assignment(self, centers: Matrix) -> CudaAssignment:
        centers, rounded, quantizer = self.as_centers(centers), self._rounded, self._quantizer
        if rounded is None:
            found = search.narrow_search(self.data, quantizer, centers)
        else:
            stage, max_groups = self._stage._replace(quantizer=quantizer), self._affordable_groups()
            found = search.wide_search(self.data, rounded, stage, centers, max_groups)
        self._assignments.add(assignment := CudaAssignment(self, self.data, found))
        return assignment

    def seeder_at(self, seeds: Matrix) -> CudaSeeder:
        return CudaSeeder(self, self.data, self._rounded, self.nearest_squares(seeds))

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        data, labels = self.data, self.xp.ascontiguousarray(labels, np.int32)
        tile, squares = data.tile(1024), self.xp.empty(self.n_rows, np.float64)
        arguments = data.view, self._widened(centers), labels, squares
        n_programs = n_blocks(self.n_rows, tile["ROWS"])
        data.bind(measures.measure_own_centers, n_programs, arguments, **tile)()
        return squares

    def distances(self, centers: Matrix) -> Matrix:
        data, n_clusters, size = self.data, len(centers), measures.DISTANCE_TILE
        by_columns = self.xp.ascontiguousarray(self._widened(centers).T)
        given = Rows(by_columns, n_clusters, self.n_features, (1, n_clusters))
        distances = self.xp.empty((self.n_rows, n_clusters), by_columns.dtype)
        n_programs = n_blocks(self.n_rows, size) * n_blocks(n_clusters, size)
        arguments = data.view, given, distances
        data.bind(measures.measure_distances, n_programs, arguments, n_warps=8)()
        return distances

    def _scan_values(self) -> ValueRange:
        data, tile = self.data, self.data.tile(2048)
        n_programs = data.gpu.resident_programs(n_blocks(self.n_rows, tile["ROWS"]))
        infinity = self.dtype.type(np.inf).view(f"i{self.dtype.itemsize}")
        extremes = self.xp.empty((n_programs, 2), infinity.dtype)
        data.bind(measures.scan_value_range, n_programs, (data.view, extremes, infinity), **tile)()
        smallest, largest = to_host(extremes).T
        return ValueRange(*np.array([smallest.min(), largest.max()]).view(self.dtype).tolist())

    def _widened(self, centers: Matrix) -> Matrix:
        return convert(centers, np.promote_types(self.dtype, centers.dtype), "C", copy=False)

    def _quantizer_from(self, pilot: PilotSample) -> Quantizer:
        return quantizing.choose_quantizer(self.data, pilot, lambda: self.value_range.largest)

    @cached_property
    def _quantizer(self) -> Quantizer:
        return self._quantizer_from(self.pilot)

    def _quantizer_for_one_pass(self) -> Quantizer:
        """From fewer rows than the pilot sample has, unless that has been made."""
        if "pilot" in vars(self):
            return self._quantizer
        sample = to_host(self.take(self.xp.asarray(spread_positions(self.n_rows, 128))))
        if not float(np.abs(sample).max()) < _SAFE_SAMPLE:
            self.check_values()
        return self._quantizer_from(describe_pilot(sample, self.xp))

    @cached_property
    def _rounded(self) -> Rounded | None:
        if self.data.is_narrow:
            return None
        return quantizing.round_rows(self.data, self._quantizer, self.value_range.largest)

    @cached_property
    def _stage(self) -> Rounded:
        """Room to round a few rows in. It suits any quantizer: no kernel leaves anything there."""
        n_rows = tiles.count_staged_rows(self.n_rows, self.n_features, self.data.gpu)
        return quantizing.new_rounded(self.data, Quantizer(None, None), n_rows)

    @cached_property
    def _assignments(self) -> weakref.WeakSet[CudaAssignment]:
        return weakref.WeakSet()

    def _affordable_groups(self) -> int:
        if self._assignments:  # which have spent that memory
            return 1
        copies = filter(None, (self._stage, vars(self).get("_rounded")))
        spent = sum(copy.rows.start.nbytes for copy in copies if copy.rows is not self.data.view)
        return tiles.affordable_groups(self.n_rows, self.n_features, spent)
