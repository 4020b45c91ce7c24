"""How much memory is free, on the host and on a card."""

from gpukmeans.engines.sharded.transfer import on_card

_ADVICE = "Give X in parts."


def check_room_on_host(size: int) -> None:
    """The system may grant memory that it lacks, and kill the process when it is written to."""
    if size < 2**27:
        return
    import psutil

    if size > (free := psutil.virtual_memory().available + psutil.swap_memory().free):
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
