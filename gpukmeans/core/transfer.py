"""Bringing rows to where an engine runs: whole, or a part at a time."""

import math
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gpukmeans.core.arrays import ScaledRows, chunks, is_on_gpu, to_host, to_module
from gpukmeans.core.types import Array

NUMPY_ALLOWS_BFLOAT16 = np.lib.NumpyVersion(np.__version__) >= "2.1.2"
"""On a GPU: CuPy has no such type beside an earlier NumPy."""

_COPYING_THREADS = 4
"""One core copies memory more slowly than PCIe does."""


def is_bfloat16(dtype: np.dtype) -> bool:
    """The type of the package ml_dtypes, which CuPy and JAX share."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def readable_dtype(dtype: np.dtype, *, on_gpu: bool) -> np.dtype:
    """The type in which engines read values of type `dtype`."""
    if is_bfloat16(dtype):
        return dtype if on_gpu and NUMPY_ALLOWS_BFLOAT16 else np.dtype(np.float32)
    is_read_in_place = dtype.itemsize <= (8 if dtype.kind == "f" else 2)
    return dtype.newbyteorder("=") if is_read_in_place else np.dtype(np.float64)


def part_of(rows: Array | ScaledRows, part: slice) -> Array | ScaledRows:
    """Some of the rows, in their own memory."""
    if isinstance(rows, ScaledRows):
        return ScaledRows(rows.stored[part], rows.scales[part])
    return rows[part]


def to_cpu(array: Any) -> Any:
    if isinstance(array, ScaledRows):
        return ScaledRows(to_cpu(array.stored), to_cpu(array.scales))
    return to_host(array).astype(readable_dtype(array.dtype, on_gpu=False), copy=False)


def to_current_gpu(array: Any) -> Any:
    import cupy

    if isinstance(array, ScaledRows):
        return ScaledRows(to_current_gpu(array.stored), to_current_gpu(array.scales))
    if is_on_gpu(array):
        return to_module(array, cupy)
    # The host puts the parts in C order, so the GPU needs no kernel and no spare memory.
    uploaded = cupy.empty(array.shape, readable_dtype(array.dtype, on_gpu=True))
    for chunk in chunks(cupy, len(array), array.size // len(array)):
        part = np.ascontiguousarray(array[chunk], uploaded.dtype)
        uploaded[chunk].set(part)
        cupy.cuda.get_current_stream().synchronize()  # before the part is freed
    return uploaded


def stream_to_gpu(parts: Sequence[np.ndarray]) -> Generator[Array, None, None]:
    """Yield host matrices of one type and width on the current GPU. Close this when done.

    While the caller works on one part, the next crosses the bus and threads copy the one after
    that into pinned memory. Work on a part must be queued on the current stream before the next
    is asked for.
    """
    import cupy

    dtype = readable_dtype(parts[0].dtype, on_gpu=True)
    shape = max(map(len, parts)), parts[0].shape[1]
    size, n_buffers = math.prod(shape), min(len(parts), 2)
    # CuPy's pools keep both kinds of buffer from one pass to the next.
    memory = [cupy.cuda.alloc_pinned_memory(size * dtype.itemsize) for _ in range(n_buffers)]
    pinned = [np.frombuffer(block, dtype, size).reshape(shape) for block in memory]
    on_gpu = [cupy.empty(shape, dtype) for _ in range(n_buffers)]
    working, copying = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    fills: deque[list[Future[None]]] = deque()

    def buffer(buffers: list[Any], index: int) -> Any:
        return buffers[index % 2][: len(parts[index])]

    def start_filling(index: int) -> None:
        if index < len(parts):
            sides = buffer(pinned, index), parts[index]
            pieces = zip(*(np.array_split(side, _COPYING_THREADS) for side in sides), strict=True)
            if threading.main_thread().is_alive():
                fills.append([threads.submit(np.copyto, *piece) for piece in pieces])
            else:  # at exit, pools take no work
                np.copyto(*sides)
                fills.append([])

    def start_upload(index: int) -> Any:
        for fill in fills.popleft():
            fill.result()
        # Kernels that are already queued may still use this memory.
        copying.wait_event(working.record())
        buffer(on_gpu, index).set(buffer(pinned, index), stream=copying)
        return copying.record()

    try:
        with ThreadPoolExecutor(_COPYING_THREADS, thread_name_prefix="gpukmeans") as threads:
            start_filling(0)
            start_filling(1)
            arrival = start_upload(0)
            for index in range(len(parts)):
                next_arrival = start_upload(index + 1) if fills else None
                arrival.synchronize()  # the part may now be read, and its pinned buffer refilled
                start_filling(index + 2)
                yield buffer(on_gpu, index)
                arrival = next_arrival
    finally:
        copying.synchronize()  # or the pools could hand out a buffer that is still being copied
