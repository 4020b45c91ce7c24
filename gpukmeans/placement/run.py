"""The way in: running a job here, or on Dask's chunks."""

from collections.abc import Callable

from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Matrix
from gpukmeans.placement import local
from gpukmeans.placement.job import Job, Result, Work


def run(job: Job, work: Work[Result]) -> Result:
    """Call `work` with an engine that holds the job's checked data."""
    if not job.data.is_chunked:
        return local.run(job, work)
    from gpukmeans.placement import dask

    return local.without_broken_compiler(dask.run, job, work)


def run_by_rows(job: Job, use: Callable[[Engine, Matrix], Array], centers: Matrix) -> Array:
    """An answer for each row, as the input's kind of array. For Dask input it is lazy."""
    if not job.data.is_chunked:
        return local.run_by_rows(job, use, centers)
    from gpukmeans.placement import dask

    return dask.run_by_rows(job, use, to_host(centers))
