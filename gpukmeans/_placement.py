"""Choosing the device and the engine for a job, and running it there."""

import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from gpukmeans import _gpu, _sparse
from gpukmeans._cpu import choose_cpu_engine
from gpukmeans._inputs import Data, check_values, is_bfloat16, unit_rows
from gpukmeans._parameters import check_option, refuse
from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import Array, chunks, is_on_gpu, to_host
from gpukmeans.engines.base import Engine
from gpukmeans.engines.cuda import MAX_FEATURES, MAX_ROWS, KernelError
from gpukmeans.engines.spherical import SphericalEngine

Result = TypeVar("Result")

PASSES_PER_FIT = 30
"""What a fit is assumed to cost when it is weighed against an upload or a compilation."""

_LEAST_WORK_TO_UPLOAD = 2**34
"""In multiply-adds. A CPU does less than this sooner than CUDA starts."""

_LEAST_WORK_PER_UPLOADED_BYTE = 64
_LEAST_WORK_TO_COMPILE = 2**27


class Job(NamedTuple):
    data: Data
    n_clusters: int
    n_passes: int
    device: str
    engine: str
    is_training: bool
    random_state: object = None
    """What the work draws from. A second attempt finds it as the first did."""
    metric: str = "euclidean"


class Placement(NamedTuple):
    gpu: int | None
    engine: type[Engine]

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


def run(job: Job, work: Callable[[Engine, Placement], Result]) -> Result:
    """Call `work` with an engine that holds the job's checked data.

    If a kernel fails or the GPU's memory runs out, `work` starts again wherever "auto" allows.
    """
    placement = place(job)
    if placement.gpu is None:
        return work(open_engine(job, placement), placement)
    rewind = _bookmark(job.random_state)
    try:
        with on_device(placement):
            return work(open_engine(job, placement), placement)
    except KernelError as error:
        _gpu.findings.kernels[placement.gpu] = _gpu.Problem(str(error), is_surprising=True)
    except MemoryError as error:
        if job.device != "auto":
            raise
        _warn(f"{placement.device} ran out of memory, so this job runs on the CPU: {error}")
        job = job._replace(device="cpu")
    # Out here, the traceback no longer holds the first attempt's arrays.
    with on_device(placement):
        __import__("cupy").get_default_memory_pool().free_all_blocks()
    rewind()
    return run(job, work)


def _bookmark(random_state: object) -> Callable[[], None]:
    """A function that puts a user's generator back as it is now."""
    if isinstance(random_state, np.random.RandomState):
        return partial(random_state.set_state, random_state.get_state(legacy=False))
    if isinstance(random_state, np.random.Generator):
        return partial(
            setattr, random_state.bit_generator, "state", random_state.bit_generator.state
        )
    return lambda: None


