"""A round of greedy k-means++ that chooses the same row on every engine.

The round is defined by exact totals of the potentials. A seeder's own totals are within `slack` of
those, which settles all but about one draw in 2³⁸ / n_rows.
"""

from abc import abstractmethod
from bisect import bisect_right
from fractions import Fraction

import numpy as np

from gpukmeans.core.distances import summation_slack
from gpukmeans.core.interfaces import Seeder
from gpukmeans.core.totals import SMALLEST_TOTAL
from gpukmeans.core.types import Floats, Indices, Matrix
from gpukmeans.engines.euclidean import EuclideanEngine

_MIN_TIE = 2.0**-32


class StepwiseSeeder(Seeder):
    """Draws candidates, screens them, measures those that may gain most, and adds one.

    Only the candidates belong to `engine.xp`. All else is on the host.
    """

    def __init__(self, engine: EuclideanEngine, row_slack: float = 0.0) -> None:
        self.engine = engine
        self.slack = 2.0**-40 + (row_slack or summation_slack(engine.data.n_features))
        """How far off a draw, a gain or the total may be, as a share of the total."""
        self.tie = max(_MIN_TIE, 16 * self.slack)
        """Gains tie if they differ by this share of the total. Two rows that win only each other
        gain the same, and no rounding could tell that from a near miss."""
        self._ends = np.array([[-2 * self.slack], [2 * self.slack]])

    @abstractmethod
    def total(self) -> float:
        """Of the potentials."""

    @abstractmethod
    def draw(self, shares: Floats) -> Indices:
        """The rows at these shares of the running total of potential. Shares may pass 1."""

    @abstractmethod
    def _screen(self, candidates: Matrix) -> Floats: ...

    @abstractmethod
    def _measure(self, choice: int) -> float: ...

    @abstractmethod
    def _keep(self, choice: int) -> None:
        """Take on the distances to this candidate, which was the last to be measured."""

    def screen(self, candidates: Matrix) -> Floats:
        """Upper bounds on their gains, give or take the slack. NaN bounds nothing."""
        self._measured: int | None = None
        return self._screen(candidates)

    def gain(self, choice: int) -> float:
        """By how much one of the screened candidates would lower the total."""
        self._measured = choice
        return self._measure(choice)

    def add(self, choice: int) -> None:
        """Make one of the screened candidates a seed."""
        if choice != self._measured:
            self.gain(choice)
        self._keep(choice)

    def choose_next(self, seeds: Indices, count: int, uniforms: Matrix) -> None:
        engine, total, shares = self.engine, self.total(), uniforms[count - 1]
        if total < SMALLEST_TOTAL:
            seeds[count] = seeds[0]
            return
        ends = self.draw(np.maximum(shares + self._ends, 0).ravel()).tolist()
        drawn, lasts = ends[: len(shares)], ends[len(shares) :]
        if drawn != lasts:
            drawn = _draw_exactly(engine, engine.take(seeds[:count]), shares, drawn, lasts)
        candidates = self._take(drawn)
        choice = self._first_of_the_best(self.screen(candidates).tolist(), total)
        if choice is None:
            choice = _choose_exactly(engine, engine.take(seeds[:count]), candidates, self.tie)
        seeds[count] = drawn[choice]
        if count < len(seeds) - 1:  # nothing is drawn after the last
            self.add(choice)

    def _take(self, drawn: list[int]) -> Matrix:
        return self.engine.take(self.engine.xp.asarray(drawn))

    def _first_of_the_best(self, bounds: list[float], total: float) -> int | None:
        """None if a gain lies too near the edge of a tie."""
        tie, doubt = self.tie * total, 4 * self.slack * total
        gains, cutoff = {}, -np.inf
        for choice in sorted(range(len(bounds)), key=bounds.__getitem__, reverse=True):
            if not bounds[choice] < cutoff - doubt:
                gains[choice] = self.gain(choice)
                cutoff = max(cutoff, gains[choice] - tie)
        first = min(choice for choice, gain in gains.items() if gain >= cutoff - doubt)
        return first if gains[first] >= cutoff + doubt else None


def _draw_exactly(
    engine: EuclideanEngine, seeds: Matrix, shares: Floats, firsts: list[int], lasts: list[int]
) -> list[int]:
    """Each row is known to lie from its first to its last."""
    labels, rows = engine.nearest(seeds), range(engine.data.n_rows)
    total = engine.exact_potential(seeds, labels)

    def running_total(row: int) -> Fraction:
        return engine.exact_potential(seeds, labels, row + 1)

    return [
        bisect_right(rows, Fraction(share) * total, first, last, key=running_total)
        for share, first, last in zip(shares, firsts, lasts, strict=True)
    ]


def _choose_exactly(engine: EuclideanEngine, seeds: Matrix, candidates: Matrix, tie: float) -> int:
    def potential(*parts: Matrix) -> Fraction:
        points = engine.xp.concatenate(parts)
        return engine.exact_potential(points, engine.nearest(points))

    totals = [potential(seeds, candidate[None]) for candidate in candidates]
    cutoff = min(totals) + Fraction(tie) * potential(seeds)
    return next(choice for choice, total in enumerate(totals) if total <= cutoff)
