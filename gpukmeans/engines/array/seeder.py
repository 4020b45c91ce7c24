"""The passes of k-means++, for NumPy or CuPy."""

from collections.abc import Callable

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.distances import paired_distances, screen_margins
from gpukmeans.core.threads import map_chunks
from gpukmeans.core.totals import MAX_PLAIN_TERMS, add_up, block_totals, running_totals
from gpukmeans.core.types import Floats, Indices, Matrix
from gpukmeans.engines.array.screen import Screen
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.seeder import StepwiseSeeder

_BLOCK = 256

Measure = Callable[[slice], Matrix]
"""Gives some rows' squared distances, shaped (n_clusters, n_rows)."""


class _ArraySeeder(StepwiseSeeder):
    """Keeps each row's squared distance to its nearest seed, and draws by blocks of rows."""

    engine: LocalEngine

    def __init__(self, engine: LocalEngine, squares: Floats, row_slack: float = 0.0) -> None:
        super().__init__(engine, row_slack)
        self._set_squares(squares)

    def _set_squares(self, squares: Floats) -> None:
        self._squares, self._potentials = squares, self.engine.data.weighted(squares)
        is_few = len(squares) <= MAX_PLAIN_TERMS
        terms = self._potentials if is_few else block_totals(self._potentials, _BLOCK)
        self._running = running_totals(to_host(terms))

    def total(self) -> float:
        return float(self._running[-1])

    def draw(self, shares: Floats) -> Indices:
        running, n_rows = self._running, len(self._squares)
        targets = shares * running[-1]
        places = running[:-1].searchsorted(targets, side="right")
        if len(running) == n_rows:
            return places
        rows = np.minimum(places[:, None] * _BLOCK + np.arange(_BLOCK), n_rows - 1)
        within = to_host(self._potentials[self.engine.xp.asarray(rows[:, :-1])]).cumsum(axis=1)
        targets -= np.where(places > 0, running[places - 1], 0)
        return rows[np.arange(len(rows)), (within <= targets[:, None]).sum(axis=1)]


class ScreeningSeeder(_ArraySeeder):
    """A matrix product shows which rows a candidate may win, and only those are measured."""

    def __init__(self, engine: LocalEngine, squares: Floats, screen: Screen) -> None:
        super().__init__(engine, squares)
        self._scorer = screen
        screen.keep_norms()

    def _screen(self, candidates: Matrix) -> Floats:
        engine, xp, weights = self.engine, self.engine.xp, self.engine.weights
        self._candidates = convert(candidates, np.float64)
        self._may_win = xp.empty((len(candidates), engine.n_rows), bool)
        factor = self._scorer.factor_of(candidates)

        def bound(chunk: slice) -> Floats:
            scores, norms = self._scorer.scores(factor, chunk)
            growth, limits = screen_margins(norms, engine.n_features)
            limits += self._squares[chunk].astype(norms.dtype) * growth - norms
            savings = xp.maximum(xp.subtract(limits, scores, out=scores), 0, out=scores)
            xp.greater(savings, 0, out=self._may_win[:, chunk])
            return savings.sum(1, np.float64) if weights is None else savings @ weights[chunk]

        return to_host(xp.stack(engine.map_rows(bound, len(candidates))).sum(axis=0))

    def _measure(self, choice: int) -> float:
        engine, rows = self.engine, self._may_win[choice].nonzero()[0]
        before, after = self._squares[rows], engine.xp.empty(len(rows))

        def measure(chunk: slice) -> None:
            after[chunk] = paired_distances(engine.data.take(rows[chunk]), self._candidates[choice])

        map_chunks(measure, engine.xp, len(rows), 4 * engine.n_features)
        self._trial = rows, engine.xp.minimum(after, before, out=after)
        before -= after
        return float(add_up(before if engine.weights is None else before * engine.weights[rows]))

    def _keep(self, choice: int) -> None:
        rows, squares = self._trial
        self._squares[rows] = squares
        self._set_squares(self._squares)


class MeasuringSeeder(_ArraySeeder):
    """Measures every row to every candidate, where that takes no longer than a screen.

    The squared distances from `measure` are within `row_slack`.
    """

    def __init__(
        self,
        engine: LocalEngine,
        squares: Floats,
        measure: Callable[[Matrix], Measure],
        row_slack: float = 0.0,
    ) -> None:
        super().__init__(engine, squares, row_slack)
        self._distances = measure

    def _screen(self, candidates: Matrix) -> Floats:
        xp, weights = self.engine.xp, self.engine.weights
        self._trials = xp.empty((len(candidates), len(self._squares)))
        measure = self._distances(candidates)

        def find_gains(chunk: slice) -> Floats:
            before = self._squares[chunk]
            savings = before - xp.minimum(measure(chunk), before, out=self._trials[:, chunk])
            if weights is not None:
                savings *= weights[chunk]
            return add_up(savings)

        parts = self.engine.map_rows(find_gains, len(candidates))
        self._gains = parts[0] if len(parts) == 1 else add_up(np.column_stack(parts))
        return self._gains

    def _measure(self, choice: int) -> float:
        return float(self._gains[choice])

    def _keep(self, choice: int) -> None:
        self._set_squares(self._trials[choice].copy())
