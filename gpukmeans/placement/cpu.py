"""Choosing the engine on the CPU."""

import warnings
from types import ModuleType

from gpukmeans.core.loading import LoadError, preload
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.small import SmallEngine
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.sparse.array import SparseEngine

_MAX_COMPILED_FEATURES = 2**18
"""Beyond this, the rounding of 16-bit codes could overflow their scores."""

_MAX_COST_UNCOMPILED = 3e5
"""In nanoseconds that a pass of the array engine would take, roughly."""

problem: str | None = None
"""Why the compiled engines can't run in this process, once that has shown."""


def choose_cpu_engine(engine: str, shape: tuple[int, int], n_clusters: int) -> type[LocalEngine]:
    """The compiled engine, but for problems too small to be worth loading Numba."""
    n_rows, n_features = shape
    if engine == "compiled" and n_features > _MAX_COMPILED_FEATURES:
        raise ValueError(
            f"engine='compiled' takes at most {_MAX_COMPILED_FEATURES:,} features on the CPU, "
            f"but X has {n_features:,}. Use engine='auto'."
        )
    cost = n_rows * (10 + n_features + n_clusters * (1 + n_features / 32))
    if engine != "compiled" and cost <= _MAX_COST_UNCOMPILED:
        return SmallEngine
    if engine == "array" or n_features > _MAX_COMPILED_FEATURES:
        return ArrayEngine
    module = load_compiled("gpukmeans.engines.cpu.engine", engine)
    return module.CpuEngine if module else ArrayEngine


def choose_sparse_cpu_engine(engine: str, rows: SparseRows, n_clusters: int) -> type[LocalEngine]:
    cost = rows.size * (4 + n_clusters / 4) + 10 * n_clusters * sum(rows.shape)
    if engine == "array" or (engine == "auto" and cost <= _MAX_COST_UNCOMPILED):
        return SparseEngine
    module = load_compiled("gpukmeans.engines.sparse.cpu", engine)
    return module.SparseCpuEngine if module else SparseEngine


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
