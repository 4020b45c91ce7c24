"""How much memory is free, on the host and on a card."""

from gpukmeans.engines.sharded.transfer import on_card

_MOST_RESERVED_BYTES = 2**28
"""On a card, for what grows with the centres rather than the rows."""
_ADVICE = "Give X in parts."


def spare_on_card(wanted: int) -> tuple[int, int]:
    """The bytes that a job may take on the current card, and all that CuPy may.

    The first is understated if it reaches `wanted` all the same.
    """
    import cupy

    pool, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.Device().mem_info
    is_own_pool = cupy.cuda.get_allocator() == pool.malloc
    if is_own_pool:
        free += pool.free_bytes()
        if limit := pool.get_limit():
            free, total = min(free, limit - pool.used_bytes()), min(total, limit)
    reserved = min(total // 8, _MOST_RESERVED_BYTES) + total // 50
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


def check_room_on_card(card: int, size: int) -> None:
    with on_card(card):
        if not _is_granted(size):
            raise MemoryError(
                f"The result would take {size / 1e6:,.0f} MB on cuda:{card}, where X is, but "
                f"less is free. {_ADVICE}"
            )


def _is_granted(size: int) -> bool:
    try:
        __import__("cupy").cuda.alloc(size)
    except MemoryError:
        return False
    return True
