"""The state of one k-means++ seeding, and the launches of its kernels."""

from functools import partial

import numpy as np

from gpukmeans.core.arrays import convert
from gpukmeans.core.interfaces import Engine, Seeder
from gpukmeans.core.types import Array, Floats, Indices, Matrix
from gpukmeans.engines.cuda import quantizing
from gpukmeans.engines.cuda.dataset import CudaDataset
from gpukmeans.engines.cuda.kernels import seeding
from gpukmeans.engines.cuda.kernels.quantizer import Rounded
from gpukmeans.engines.cuda.launcher import Graph, Launch, later
from gpukmeans.engines.cuda.tiles import n_blocks


class CudaSeeder(Seeder):
    """`choose_next` is one graph of the launches that `draw`, `gains` and `add` make singly."""

    def __init__(
        self, engine: Engine, data: CudaDataset, rounded: Rounded | None, first: Matrix
    ) -> None:
        xp, n_programs = data.xp, n_blocks(data.n_rows, seeding.BLOCK)
        self.engine, self._data, self._rounded = engine, data, rounded
        self._zero, closest = xp.zeros(1, np.int64), xp.full(data.n_rows, np.inf, np.float64)
        potentials = seeding.Potentials(closest, data.weights, xp.empty(n_programs), xp.zeros(1))
        self._potentials = potentials
        self._trials: seeding.Trials | None = None
        self._round: Graph | None = None
        drawing = later(np.float64), later(np.int64), later(np.int64), potentials, data.n_rows
        self._draw = data.bind(seeding.draw_rows, 1, drawing, n_warps=8)
        lists = xp.empty((n_programs, seeding.BLOCK.value), np.int16)
        adding = later(data.dtype), later(np.int64), later(np.int16), data.view, potentials, lists
        self._add = data.bind(seeding.add_candidate, n_programs, adding, **data.tile(512))
        self._add(self._packed(first), self._zero, xp.full(data.n_rows, 1, np.int16))

    def draw(self, uniforms: Floats) -> Indices:
        xp, count = self._data.xp, len(uniforms)
        drawn = xp.empty(count, np.int64)
        self._draw(xp.ascontiguousarray(uniforms, np.float64), self._zero, drawn, n_programs=count)
        return drawn

    def gains(self, candidates: Matrix) -> Floats:
        if self._trials is None or self._trials.n_candidates != len(candidates):
            self._trials, self._trying = self._bind_trials(len(candidates))
        for launch in self._trying:
            launch(self._packed(candidates))
        return self._trials.gains.sum(axis=1)

    def add(self, candidates: Matrix, choice: Array) -> None:
        assert self._trials is not None
        self._add(self._packed(candidates), choice.astype(np.int64, copy=False), self._trials.flags)

    def choose_next(self, seeds: Indices, count: int, uniforms: Matrix) -> None:
        """The GPU counts the rounds, so that each is the same launches."""
        self._round = self._round or self._bind_round(seeds, uniforms)
        self._round()

    def _packed(self, points: Matrix) -> Matrix:
        """A launch passes on only the address, whatever lies there."""
        return convert(points, self._data.dtype, "C", copy=False)

    def _bind_round(self, seeds: Indices, uniforms: Matrix) -> Graph:
        data, count = self._data, uniforms.shape[1]
        round_, choice, drawn = (data.xp.zeros(size, np.int64) for size in (1, 1, count))
        candidates = data.xp.empty((count, data.n_features), data.dtype)
        trials, trying = self._bind_trials(count)
        choosing = seeds, round_, drawn, choice, trials, trials.gains.shape[1], data.n_rows
        return Graph(
            partial(self._draw, uniforms, round_, drawn, n_programs=count),
            partial(data.copy_rows, drawn, candidates, n_programs=count),
            *(partial(launch, candidates) for launch in trying),
            data.bind(seeding.choose_candidate, 1, choosing, n_warps=16),
            partial(self._add, candidates, choice, trials.flags),
        )

    def _bind_trials(self, count: int) -> tuple[seeding.Trials, list[Launch]]:
        """Room for the trials of `count` candidates, and the launches that take those."""
        data, rounded, n_batches = self._data, self._rounded, n_blocks(count, seeding.BATCH)
        if rounded is None:
            n_shares = n_blocks(data.n_rows, seeding.BLOCK)
        else:
            n_shares = data.gpu.resident_programs(n_blocks(data.n_rows, seeding.TRIED_ROWS))
        flags = data.xp.empty((n_batches, data.n_rows), np.int16)
        trials = seeding.Trials(count, flags, data.xp.empty((count, n_shares), np.float64))
        given = later(data.dtype), data.view, self._potentials, trials
        if rounded is None:
            return trials, [data.bind(seeding.try_narrow_candidates, n_shares, given, n_warps=8)]
        table = quantizing.new_table(data, np.arange(count))
        n_programs, wide = n_shares * n_batches, (*given, rounded, table)
        trying = data.bind(seeding.try_candidates, n_programs, wide, n_stages=3, has_products=True)
        return trials, [quantizing.bind_table(data, rounded, table, data.dtype), trying]
