"""The engines that the contract suite runs against."""

from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pytest

from gpukmeans import KMeans, _gpu
from gpukmeans._cpu import choose_cpu_engine
from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import to_module
from tests import strict_cupy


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
    yield Backend(ArrayEngine, np, {"device": "cpu", "engine": "array"})


@contextmanager
def _cpu():
    params = {"device": "cpu", "engine": "compiled"}
    yield Backend(choose_cpu_engine("compiled", (1, 1), 1, 1), np, params)


@contextmanager
def strict_gpu(n_cards=1):
    """The module `strict_cupy` as `cupy`, whose cards `device="cuda"` then finds."""
    _gpu.find_problem.cache_clear()
    try:
        with strict_cupy.installed(n_cards) as cupy:
            yield cupy
    finally:
        _gpu.find_problem.cache_clear()


@contextmanager
def _strict():
    with strict_gpu() as cupy:
        yield Backend(ArrayEngine, cupy, {"device": "cuda", "engine": "array"})


BACKENDS = [
    pytest.param(_array, id="array"),
    pytest.param(_cpu, id="cpu"),
    pytest.param(_strict, id="strict-array"),
]
