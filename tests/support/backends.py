"""The engines that the contract suite runs against."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest

from gpukmeans import KMeans
from gpukmeans.core.arrays import to_module
from gpukmeans.core.devices import Findings, findings
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.small import SmallEngine
from gpukmeans.placement import cpu as _cpu_choice
from gpukmeans.placement.cpu import choose_cpu_engine
from tests.support import strict_cupy


class Backend(NamedTuple):
    engine_type: type
    xp: Any
    params: dict
    """What makes an estimator choose this engine."""
    is_slow: bool = False
    """Whether tests should keep their data small and their examples few."""

    def put(self, array):
        return None if array is None else to_module(array, self.xp)

    def engine(self, X, weights=None):
        return self.engine_type(self.put(X), self.put(weights))

    def kmeans(self, *args, **params):
        return KMeans(*args, **self.params, **params)


@contextmanager
def _array():
    with mock.patch.object(_cpu_choice, "SmallEngine", ArrayEngine):
        yield Backend(ArrayEngine, np, {"device": "cpu", "engine": "array"})


@contextmanager
def _small():
    yield Backend(SmallEngine, np, {"device": "cpu", "engine": "array"})


@contextmanager
def _cpu():
    params = {"device": "cpu", "engine": "compiled"}
    yield Backend(choose_cpu_engine("compiled", (1, 1), 1), np, params)


@contextmanager
def _coded():
    from gpukmeans.engines.cpu import direct

    choices = "is_quicker_once", "is_quicker_in_a_loop", "is_quicker_to_seed"
    with mock.patch.multiple(direct, **dict.fromkeys(choices, lambda *_: False)), _cpu() as coded:
        yield coded


def fresh_findings():
    """Forget what the process has learnt about its GPUs, for a while."""
    return mock.patch.dict(vars(findings), vars(Findings()))


@contextmanager
def strict_gpu(n_cards=1):
    """The module `strict_cupy` as `cupy`, whose cards `device="cuda"` then finds."""
    with (
        fresh_findings(),
        strict_cupy.installed(n_cards) as cupy,
    ):
        yield cupy


@contextmanager
def interpreted_gpu(n_cards=1):
    """`strict_gpu`, with kernels that run in Triton's interpreter. Yields `cupy` and that."""
    pytest.importorskip("triton")
    from tests.support.interpreter import interpreting

    with strict_gpu(n_cards) as cupy, interpreting(cupy) as interpreter:
        yield cupy, interpreter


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
    pytest.param(_coded, id="coded"),
    *GPU_BACKENDS,
]
