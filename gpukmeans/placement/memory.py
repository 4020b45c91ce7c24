"""How much memory is free, on the host and on a GPU."""

import sys

from gpukmeans.core.arrays import center_dtype, is_on_gpu
from gpukmeans.core.devices import using_gpu
from gpukmeans.inputs.data import Data

_MAX_RESERVED_BYTES = 2**28
"""On a GPU, for what grows with the centres rather than the rows."""
_MIN_COPIES_OF_CENTERS = 3
_ADVICE = "Give X in parts."


def spare_on_gpu(wanted: int) -> tuple[int, int]:
    """The bytes that a job may take on the current GPU, and all that CuPy may.

    The first is understated if it reaches `wanted` all the same.
    """
    import cupy

    pool, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.Device().mem_info
    is_own_pool = cupy.cuda.get_allocator() == pool.malloc
    if is_own_pool:
        free += pool.free_bytes()
        if limit := pool.get_limit():
            free, total = min(free, limit - pool.used_bytes()), min(total, limit)
    reserved = min(total // 8, _MAX_RESERVED_BYTES) + total // 50
    if not is_own_pool:
        # RMM's pools don't say how much of what they hold is free, so ask for it. Asking only for
        # more than the driver has left can't make them grow.
        size = min(wanted + reserved, total)
        while size > max(free, reserved) and not _is_granted(size):
            size -= size // 8 + 1
        free = max(free, size)
    return free - reserved, total


def free_on_host() -> int:
    """The system may grant memory that it lacks, and kill the process when it is written to."""
    import psutil

    return psutil.virtual_memory().available + psutil.swap_memory().free


def check_room_on_host(size: int) -> None:
    if size >= 2**27 and size > (free := free_on_host()):
        raise MemoryError(
            f"The result would take {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory are "
            f"free. {_ADVICE}"
        )


def check_room_for_centers(n_centers: int, data: Data) -> None:
    n_features, rows = data.n_features, data.rows
    size = n_centers * n_features * center_dtype(rows.dtype).itemsize
    if size < 2**27 or is_on_gpu(rows):
        return
    if _MIN_COPIES_OF_CENTERS * size > (free := free_on_host()):
        raise MemoryError(
            f"{n_centers:,} dense centres of {n_features:,} features take {size / 1e9:,.1f} GB, "
            f"and a fit holds several copies, but {free / 1e9:,.1f} GB of memory are free. Use "
            "fewer clusters or columns."
        )


def check_room_on_gpu(gpu: int, size: int) -> None:
    with using_gpu(gpu):
        if not _is_granted(size):
            raise MemoryError(
                f"The result would take {size / 1e6:,.0f} MB on cuda:{gpu}, where X is, but "
                f"less is free. {_ADVICE}"
            )


def _is_granted(size: int) -> bool:
    try:
        sys.modules["cupy"].cuda.alloc(size)
    except MemoryError:
        return False
    return True
