"""The engine interface over shards. Its own arrays are small, and on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpukmeans.engines.arrays import Array, center_dtype
from gpukmeans.engines.base import Engine, Pass, Whole
from gpukmeans.engines.distances import paired_distances
from gpukmeans.engines.masses import find_intervals, scale_for, scatter, share_out
from gpukmeans.engines.sharded.shard import Request, Shard
from gpukmeans.engines.sums import Grid, Magnitudes, cluster_means, plan_grid
from gpukmeans.engines.survey import spread_positions


class Shards(ABC):
    """Consecutive runs of rows, none of them empty, wherever they are kept."""

    lengths: list[int]
    n_features: int
    dtype: np.dtype
    """In which engines read the rows."""
    is_weighted: bool
    is_remote: bool

    @abstractmethod
    def ask(self, request: Request) -> dict[int, Any]:
        """The answers, by the shards' numbers; if they are added, some partial totals."""

    @abstractmethod
    def small_engine(self, rows: np.ndarray, weights: np.ndarray | None) -> Engine:
        """An engine with arrays on the host, for a few rows."""


class Labels:
    """The number of each row's nearest centre, left with the shards until it is asked for."""

    def __init__(self, engine: "ShardedEngine", centers: np.ndarray) -> None:
        self.engine, self.centers = engine, centers

    def copy(self) -> "Labels":
        return self

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        labels = np.empty(len(indices), np.int32)
        return self.engine.fetch(labels, indices, Shard.labels_of, self.centers)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        labels = np.empty(self.engine.n_rows, np.int32)
        return self.engine.fill(labels, Shard.nearest, self.centers)