def place(job: Job) -> Placement:
    if not isinstance(job.device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", job.device):
        refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", job.device)
    check_option("engine", job.engine, ("auto", "array", "compiled"))
    check_option("metric", job.metric, ("euclidean", "cosine"))
    gpu = _choose_gpu(job)
    if isinstance(job.data.rows, _sparse.SparseRows):
        return Placement(gpu, _sparse.choose_engine(job.data.rows, job.engine, job.n_clusters, gpu))
    if gpu is None:
        return Placement(None, choose_cpu_engine(job.engine, job.data.rows.shape, job.n_clusters))
    return Placement(gpu, _choose_gpu_engine(job, gpu))


def _work(job: Job) -> int:
    """Multiply-adds, with an allowance for what each row and distance costs however small."""
    rows = job.data.rows
    return job.n_passes * (rows.size + 8 * len(rows)) * (job.n_clusters + 8)


def _choose_gpu(job: Job) -> int | None:
    rows = job.data.rows
    if job.device == "cpu":
        return None
    is_optional = job.device == "auto" and not is_on_gpu(rows)
    least_work = max(_LEAST_WORK_TO_UPLOAD, _LEAST_WORK_PER_UPLOADED_BYTE * rows.nbytes)
    if is_optional and _work(job) < least_work:
        return None
    index = requested_card(job.device, rows)
    problem = _gpu.find_problem(index)
    if problem is None:
        return index
    if job.device != "auto":
        raise RuntimeError(f"device={job.device!r} can't be used: {problem.reason}")
    if problem.is_surprising:
        _warn_once(f"cuda:{index} can't be used, so gpukmeans runs on the CPU: {problem.reason}")
    return None


def requested_card(device: str, rows: Array) -> int:
    """The card that `device` names, or else that of the rows, or else CuPy's current one."""
    if number := device.partition(":")[2]:
        return int(number)
    return rows.device.id if is_on_gpu(rows) else _gpu.current_card()


def _choose_gpu_engine(job: Job, gpu: int) -> type[Engine]:
    if job.engine == "array" or (job.engine == "auto" and _work(job) < _LEAST_WORK_TO_COMPILE):
        return ArrayEngine
    problem = find_engine_problem(job, gpu)
    if problem is None:
        from gpukmeans.engines.cuda.engine import CudaEngine

        return CudaEngine
    if job.engine == "compiled":
        raise RuntimeError(f"engine='compiled' can't run on cuda:{gpu}: {problem.reason}")
    if problem.is_surprising:
        _warn_once(
            f"The cuda engine can't run on cuda:{gpu}, so the slower array engine runs there "
            f"instead: {problem.reason}"
        )
    return ArrayEngine


def find_engine_problem(job: Job, gpu: int) -> _gpu.Problem | None:
    """Why the cuda engine can't take this job on a working card. Checks its kernels once."""
    rows = job.data.rows
    if len(rows) > MAX_ROWS or rows.shape[1] > MAX_FEATURES:
        reason = f"it takes at most {MAX_ROWS:,} rows and {MAX_FEATURES:,} features"
        return _gpu.Problem(reason, is_surprising=True)
    if problem := _gpu.find_kernel_problem(gpu):
        return problem
    import cupy

    from gpukmeans.engines.cuda import self_check

    is_weighted = job.is_training and job.data.weights is not None
    case = self_check.Case(rows.dtype, rows.shape[1], job.n_clusters, is_weighted, job.is_training)
    case = case.shrunk()
    if (gpu, case) not in _gpu.findings.checked_cases:
        try:
            with cupy.cuda.Device(gpu):
                self_check.check(case, cupy)
        except MemoryError:
            return None  # no fault of the kernels; the job itself will meet it
        except Exception as error:
            _gpu.findings.kernels[gpu] = _gpu.Problem(str(error), is_surprising=True)
        _gpu.findings.checked_cases.add((gpu, case))
    return _gpu.findings.kernels[gpu]


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _warn_once(message: str) -> None:
    if message not in _gpu.findings.warnings:
        _gpu.findings.warnings.add(message)
        _warn(message)


def on_device(placement: Placement) -> AbstractContextManager[object]:
    if placement.gpu is None:
        return nullcontext()
    import cupy

    return cupy.cuda.Device(placement.gpu)


def open_engine(job: Job, placement: Placement) -> Engine:
    """Move the data and check its values. Call this, and the engine, inside `on_device`."""
    rows, weights, _ = job.data
    move = _to_cpu if placement.gpu is None else _to_current_card
    rows, weights = move(rows), None if weights is None else move(weights)
    engine = placement.engine(rows, weights)
    check_values(engine, job.data, is_training=job.is_training)
    if job.metric == "cosine":
        return SphericalEngine(placement.engine(unit_rows(rows, "X"), weights), engine.dtype)
    return engine


def _to_cpu(array: Array) -> Array:
    if isinstance(array, _sparse.SparseRows):
        return array.to(np)
    on_host = to_host(array)
    return on_host.astype(np.float32) if is_bfloat16(on_host.dtype) else on_host


def _to_current_card(array: Array) -> Array:
    import cupy

    if isinstance(array, _sparse.SparseRows):
        return array.to(cupy)
    if is_on_gpu(array):
        return cupy.asarray(array)
    # In parts, since CuPy stages each upload in pinned memory. The result is in C order.
    uploaded = cupy.empty(array.shape, array.dtype)
    for chunk in chunks(cupy, len(array), array.size // len(array)):
        uploaded[chunk] = cupy.asarray(array[chunk])
    return uploaded


def like_input(result: Array, data: Data) -> Array:
    """Host data in, NumPy out; GPU data in, CuPy out on the same card."""
    if not is_on_gpu(data.rows):
        return to_host(result)
    with data.rows.device:
        return __import__("cupy").asarray(result)
