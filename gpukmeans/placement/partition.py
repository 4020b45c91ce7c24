"""Parting rows of this process that don't fit an engine at once."""

import sys
from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import ScaledRows, chunks, is_mapped
from gpukmeans.core.transfer import part_of, readable_dtype
from gpukmeans.core.types import Array, Floats
from gpukmeans.engines.sharded.engine import ShardedEngine
from gpukmeans.engines.sharded.local import LocalShards
from gpukmeans.engines.sharded.shard import Shard, ShardPlacement
from gpukmeans.placement.memory import spare_on_gpu

_MAX_PART_BYTES_ON_GPU = 2**29
_MIN_PART_LENGTH = 256
_SCRATCH_PER_CHUNK_VALUE = 48
"""In bytes: the float64 temporaries of a chunk's size that live at once."""
_PART_BYTES_ON_CPU = 2**25
_MIN_ALLOWANCE = 2**27
_ALLOWED_SHARE = 0.16
"""Of a mapped file's size, for the process's own memory."""


class Partition(NamedTuple):
    """The first rows keep their engine. The others are read in parts, in every pass."""

    n_resident: int
    part_length: int


def open_in_parts(
    partition: Partition,
    placement: ShardPlacement,
    rows: Array | ScaledRows,
    weights: Floats | None,
) -> ShardedEngine:
    n_resident, length = partition
    starts = [0] * bool(n_resident) + list(range(n_resident, len(rows), length))
    shards = []
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        shard = Shard(
            part_of(rows, slice(start, stop)), None if weights is None else weights[start:stop]
        )
        shard.placement = placement._replace(is_resident=start < n_resident)
        shards.append(shard)
    return ShardedEngine(LocalShards(shards))


def partition_for_gpu(
    shape: tuple[int, int], dtype: np.dtype, result_bytes: int = 0, scratch_bytes: int = 0
) -> Partition | None:
    """For host rows, by the current GPU's free memory; None if they fit.

    `result_bytes` is for each row, and `scratch_bytes` for each row of one of an engine's chunks.
    """
    n_rows, n_features = shape
    # The row, the cuda engine's 3 bytes a value and 64 a row, and vectors such as distances.
    itemsize = readable_dtype(dtype, on_gpu=True).itemsize
    row_bytes = (itemsize + 3) * n_features + 128 + result_bytes
    max_scratch = _SCRATCH_PER_CHUNK_VALUE * next(chunks(sys.modules["cupy"], 2**30, 1)).stop

    def rows_within(room: int) -> int:
        return max(room // (row_bytes + scratch_bytes), (room - max_scratch) // row_bytes, 0)

    needed = n_rows * row_bytes + min(n_rows * scratch_bytes, max_scratch)
    spare, total = spare_on_gpu(needed)
    # On a GPU that is all but full, running out of memory is better than crawling.
    part_bytes = min(max(spare // 8, total // 512), _MAX_PART_BYTES_ON_GPU)
    length = min(part_bytes // row_bytes, rows_within(4 * part_bytes))
    # A power of two, and a whole number of parts, so that a few bytes more or less free rarely
    # change the partition, and with it the inertia's last bits.
    length = 1 << max(length, _MIN_PART_LENGTH).bit_length() - 1
    if needed <= spare or n_rows <= length:
        return None
    return Partition(rows_within(spare - 3 * length * row_bytes) // length * length, length)


def array_scratch(n_features: int, n_clusters: int) -> int:
    """The array engine's bytes a row, but for rows of many ties: bins, their cells, and scores."""
    return 128 * (n_features + 1) + 24 * n_clusters


def partition_for_file(rows: Array, n_clusters: int) -> Partition | None:
    """For the CPU; None unless the rows are mapped and one engine's state would be too large."""
    if not is_mapped(rows):
        return None
    (n_rows, n_features), dtype = rows.shape, readable_dtype(rows.dtype, on_gpu=False)
    # Labels and their copies, the seeding's distances, and the cpu engine's bounds.
    row_bytes = 36 + min(n_clusters // 8, 24 + n_features // 4)
    if dtype != rows.dtype:
        row_bytes += dtype.itemsize * n_features
    allowance = max(int(_ALLOWED_SHARE * rows.nbytes), _MIN_ALLOWANCE)
    if n_rows * row_bytes <= allowance:
        return None
    row_bytes += 2 * n_features  # an engine over fewer rows keeps its codes
    length = max(_PART_BYTES_ON_CPU // row_bytes, 1)
    # Every row has a short label between passes, and an int32 at the end.
    spare = allowance - 6 * n_rows - 4 * _PART_BYTES_ON_CPU
    return Partition(max(spare // row_bytes // length, 0) * length, length)
