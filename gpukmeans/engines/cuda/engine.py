"""The engine interface, over the kernels of this package."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpukmeans.engines.arrays import Array, convert, to_host
from gpukmeans.engines.base import Engine, Pass
from gpukmeans.engines.cuda import lists, measures
from gpukmeans.engines.cuda.frame import Frame, choose_frame
from gpukmeans.engines.cuda.launcher import Later, Launch
from gpukmeans.engines.cuda.rounding import Rounded, round_rows
from gpukmeans.engines.cuda.rows import Source
from gpukmeans.engines.cuda.search import Search, narrow_search, wide_search
from gpukmeans.engines.cuda.seeding import Seeds
from gpukmeans.engines.cuda.tiles import affordable_groups
from gpukmeans.engines.cuda.update import Update
from gpukmeans.engines.sums import Magnitudes


class Work(NamedTuple):
    """What one pass had to do."""

    n_tiles: int | None
    """The (rows × group) tiles that bounds left, or None if the pass used no bounds."""
    n_doubtful: int
    """Rows that went to the second tier."""
    n_crowded: int
    """Rows that were measured exactly against every centre."""


class CudaEngine(Engine):
    """Screens in low precision, skips by bounds, and settles only the rows left in doubt.

    Its kernels run on CuPy's current stream, and the rows' card must be the current one.
    """

    name = "cuda"

    def __init__(self, rows: Array, weights: Array | None = None) -> None:
        super().__init__(rows, weights)
        # Fewer for huge data, so that Ctrl-C never waits long for the queue.
        self.passes_per_look = min(max(2**33 // rows.size, 1), 8)
        self._source = Source(rows, self.weights)
        self._not_halted = self.xp.zeros(1, bool)
        self._takes: dict[int, Launch] = {}
        self._loop: tuple[Search, Update] | None = None
        self._seeds: Seeds | None = None

    @cached_property
    def magnitudes(self) -> Magnitudes:
        return measures.find_magnitudes(self._source)

    @cached_property
    def _framing(self) -> tuple[Frame, bool]:
        return choose_frame(self._source, self.survey, self.magnitudes)

    @cached_property
    def _rounded(self) -> Rounded | None:
        return None if self._source.is_narrow else round_rows(self._source, *self._framing)

    def _as_centers(self, centers: Array) -> Array:
        return convert(centers, np.promote_types(self.dtype, centers.dtype), "C", copy=False)

    def _open_search(self, centers: Array, *, is_repeated: bool) -> Search:
        if self._rounded is None:
            return narrow_search(self._source, self._framing[0], centers)
        copy_bytes = 0 if self._framing[1] else self._rounded.rows.start.nbytes
        n_groups = affordable_groups(self.n_rows, self.n_features, copy_bytes)
        if self._loop is not None:  # which has spent that memory
            n_groups = 1
        return wide_search(self._source, self._rounded, centers, n_groups, is_repeated=is_repeated)

    def take(self, indices: Array) -> Array:
        count, source = len(indices), self._source
        taken = self.xp.empty((count, self.n_features), self.dtype)
        if count:
            if count not in self._takes:
                arguments = Later(np.int64), Later(self.dtype), source.rows
                self._takes[count] = source.bind(measures.copy_rows, count, *arguments, COLUMNS=128)
            self._takes[count](self.xp.ascontiguousarray(indices, np.int64), taken)
        return taken

    def nearest(self, centers: Array) -> Array:
        centers = self._as_centers(centers)
        search = self._open_search(centers, is_repeated=False)
        search.run(centers, self._not_halted)
        return search.labels

    def errors(self, centers: Array, labels: Array) -> Array:
        labels = self.xp.ascontiguousarray(labels, np.int32)
        return measures.find_errors(self._source, self._as_centers(centers), labels)

    def distances(self, centers: Array) -> Array:
        return measures.find_distances(self._source, self._as_centers(centers))

    def forget_labels(self) -> None:
        self._loop = None

    def reassign(self, centers: Array, halted: Array | None = None) -> Pass:
        centers = self.xp.ascontiguousarray(centers, self.dtype)
        if self._loop is None or len(centers) != len(self.centers):
            self._loop = self._seeds = halted = None  # frees their memory first
            search = self._open_search(centers, is_repeated=True)
            self._loop = search, Update(self._source, self.grid, search)
            self.centers, self.labels = search.centers, search.labels
        search, update = self._loop
        search.run(centers, self._not_halted if halted is None else halted)
        update.run()
        return update.found

    def sums(self) -> Array:
        assert self._loop is not None
        return self._loop[1].sums()

    def last_work(self) -> Work:
        """Of the last `reassign`. This waits for the card."""
        assert self._loop is not None
        last = to_host(self._loop[0].status)[lists.LAST.value :].tolist()
        used_bounds = self._rounded is not None and last[lists.REST.value] == 0
        return Work(
            last[lists.N_TILES.value] if used_bounds else None,
            last[lists.N_DOUBTFUL.value],
            last[lists.N_CROWDED.value],
        )

    def start_seeding(self, seed: Array) -> None:
        self._seeds = Seeds(
            self._source, self._rounded, self.xp.ascontiguousarray(seed, self.dtype)
        )

    def draw(self, uniforms: Array) -> Array:
        assert self._seeds is not None
        return self._seeds.draw(self.xp.ascontiguousarray(uniforms, np.float64))

    def gains(self, candidates: Array) -> Array:
        assert self._seeds is not None
        return self._seeds.gains(self.xp.ascontiguousarray(candidates, self.dtype))

    def add_seed(self, candidates: Array, choice: Array) -> None:
        assert self._seeds is not None
        candidates = self.xp.ascontiguousarray(candidates, self.dtype)
        self._seeds.add(candidates, choice.astype(np.int64, copy=False))
