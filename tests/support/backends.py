"""Each engine, on each kind of array that it runs on, and the GPUs that stand in for a card."""

import logging
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from itertools import cycle, pairwise
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

from gpukmeans import KMeans
from gpukmeans.core.arrays import center_dtype, to_module
from gpukmeans.core.devices import Findings, findings
from gpukmeans.core.sparse.rows import sparse_module
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.small import SmallEngine
from gpukmeans.engines.sharded.engine import ShardedEngine
from gpukmeans.engines.sharded.local import LocalShards
from gpukmeans.engines.sharded.shard import Shard, ShardPlacement
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.engines.spherical import SphericalEngine
from gpukmeans.inputs.read import read_data
from gpukmeans.inputs.values import unit_rows
from gpukmeans.placement.job import Job
from gpukmeans.placement.run import run
from tests.support import strict_cupy, strict_cupyx


class Backend(NamedTuple):
    engine_type: Callable
    """Makes an engine of rows and weights."""
    xp: Any
    params: dict
    """What makes an estimator choose this engine."""
    is_slow: bool = False
    """Whether tests should keep their data small and their examples few."""
    is_sparse: bool = False
    is_spherical: bool = False

    def put(self, array):
        return None if array is None else to_module(array, self.xp)

    def matrix(self, X):
        return sparse_module(self.xp).csr_matrix(scipy.sparse.csr_matrix(X))

    def engine(self, X, weights=None):
        rows = read_data(self.matrix(X)).rows if self.is_sparse else self.put(X)
        return self.engine_type(rows, self.put(weights))

    def kmeans(self, *args, **params):
        return KMeans(*args, **self.params, **params)


def assigned(engine, centers):
    """A new assignment, after its first step."""
    centers = to_module(centers, engine.xp)
    assignment = engine.assignment(centers)
    assignment.step(centers)
    return assignment


@contextmanager
def _array():
    with mock.patch("gpukmeans.placement.cpu.SmallEngine", ArrayEngine):
        yield Backend(ArrayEngine, np, {"device": "cpu", "engine": "array"})


@contextmanager
def _small():
    yield Backend(SmallEngine, np, {"device": "cpu", "engine": "array"})


@contextmanager
def _cpu():
    from gpukmeans.engines.cpu.engine import CpuEngine

    yield Backend(CpuEngine, np, {"device": "cpu", "engine": "compiled"})


@contextmanager
def _quantized():
    from gpukmeans.engines.cpu import direct

    choices = "is_quicker_once", "is_quicker_in_a_loop", "is_quicker_to_seed"
    with mock.patch.multiple(direct, **dict.fromkeys(choices, lambda *_: False)), _cpu() as backend:
        yield backend


def fresh_findings():
    """Forget what the process has learnt about its GPUs, for a while."""
    return mock.patch.dict(vars(findings), vars(Findings()))


@contextmanager
def strict_gpu(n_cards=1):
    """The module `strict_cupy` as `cupy`, whose cards `device="cuda"` then finds."""
    with fresh_findings(), strict_cupy.installed(n_cards) as cupy:
        yield cupy


@contextmanager
def interpreted_gpu(n_cards=1):
    """`strict_gpu`, with kernels that run in Triton's interpreter. Yields `cupy` and that."""
    pytest.importorskip("triton")
    from tests.support.interpreter import interpreting

    with strict_gpu(n_cards) as cupy, interpreting(cupy) as interpreter:
        yield cupy, interpreter


@contextmanager
def strict_sparse_gpu(n_cards=1):
    """`strict_gpu`, with sparse matrices. Yields `cupy` and `cupyx.scipy.sparse`."""
    with strict_cupyx.installed() as sparse, strict_gpu(n_cards) as cupy:
        yield cupy, sparse


def _cuda_backend(cupy, is_slow):
    from gpukmeans.engines.cuda.engine import CudaEngine

    return Backend(CudaEngine, cupy, {"device": "cuda", "engine": "compiled"}, is_slow)


@contextmanager
def _strict_array():
    with strict_gpu() as cupy:
        yield Backend(ArrayEngine, cupy, {"device": "cuda", "engine": "array"})


@contextmanager
def _interpreted_cuda():
    with interpreted_gpu() as (cupy, _):
        yield _cuda_backend(cupy, is_slow=True)


@contextmanager
def _gpu_array():
    yield Backend(ArrayEngine, pytest.importorskip("cupy"), {"device": "cuda", "engine": "array"})


@contextmanager
def _gpu_cuda():
    pytest.importorskip("triton")
    yield _cuda_backend(pytest.importorskip("cupy"), is_slow=False)


