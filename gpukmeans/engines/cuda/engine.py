"""The engine interface, over the kernels of this package."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpukmeans.engines.arrays import Array, convert, to_host
from gpukmeans.engines.base import LARGEST_VALUE, Engine, Pass
from gpukmeans.engines.cuda import lists, measures, search, tiles
from gpukmeans.engines.cuda.frame import Frame, choose_frame, is_read_in_place
from gpukmeans.engines.cuda.launcher import Launch
from gpukmeans.engines.cuda.rounding import Rounded, new_rounded, round_rows
from gpukmeans.engines.cuda.rows import Source
from gpukmeans.engines.cuda.seeder import Seeder
from gpukmeans.engines.cuda.update import Loop
from gpukmeans.engines.sums import Magnitudes
from gpukmeans.engines.survey import Survey, spread_positions, take_survey

_SAFE_SAMPLE = LARGEST_VALUE / 2**32
"""If a sample's values are below this, its frame's whole box is in range."""


class Work(NamedTuple):
    """What one pass had to do."""

    n_active: int | None
    """The (rows × group) tiles, or narrow rows, that bounds left. None if the pass used none."""
    n_doubtful: int
    """Rows that went to the second tier."""
    n_crowded: int
    """Rows that were measured exactly against every centre."""


class CudaEngine(Engine):
    """Screens in low precision, skips by bounds, and settles only the rows left in doubt.

    Its kernels run on CuPy's current stream, and the rows' card must be the current one.
    """

    name = "cuda"
    sees_bad_values = True

    def __init__(self, rows: Array, weights: Array | None = None) -> None:
        super().__init__(rows, weights)
        # Fewer for huge data, so that Ctrl-C never waits long for the queue.
        self.passes_per_look = min(max(2**33 // rows.size, 1), 8)
        self._source = Source(rows, self.weights)
        self._takes: dict[int, Launch] = {}
        self._loop: Loop | None = None
        self._seeder: Seeder | None = None

    @cached_property
    def magnitudes(self) -> Magnitudes:
        return measures.find_magnitudes(self._source)

    def _frame_from(self, survey: Survey) -> Frame:
        return choose_frame(self._source, survey, self._largest_in_range)

    def _largest_in_range(self) -> float:
        self._pending_check(self)
        return self.magnitudes.largest

    @cached_property
    def _frame(self) -> Frame:
        return self._frame_from(self.survey)

    def _frame_for_one_pass(self) -> Frame:
        """From fewer rows than the survey takes, unless that has been made."""
        if "survey" in vars(self):
            return self._frame
        sample = to_host(self.take(self.xp.asarray(spread_positions(self.n_rows, 128))))
        if not float(np.abs(sample).max()) < _SAFE_SAMPLE:
            self._pending_check(self)
        return self._frame_from(take_survey(sample, self.xp))

    @cached_property
    def _rounded(self) -> Rounded | None:
        if self._source.is_narrow:
            return None
        is_in_place = is_read_in_place(self._source, self._frame, self.magnitudes.largest)
        return round_rows(self._source, self._frame, is_in_place)

    @cached_property
    def _stage(self) -> Rounded:
        """Any frame will do, since nothing is left in it between kernels."""
        n_rows = tiles.count_staged_rows(self.n_rows, self.n_features, self._source.card)
        return new_rounded(self._source, Frame(None, None), n_rows)

    def _affordable_groups(self) -> int:
        if self._loop is not None:  # which has spent that memory
            return 1
        copies = filter(None, (self._stage, vars(self).get("_rounded")))
        spent = sum(copy.rows.start.nbytes for copy in copies if copy.rows is not self._source.rows)
        return tiles.affordable_groups(self.n_rows, self.n_features, spent)

    def _as_centers(self, centers: Array, dtype: np.dtype | None = None) -> Array:
        dtype = np.promote_types(self.dtype, centers.dtype) if dtype is None else dtype
        return convert(centers, dtype, "C", copy=False)

    def take(self, indices: Array) -> Array:
        count = len(indices)
        taken = self.xp.empty((count, self.n_features), self.dtype)
        if count:
            if count not in self._takes:
                self._takes[count] = measures.bind_copy(self._source, count)
            self._takes[count](self.xp.ascontiguousarray(indices, np.int64), taken)
        return taken

    def nearest(self, centers: Array) -> Array:
        centers, frame = self._as_centers(centers), self._frame_for_one_pass()
        check = partial(self._pending_check, self)
        if self._source.is_narrow:
            return search.label_narrow_rows(self._source, frame, centers, check)
        stage, n_groups = self._stage._replace(frame=frame), self._affordable_groups()
        return search.label_wide_rows(self._source, stage, centers, n_groups, check)

    def errors(self, centers: Array, labels: Array) -> Array:
        labels = self.xp.ascontiguousarray(labels, np.int32)
        return measures.find_errors(self._source, self._as_centers(centers), labels)

    def distances(self, centers: Array) -> Array:
        return measures.find_distances(self._source, self._as_centers(centers))

    def forget_labels(self) -> None:
        self._loop = None

    def _loop_for(self, centers: Array) -> Loop:
        if self._loop is None or len(centers) != len(self.centers):
            self._loop = self._seeder = None  # frees their memory first
            if self._rounded is None:
                found = search.narrow_search(self._source, self._frame, centers)
            else:
                stage, n_groups = self._stage._replace(frame=self._frame), self._affordable_groups()
                found = search.wide_search(self._source, self._rounded, stage, centers, n_groups)
            self._loop = Loop(self._source, self.grid, found)
            self.centers, self.labels = found.centers, found.labels
        return self._loop

    def reassign(self, centers: Array, halted: Array | None = None) -> Pass:
        centers = self._as_centers(centers, self.dtype)
        return self._loop_for(centers).run(centers, halted)

    def advance(self, centers: Array, limits: np.ndarray, most_passes: int) -> tuple[Pass, int]:
        centers, count = (
            self._as_centers(centers, self.dtype),
            min(most_passes, self.passes_per_look),
        )
        return self._loop_for(centers).advance(centers, limits, count)

    def sums(self) -> Array:
        assert self._loop is not None
        return self._loop.sums()

    def last_work(self) -> Work:
        """Of the last `reassign`. This waits for the card."""
        assert self._loop is not None
        last = to_host(self._loop.search.status)[lists.LAST.value :].tolist()
        return Work(
            last[lists.N_ACTIVE.value] if last[lists.REST.value] == 0 else None,
            last[lists.N_DOUBTFUL.value],
            last[lists.N_CROWDED.value],
        )

    def start_seeding(self, seed: Array) -> None:
        self._seeder = Seeder(self._source, self._rounded, self._as_centers(seed, self.dtype))

    def draw(self, uniforms: Array) -> Array:
        assert self._seeder is not None
        return self._seeder.draw(self.xp.ascontiguousarray(uniforms, np.float64))

    def gains(self, candidates: Array) -> Array:
        assert self._seeder is not None
        return self._seeder.gains(self._as_centers(candidates, self.dtype))

    def add_seed(self, candidates: Array, choice: Array) -> None:
        assert self._seeder is not None
        candidates = self._as_centers(candidates, self.dtype)
        self._seeder.add(candidates, choice.astype(np.int64, copy=False))

    def choose_seed(self, seeds: Array, count: int, uniforms: Array) -> None:
        assert self._seeder is not None
        self._seeder.choose_next(seeds, uniforms)
