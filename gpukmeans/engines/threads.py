"""The host's threads, and NumPy's work on all of them."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from joblib import cpu_count

Result = TypeVar("Result")

_usable_cores = cache(cpu_count)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="gpukmeans")


if hasattr(os, "register_at_fork"):  # a child inherits the pool but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def count_threads() -> int:
    """All cores that the process may use, or OMP_NUM_THREADS, which joblib sets in its workers."""
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(limit) if limit.isdecimal() and int(limit) > 0 else _usable_cores()


def start_helper(function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
    """None once the main thread has ended: a thread that outlives it works alone."""
    with contextlib.suppress(RuntimeError):
        return _pool().submit(function, *arguments)
    return None
