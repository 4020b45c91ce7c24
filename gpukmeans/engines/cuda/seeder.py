"""The state of one seeding, and the launches of its kernels."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import convert
from gpukmeans.core.interfaces import Engine, Seeder
from gpukmeans.core.types import Array, Floats, Indices, Matrix
from gpukmeans.engines.cuda import seeding
from gpukmeans.engines.cuda.launcher import Graph, Later, Launch
from gpukmeans.engines.cuda.measures import bind_copy
from gpukmeans.engines.cuda.rounding import Rounded, bind_table, new_table
from gpukmeans.engines.cuda.rows import Source, n_blocks


class _Trials(NamedTuple):
    """For one number of candidates."""

    flags: Array
    gains: Array
    steps: list[Launch]


class CudaSeeder(Seeder):
    def __init__(
        self, engine: Engine, source: Source, rounded: Rounded | None, first: Matrix
    ) -> None:
        self.engine = engine
        xp, n_rows, block = source.xp, source.n_rows, seeding.BLOCK.value
        n_programs = n_blocks(n_rows, block)
        self._source, self._rounded, self._zero = source, rounded, xp.zeros(1, np.int64)
        self._potentials = seeding.Potentials(
            xp.full(n_rows, np.inf, np.float64),
            source.weights,
            xp.empty(n_programs, np.float64),
            xp.zeros(1, np.float64),
        )
        self._draws: dict[int, Launch] = {}
        self._trials: _Trials | None = None
        self._round: Graph | None = None
        self._add = source.bind(
            seeding.add_candidate,
            n_programs,
            *(Later(source.dtype), Later(np.int64), Later(np.int16)),
            *(source.rows, self._potentials, xp.empty((n_programs, block), np.int16)),
            **source.tile(512),
        )
        self._add(self._packed(first), self._zero, xp.full(n_rows, 1, np.int16))

    def _packed(self, points: Matrix) -> Matrix:
        """Kernels get only an address, and can't check what lies there."""
        return convert(points, self._source.dtype, "C", copy=False)

    def draw(self, uniforms: Floats) -> Indices:
        drawn = self._source.xp.empty(len(uniforms), np.int64)
        self._bind_draw(len(uniforms))(
            self._source.xp.ascontiguousarray(uniforms, np.float64), self._zero, drawn
        )
        return drawn

    def gains(self, candidates: Matrix) -> Floats:
        candidates, trials = self._packed(candidates), self._bind_trials(len(candidates))
        for step in trials.steps:
            step(candidates)
        return trials.gains.sum(axis=1)

    def add(self, candidates: Matrix, choice: Array) -> None:
        assert self._trials is not None
        self._add(self._packed(candidates), choice.astype(np.int64, copy=False), self._trials.flags)

    def choose_next(self, seeds: Indices, count: int, uniforms: Matrix) -> None:
        """The GPU counts the rounds, so that each is the same launches."""
        if self._round is None:
            self._round = self._bind_round(seeds, uniforms)
        self._round()

    def _bind_round(self, seeds: Array, uniforms: Array) -> Graph:
        source, xp, count = self._source, self._source.xp, uniforms.shape[1]
        round_, choice, drawn = (xp.zeros(size, np.int64) for size in (1, 1, count))
        candidates = xp.empty((count, source.n_features), source.dtype)
        flags, gains, trying = self._bind_trials(count)
        choosing = seeds, round_, drawn, choice, gains, *gains.shape, source.n_rows
        return Graph(
            partial(self._bind_draw(count), uniforms, round_, drawn),
            partial(bind_copy(source, count), drawn, candidates),
            *(partial(step, candidates) for step in trying),
            source.bind(seeding.choose_candidate, 1, *choosing, n_warps=16),
            partial(self._add, candidates, choice, flags),
        )

    def _bind_draw(self, count: int) -> Launch:
        if count not in self._draws:
            given = Later(np.float64), Later(np.int64), Later(np.int64)
            arguments = *given, self._potentials, self._source.n_rows
            self._draws[count] = self._source.bind(seeding.draw_rows, count, *arguments, n_warps=8)
        return self._draws[count]

    def _bind_trials(self, count: int) -> _Trials:
        if self._trials is not None and len(self._trials.gains) == count:
            return self._trials
        source, rounded, n_rows = self._source, self._rounded, self._source.n_rows
        n_batches = n_blocks(count, seeding.BATCH.value)
        if rounded is None:
            n_shares = n_blocks(n_rows, seeding.BLOCK.value)
        else:
            n_shares = source.resident_programs(n_blocks(n_rows, seeding.TRIED_ROWS.value), 8)
        flags = source.xp.empty((n_batches, n_rows), np.int16)
        gains = source.xp.empty((count, n_shares), np.float64)
        arguments = Later(source.dtype), count, source.rows, self._potentials, flags, gains
        if rounded is None:
            steps = [source.bind(seeding.try_narrow_candidates, n_shares, *arguments, n_warps=8)]
        else:
            table = new_table(source, np.arange(count))
            trying = source.bind(
                seeding.try_candidates,
                n_shares * n_batches,
                *(*arguments, rounded, table),
                n_stages=3,
                has_products=True,
            )
            steps = [bind_table(source, rounded, table, source.dtype), trying]
        self._trials = _Trials(flags, gains, steps)
        return self._trials
