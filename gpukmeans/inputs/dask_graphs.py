"""What Dask's graphs and futures say about a collection."""

import re
import sys
from typing import Any

import dask
import narwhals as nw
import numpy as np
from dask.core import get_dependencies

from gpukmeans.core.arrays import module_of

_UNORDERED_TASK = re.compile("zpartd|shuffle-transfer|hash-join-transfer")
"""In the names of shuffles through the disk or between workers, which take rows as they arrive."""


def is_shuffled(value: Any) -> bool:
    """Whether its rows may come in another order each time that it is computed."""
    keys = value.__dask_graph__() if dask.is_dask_collection(value) else ()
    return any(_UNORDERED_TASK.search(str(key)) for key in keys)


def find_client() -> Any:
    """The current `distributed.Client`, if there is one."""
    try:
        return sys.modules["distributed"].get_client()
    except (KeyError, ValueError):
        return None


def release(values: list[Any]) -> None:
    """Let go of any futures now, since a traceback may refer to them for long."""
    for value in values:
        if hasattr(value, "release"):
            value.release()


def find_persisted(X: Any, pieces: list[list[Any]]) -> list[Any]:
    """For each chunk, the future that it may be a view of: one from which alone it is computed."""
    from distributed import futures_of

    futures = {future.key: future for future in futures_of(X)}
    graph = futures | dict(pieces[0][0].dask) if futures else {}

    def origin(key: Any) -> Any:
        while key in graph and key not in futures:
            inputs = get_dependencies(graph, key)
            key = inputs.pop() if len(inputs) == 1 else None
        return futures.get(key)

    return [origin(row[0].key) for row in pieces]


def is_view(rows: Any, persisted: Any) -> bool:
    """Whether the rows lie in the memory of a persisted chunk or partition, which Dask counts."""
    if nw.dependencies.is_pandas_dataframe(persisted) or nw.dependencies.is_pandas_series(
        persisted
    ):
        columns = [persisted] if persisted.ndim == 1 else [pair[1] for pair in persisted.items()]
        return any(is_view(rows, memory) for column in columns for memory in _buffers(column))
    xp = module_of(rows)
    return isinstance(persisted, xp.ndarray) and bool(xp.may_share_memory(rows, persisted))


def _buffers(column: Any) -> list[np.ndarray]:
    if hasattr(column.dtype, "pyarrow_dtype"):
        chunks = column.array.__arrow_array__().chunks
        return [np.frombuffer(part, np.uint8) for c in chunks for part in c.buffers() if part]
    return [column.to_numpy()] if isinstance(column.dtype, np.dtype) else []
