"""The engine interface, over the kernels of this package."""

import weakref
from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.dataset import LocalDataset, Rows
from gpukmeans.core.interfaces import LARGEST_VALUE, Seeder
from gpukmeans.core.pilot import PilotSample, describe_pilot
from gpukmeans.core.sampling import spread_positions
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.types import Floats, Indices, Labels, Matrix
from gpukmeans.engines.base import LocalEngine, SharedStats
from gpukmeans.engines.cuda import measures, search, tiles
from gpukmeans.engines.cuda.assignment import CudaAssignment
from gpukmeans.engines.cuda.frame import Frame, choose_frame, is_read_in_place
from gpukmeans.engines.cuda.launcher import Launch
from gpukmeans.engines.cuda.rounding import Rounded, new_rounded, round_rows
from gpukmeans.engines.cuda.rows import Source
from gpukmeans.engines.cuda.seeder import CudaSeeder

_SAFE_SAMPLE = LARGEST_VALUE / 2**32
"""If a sample's values are below this, its frame's whole box is in range."""


class CudaDataset(LocalDataset):
    """Fetches rows with a kernel of ours, which spares compiling CuPy's."""

    @cached_property
    def source(self) -> Source:
        return Source(self.rows, self.weights)

    @cached_property
    def _copies(self) -> Callable[[int], Launch]:
        return cache(partial(measures.bind_copy, self.source))

    def take(self, indices: Indices) -> Matrix:
        taken = self.xp.empty((len(indices), self.n_features), self.dtype)
        if len(indices):
            self._copies(len(indices))(self.xp.ascontiguousarray(indices, np.int64), taken)
        return taken


class CudaEngine(LocalEngine):
    """Screens in low precision, skips by bounds, and rechecks only the undecided rows.

    Its kernels run on CuPy's current stream, and the rows' GPU must be the current one.
    """

    name = "cuda"
    dataset_type = CudaDataset
    data: CudaDataset

    def __init__(
        self, rows: Rows, weights: Floats | None = None, shared: SharedStats | None = None
    ) -> None:
        super().__init__(rows, weights, shared)
        self._source = self.data.source
        self._assignments: weakref.WeakSet[CudaAssignment] = weakref.WeakSet()

    def _scan_values(self) -> ValueRange:
        return measures.find_value_range(self._source)

    def _frame_from(self, pilot: PilotSample) -> Frame:
        return choose_frame(self._source, pilot, lambda: self.value_range.largest)

    @cached_property
    def _frame(self) -> Frame:
        return self._frame_from(self.pilot)

    def _frame_for_one_pass(self) -> Frame:
        """From fewer rows than the pilot sample has, unless that has been made."""
        if "pilot" in vars(self):
            return self._frame
        sample = to_host(self.take(self.xp.asarray(spread_positions(self.n_rows, 128))))
        if not float(np.abs(sample).max()) < _SAFE_SAMPLE:
            self.check_values()
        return self._frame_from(describe_pilot(sample, self.xp))

    @cached_property
    def _rounded(self) -> Rounded | None:
        if self._source.is_narrow:
            return None
        is_in_place = is_read_in_place(self._source, self._frame, self.value_range.largest)
        return round_rows(self._source, self._frame, is_in_place)

    @cached_property
    def _stage(self) -> Rounded:
        """Any frame will do, since nothing is left in it between kernels."""
        n_rows = tiles.count_staged_rows(self.n_rows, self.n_features, self._source.card)
        return new_rounded(self._source, Frame(None, None), n_rows)

    def _affordable_groups(self) -> int:
        if self._assignments:  # which have spent that memory
            return 1
        copies = filter(None, (self._stage, vars(self).get("_rounded")))
        spent = sum(copy.rows.start.nbytes for copy in copies if copy.rows is not self._source.rows)
        return tiles.affordable_groups(self.n_rows, self.n_features, spent)

    def _widened(self, centers: Matrix) -> Matrix:
        return convert(centers, np.promote_types(self.dtype, centers.dtype), "C", copy=False)

    def nearest(self, centers: Matrix) -> Labels:
        centers, frame = self._widened(centers), self._frame_for_one_pass()
        if self._source.is_narrow:
            return search.label_narrow_rows(self._source, frame, centers, self.check_values)
        stage, n_groups = self._stage._replace(frame=frame), self._affordable_groups()
        return search.label_wide_rows(self._source, stage, centers, n_groups, self.check_values)

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        labels = self.xp.ascontiguousarray(labels, np.int32)
        return measures.find_errors(self._source, self._widened(centers), labels)

    def distances(self, centers: Matrix) -> Matrix:
        return measures.find_distances(self._source, self._widened(centers))

    def assignment(self, centers: Matrix) -> CudaAssignment:
        centers = self.as_centers(centers)
        if self._rounded is None:
            found = search.narrow_search(self._source, self._frame, centers)
        else:
            stage, n_groups = self._stage._replace(frame=self._frame), self._affordable_groups()
            found = search.wide_search(self._source, self._rounded, stage, centers, n_groups)
        self._assignments.add(assignment := CudaAssignment(self, self._source, found))
        return assignment

    def seeder(self, first: Matrix) -> Seeder:
        return CudaSeeder(self, self._source, self._rounded, first)
