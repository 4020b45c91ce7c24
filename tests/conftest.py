import sys

import pytest

from gpukmeans.core import threads
from gpukmeans.placement import gpu
from tests.support.backends import BACKENDS, SPARSE_BACKENDS, fresh_findings

pytest.register_assert_rewrite("tests.support.contract")


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and (problem := gpu.find_problem(0)):
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=f"no usable GPU: {problem.reason}"))


@pytest.fixture
def use_threads(monkeypatch):
    """A function that sets the number of threads, whatever this machine's cores and limits."""

    def use(count):
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        monkeypatch.setattr(threads, "_usable_cores", lambda: count)
        monkeypatch.setattr(threads, "_openmp_effective_n_threads", lambda **_: count)
        threads._pool.cache_clear()

    yield use
    monkeypatch.undo()
    threads._pool.cache_clear()


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """Each engine for dense rows in turn, on each kind of array that it runs on."""
    with request.param() as backend:
        yield backend


@pytest.fixture(params=SPARSE_BACKENDS)
def sparse_backend(request):
    with request.param() as backend:
        yield backend


@pytest.fixture
def without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with fresh_findings():
        yield
