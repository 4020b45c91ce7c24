"""Dask's chunks in this process: kept if they fit in memory, and otherwise read again and again."""

import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import psutil
from dask.base import get_scheduler
from dask.core import literal
from dask.optimization import cull

from gpukmeans.core.arrays import is_on_gpu, stored
from gpukmeans.core.chunk import Chunk

_SHARE_FOR_ROWS = 2 / 3
"""Of the free memory. Engines may take half as much again."""
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class RereadRows:
    """Stands for a chunk's rows on the host, and computes them whenever values are asked for."""

    compute: Callable[[], Chunk]

    def __init__(self, rows: np.ndarray, index: int) -> None:
        self.shape, self.dtype, self.size = rows.shape, rows.dtype, rows.size
        self._index, self._checksum = index, _checksum(rows)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.__array__()[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = np.asarray(self.compute().rows)
        if rows.shape != self.shape or _checksum(rows) != self._checksum:
            raise ValueError(
                f"X doesn't fit in memory, so it is read in each pass, but chunk {self._index} "
                "has changed since the first. Leave its files alone and seed any random numbers, "
                "or write X to new files and read those."
            )
        return rows


def _checksum(rows: np.ndarray) -> int:
    return zlib.crc32(rows.ravel("K").data)


def free_memory() -> int:
    """The bytes that this process can still take, within its container's limit and its own."""
    free, process = [psutil.virtual_memory().available], psutil.Process()
    if psutil.LINUX:
        used = process.memory_info()
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):  # there is none, or it is "max"
                free.append(int(Path(path).read_text()) - (used.rss - used.shared))
        for resource, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - size)
    return min(free)


def load_what_fits(load: Callable[..., Chunk], pieces: list[list[Any]], size: float) -> list[Chunk]:
    """`load(index, *pieces)` of each chunk. `size` is their bytes in all, or NaN.

    If they don't all fit, those beyond an equal share of the room get `RereadRows`.
    """
    get, room = get_scheduler(collections=pieces[0]), _SHARE_FOR_ROWS * free_memory()
    keys = [("kmeans-chunk", index) for index in range(len(pieces))]
    graph = dict(pieces[0][0].dask)
    for index, row in enumerate(pieces):
        graph[keys[index]] = (partial(load, index), *(piece.key for piece in row))
    if size <= room or len(keys) == 1:
        return list(get(cull(graph, keys)[0], keys))

    # Or each chunk would compute the columns' means, or a whole shuffle, again.
    shared = _shared_tasks(graph, keys)
    for key, value in zip(shared, get(cull(graph, shared)[0], shared), strict=True):
        graph[key] = (literal(value),)
    settling = {
        ("kmeans-settled", index): (_keep_if_small, key, index, room / len(keys))
        for index, key in enumerate(keys)
    }
    chunks = list(get(cull(graph | settling, list(settling))[0], list(settling)))
    do_fit = sum(chunk.rows.size * chunk.rows.dtype.itemsize for chunk in chunks) <= room
    for key, chunk in zip(keys, chunks, strict=True):
        if isinstance(chunk.rows, RereadRows):
            chunk.rows.compute = partial(dask.get, cull(graph, [key])[0], key)
            if do_fit:  # they are merely uneven
                chunk.rows = np.asarray(chunk.rows)
    return chunks


def _shared_tasks(graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
    """Those whose result goes to as many tasks of one kind as there are chunks."""
    uses = Counter(
        (needed, user[0])
        for user, needs in cull(graph, keys)[1].items()
        if isinstance(user, tuple)
        for needed in needs
    )
    return list({needed for (needed, _), count in uses.items() if count >= len(keys)})


def _keep_if_small(chunk: Chunk, index: int, share: float) -> Chunk:
    if is_on_gpu(chunk.rows) or stored(chunk.rows).nbytes <= share:
        return chunk
    rows: Any = RereadRows(np.asarray(chunk.rows), index)
    # The weights may be a view, which would keep the whole partition.
    return Chunk(rows, None if chunk.weights is None else chunk.weights.copy())
