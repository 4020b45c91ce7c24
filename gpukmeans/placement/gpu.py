"""Finding GPUs, and remembering which don't work. CuPy loads on first use."""

import re
import sys
from importlib import import_module

import numpy as np

from gpukmeans.core.devices import Problem, findings, wait_for_gpu
from gpukmeans.core.loading import LoadError, preload, shielded
from gpukmeans.core.transfer import readable_dtype
from gpukmeans.engines.cuda import MAX_FEATURES, MAX_ROWS
from gpukmeans.placement.job import Job

_OLDEST_ARCHITECTURE = 75
# CuPy's errors start with their status, which the runtime and the driver spell differently.
# cuBLAS is "not initialized" when it has no room for its handle.
_SHORTAGE = re.compile(
    "cudaErrorMemoryAllocation|_OUT_OF_MEMORY|_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED"
)
_BREAKAGE = re.compile(
    "(cudaError|CUDA_ERROR_)(Illegal_?(Address|Instruction)|Misaligned|Launch_?(Fail|Timeout)"
    "|Invalid_?(Pc|Address_?Space)|Hardware_?Stack|Assert|ECC_?Uncorrectable)",
    re.IGNORECASE,
)


def current_gpu() -> int:
    """CuPy's current GPU; 0 if CuPy isn't in use or doesn't work."""
    if sys.modules.get("cupy") is None or findings.is_forked_from_cuda:
        return 0
    try:
        return sys.modules["cupy"].cuda.runtime.getDevice()
    except Exception:  # find_problem gives the reason
        return 0


def find_problem(index: int) -> Problem | None:
    """Why CuPy can't compute on this GPU, if it can't."""
    if findings.is_forked_from_cuda:
        reason = "CUDA was started before this process was forked; use the 'spawn' start method"
        return Problem(reason, is_surprising=True)
    if findings.breakage:
        return Problem(findings.breakage, is_surprising=True)
    if index not in findings.gpus:
        problem = _probe(index)
        if problem and problem.is_shortage:
            return problem
        findings.gpus[index] = problem
    return findings.gpus[index]


def _probe(index: int) -> Problem | None:
    """Compile one kernel and call cuBLAS, since CuPy's `is_available` tries neither."""
    try:
        preload("cupy")
    except LoadError as error:
        return Problem(str(error), is_surprising=False)
    try:
        import cupy

        n_gpus = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        # A driver that is too old for this CuPy fails just as no driver does, but has a version.
        return Problem(_explain(error), is_surprising=_has_unusable_driver(error))
    findings.has_started_cuda = True
    if index >= n_gpus:
        return Problem(f"there is no GPU {index}; CUDA sees {n_gpus}", is_surprising=False)
    try:
        preload("cupyx")  # which CuPy would import in the middle of a job
        with cupy.cuda.Device(index):
            ones = cupy.asarray(np.ones((2, 2)))
            ((ones * ones) @ ones).get()  # jobs need this kernel anyway
    except Exception as error:
        return diagnose(error, index)
    return None


def diagnose(error: BaseException, index: int) -> Problem:
    """What an error from work on a GPU means. If it has broken CUDA, that is remembered."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    try:  # cuBLAS says only that it failed, but the GPU repeats a fatal error at every call
        wait_for_gpu(sys.modules["cupy"].cuda.Device(index))
    except RuntimeError as repeated:
        causes.append(repeated)
    for cause in reversed(causes):
        if _BREAKAGE.search(str(cause)):
            findings.breakage = f"an error has broken CUDA until this process ends ({cause})"
            return Problem(findings.breakage, is_surprising=True)
    is_shortage = any(isinstance(e, MemoryError) or _SHORTAGE.search(str(e)) for e in causes)
    return Problem(_explain(error), is_surprising=True, is_shortage=is_shortage)


def _has_unusable_driver(error: Exception) -> bool:
    cupy = sys.modules.get("cupy")
    if cupy is None or "InsufficientDriver" not in str(error):
        return False
    return cupy.cuda.runtime.driverGetVersion() > 0


def find_engine_problem(job: Job, gpu: int) -> Problem | None:
    """Why the cuda engine can't take this job on a working GPU. Checks its kernels once."""
    rows = job.data.rows
    if len(rows) > MAX_ROWS or rows.shape[1] > MAX_FEATURES:
        reason = f"it takes at most {MAX_ROWS:,} rows and {MAX_FEATURES:,} features"
        return Problem(reason, is_surprising=True)
    if problem := _find_kernel_problem(gpu):
        return problem
    import cupy

    from gpukmeans.engines.cuda import self_check

    is_weighted = job.is_training and job.data.weights is not None
    dtype = readable_dtype(rows.dtype, on_gpu=True)
    uses = is_weighted, job.is_training, job.calls_nearest
    case = self_check.Case(dtype, rows.shape[1], job.n_clusters, *uses).shrunk()
    if (gpu, case) not in findings.checked_cases:
        try:
            with cupy.cuda.Device(gpu):
                self_check.check(case, cupy)
        except Exception as error:
            problem = diagnose(error, gpu)
            if problem.is_shortage:
                return None  # no fault of the kernels; the job itself will meet it
            findings.kernels[gpu] = problem
        findings.checked_cases.add((gpu, case))
    return findings.kernels[gpu]


def _find_kernel_problem(index: int) -> Problem | None:
    """Why the cuda engine can't run on this working GPU, as far as is known."""
    if index not in findings.kernels:
        findings.kernels[index] = _probe_compiler(index)
    return findings.kernels[index]


def _probe_compiler(index: int) -> Problem | None:
    import cupy

    architecture = int(cupy.cuda.Device(index).compute_capability)
    if architecture < _OLDEST_ARCHITECTURE:
        reason = f"its kernels need sm_{_OLDEST_ARCHITECTURE} or later, not sm_{architecture}"
        return Problem(reason, is_surprising=False)
    try:
        for module in "engine", "self_check":
            shielded(import_module, f"gpukmeans.engines.cuda.{module}")
    except LoadError as error:
        return Problem(str(error), is_surprising=sys.platform in ("linux", "win32"))
    return None


def _explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
