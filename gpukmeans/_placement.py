"""Choosing the device and the engine for a job, and running it there."""

import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from gpukmeans import _gpu, _sparse
from gpukmeans._cpu import choose_cpu_engine, give_up_compiling
from gpukmeans._inputs import ChunkedRows, Data, check_values, unit_rows
from gpukmeans._parameters import check_option, refuse
from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import Array, is_on_gpu, to_host, to_module
from gpukmeans.engines.base import Engine
from gpukmeans.engines.cuda import MAX_FEATURES, MAX_ROWS, KernelError
from gpukmeans.engines.loading import LoadError
from gpukmeans.engines.sharded.engine import Labels
from gpukmeans.engines.sharded.local import (
    Cut,
    array_engine_scratch,
    cut_for_card,
    cut_for_file,
    open_in_parts,
)
from gpukmeans.engines.sharded.memory import check_room_on_card, check_room_on_host
from gpukmeans.engines.sharded.shard import Home
from gpukmeans.engines.sharded.transfer import on_card, readable_dtype, to_cpu, to_current_card
from gpukmeans.engines.spherical import SphericalEngine

Result = TypeVar("Result")

PASSES_PER_FIT = 30
"""What a fit is assumed to cost when it is weighed against an upload or a compilation."""

LABEL_BYTES = 4

_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?")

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
    result_bytes: int = 0
    """For each row, of the result that goes back to where the rows are."""
    starts_by_labelling: bool = False
    calls_nearest: bool = True
    """Lloyd's loop does only on shards, so a plain fit needn't compile and check those kernels."""
    weighs_rows: bool = True
    """Whether the rows add up to centres or an inertia, rather than each get an answer."""

    def check_options(self) -> None:
        device = self.device
        if not isinstance(device, str) or not _DEVICE.fullmatch(device):
            refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", device)
        check_option("engine", self.engine, ("auto", "array", "compiled"))
        check_option("metric", self.metric, ("euclidean", "cosine"))


class Placement(NamedTuple):
    gpu: int | None
    engine: type[Engine]
    cut: Cut | None = None
    """How host rows are parted, if they don't fit one engine."""
    is_chunked: bool = False
    """Whether the rows are Dask's chunks, and `gpu` and `engine` only those of the first."""

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


def run(job: Job, work: Callable[[Engine, Placement], Result]) -> Result:
    """Call `work` with an engine that holds the job's checked data.

    If a kernel fails, memory runs out or CUDA breaks, `work` starts again wherever "auto" allows.
    """
    job.check_options()
    rewind = _bookmark(job.random_state)
    try:
        return _run(job, work, rewind)
    except LoadError as error:
        give_up_compiling(job.engine, error)
    rewind()
    return _run(job._replace(engine="array"), work, rewind)


def _run(
    job: Job, work: Callable[[Engine, Placement], Result], rewind: Callable[[], None]
) -> Result:
    if isinstance(job.data.rows, ChunkedRows):
        from gpukmeans import _dask

        return _dask.run(job, work)
    placement = place(job)
    _check_room(job, placement.gpu)
    if placement.gpu is None:
        return work(open_engine(job, placement), placement)
    try:
        with on_device(placement):
            return work(open_engine(job, placement), placement)
    except (MemoryError, RuntimeError) as error:
        problem = _gpu.diagnose(error, placement.gpu)
        if problem.is_shortage:
            if job.device != "auto":
                if isinstance(error, MemoryError):
                    raise
                raise MemoryError(f"{placement.device} ran out of memory: {error}") from error
        elif isinstance(error, KernelError):
            _gpu.findings.kernels[placement.gpu] = problem
        elif not _gpu.findings.breakage:
            raise
    # Out here, the traceback no longer holds the first attempt's arrays.
    if not _gpu.findings.breakage:
        with on_device(placement):
            __import__("cupy").get_default_memory_pool().free_all_blocks()
    if problem.is_shortage:
        _check_room(job, None)
        _warn(
            f"{placement.device} ran out of memory, so this job runs on the CPU: {problem.reason}"
        )
        job = job._replace(device="cpu")
    rewind()
    return _run(job, work, rewind)


def _check_room(job: Job, gpu: int | None) -> None:
    """Refuse a result that can't be kept before the work. A job on the rows' card fails early."""
    rows = job.data.rows
    size, card = len(rows) * job.result_bytes, rows.device.id if is_on_gpu(rows) else None
    if card is not None and card != gpu:
        check_room_on_card(card, size)
    if card is None or gpu is None:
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


