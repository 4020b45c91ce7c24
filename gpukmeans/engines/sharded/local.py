"""Rows of this process that don't fit an engine at once, and how to cut them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.engines.arrays import Array, chunks, is_mapped
from gpukmeans.engines.base import Engine
from gpukmeans.engines.sharded.engine import ShardedEngine, Shards
from gpukmeans.engines.sharded.memory import spare_on_card
from gpukmeans.engines.sharded.shard import Home, Request, Shard, ask_here
from gpukmeans.engines.sharded.transfer import part_of, readable_dtype

_MOST_PART_BYTES_ON_GPU = 2**29
_LEAST_PART_LENGTH = 256
_SCRATCH_PER_CHUNK_VALUE = 48
"""In bytes: the float64 temporaries of a chunk's size that live at once."""
_PART_BYTES_ON_CPU = 2**25
_LEAST_ALLOWANCE = 2**27
_ALLOWED_SHARE = 0.16
"""Of a mapped file's size, for the process's own memory."""


class LocalShards(Shards):
    is_remote = False

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = dict(enumerate(shards))
        rows = shards[0].rows
        self.lengths, self.n_features = [len(shard.rows) for shard in shards], rows.shape[1]
        self.dtype = readable_dtype(rows.dtype, on_gpu=False)
        self.is_weighted = shards[0].weights is not None

    def ask(self, request: Request) -> dict[int, Any]:
        return ask_here(self._shards, request)

    def small_engine(self, rows: np.ndarray, weights: np.ndarray | None) -> Engine:
        home = self._shards[0].home
        assert home is not None
        if home.gpu is None:
            return home.engine(rows, weights)
        return ShardedEngine(LocalShards([Shard(rows, weights, home._replace(is_resident=True))]))


class Cut(NamedTuple):
    """The first rows keep their engine. The others are read in parts, in every pass."""

    n_resident: int
    part_length: int


def open_in_parts(rows: Array, weights: Array | None, cut: Cut, home: Home) -> ShardedEngine:
    def shard(start: int, length: int, is_resident: bool) -> Shard:
        part = slice(start, start + length)
        own_weights = None if weights is None else weights[part]
        return Shard(part_of(rows, part), own_weights, home._replace(is_resident=is_resident))

    shards = [shard(0, cut.n_resident, True)] if cut.n_resident else []
    for start in range(cut.n_resident, len(rows), cut.part_length):
        shards.append(shard(start, cut.part_length, False))
    engine = ShardedEngine(LocalShards(shards))
    engine.rows = rows
    return engine


def cut_for_card(
    shape: tuple[int, int], dtype: np.dtype, result_bytes: int = 0, scratch_bytes: int = 0
) -> Cut | None:
    """For host rows, by the current card's free memory; None if they fit.

    `result_bytes` is for each row, and `scratch_bytes` for each row of one of an engine's chunks.
    """
    n_rows, n_features = shape
    # The row, the cuda engine's 3 bytes a value and 64 a row, and vectors such as errors.
    itemsize = readable_dtype(dtype, on_gpu=True).itemsize
    row_bytes = (itemsize + 3) * n_features + 128 + result_bytes
    most_scratch = _SCRATCH_PER_CHUNK_VALUE * next(chunks(__import__("cupy"), 2**30, 1)).stop

    def rows_within(room: int) -> int:
        return max(room // (row_bytes + scratch_bytes), (room - most_scratch) // row_bytes, 0)

    needed = n_rows * row_bytes + min(n_rows * scratch_bytes, most_scratch)
    spare, total = spare_on_card(needed)
    # On a card that is all but full, running out of memory is better than crawling.
    part_bytes = min(max(spare // 8, total // 512), _MOST_PART_BYTES_ON_GPU)
    length = min(part_bytes // row_bytes, rows_within(4 * part_bytes))
    # A power of two, and a whole number of parts, so that a few bytes more or less free rarely
    # change the cut, and with it the inertia's last bits.
    length = 1 << max(length, _LEAST_PART_LENGTH).bit_length() - 1
    if needed <= spare or n_rows <= length:
        return None
    return Cut(rows_within(spare - 3 * length * row_bytes) // length * length, length)


def array_engine_scratch(n_features: int, n_clusters: int) -> int:
    """Bytes a row at most, but for rows of many ties: float64 limbs and their cells, and scores."""
    return 128 * (n_features + 1) + 24 * n_clusters


def cut_for_file(rows: np.ndarray, n_clusters: int) -> Cut | None:
    """For the CPU; None unless the rows are mapped and one engine's state would be too large."""
    if not is_mapped(rows):
        return None
    (n_rows, n_features), dtype = rows.shape, readable_dtype(rows.dtype, on_gpu=False)
    # Labels and their copies, the seeding's errors, and the cpu engine's bounds.
    row_bytes = 36 + min(n_clusters // 8, 24 + n_features // 4)
    if dtype != rows.dtype:
        row_bytes += dtype.itemsize * n_features
    allowance = max(int(_ALLOWED_SHARE * rows.nbytes), _LEAST_ALLOWANCE)
    if n_rows * row_bytes <= allowance:
        return None
    row_bytes += 2 * n_features  # an engine over fewer rows keeps its codes
    length = max(_PART_BYTES_ON_CPU // row_bytes, 1)
    # Every row has a short label between passes, and an int32 at the end.
    spare = allowance - 6 * n_rows - 4 * _PART_BYTES_ON_CPU
    return Cut(max(spare // row_bytes // length, 0) * length, length)