class ShardedEngine(Engine):
    """Merges its shards' passes, to the bits that one engine over all the rows would give."""

    name = "sharded"
    rows: Array = None
    """All of them, if they are one array in this process."""

    def __init__(self, shards: Shards) -> None:
        self.shards, self.xp, self.is_remote = shards, np, shards.is_remote
        self._starts = np.cumsum([0, *shards.lengths])
        self.n_rows, self.n_features = int(self._starts[-1]), shards.n_features
        self.dtype = center_dtype(shards.dtype)
        self.weight_scale = 1.0
        if shards.is_weighted:
            self.weight_scale = scale_for(max(self._ask(Shard.largest_weight)))
        self._last_pass: Pass | None = None

    # Asking

    def _in_order(self, request: Request) -> list[Any]:
        answers = self.shards.ask(request)
        return [answers[index] for index in sorted(answers)]

    def _ask(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        return self._in_order(Request(method, arguments, **options))

    def _pass(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        return self._ask(method, *arguments, is_pass=True, whole=self._whole, **options)

    @cached_property
    def _whole(self) -> Whole:
        survey = self.survey._replace(sample=None)
        return Whole(self.weight_scale, self.magnitudes, self.grid, survey)

    def fetch(
        self, out: np.ndarray, indices: np.ndarray, method: Callable[..., Any], *arguments: Any
    ) -> np.ndarray:
        """Fill `out` with what the shards say of the given rows."""
        places, own = find_intervals(self._starts, indices)
        return scatter(out, places, self._ask(method, *arguments, own=own) if own else [])

    def fill(self, out: np.ndarray, method: Callable[..., Any], *arguments: Any) -> np.ndarray:
        """Have each shard write to its rows of `out`."""
        assert not self.is_remote
        self._pass(method, *arguments, own=dict(enumerate(np.split(out, self._starts[1:-1]))))
        return out

    # The data

    @property
    def is_weighted(self) -> bool:
        return self.shards.is_weighted

    @cached_property
    def magnitudes(self) -> Magnitudes:
        smallest, largest = np.array(self._ask(Shard.magnitudes, is_pass=True)).T
        return Magnitudes(float(smallest.min()), float(largest.max()))

    @cached_property
    def _weighing(self) -> tuple[float | None, np.ndarray]:
        """The smallest positive weight, and the running count of rows that have one."""
        if not self.is_weighted:
            return None, self._starts
        smallest, counts = zip(*self._ask(Shard.describe_weights, self.weight_scale), strict=True)
        return min(smallest), np.cumsum([0, *counts])

    @cached_property
    def n_present(self) -> int:
        return int(self._weighing[1][-1])

    @cached_property
    def grid(self) -> Grid:
        return plan_grid(self.n_rows, self.shards.dtype, self.magnitudes, self._weighing[0])

    def sample(self, size: int) -> np.ndarray:
        ranks = spread_positions(self.n_present, size)
        if not self.is_weighted:
            return ranks
        places, own = find_intervals(self._weighing[1], ranks)
        return self._globally(
            ranks, places, self._ask(Shard.find_present, self.weight_scale, own=own)
        )

    def _globally(self, out: np.ndarray, places: dict[int, Array], found: list[Array]) -> Array:
        shifted = [rows + self._starts[index] for index, rows in zip(places, found, strict=True)]
        return scatter(out, places, shifted)

    def take(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), self.n_features), self.dtype)
        return self.fetch(rows, indices, Shard.take)

    def weights_of(self, indices: np.ndarray) -> np.ndarray | None:
        if not self.is_weighted:
            return None
        return self.fetch(np.empty(len(indices)), indices, Shard.weights_of) / self.weight_scale

    def over(self, rows: np.ndarray, weights: np.ndarray | None) -> Engine:
        return self.shards.small_engine(rows, weights)

    def subset(self, rows: Array | slice, *, is_weighted: bool = False) -> Engine:
        indices = np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else rows
        weights = self.weights_of(indices) if is_weighted else None
        weights = None if weights is None else weights * self.weight_scale
        return self.over(self.take(indices), weights)

    def draw_by_weight(self, shares: np.ndarray, skipped: Array | None = None) -> np.ndarray:
        if not self.is_weighted:
            return super().draw_by_weight(shares, skipped)
        none = np.empty(0, np.int64)
        left_out = dict.fromkeys(range(len(self.shards.lengths)), none)
        left_out |= find_intervals(self._starts, none if skipped is None else skipped)[1]
        places, own = share_out(
            self._ask(Shard.total_weight, self.weight_scale, own=left_out), shares
        )
        asked = {index: (left_out[index], own[index]) for index in own}
        found = self._ask(Shard.draw_by_weight, self.weight_scale, own=asked)
        return self._globally(np.full(len(shares), self.n_rows), places, found)

    def draw_by_error(self, seeds: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return self._draw(seeds, self._pass(Shard.potential, seeds), shares)

    def _draw(self, seeds: np.ndarray, potentials: Array, shares: np.ndarray) -> np.ndarray:
        places, own = share_out(potentials, shares)
        found = self._pass(Shard.draw_by_error, seeds, own=own) if own else []
        return self._globally(np.full(len(shares), self.n_rows), places, found)

    # Measuring

    def nearest(self, centers: np.ndarray) -> Labels:
        return Labels(self, centers.copy())

    def errors(self, centers: np.ndarray, labels: Labels) -> Array:
        return self.fill(np.empty(self.n_rows), Shard.errors, centers, labels.centers)

    def distances(self, centers: np.ndarray) -> np.ndarray:
        dtype = np.promote_types(self.dtype, centers.dtype)
        return self.fill(np.empty((self.n_rows, len(centers)), dtype), Shard.distances, centers)

    def inertia(self, centers: np.ndarray, labels: Labels) -> float:
        return sum(self._pass(Shard.inertia, centers, labels.centers))

    def errors_within(self, center: np.ndarray, limit: float) -> tuple[float, int]:
        totals, counts = zip(*self._pass(Shard.errors_within, center, limit), strict=True)
        return sum(totals), sum(counts)

    def count_changes(self, before: Labels, after: Labels) -> int:
        return sum(self._pass(Shard.count_changes, before.centers, after.centers))

    # Lloyd's loop

    @property
    def labels(self) -> Labels:
        return Labels(self, self.centers)

    def forget_labels(self) -> None:
        self._last_pass = None

    def reassign(self, centers: np.ndarray, halted: Array | None = None) -> Pass:
        if halted and self._last_pass is not None:
            return self._last_pass
        is_fresh = self._last_pass is None or len(centers) != len(self.centers)
        before, centers = None if is_fresh else self.centers, centers.copy()
        total = np.add.reduce(self._pass(Shard.reassign, before, centers, is_added=True))
        self.centers = centers
        self._sums = total[:-1].reshape(self.grid.n_limbs, len(centers), -1)
        means, filled = cluster_means(self.grid, self._sums, centers)
        signals = total[-1], np.count_nonzero(filled), paired_distances(means, centers).sum()
        self._last_pass = Pass(means, np.array(signals))
        return self._last_pass

    def sums(self) -> np.ndarray:
        return self._sums.copy()

    def farthest(self, count: int) -> np.ndarray:
        found, errors = zip(*self._pass(Shard.farthest, self.centers, count), strict=True)
        indices = np.concatenate([far + self._starts[index] for index, far in enumerate(found)])
        return indices[np.argsort(-np.concatenate(errors), kind="stable")[:count]]

    # Seeding, at one pass over the rows for each seed

    def start_seeding(self, seed: np.ndarray) -> None:
        self._seeds = seed.copy()
        self._potentials = np.array(self._pass(Shard.potential, self._seeds))

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        return self._draw(self._seeds, self._potentials, uniforms)

    def gains(self, candidates: np.ndarray) -> np.ndarray:
        self._trials = np.array(self._pass(Shard.potentials_with, self._seeds, candidates))
        return (self._potentials[:, None] - self._trials).sum(axis=0)

    def add_seed(self, candidates: np.ndarray, choice: Array) -> None:
        self._seeds = np.concatenate([self._seeds, candidates[choice][None]])
        self._potentials = self._trials[:, choice]
