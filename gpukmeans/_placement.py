"""Choosing the device and the engine for a job, and running it there."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np

from gpukmeans import _gpu
from gpukmeans._cpu import choose_cpu_engine
from gpukmeans._inputs import Data, check_values
from gpukmeans._parameters import check_option, refuse
from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import Array, is_on_gpu, to_host, to_module
from gpukmeans.engines.base import Engine

Result = TypeVar("Result")

PASSES_PER_FIT = 30
"""What a fit is assumed to cost when it is weighed against an upload or a compilation."""


class Job(NamedTuple):
    data: Data
    n_clusters: int
    n_passes: int
    device: str
    engine: str
    is_training: bool


class Placement(NamedTuple):
    gpu: int | None
    engine: type[Engine]

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


def run(job: Job, work: Callable[[Engine, Placement], Result]) -> Result:
    """Call `work` with an engine that holds the job's checked data."""
    placement = place(job)
    with on_device(placement):
        return work(open_engine(job, placement), placement)


def place(job: Job) -> Placement:
    if not isinstance(job.device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", job.device):
        refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", job.device)
    check_option("engine", job.engine, ("auto", "array", "compiled"))
    gpu = _choose_gpu(job)
    if gpu is None:
        shape = job.data.rows.shape
        return Placement(None, choose_cpu_engine(job.engine, shape, job.n_clusters, job.n_passes))
    return Placement(gpu, ArrayEngine)


def _choose_gpu(job: Job) -> int | None:
    rows = job.data.rows
    if job.device == "cpu" or (job.device == "auto" and not is_on_gpu(rows)):
        return None
    index = int(job.device[5:] or (rows.device.id if is_on_gpu(rows) else 0))
    if problem := _gpu.find_problem(index):
        raise RuntimeError(f"device={job.device!r} can't be used: {problem.reason}")
    return index


def on_device(placement: Placement) -> AbstractContextManager[object]:
    if placement.gpu is None:
        return nullcontext()
    import cupy

    return cupy.cuda.Device(placement.gpu)


def open_engine(job: Job, placement: Placement) -> Engine:
    """Move the data and check its values. Call this, and the engine, inside `on_device`."""
    xp = np if placement.gpu is None else __import__("cupy")
    rows, weights, _ = job.data
    engine = placement.engine(
        to_module(rows, xp), None if weights is None else to_module(weights, xp)
    )
    check_values(engine, job.data, is_training=job.is_training)
    return engine


def like_input(result: Array, data: Data) -> Array:
    """Host data in, NumPy out; GPU data in, CuPy out on the same card."""
    if not is_on_gpu(data.rows):
        return to_host(result)
    import cupy

    with data.rows.device:
        return cupy.asarray(result)
