"""Running a kernel on all cores. Results never depend on which thread takes which item."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from joblib import cpu_count
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from gpukmeans.engines.cpu.simd import I64, emits, primitive

_CYCLES_PER_THREAD = 200_000
"""Less work than this doesn't repay waking a thread."""
CYCLES_PER_WAVE = 200_000_000
"""Each thread comes back to Python this often, so that Ctrl-C is seen."""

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


class Team:
    """A fixed number of workers, numbered from 0, of which the calling thread is the first."""

    def __init__(self) -> None:
        self.size = count_threads()

    def run(self, kernel: Any, n_items: int, cycles_per_item: float, *arguments: Any) -> None:
        """Call `kernel(queue, worker, *arguments)`, which takes items from `claimed(queue)`."""
        cycles = n_items * cycles_per_item
        if cycles < 2 * _CYCLES_PER_THREAD:
            kernel(np.array([0, n_items, n_items], np.int64), 0, *arguments)
            return
        n_workers = min(self.size, n_items, int(cycles / _CYCLES_PER_THREAD))
        wave = n_workers * max(int(CYCLES_PER_WAVE / cycles_per_item), 1)
        # Runs of consecutive items keep the hardware's prefetchers going.
        run = max(min(wave, n_items) // (24 * n_workers), 1)
        for start in range(0, n_items, wave):
            queue = np.array([start, min(start + wave, n_items), run], np.int64)
            helpers = []
            # The pool closes when the main thread ends; a thread that outlives it works alone.
            with contextlib.suppress(RuntimeError):
                for worker in range(1, n_workers):
                    helpers.append(_pool().submit(kernel, queue, worker, *arguments))
            kernel(queue, 0, *arguments)
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


class _Claims(types.SimpleIteratorType):
    """Points to the shared queue, and to the worker's next item and the end of its run."""


@register_model(_Claims)
class _ClaimsModel(models.StructModel):
    def __init__(self, manager: Any, claims: _Claims) -> None:
        pointer = types.CPointer(types.int64)
        super().__init__(manager, claims, [("queue", pointer), ("next", pointer), ("end", pointer)])


@primitive
def claimed(_: Any, queue: Any) -> Any:
    """In a kernel, iterate over the items that this worker takes from the queue."""

    def emit(context: Any, builder: Any, array: Any) -> Any:
        own = [cgutils.alloca_once_value(builder, I64(0)) for _ in range(2)]
        shared = context.make_array(queue)(context, builder, array).data
        return cgutils.pack_struct(builder, [shared, *own])

    return emits(_Claims("Claims", types.int64), (queue,), emit)


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim_next(context: Any, builder: Any, _: Any, values: Any, result: Any) -> None:
    queue, next_item, run_end = cgutils.unpack_tuple(builder, values[0], 3)
    end, run = (builder.load(builder.gep(queue, [I64(index)])) for index in (1, 2))
    with builder.if_then(builder.icmp_signed("==", builder.load(next_item), builder.load(run_end))):
        first = builder.atomic_rmw("add", queue, run, "monotonic")
        builder.store(first, next_item)
        builder.store(builder.add(first, run), run_end)
    item = builder.load(next_item)
    builder.store(builder.add(item, I64(1)), next_item)
    result.set_valid(builder.icmp_signed("<", item, end))
    result.yield_(item)
