"""The engine interface over shards."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from gpukmeans.core.arrays import center_dtype
from gpukmeans.core.distances import paired_distances
from gpukmeans.core.interfaces import Assignment, Engine, Neighbors, Pass, Seeder
from gpukmeans.core.sampling import draw_from_parts, find_intervals, gather_rows, scatter
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import Binning, ValueRange, cluster_means, plan_bins
from gpukmeans.core.totals import running_totals
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.base import BinnedAssignment, SharedStats
from gpukmeans.engines.euclidean import EuclideanEngine
from gpukmeans.engines.seeder import StepwiseSeeder
from gpukmeans.engines.sharded.dataset import ShardedDataset
from gpukmeans.engines.sharded.shard import Shard


class ShardedLabels:
    """The number of each row's nearest centre, left with the shards until it is asked for."""

    def __init__(self, engine: "ShardedEngine", centers: Matrix) -> None:
        self.engine, self.centers = engine, centers

    def copy(self) -> Self:
        return self

    def __getitem__(self, indices: Indices) -> Labels:
        labels = np.empty(len(indices), np.int32)
        return self.engine.data.fetch(labels, indices, Shard.labels_of, self.centers)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Labels:
        labels = np.empty(self.engine.data.n_rows, np.int32)
        return self.engine.fill(labels, Shard.nearest, self.centers)


def _centers_of(labels: Labels) -> Matrix:
    return cast(ShardedLabels, labels).centers


class ShardedEngine(EuclideanEngine):
    """Merges its shards' passes, to the bits that one engine over all the rows would give.

    `lazy_labels`, if given, turns centres into the labels that users get.
    """

    data: ShardedDataset

    def __init__(
        self, data: ShardedDataset, lazy_labels: Callable[[Matrix], Any] | None = None
    ) -> None:
        self.data, self.xp, self.dtype = data, data.xp, center_dtype(data.dtype)
        self.inertia_scale, self.lazy_labels = data.weight_scale, lazy_labels

    @cached_property
    def value_range(self) -> ValueRange:
        smallest, largest = np.array(self.data.ask(Shard.value_range, is_pass=True)).T
        return ValueRange(float(smallest.min()), float(largest.max()))

    @cached_property
    def binning(self) -> Binning:
        data = self.data
        return plan_bins(data.n_rows, data.dtype, self.value_range, data.weighing[0])

    @cached_property
    def shared(self) -> SharedStats:
        values, binning = self.value_range, self.binning
        pilot = self.pilot._replace(rows=np.empty((0, self.data.n_features)))
        return SharedStats(self.data.weight_scale, values, binning, pilot)

    def run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        """A pass on each shard."""
        return self.data.ask(method, *arguments, is_pass=True, shared=self.shared, **options)

    def fill(self, out: Array, method: Callable[..., Any], *arguments: Any) -> Array:
        """Have each shard write to its rows of `out`."""
        assert not self.data.is_remote
        self.run(method, *arguments, own=dict(enumerate(np.split(out, self.data.starts[1:-1]))))
        return out

    def over(self, rows: Array | SparseRows, weights: Floats | None = None) -> Engine:
        assert not isinstance(rows, SparseRows)
        return self.data.small_engine(rows, weights)

    def assignment(self, centers: Matrix) -> Assignment:
        return ShardedAssignment(self)

    def seeder(self, seeds: Indices) -> Seeder:
        return ShardedSeeder(self, self.take(seeds))

    def nearest(self, centers: Matrix) -> Labels:
        return cast(Labels, ShardedLabels(self, centers.copy()))

    def nearest_m(self, centers: Matrix, m: int, prices: Floats | None = None) -> Neighbors:
        assert not self.data.is_remote
        shape = self.data.n_rows, m
        found = Neighbors(np.empty(shape), np.empty(shape, np.int32))
        parts = zip(*(np.split(out, self.data.starts[1:-1]) for out in found), strict=True)
        self.run(Shard.nearest_m, centers, m, prices, own=dict(enumerate(parts)))
        return found

    def potentials(self, centers: Matrix) -> Floats:
        return self.fill(np.empty(self.data.n_rows), Shard.potentials, centers)

    def distances(self, centers: Matrix) -> Matrix:
        out = np.empty(
            (self.data.n_rows, len(centers)), np.promote_types(self.dtype, centers.dtype)
        )
        return self.fill(out, Shard.distances, centers)

    def total_potential(self, centers: Matrix, labels: Labels) -> float:
        return math.fsum(self.run(Shard.total_potential, centers, _centers_of(labels)))

    def exact_potential(self, centers: Matrix, labels: Labels, stop: int | None = None) -> Fraction:
        lengths = np.diff(np.minimum(self.data.starts, self.data.n_rows if stop is None else stop))
        own = {index: length for index, length in enumerate(lengths.tolist()) if length}
        return sum(
            self.run(Shard.exact_potential, centers, _centers_of(labels), own=own), Fraction()
        )

    def count_changes(self, before: Labels, after: Labels) -> int:
        return sum(self.run(Shard.count_changes, _centers_of(before), _centers_of(after)))

    def draw_by_distance(self, seeds: Matrix, uniforms: Floats) -> Indices:
        def ask(function: Callable[..., Any], own: dict[int, tuple]) -> list[Any]:
            return self.run(Shard.with_potentials, seeds, function, own=own)

        return draw_from_parts(ask, self.data.starts, uniforms)


