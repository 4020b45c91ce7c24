"""Choosing the device, the engine and the partition for a job."""

import warnings

from gpukmeans.core.arrays import is_on_gpu
from gpukmeans.core.devices import check_readable, findings, gpu_of, using_gpu
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.placement import gpu as gpus
from gpukmeans.placement import waits
from gpukmeans.placement.cpu import choose_cpu_engine, gains_by_kernels, takes_cpu_engine
from gpukmeans.placement.job import Job, Placement
from gpukmeans.placement.partition import array_scratch, partition_for_file, partition_for_gpu

_MIN_WORK_TO_UPLOAD = 2**34
"""In multiply-adds. A CPU does less than this sooner than a GPU gets going."""

_MIN_WORK_PER_UPLOADED_BYTE = 64
_MIN_WORK_TO_COMPILE = 2**27


def place(job: Job) -> Placement:
    gpu = _choose_gpu(job)
    try:
        return _place_on(job, gpu)
    except RuntimeError as error:
        if gpu is None:
            raise
        gpus.diagnose(error, gpu)
        if not findings.breakage:
            raise
    return place(job)


def _place_on(job: Job, gpu: int | None) -> Placement:
    if isinstance(job.data.rows, SparseRows):
        return Placement(gpu, _choose_sparse_engine(job, gpu))
    rows = job.data.rows
    if gpu is None:
        return Placement(None, choose_cpu_engine(job), partition_for_file(rows, job.n_clusters))
    if is_on_gpu(rows):
        return Placement(gpu, _choose_gpu_engine(job, gpu))
    with using_gpu(gpu):
        partition = partition_for_gpu(rows.shape, rows.dtype, job.result_bytes)
        if partition:  # the engine's limits then apply to the longest shard
            longest = job.data._replace(rows=rows[: max(partition)])
            job = job._replace(data=longest, calls_nearest=True)
        engine = _choose_gpu_engine(job, gpu)
        if engine is ArrayEngine:
            scratch = array_scratch(rows.shape[1], job.n_clusters)
            partition = partition_for_gpu(rows.shape, rows.dtype, job.result_bytes, scratch)
    return Placement(gpu, engine, partition)


def charge(job: Job, placement: Placement, seconds: float) -> None:
    """Count a job's time towards the waits that would have shortened it."""
    is_compiled = placement.engine.name != "array"
    if placement.gpu is not None:
        waits.GPU.over_for.add((placement.gpu, job.is_training))
        if not is_compiled and _gains_by_cuda_kernels(job):
            waits.CUDA_KERNELS.charge(job, seconds)
        return
    if not is_compiled and gains_by_kernels(job):
        waits.for_cpu_engine(job).charge(job, seconds)
    if _repays_upload(job):
        waits.GPU.charge(job, seconds)


def _repays_upload(job: Job) -> bool:
    min_work = max(_MIN_WORK_TO_UPLOAD, _MIN_WORK_PER_UPLOADED_BYTE * job.data.rows.nbytes)
    return waits.work(job) >= min_work


def _is_gpu_due(job: Job) -> bool:
    seconds = waits.host_seconds(job)
    if takes_cpu_engine(job):
        seconds /= waits.CPU_ENGINE_SPEEDUP
    return waits.GPU.is_due(job, seconds, (gpus.current_gpu(), job.is_training))


def _choose_gpu(job: Job) -> int | None:
    rows = job.data.rows
    if job.device == "cpu":
        return None
    is_optional = job.device == "auto" and not is_on_gpu(rows)
    if is_optional and not (_repays_upload(job) and _is_gpu_due(job)):
        return None
    index = requested_gpu(job.device, rows)
    problem = gpus.find_problem(index)
    if problem is None:
        return index
    check_readable(rows, job.data.weights)
    if job.device != "auto":
        error = MemoryError if problem.is_shortage else RuntimeError
        raise error(f"device={job.device!r} can't be used: {problem.reason}")
    if problem.is_surprising:
        _warn_once(f"cuda:{index} can't be used, so gpukmeans runs on the CPU: {problem.reason}")
    return None


def requested_gpu(device: str, rows: object) -> int:
    """The GPU that `device` names, or else that of the rows, or else CuPy's current one."""
    if number := device.partition(":")[2]:
        return int(number)
    return gpus.current_gpu() if (own := gpu_of(rows)) is None else own


def _gains_by_cuda_kernels(job: Job) -> bool:
    is_dense = not isinstance(job.data.rows, SparseRows)
    return job.engine == "auto" and is_dense and waits.work(job) >= _MIN_WORK_TO_COMPILE


def _choose_gpu_engine(job: Job, gpu: int) -> type[LocalEngine]:
    rows = job.data.rows
    use = gpu, rows.dtype, rows.shape[1], job.n_clusters, job.is_training  # each has its kernels
    is_due = waits.CUDA_KERNELS.is_due(job, waits.gpu_seconds(job), use)
    if job.engine != "compiled" and not (is_due and _gains_by_cuda_kernels(job)):
        return ArrayEngine
    problem = gpus.find_engine_problem(job, gpu)
    if problem is None:
        from gpukmeans.engines.cuda.engine import CudaEngine

        waits.CUDA_KERNELS.over_for.add(use)
        return CudaEngine
    if job.engine == "compiled" or findings.breakage:
        raise RuntimeError(f"engine='compiled' can't run on cuda:{gpu}: {problem.reason}")
    if problem.is_surprising:
        _warn_once(
            f"The cuda engine can't run on cuda:{gpu}, so the slower array engine runs there "
            f"instead: {problem.reason}"
        )
    return ArrayEngine


def _choose_sparse_engine(job: Job, gpu: int | None) -> type[LocalEngine]:
    if gpu is None:
        return choose_cpu_engine(job)
    if job.engine == "compiled":
        raise RuntimeError(
            f"engine='compiled' can't run on cuda:{gpu}: the cuda engine takes no sparse "
            "input. Use engine='auto'."
        )
    return SparseEngine


def _warn_once(message: str) -> None:
    if message not in findings.warnings:
        findings.warnings.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