def place(job: Job) -> Placement:
    gpu = _choose_gpu(job)
    try:
        return _place_on(job, gpu)
    except RuntimeError as error:
        if gpu is None:
            raise
        _gpu.diagnose(error, gpu)
        if not _gpu.findings.breakage:
            raise
    return place(job)


def _place_on(job: Job, gpu: int | None) -> Placement:
    if isinstance(job.data.rows, _sparse.SparseRows):
        return Placement(gpu, _sparse.choose_engine(job.data.rows, job.engine, job.n_clusters, gpu))
    rows = job.data.rows
    if gpu is None:
        engine = choose_cpu_engine(job.engine, rows.shape, job.n_clusters)
        return Placement(None, engine, cut_for_file(rows, job.n_clusters))
    if is_on_gpu(rows):
        return Placement(gpu, _choose_gpu_engine(job, gpu))
    with on_card(gpu):
        cut = cut_for_card(rows.shape, rows.dtype, job.result_bytes)
        if cut:  # the engine's limits then apply to the longest shard
            job = job._replace(data=job.data._replace(rows=rows[: max(cut)]), calls_nearest=True)
        engine = _choose_gpu_engine(job, gpu)
        if engine is ArrayEngine:
            scratch = array_engine_scratch(rows.shape[1], job.n_clusters)
            cut = cut_for_card(rows.shape, rows.dtype, job.result_bytes, scratch)
    return Placement(gpu, engine, cut)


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
    _gpu.check_readable(rows, job.data.weights)
    if job.device != "auto":
        error = MemoryError if problem.is_shortage else RuntimeError
        raise error(f"device={job.device!r} can't be used: {problem.reason}")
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
    if job.engine == "compiled" or _gpu.findings.breakage:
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
    dtype = readable_dtype(rows.dtype, on_gpu=True)
    uses = is_weighted, job.is_training, job.calls_nearest
    case = self_check.Case(dtype, rows.shape[1], job.n_clusters, *uses).shrunk()
    if (gpu, case) not in _gpu.findings.checked_cases:
        try:
            with cupy.cuda.Device(gpu):
                self_check.check(case, cupy)
        except Exception as error:
            problem = _gpu.diagnose(error, gpu)
            if problem.is_shortage:
                return None  # no fault of the kernels; the job itself will meet it
            _gpu.findings.kernels[gpu] = problem
        _gpu.findings.checked_cases.add((gpu, case))
    return _gpu.findings.kernels[gpu]


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _warn_once(message: str) -> None:
    if message not in _gpu.findings.warnings:
        _gpu.findings.warnings.add(message)
        _warn(message)


def on_device(placement: Placement) -> AbstractContextManager[object]:
    return on_card(None if placement.is_chunked else placement.gpu)


def open_engine(job: Job, placement: Placement) -> Engine:
    """Move the data and check its values. Call this, and the engine, inside `on_device`."""
    rows, weights = job.data.rows, job.data.weights
    gpu, cut = placement.gpu, placement.cut
    move = to_cpu if gpu is None or cut else to_current_card
    weights = None if weights is None else move(weights)
    make: Callable[[Array, Array | None], Engine] = placement.engine
    if cut:
        make = partial(open_in_parts, cut=cut, home=Home(gpu, placement.engine, is_resident=False))
    elif isinstance(rows, _sparse.SparseRows):
        rows = rows.to(np if gpu is None else __import__("cupy"))
    else:
        rows = move(rows)
    engine = make(rows, weights)
    check = partial(check_values, data=job.data, is_training=job.is_training)
    if job.starts_by_labelling and job.metric != "cosine":
        engine.check_while_labelling(check)
        return engine
    check(engine)
    if job.metric == "cosine":
        dtype = engine.dtype
        del engine  # with its resident rows
        rows, empty = unit_rows(rows, "X", job.data.first_row, weights if job.weighs_rows else 0)
        return SphericalEngine(make(rows, weights), dtype, empty)
    return engine


def like_input(result: Array, data: Data) -> Array:
    """Host data in, NumPy out; GPU data in, CuPy out on the same card.

    The labels of Dask input are a lazy Dask array.
    """
    if isinstance(data.rows, ChunkedRows) and isinstance(result, Labels):
        from gpukmeans import _dask

        return _dask.labels(data, result.centers)
    if not is_on_gpu(data.rows):
        return to_host(result)
    with data.rows.device:
        return to_module(result, __import__("cupy"))
