"""The engine interface over shards."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from gpukmeans.core.arrays import center_dtype
from gpukmeans.core.distances import paired_distances
from gpukmeans.core.interfaces import Assignment, Engine, Pass, Seeder
from gpukmeans.core.sampling import share_out
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import ValueRange, cluster_means, plan_bins
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.base import BinnedAssignment, SharedStats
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


class ShardedEngine(Engine):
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
    def shared(self) -> SharedStats:
        data, values = self.data, self.value_range
        binning = plan_bins(data.n_rows, data.dtype, values, data.weighing[0])
        pilot = self.pilot._replace(rows=np.empty((0, data.n_features)))
        return SharedStats(data.weight_scale, values, binning, pilot)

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

    def seeder(self, first: Matrix) -> Seeder:
        return ShardedSeeder(self, first)

    def nearest(self, centers: Matrix) -> Labels:
        return cast(Labels, ShardedLabels(self, centers.copy()))

    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        out = np.empty(self.data.n_rows)
        return self.fill(out, Shard.squared_distances, centers, _centers_of(labels))

    def distances(self, centers: Matrix) -> Matrix:
        out = np.empty(
            (self.data.n_rows, len(centers)), np.promote_types(self.dtype, centers.dtype)
        )
        return self.fill(out, Shard.distances, centers)

    def inertia(self, centers: Matrix, labels: Labels) -> float:
        return sum(self.run(Shard.inertia, centers, _centers_of(labels)))

    def total_within(self, center: Floats, limit: float) -> tuple[float, int]:
        totals, counts = zip(*self.run(Shard.total_within, center, limit), strict=True)
        return sum(totals), sum(counts)

    def count_changes(self, before: Labels, after: Labels) -> int:
        return sum(self.run(Shard.count_changes, _centers_of(before), _centers_of(after)))

    def draw_by_distance(self, seeds: Matrix, uniforms: Floats) -> Indices:
        return ShardedSeeder(self, seeds).draw(uniforms)


class ShardedAssignment(BinnedAssignment):
    engine: ShardedEngine

    def __init__(self, engine: ShardedEngine) -> None:
        self.engine, self.binning, self._is_first = engine, engine.shared.binning, True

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


class ShardedSeeder(Seeder):
    """It keeps the seeds, and each shard's total potential."""

    engine: ShardedEngine

    def __init__(self, engine: ShardedEngine, seeds: Matrix) -> None:
        self.engine, self._seeds = engine, seeds.copy()
        self._potentials = np.array(engine.run(Shard.potential, self._seeds))

    def draw(self, uniforms: Floats) -> Indices:
        places, own = share_out(self._potentials, uniforms)
        found = self.engine.run(Shard.draw_by_distance, self._seeds, own=own) if own else []
        return self.engine.data.globally(len(uniforms), places, found)

    def gains(self, candidates: Matrix) -> Floats:
        self._trials = np.array(self.engine.run(Shard.potentials_with, self._seeds, candidates))
        return (self._potentials[:, None] - self._trials).sum(axis=0)

    def add(self, candidates: Matrix, choice: Array) -> None:
        self._seeds = np.concatenate([self._seeds, candidates[choice][None]])
        self._potentials = self._trials[:, choice]
