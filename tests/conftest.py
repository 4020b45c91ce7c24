import sys
from unittest import mock

import pytest

from gpukmeans.core import threads
from gpukmeans.placement import choose, gpu, waits
from tests.support.backends import (
    ARRAY_BACKENDS,
    BACKENDS,
    SPARSE_BACKENDS,
    fresh_findings,
    interpreted_gpu,
    loopback_cluster,
    strict_gpu,
)

pytest.register_assert_rewrite("tests.support.contract")


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and (problem := gpu.find_problem(0)):
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=f"no usable GPU: {problem.reason}"))


@pytest.fixture(scope="session", autouse=True)
def nothing_to_wait_for():
    """So that "auto" goes by a job's size alone, and not by the clock or this machine's caches."""
    for wait in waits.DENSE_KERNELS, waits.SPARSE_KERNELS, waits.GPU, waits.CUDA_KERNELS:
        wait.to_load = wait.to_compile = 0


@pytest.fixture(autouse=True)
def sparse_stays_sparse():
    """The tests' small sparse matrices stand for large ones, which no fit makes dense."""
    with mock.patch("gpukmeans.inputs.sparse._MAX_VALUES_MADE_DENSE", 0):
        yield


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


@pytest.fixture(params=ARRAY_BACKENDS)
def array_backend(request):
    """Each kind of array once, for code that is the same under every engine."""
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


@pytest.fixture
def cupy():
    """The stand-in, with two cards."""
    with strict_gpu(n_cards=2) as module:
        yield module


@pytest.fixture
def interpreted():
    """`cupy`, and the interpreter that runs its kernels."""
    with interpreted_gpu() as pair:
        yield pair


@pytest.fixture
def every_job_is_large(monkeypatch):
    for name in "TO_UPLOAD", "PER_UPLOADED_BYTE", "TO_COMPILE":
        monkeypatch.setattr(choose, f"_MIN_WORK_{name}", 0)


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with pytest.importorskip("distributed").Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(params=["cluster", "no-client"])
def anywhere(request):
    if request.param == "cluster":
        request.getfixturevalue("client")
