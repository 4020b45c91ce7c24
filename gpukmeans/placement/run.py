"""The way in: running a job here, or on Dask's chunks."""

from functools import partial

import numpy as np

from gpukmeans.core.arrays import to_host, to_module
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Labels, Matrix
from gpukmeans.engines.array import few_rows
from gpukmeans.placement import local
from gpukmeans.placement.job import Job, Placement, Result, Work, like_input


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


def find_neighbors(job: Job, centers: Matrix, m: int) -> tuple[Array, Array]:
    """The distances to each row's `m` nearest centres, and their indices. Lazy for Dask input."""
    measure = partial(_neighbors, m, job.metric)

    def work(engine: Engine, _: Placement) -> tuple[Array, Array]:
        placed = engine.xp.ascontiguousarray(to_module(centers, engine.xp))
        distances, indices = measure(engine, placed)
        return like_input(distances, job.data), like_input(indices, job.data)

    if not job.data.is_chunked:
        return local.run(job, work)
    from gpukmeans.placement import dask_results

    return dask_results.neighbors_by_rows(job, measure, to_host(centers), m)


def label_few_rows(job: Job, centers: Matrix) -> Labels | None:
    """The labels, if the job is too short to repay an engine. `centers` need not be checked."""
    rows = job.data.rows
    is_on_host = type(rows) is type(centers) is np.ndarray and job.device in ("auto", "cpu")
    if not is_on_host or job.engine == "compiled" or not few_rows.are_few(rows.shape, len(centers)):
        return None
    return few_rows.nearest(rows, centers, is_cosine=job.metric == "cosine")


def _nearest(engine: Engine, centers: Matrix) -> Array:
    return engine.nearest(centers)


def _neighbors(m: int, metric: str, engine: Engine, centers: Matrix) -> tuple[Array, Array]:
    squares, indices = engine.nearest_m(centers, m)
    if metric == "cosine":
        return engine.xp.divide(squares, 2, out=squares), indices
    return engine.xp.sqrt(squares, out=squares), indices


def _distances(engine: Engine, centers: Matrix) -> Array:
    return engine.distances(centers)
