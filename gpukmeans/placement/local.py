"""Running a job on rows of this process, and again elsewhere if it fails."""

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter

import numpy as np

from gpukmeans.core.arrays import to_module
from gpukmeans.core.devices import findings, gpu_of
from gpukmeans.core.interfaces import BadValueError, Engine
from gpukmeans.core.loading import LoadError
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.threads import one_blas_thread
from gpukmeans.core.transfer import to_cpu, to_current_gpu
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.cuda import KernelError
from gpukmeans.engines.jit.files import NotCompiledError, may_compile
from gpukmeans.engines.sharded.engine import ShardedEngine
from gpukmeans.engines.sharded.shard import ShardPlacement
from gpukmeans.engines.spherical import SphericalEngine
from gpukmeans.inputs.values import bad_value_error, check_range, unit_rows
from gpukmeans.placement import waits
from gpukmeans.placement.choose import charge, place
from gpukmeans.placement.cpu import choose_array_engine, give_up_compiling
from gpukmeans.placement.gpu import diagnose
from gpukmeans.placement.job import Job, Measure, Placement, Result, Work, like_input
from gpukmeans.placement.memory import check_room_on_gpu, check_room_on_host
from gpukmeans.placement.partition import open_in_parts


def run(job: Job, work: Work[Result]) -> Result:
    """If a kernel fails, memory runs out or CUDA breaks, `work` restarts where "auto" allows."""
    return without_broken_compiler(_run_where_it_works, job, work)


def run_by_rows(job: Job, use: Measure, centers: Matrix) -> Array:
    def work(engine: Engine, _: Placement) -> Array:
        placed = engine.xp.ascontiguousarray(to_module(centers, engine.xp))
        return like_input(use(engine, placed), job.data)

    return run(job, work)


def without_broken_compiler(
    attempt: Callable[[Job, Work[Result]], Result], job: Job, work: Work[Result]
) -> Result:
    rewind = _bookmark(job.random_state)
    try:
        return attempt(job, work)
    except LoadError as error:
        give_up_compiling(job.engine, error)
    rewind()
    return attempt(job._replace(engine="array"), work)


def _run_where_it_works(job: Job, work: Work[Result]) -> Result:
    placement = place(job)
    _check_room(job, placement.gpu)
    if placement.gpu is None:
        return _run_on_cpu(placement, job, work)
    rewind = _bookmark(job.random_state)
    try:
        with placement.on_device():
            return _run_on(placement, job, work)
    except (MemoryError, RuntimeError) as error:
        problem = diagnose(error, placement.gpu)
        if problem.is_shortage:
            if job.device != "auto":
                if isinstance(error, MemoryError):
                    raise
                raise MemoryError(f"{placement.device} ran out of memory: {error}") from error
        elif isinstance(error, KernelError):
            findings.kernels[placement.gpu] = problem
        elif not findings.breakage:
            raise
    # Out here, the traceback no longer holds the first attempt's arrays.
    if not findings.breakage:
        with placement.on_device():
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    if problem.is_shortage:
        _check_room(job, None)
        message = f"{placement.device} ran out of memory, so this job runs on the CPU"
        warnings.warn(f"{message}: {problem.reason}", RuntimeWarning, stacklevel=2)
        job = job._replace(device="cpu")
    rewind()
    return _run_where_it_works(job, work)


def _run_on_cpu(placement: Placement, job: Job, work: Work[Result]) -> Result:
    """A job that repays no compiling starts again on the array engine if a kernel is missing."""
    if placement.engine is ArrayEngine:
        with one_blas_thread():
            return _run_on(placement, job, work)
    if job.engine != "auto" or placement.engine.name == "array":
        return _run_on(placement, job, work)
    rewind = _bookmark(job.random_state)
    token = may_compile.set(
        waits.for_cpu_engine(job).repays_compiling(job, waits.host_seconds(job))
    )
    try:
        return _run_on(placement, job, work)
    except NotCompiledError:
        rewind()
    finally:
        may_compile.reset(token)
    return _run_on_cpu(placement._replace(engine=choose_array_engine(job)), job, work)


@cache
def _keep_heap_pages() -> None:
    """glibc hands freed memory back to the system, beyond twice the largest block that it has seen.
    Until that is a large one, a short job spends up to a third of its time on page faults."""
    np.empty(2**23, np.uint8)


def _run_on(placement: Placement, job: Job, work: Work[Result]) -> Result:
    _keep_heap_pages()
    start = perf_counter()
    try:
        result = work(open_engine(job, placement), placement)
    except BadValueError:
        raise bad_value_error(job.data) from None
    charge(job, placement, perf_counter() - start)
    return result


def open_engine(job: Job, placement: Placement) -> Engine:
    """Move the data and check its values. Call this, and the engine, `on_device`."""
    rows, weights = job.data.rows, job.data.weights
    gpu, partition = placement.gpu, placement.partition
    move = to_cpu if gpu is None or partition else to_current_gpu
    weights = None if weights is None else move(weights)
    make: Callable[..., LocalEngine | ShardedEngine] = placement.engine
    if partition:
        make = partial(open_in_parts, partition, ShardPlacement(gpu, placement.engine, False))
    elif isinstance(rows, SparseRows):
        rows = rows.to(np if gpu is None else sys.modules["cupy"])
    else:
        rows = move(rows)
    engine = make(rows, weights)
    if job.finds_labels and job.metric != "cosine":
        return engine
    check_range(engine.value_range, is_training=job.is_training)
    if job.metric != "cosine":
        return engine
    dtype = engine.dtype
    del engine  # with its resident rows
    rows, empty = unit_rows(rows, "X", job.data.first_row, weights if job.weighs_rows else 0)
    return SphericalEngine(make(rows, weights), dtype, empty)


def _check_room(job: Job, gpu: int | None) -> None:
    """Refuse a result that can't be kept before the work. A job on the rows' GPU fails early."""
    size, own = len(job.data.rows) * job.result_bytes, gpu_of(job.data.rows)
    if own is not None and own != gpu:
        check_room_on_gpu(own, size)
    if own is None or gpu is None:
        check_room_on_host(size)


def _bookmark(random_state: object) -> Callable[[], None]:
    """A function that puts a user's generator back as it is now."""
    if isinstance(random_state, np.random.RandomState):
        return partial(random_state.set_state, random_state.get_state(legacy=False))
    if isinstance(random_state, np.random.Generator):
        return partial(
            setattr, random_state.bit_generator, "state", random_state.bit_generator.state
        )
    return lambda: None
