"""The dataset of rows that lie in shards. Its own arrays are small, and on the host."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np

from gpukmeans.core import sampling
from gpukmeans.core.arrays import center_dtype
from gpukmeans.core.interfaces import Dataset, Engine
from gpukmeans.core.sampling import find_intervals, scatter
from gpukmeans.core.types import Array, ArrayModule, Floats, Indices, Matrix
from gpukmeans.engines.sharded.shard import Request, Shard


class ShardedDataset(Dataset):
    """Consecutive runs of rows, none of them empty. Engines read them in the type `dtype`."""

    def __init__(
        self, lengths: list[int], n_features: int, dtype: np.dtype, is_weighted: bool
    ) -> None:
        self.starts, self.dtype, self.xp = np.cumsum([0, *lengths]), dtype, cast(ArrayModule, np)
        self.n_rows, self.n_features, self.is_weighted = sum(lengths), n_features, is_weighted
        self.weight_scale = 1.0
        if is_weighted:
            self.weight_scale = sampling.scale_for(max(self.ask(Shard.largest_weight)))

    @abstractmethod
    def send(self, request: Request) -> dict[int, Any]:
        """The answers, by the shards' numbers; if they are added, some partial totals."""

    @abstractmethod
    def small_engine(self, rows: Array, weights: Floats | None) -> Engine:
        """An engine with arrays on the host, for a few rows."""

    def ask(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        answers = self.send(Request(method, arguments, **options))
        return [answers[index] for index in sorted(answers)]

    def fetch(
        self, out: Array, indices: Indices, method: Callable[..., Any], *arguments: Any
    ) -> Array:
        """Fill `out` with what the shards say of the given rows."""
        places, own = find_intervals(self.starts, indices)
        return scatter(out, places, self.ask(method, *arguments, own=own) if own else [])

    @cached_property
    def weighing(self) -> tuple[float | None, Indices]:
        """The smallest positive weight, and the running count of rows that have one."""
        if not self.is_weighted:
            return None, self.starts
        smallest, counts = zip(*self.ask(Shard.describe_weights, self.weight_scale), strict=True)
        return min(smallest), np.cumsum([0, *counts])

    @property
    def n_positive(self) -> int:
        return int(self.weighing[1][-1])

    def total_weight(self) -> float:
        if not self.is_weighted:
            return self.n_rows
        return float(sum(self.ask(Shard.total_weight, self.weight_scale))) * self.weight_scale

    def take(self, indices: Indices) -> Matrix:
        rows = np.empty((len(indices), self.n_features), center_dtype(self.dtype))
        return self.fetch(rows, indices, Shard.take)

    def read(self, rows: Indices | slice) -> Array:
        return self.take(np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else rows)

    def weights_of(self, indices: Indices) -> Floats | None:
        if not self.is_weighted:
            return None
        return self.fetch(np.empty(len(indices)), indices, Shard.weights_of) / self.weight_scale

    def sample(self, size: int) -> Indices:
        ranks = sampling.spread_positions(self.n_positive, size)
        if not self.is_weighted:
            return ranks
        places, own = find_intervals(self.weighing[1], ranks)
        found = self.ask(Shard.find_positive, self.weight_scale, own=own)
        return sampling.gather_rows(self.starts, places, found)

    def draw(self, uniforms: Floats, skipped: Indices | None = None) -> Indices:
        if not self.is_weighted:
            return sampling.draw_evenly(self.n_rows, uniforms, skipped)
        none = np.empty(0, np.int64)
        left_out: dict[int, Array] = dict.fromkeys(range(len(self.starts) - 1), none)
        left_out |= find_intervals(self.starts, none if skipped is None else skipped)[1]

        def ask(function: Callable[..., Any], own: dict[int, tuple]) -> list[Any]:
            asked = {index: (left_out[index], arguments) for index, arguments in own.items()}
            return self.ask(Shard.with_weights, self.weight_scale, function, own=asked)

        return sampling.draw_from_parts(ask, self.starts, uniforms)
