"""The host's threads, and NumPy's work on all of them."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count
from numpy.typing import DTypeLike
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
from threadpoolctl import ThreadpoolController

from gpukmeans.core.arrays import Same, chunks, convert
from gpukmeans.core.types import Array, ArrayModule

Item = TypeVar("Item")
Result = TypeVar("Result")

_VALUES_IN_A_PART = 2**18
_MIN_VALUES_TO_SHARE = 2**20
_VALUES_FOR_A_THREAD = 2**20
"""At a time. With fewer, handing over the GIL after each call costs what the threads gain."""
_MAX_NUMPY_THREADS = 6
"""More would mostly wait for the GIL, each with its temporaries."""

_usable_cores = cache(cpu_count)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_usable_cores(), thread_name_prefix="gpukmeans")


if hasattr(os, "register_at_fork"):  # a child inherits the pool but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def count_threads() -> int:
    """All cores that the process may use, within OMP_NUM_THREADS and threadpoolctl's limit."""
    count = min(_usable_cores(), _openmp_effective_n_threads(only_physical_cores=False))
    # OpenMP reads the variable only as it loads.
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(count, int(limit)) if limit.isdecimal() and int(limit) > 0 else count


def start_helper(function: Callable[..., Any], *arguments: Any) -> None:
    """It may start late or never, as when the main thread has ended, or threads have run out."""
    with contextlib.suppress(RuntimeError):
        _pool().submit(function, *arguments)


def map_on_threads(
    function: Callable[[Item], Result], items: list[Item], max_threads: int | None = None
) -> list[Result]:
    """For work in NumPy calls that are long enough to let go of the GIL.

    Unless `max_threads` is given, it takes two items to repay a thread.
    """
    n_repaid = len(items) // 2 if max_threads is None else min(max_threads, len(items))
    n_helpers = min(count_threads(), n_repaid) - 1 if n_repaid > 1 else 0
    if not n_helpers:
        return [function(item) for item in items]
    results: list[Future[Result]] = [Future() for _ in items]
    queue = deque(zip(items, results, strict=True))  # unlike an iterator, safe without the GIL

    def work() -> None:
        while True:
            try:
                item, result = queue.popleft()
            except IndexError:
                return
            try:
                result.set_result(function(item))
            except Exception as error:
                result.set_exception(error)

    try:
        for _ in range(n_helpers):
            start_helper(work)
        work()
    finally:
        queue.clear()  # so that Ctrl-C stops the helpers too
    return [result.result() for result in results]


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """Shared by all who need it just now, or they would restore each other's limits."""

    def __init__(self) -> None:
        self.n_users, self.undo = 0, contextlib.ExitStack()
        self.renew_lock()
        if hasattr(os, "register_at_fork"):  # a child may inherit a lock that is held
            os.register_at_fork(after_in_child=self.renew_lock)

    def renew_lock(self) -> None:
        self.lock = threading.Lock()


_blas_limit = _BlasLimit()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's threads compete with ours, spin long after each product, and change its last bits."""
    limit = _blas_limit
    with limit.lock:
        if not limit.n_users:
            limit.undo.enter_context(_blas().limit(limits=1))
        limit.n_users += 1
    try:
        yield
    finally:
        with limit.lock:
            limit.n_users -= 1
            if not limit.n_users:
                limit.undo.close()


def map_chunks(
    function: Callable[[slice], Result],
    xp: ArrayModule,
    n_rows: int,
    width: int,
    min_rows: int = 32,
) -> list[Result]:
    """Call `function` for `chunks` of rows, and on the host for larger ones on several threads."""
    n_values = n_rows * width
    is_shared = xp is np and n_values >= _MIN_VALUES_TO_SHARE
    n_threads = min(count_threads(), _MAX_NUMPY_THREADS) if is_shared else 1
    if n_threads == 1:
        return [function(chunk) for chunk in chunks(xp, n_rows, width, min_rows)]
    n_rounds = -(-n_values // (_VALUES_FOR_A_THREAD * n_threads))
    step = max(-(-n_rows // (n_rounds * n_threads)), min_rows)
    parts = [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
    with one_blas_thread():
        return map_on_threads(function, parts, n_threads)


def parts_of(array: Array) -> list[slice]:
    """Ranges of rows, which don't depend on the number of threads. A GPU's array is one."""
    if isinstance(array, np.ndarray) and array.size > _VALUES_IN_A_PART:
        step = max(_VALUES_IN_A_PART * len(array) // array.size, 1)
        return [slice(start, start + step) for start in range(0, len(array), step)]
    return [slice(0, None)]


def map_parts(function: Callable[..., Result], *arrays: Array) -> list[Result]:
    """Call `function` with the same rows of each array, for all of `parts_of` the first."""
    parts = parts_of(arrays[0])
    if len(parts) == 1:
        return [function(*arrays)]
    return map_on_threads(lambda part: function(*(array[part] for array in arrays)), parts)


def with_dtype(array: Array, dtype: DTypeLike) -> Array:
    """`convert(array, dtype, copy=False)`."""
    if array.dtype == dtype or len(parts_of(array)) == 1:
        return convert(array, dtype, copy=False)
    return _filled(np.empty_like(array, dtype), array)


def copied(array: Same) -> Same:
    """`array.copy()`."""
    return array.copy() if len(parts_of(array)) == 1 else _filled(np.empty_like(array), array)


def _filled(target: Same, source: Array) -> Same:
    map_parts(partial(np.copyto, casting="unsafe"), target, source)
    return target