class ShardedAssignment(BinnedAssignment):
    engine: ShardedEngine

    def __init__(self, engine: ShardedEngine) -> None:
        self.engine, self.binning, self._is_first = engine, engine.binning, True

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        before, centers = None if self._is_first else self.centers, centers.copy()
        total = np.add.reduce(self.engine.run(Shard.step, before, centers, is_added=True))
        self.centers, self.labels, self._is_first = centers, self.engine.nearest(centers), False
        self._sums: Array = total[:-1].reshape(self.binning.n_bins, len(centers), -1)
        means, filled = cluster_means(self.binning, self._sums, centers)
        signals = total[-1], np.count_nonzero(filled), paired_distances(means, centers).sum()
        return Pass(means, np.array(signals))

    def sums(self) -> Array:
        return self._sums.copy()

    def farthest(self, count: int) -> Indices:
        found, squares = zip(*self.engine.run(Shard.farthest, self.centers, count), strict=True)
        starts = self.engine.data.starts
        indices = np.concatenate([far + starts[index] for index, far in enumerate(found)])
        return indices[np.argsort(-np.concatenate(squares), kind="stable")[:count]]


class ShardedSeeder(StepwiseSeeder):
    """It keeps the seeds, and each shard's total potential. A seed takes two requests."""

    engine: ShardedEngine

    def __init__(self, engine: ShardedEngine, seeds: Matrix) -> None:
        super().__init__(engine)
        self._seeds = seeds
        self._totals = np.array(engine.run(Shard.total, seeds))

    def total(self) -> float:
        return math.fsum(self._totals)

    def draw(self, shares: Floats) -> Indices:
        shards = np.flatnonzero(self._totals)
        running = running_totals(self._totals[shards])
        bounds = np.append(0, running[:-1])
        places, offsets = find_intervals(bounds, shares * running[-1])
        own = {shards[i].item(): offsets[i] / self._totals[shards[i]] for i in offsets}
        found, rows = zip(*self.engine.run(Shard.draw, self._seeds, own=own), strict=True)
        drawn = gather_rows(self.engine.data.starts[shards], places, list(found))
        in_order = scatter(np.empty_like(np.concatenate(rows)), places, rows)
        self._drawn = dict(zip(drawn.tolist(), in_order, strict=True))
        return drawn

    def _take(self, drawn: list[int]) -> Matrix:
        if not self._drawn.keys() >= set(drawn):  # an exact draw has found other rows
            return super()._take(drawn)
        return np.array([self._drawn[index] for index in drawn], self.engine.dtype)

    def _screen(self, candidates: Matrix) -> Floats:
        found = np.array(self.engine.run(Shard.gains, self._seeds, candidates)).T
        self._candidates, self._totals, self._gains = candidates, found[0], found[1:]
        return np.array([math.fsum(gains) for gains in self._gains])

    def _measure(self, choice: int) -> float:
        return math.fsum(self._gains[choice])

    def _keep(self, choice: int) -> None:
        self._seeds = np.concatenate([self._seeds, self._candidates[choice][None]])
        if 2 * self.gain(choice) <= self.total():
            self._totals = np.maximum(self._totals - self._gains[choice], 0)
        else:  # too much would cancel
            self._totals = np.array(self.engine.run(Shard.total, self._seeds))
