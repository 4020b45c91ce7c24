"""The way in: running a job here, or on Dask's chunks."""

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


def run_by_rows(job: Job, centers: Matrix) -> Array:
    """Labels if the job `finds_labels`, or else distances. For Dask input they are lazy."""
    use = _nearest if job.finds_labels else _distances
    if not job.data.is_chunked:
        return local.run_by_rows(job, use, centers)
    from gpukmeans.placement import dask_results

    return dask_results.run_by_rows(job, use, to_host(centers))


def _nearest(engine: Engine, centers: Matrix) -> Array:
    return engine.nearest(centers)


def _distances(engine: Engine, centers: Matrix) -> Array:
    return engine.distances(centers)
