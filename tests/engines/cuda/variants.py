"""Finding the kernel variants that the engine binds for a job, and reading their machine code."""

import re
import subprocess
from typing import NamedTuple
from unittest import mock

import numpy as np
import triton

from gpukmeans.core.arrays import ScaledRows
from gpukmeans.core.pilot import describe_pilot
from gpukmeans.core.sums import ValueRange
from gpukmeans.engines.cuda import compiler, launcher
from gpukmeans.engines.cuda.engine import CudaEngine
from tests.support.backends import strict_gpu

SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 90: 232448, 120: 101376}
"""The most that one program can have, by architecture."""


class Job(NamedTuple):
    dtype: str
    n_features: int
    n_clusters: int
    is_weighted: bool = False
    order: str = "C"
    center_dtype: str = "float32"
    """Of the centres that are given to measure against."""
    is_scaled: bool = False


def gpu_of(architecture, driver=13):
    return compiler.Gpu(0, architecture, SHARED_BYTES[architecture], 100, driver)


def prepared_engine(cupy, rows, weights=None):
    """An engine that is told what its first kernels would find, for when none will run."""
    engine = CudaEngine(rows, weights)
    sample = rows[:100].astype(engine.dtype)
    engine.value_range = ValueRange(2.0**-20, 9)
    engine.pilot = describe_pilot(sample.get(), cupy)
    return engine


def bound_variants(job, architecture):
    """Each variant that a fit and its measurements take, with the values passed for it."""
    found = {}

    def record(variant, gpu):
        def launch(grid, block, values, shared_mem):
            found[variant] = values

        return launch, 0

    gpu = gpu_of(architecture)
    with (
        strict_gpu() as cupy,
        mock.patch.object(launcher, "load", record),
        mock.patch("gpukmeans.engines.cuda.dataset.describe_gpu", return_value=gpu),
    ):
        X = np.random.default_rng(0).uniform(1, 9, (100, job.n_features))
        rows = cupy.asarray(X.astype(job.dtype, order=job.order))
        if job.is_scaled:
            rows = ScaledRows(rows, cupy.ones(len(X)))
        engine = prepared_engine(cupy, rows, cupy.ones(len(X)) if job.is_weighted else None)
        engine._scan_values()
        engine.take(cupy.arange(1))
        centers = cupy.asarray(X[np.arange(job.n_clusters) % len(X)].astype(engine.dtype))
        given = centers.astype(job.center_dtype)
        engine.squared_distances(given, engine.nearest(given))
        engine.distances(given)
        engine.seeder_at(centers[:1]).choose_next(cupy.zeros(3, np.int64), 1, np.zeros((2, 3)))
        engine.assignment(centers).step(centers)
    return found


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def usage(compiled):
    cubin = compiler.cubin_path(compiled)
    tool = triton.knobs.nvidia.cuobjdump.path
    report = subprocess.run([tool, "-res-usage", cubin], capture_output=True, text=True).stdout
    registers, stack, static = map(
        int, re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", report).groups()
    )
    # sm_90 and later report the kilobyte that the driver reserves, which is outside the limit.
    return Usage(registers, stack, compiled.metadata.shared + max(static - 1024, 0))
