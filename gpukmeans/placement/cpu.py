"""Choosing the engine on the CPU."""

import warnings
from types import ModuleType

from gpukmeans.core.loading import LoadError, preload
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.small import SmallEngine
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.placement import waits
from gpukmeans.placement.job import Job

_MAX_COMPILED_FEATURES = 2**18
"""Beyond this, the rounding of 16-bit codes could overflow their scores."""

_TINY_PASS = 5e-5
"""In seconds. Up to this, even a loaded cpu engine is no quicker than the array engine."""
_SMALL_PASS, _SMALL_SIZE = 1.2e-3, 300_000
"""Up to this time and so many values, the array engine is quicker in its small form."""

problem: str | None = None
"""Why the compiled engines can't run in this process, once that has shown."""


def choose_cpu_engine(job: Job) -> type[LocalEngine]:
    if job.engine == "compiled" and _is_too_wide(job):
        raise ValueError(
            f"engine='compiled' takes at most {_MAX_COMPILED_FEATURES:,} features on the CPU, "
            f"but X has {job.data.rows.shape[1]:,}. Use engine='auto'."
        )
    if not takes_cpu_engine(job):
        return choose_array_engine(job)
    is_sparse = isinstance(job.data.rows, SparseRows)
    name = "gpukmeans.engines.sparse.cpu" if is_sparse else "gpukmeans.engines.cpu.engine"
    if not (module := load_compiled(name, job.engine)):
        return choose_array_engine(job)
    waits.for_cpu_engine(job).over_for.add(None)
    return module.SparseCpuEngine if is_sparse else module.CpuEngine


def choose_array_engine(job: Job) -> type[LocalEngine]:
    if isinstance(job.data.rows, SparseRows):
        return SparseEngine
    is_small = waits.pass_seconds(job) <= _SMALL_PASS and job.data.rows.size <= _SMALL_SIZE
    return SmallEngine if is_small else ArrayEngine


def takes_cpu_engine(job: Job) -> bool:
    if job.engine == "compiled":
        return True
    return gains_by_kernels(job) and waits.for_cpu_engine(job).is_due(job, waits.host_seconds(job))


def gains_by_kernels(job: Job) -> bool:
    """Whether "auto" would give the job to a cpu engine that is loaded."""
    return job.engine == "auto" and waits.pass_seconds(job) > _TINY_PASS and not _is_too_wide(job)


def _is_too_wide(job: Job) -> bool:
    rows = job.data.rows
    return rows.shape[1] > _MAX_COMPILED_FEATURES and not isinstance(rows, SparseRows)


def load_compiled(module: str, engine: str) -> ModuleType | None:
    """A compiled engine's module. If it can't run, "auto" gets None and "compiled" an error."""
    if problem is None:
        try:
            return preload(module)
        except LoadError as error:
            give_up_compiling(engine, error)
    elif engine != "auto":
        raise _refusal()
    return None


def give_up_compiling(engine: str, error: LoadError) -> None:
    """Leave this process's jobs to the array engine. Raises unless this job's choice is "auto"."""
    global problem
    is_news, problem = problem is None, str(error)
    if engine != "auto":
        raise _refusal() from error
    if is_news and "NUMBA_DISABLE_JIT" not in problem:
        message = f"The cpu engine can't run, so the slower array engine runs instead: {problem}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _refusal() -> RuntimeError:
    return RuntimeError(f"engine='compiled' can't run on the CPU: {problem}")
