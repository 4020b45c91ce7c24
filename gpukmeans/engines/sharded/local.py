"""Shards in this process."""

from collections.abc import Sequence
from typing import Any

from gpukmeans.core.interfaces import Engine
from gpukmeans.core.transfer import readable_dtype
from gpukmeans.core.types import Array, Floats
from gpukmeans.engines.sharded.dataset import ShardedDataset
from gpukmeans.engines.sharded.engine import ShardedEngine
from gpukmeans.engines.sharded.shard import Request, Shard, ask_here


class LocalShards(ShardedDataset):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards, rows = dict(enumerate(shards)), shards[0].rows
        lengths, dtype = (
            [len(shard.rows) for shard in shards],
            readable_dtype(rows.dtype, on_gpu=False),
        )
        super().__init__(lengths, rows.shape[1], dtype, shards[0].weights is not None)

    def send(self, request: Request) -> dict[int, Any]:
        return ask_here(self._shards, request)

    def small_engine(self, rows: Array, weights: Floats | None) -> Engine:
        placement = self._shards[0].placement
        assert placement is not None
        if placement.gpu is None:
            return placement.engine(rows, weights)
        shard = Shard(rows, weights)
        shard.placement = placement._replace(is_resident=True)
        return ShardedEngine(LocalShards([shard]))
