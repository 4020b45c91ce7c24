"""The state of one k-means++ seeding, and the launches of its kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.totals import SMALLEST_TOTAL, add_up, block_totals
from gpukmeans.core.types import Floats, Indices, Matrix
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cuda import quantizing
from gpukmeans.engines.cuda.dataset import CudaDataset
from gpukmeans.engines.cuda.kernels import drawing, seeding
from gpukmeans.engines.cuda.kernels.quantizer import Rounded
from gpukmeans.engines.cuda.launcher import Graph, later
from gpukmeans.engines.cuda.tiles import n_blocks
from gpukmeans.engines.seeder import StepwiseSeeder


class CudaSeeder(StepwiseSeeder):
    """`choose_next` is one graph of the launches that the steps make singly."""

    engine: LocalEngine

    def __init__(
        self, engine: LocalEngine, data: CudaDataset, rounded: Rounded | None, squares: Floats
    ) -> None:
        super().__init__(engine)
        xp, self._n_blocks = data.xp, n_blocks(data.n_rows, drawing.BLOCK)
        self._data, self._rounded, self._zero = data, rounded, xp.zeros(1, np.int64)
        by_block = block_totals(data.weighted(squares), drawing.BLOCK.value)
        self._potentials = drawing.Potentials(squares, data.weights, by_block, xp.zeros(1))
        self._rules = drawing.Rules(self.slack, self.tie, SMALLEST_TOTAL)
        self._trials: seeding.Trials | None = None
        self._round: Graph | None = None
        given = later(np.float64), later(np.int64), later(np.int64), later(np.int64)
        arguments = *given, self._potentials, self._rules, data.n_rows
        self._draw = data.bind(drawing.draw_rows, 1, arguments, n_warps=8)

    def total(self) -> float:
        return float(add_up(self._potentials.by_block))

    def draw(self, shares: Floats) -> Indices:
        xp, count = self._data.xp, len(shares)
        drawn, doubts = xp.empty(count, np.int64), xp.empty(1, np.int64)
        self._draw(xp.asarray(shares), self._zero, drawn, doubts, n_programs=count)
        return to_host(drawn)

    def _screen(self, candidates: Matrix) -> Floats:
        trials = self._prepare(len(candidates))
        # A launch passes on only the address, whatever lies there.
        self._candidates = convert(candidates, self._data.dtype, "C", copy=False)
        for launch in self._screening:
            launch(self._candidates)
        return add_up(trials.highs)

    def _measure(self, choice: int) -> float:
        xp, trials = self._data.xp, self._trials
        assert trials is not None
        is_listed = np.arange(trials.n_candidates) == choice
        self._measuring(self._candidates, xp.asarray(is_listed.astype(np.int64)))
        return float(add_up(trials.gains[choice]))

    def _keep(self, choice: int) -> None:
        self._add(self._candidates, self._data.xp.asarray([choice], np.int64))

    def choose_next(self, seeds: Indices, count: int, uniforms: Matrix) -> None:
        """The GPU counts the rounds, so that each is the same launches and the host never waits.

        It notes the rounds that rounding may have decided. From the first of those, the seeds are
        chosen again, step by step.
        """
        self._round = self._round or self._bind_round(seeds, count, uniforms)
        self._round()
        if count == len(seeds) - 1 and len(doubted := np.flatnonzero(to_host(self._doubts))):
            again = self.engine.seeder(seeds[: (first := int(doubted[0]) + 1)])
            for count in range(first, len(seeds)):
                StepwiseSeeder.choose_next(again, seeds, count, uniforms)

    def _bind_round(self, seeds: Indices, count: int, uniforms: Matrix) -> Graph:
        data, xp, (n_rounds, n_trials) = self._data, self._data.xp, uniforms.shape
        trials, round_ = self._prepare(n_trials), xp.asarray([count - 1], np.int64)
        sizes = 1, n_trials, n_trials, n_rounds
        choice, drawn, listed, self._doubts = (xp.zeros(size, np.int64) for size in sizes)
        candidates = xp.empty((n_trials, data.n_features), data.dtype)
        shares = xp.asarray(np.ascontiguousarray(uniforms))
        judging = trials, self._potentials, self._rules
        choosing = seeds, round_, drawn, choice, self._doubts, listed, *judging
        return Graph(
            partial(self._draw, shares, round_, drawn, self._doubts, n_programs=n_trials),
            partial(data.copy_rows, drawn, candidates, n_programs=n_trials),
            *(partial(launch, candidates) for launch in self._screening),
            data.bind(seeding.list_contenders, 1, (listed, choice, *judging), n_warps=16),
            partial(self._measuring, candidates, listed),
            data.bind(seeding.choose_candidate, 1, choosing, n_warps=16),
            partial(self._add, candidates, choice),
        )

    def _prepare(self, count: int) -> seeding.Trials:
        """Room for the trials of `count` candidates, and the launches that take those."""
        if self._trials is not None and self._trials.n_candidates == count:
            return self._trials
        data, xp, n_shares = self._data, self._data.xp, self._n_blocks
        if self._rounded is not None:
            n_shares = data.gpu.resident_programs(n_blocks(data.n_rows, seeding.TRIED_ROWS))
        flags = xp.empty((n_blocks(count, seeding.BATCH), data.n_rows), np.int16)
        bounds = xp.empty((count, n_shares)), xp.empty((count, n_shares))
        gains = xp.empty((count, self._n_blocks))
        trials = self._trials = seeding.Trials(
            count, flags, *bounds, n_shares, gains, self._n_blocks
        )
        self._screening = self._bind_screen(trials)
        lists = xp.empty((self._n_blocks, drawing.BLOCK.value), np.int16)
        arguments = later(data.dtype), later(np.int64), data.view, self._potentials, trials, lists
        self._measuring, self._add = (
            data.bind(kernel, self._n_blocks, arguments, **data.tile(512))
            for kernel in (seeding.measure_candidates, seeding.add_candidate)
        )
        return trials

    def _bind_screen(self, trials: seeding.Trials) -> list[Callable[[Matrix], None]]:
        data, rounded = self._data, self._rounded
        given = later(data.dtype), data.view, self._potentials, trials
        if rounded is None:
            return [data.bind(seeding.screen_narrow_candidates, trials.n_shares, given, n_warps=8)]
        table = quantizing.new_table(data, np.arange(trials.n_candidates))
        n_programs, wide = trials.n_shares * len(trials.flags), (*given[1:], rounded, table)
        screen = data.bind(
            seeding.screen_candidates, n_programs, wide, n_stages=3, has_products=True
        )
        return [quantizing.bind_table(data, rounded, table, data.dtype), lambda _: screen()]
