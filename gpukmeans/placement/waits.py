"""When "auto" waits for something quicker: a compiled engine, or a GPU.

The rule is that of ski rental (Karlin et al., 1988): go without until the time spent that way,
with the estimate for the job at hand, would have paid for the wait. No result depends on the
choice, so it may go by the clock and by what is on disk.
"""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.threads import count_threads
from gpukmeans.engines.jit.files import has_kernels
from gpukmeans.placement.job import Job

_SHORT_CALL = 0.5
"""In seconds. Single passes below this never add up to a wait, so that a service never stalls."""
_MAX_GAIN_BY_THREADS = 3
"""In the array engine, whose threads share the GIL."""
CPU_ENGINE_SPEEDUP = 6


@dataclass
class Wait:
    """What comes before the first use of an engine or a device. Times are in seconds."""

    to_load: float
    to_compile: float
    is_cached: Callable[[], bool] = lambda: True
    spent: float = 0.0
    """By this process's jobs, for want of it."""
    over_for: set[Hashable] = field(default_factory=set)
    """The uses that no longer have to wait."""

    def is_due(self, job: Job, estimate: float, use: Hashable = None) -> bool:
        """Whether a job that would otherwise take `estimate` should wait."""
        if use in self.over_for or self.repays_compiling(job, estimate):
            return True
        return self._stake(job, estimate) >= self.to_load and self.is_cached()

    def repays_compiling(self, job: Job, estimate: float) -> bool:
        return self._stake(job, estimate) >= self.to_compile

    def charge(self, job: Job, seconds: float) -> None:
        if not _is_short(job, seconds):
            self.spent += seconds

    def _stake(self, job: Job, estimate: float) -> float:
        return estimate if _is_short(job, estimate) else estimate + self.spent


def _is_short(job: Job, seconds: float) -> bool:
    return job.n_passes == 1 and seconds < _SHORT_CALL


def _has_cupy_kernels() -> bool:
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache"))
    return any(Path(os.path.expanduser(folder)).glob("*.cubin"))


DENSE_KERNELS = Wait(0.2, 8.0, cache(partial(has_kernels, "cpu/kernels")))
SPARSE_KERNELS = Wait(0.2, 5.0, cache(partial(has_kernels, "sparse")))
GPU = Wait(2.0, 15.0, cache(_has_cupy_kernels))
CUDA_KERNELS = Wait(2.0, 2.0)
"""Compiling them takes longer, but spares most of that in the array engine's CuPy kernels."""


def for_cpu_engine(job: Job) -> Wait:
    return SPARSE_KERNELS if isinstance(job.data.rows, SparseRows) else DENSE_KERNELS


def pass_seconds(job: Job) -> float:
    """Roughly, of one full pass of the array engine on one thread."""
    rows, n_clusters = job.data.rows, job.n_clusters
    if isinstance(rows, SparseRows):
        return 1e-9 * (rows.size * (4 + n_clusters / 2) + 10 * n_clusters * sum(rows.shape))
    n_rows, n_features = rows.shape
    return 1e-9 * n_rows * (10 + n_features + n_clusters * (1 + n_features / 32))


def host_seconds(job: Job) -> float:
    """Roughly, of the whole job on the array engine. Bounds spare some of each pass."""
    n_full_passes = 0.7 * job.n_passes
    return n_full_passes * pass_seconds(job) / min(count_threads() ** 0.5, _MAX_GAIN_BY_THREADS)


def work(job: Job) -> int:
    """Multiply-adds, with an allowance for what each row and distance costs however small."""
    rows = job.data.rows
    return job.n_passes * (rows.size + 8 * len(rows)) * (job.n_clusters + 8)


def gpu_seconds(job: Job) -> float:
    """Roughly, of the whole job on a GPU's array engine."""
    return work(job) / 1e12