@contextmanager
def _sparse(dense):
    with dense() as backend:
        yield backend._replace(
            engine_type=SparseEngine, is_sparse=True, is_slow=backend.xp is not np
        )


@contextmanager
def _sparse_cpu():
    from gpukmeans.engines.sparse.cpu import SparseCpuEngine

    yield Backend(SparseCpuEngine, np, {"device": "cpu", "engine": "compiled"}, is_sparse=True)


@contextmanager
def _sparse_strict():
    with strict_cupyx.installed(), _sparse(_strict_array) as backend:
        yield backend


def _shard_bounds(n_rows):
    """Of up to four uneven shards. `contract.weights_for` leaves the third no weight."""
    return sorted({0, 1, n_rows // 4, n_rows // 2, n_rows})


@contextmanager
def _sharded(inner, *is_resident):
    """The shards take the values of `is_resident` in turn."""

    def open_engine(rows, weights):
        shards, gpu = [], None if backend.xp is np else 0
        for (start, stop), stays in zip(pairwise(_shard_bounds(len(rows))), cycle(is_resident)):
            shards.append(Shard(rows[start:stop], None if weights is None else weights[start:stop]))
            shards[-1].placement = ShardPlacement(gpu, backend.engine_type, stays)
        return ShardedEngine(LocalShards(shards))

    with inner() as backend:
        yield backend._replace(engine_type=open_engine, xp=np, is_slow=not all(is_resident))


@contextmanager
def loopback_cluster(**options):
    """Two Dask workers."""
    dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
    # The scheduler may try a worker that has just died, for as long as this.
    patience = dask.config.set({"distributed.comm.timeouts.connect": "2s"})
    with (
        patience,
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
    ):
        yield cluster


@contextmanager
def _on_workers():
    da, params = pytest.importorskip("dask.array"), {"device": "cpu", "engine": "array"}

    def open_engine(rows, weights):
        chunked = da.from_array(rows, (tuple(np.diff(_shard_bounds(len(rows)))), -1))
        job = Job(read_data(chunked, weights), 1, 1, **params, is_training=True)
        return run(job, lambda engine, _: engine)

    with loopback_cluster(processes=False) as cluster, cluster.get_client():
        yield Backend(open_engine, np, params, is_slow=True)


@contextmanager
def _spherical(inner):
    def open_engine(rows, weights):
        scaled, empty = unit_rows(rows, "X", weights=0)
        engine = backend.engine_type(scaled, weights)
        return SphericalEngine(engine, center_dtype(rows.dtype), empty)

    with inner() as backend:
        yield backend._replace(engine_type=open_engine, is_spherical=True)


CUDA_BACKENDS = [
    pytest.param(_interpreted_cuda, id="interpreted-cuda"),
    pytest.param(_gpu_cuda, id="gpu-cuda", marks=pytest.mark.gpu),
]
GPU_BACKENDS = [
    pytest.param(_strict_array, id="strict-array"),
    pytest.param(_gpu_array, id="gpu-array", marks=pytest.mark.gpu),
    *CUDA_BACKENDS,
]
BACKENDS = [
    pytest.param(_array, id="array"),
    pytest.param(_small, id="small"),
    pytest.param(_cpu, id="cpu"),
    pytest.param(_quantized, id="quantized"),
    *GPU_BACKENDS,
]
ARRAY_BACKENDS = [pytest.param(_small, id="numpy"), *GPU_BACKENDS[:2]]
SPARSE_BACKENDS = [
    pytest.param(partial(_sparse, _small), id="sparse-array"),
    pytest.param(_sparse_cpu, id="sparse-cpu"),
    pytest.param(_sparse_strict, id="strict-sparse"),
    pytest.param(partial(_sparse, _gpu_array), id="gpu-sparse", marks=pytest.mark.gpu),
]
SHARDED_BACKENDS = [
    pytest.param(partial(_sharded, _cpu, True), id="resident-shards"),
    pytest.param(partial(_sharded, _small, False), id="evicted-shards"),
    pytest.param(partial(_sharded, _strict_array, False, True, False), id="strict-streamed"),
]
EVERY_BACKEND = [
    *BACKENDS,
    *SPARSE_BACKENDS,
    *SHARDED_BACKENDS,
    pytest.param(_on_workers, id="dask-workers"),
    pytest.param(partial(_spherical, _cpu), id="spherical-cpu"),
    pytest.param(partial(_spherical, _strict_array), id="strict-spherical"),
]
