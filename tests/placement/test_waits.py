"""When "auto" waits for kernels or a GPU, by a clock and caches that the tests set."""

import itertools
import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans
from gpukmeans.engines.jit.files import NotCompiledError, may_compile
from gpukmeans.inputs.data import Data
from gpukmeans.placement import local, waits
from gpukmeans.placement.choose import charge, place
from gpukmeans.placement.job import Job
from tests.support.backends import loopback_cluster
from tests.support.reference import mixture

X = mixture(8000, 16, 20)
"""Large enough to gain by the cpu engine, and far too small to repay a wait of a second."""


@pytest.fixture
def new_process(monkeypatch):
    """A function after which loads take 1 s, compilations 4 s, and each job `seconds`."""

    def start(*, is_cached, seconds=0.4):
        for name in "DENSE_KERNELS", "SPARSE_KERNELS", "GPU", "CUDA_KERNELS":
            monkeypatch.setattr(waits, name, waits.Wait(1, 4, lambda: is_cached))
        monkeypatch.setattr(local, "perf_counter", itertools.count(0, seconds).__next__)

    return start


def fit(rows=X, random_state=0, **params):
    params |= {"init": "random", "n_init": 1, "max_iter": 4, "random_state": random_state}
    return KMeans(20, **params).fit(rows)


def job_of(shape, n_clusters, n_passes, device="cpu"):
    data = Data(np.broadcast_to(np.float32(0), shape), None, None)
    return Job(data, n_clusters, n_passes, device, is_training=n_passes > 1)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("is_cached", "n_before"), [(True, 1), (False, 3)])
def test_fits_add_up_to_a_load_or_a_compilation(new_process, form, is_cached, n_before):
    fit(form(X), engine="compiled")
    new_process(is_cached=is_cached, seconds=1.5)
    engines = [fit(form(X)).engine_ for _ in range(5)]
    assert engines == ["array"] * n_before + ["cpu"] * (5 - n_before)


@pytest.mark.parametrize("has_client", [False, True])
def test_the_time_spent_on_dask_chunks_adds_up(new_process, monkeypatch, has_client):
    chunked = pytest.importorskip("dask.array").from_array(X, (4000, -1))
    new_process(is_cached=False)
    monkeypatch.setattr("gpukmeans.placement.dask.perf_counter", itertools.count(0, 5).__next__)
    with ExitStack() as stack:
        if has_client:
            stack.enter_context(stack.enter_context(loopback_cluster(processes=False)).get_client())
        assert [fit(chunked).engine_ for _ in range(2)][1] == "cpu"
        new_process(is_cached=False)
        monkeypatch.setattr("gpukmeans.placement.dask.perf_counter", lambda: 0)
        assert [fit(chunked).engine_ for _ in range(2)] == ["array", "array"]


def test_partial_fits_add_up_too(new_process):
    new_process(is_cached=False, seconds=2.5)
    model = MiniBatchKMeans(20, random_state=0)
    assert [model.partial_fit(X).engine_ for _ in range(3)] == ["array", "array", "cpu"]


def test_jobs_that_kernels_would_not_shorten_do_not_count(new_process):
    new_process(is_cached=True, seconds=100)
    KMeans(2).fit(X[:100]), fit(engine="array")
    assert fit().engine_ == "array"


@pytest.mark.parametrize("is_cached", [True, False])
def test_one_long_job_waits_at_once(new_process, is_cached):
    new_process(is_cached=is_cached)
    assert place(job_of((10**5, 16), 20, 30)).engine.name == "array"
    assert place(job_of((10**8, 128), 256, 1)).engine.name == "cpu"


def test_short_calls_neither_add_up_nor_pay_for_fits(new_process):
    model = fit(engine="array").set_params(engine="auto")
    new_process(is_cached=True)
    for _ in range(5):
        model.predict(X), model.transform(X), model.score(X)
    assert waits.DENSE_KERNELS.spent == 0
    waits.DENSE_KERNELS.spent = 100
    assert place(job_of(X.shape, 20, 1)).engine.name == "array"
    assert place(job_of(X.shape, 20, 30)).engine.name == "cpu"
    assert place(job_of(X.shape, 20, 1)).engine.name == "cpu"


def test_a_job_that_misses_a_kernel_starts_again_with_the_same_draws(new_process, monkeypatch):
    from gpukmeans.engines.cpu.engine import CpuEngine

    new_process(is_cached=True, seconds=2.5)
    expected = fit(random_state=np.random.default_rng(0), engine="compiled")
    make_assignment = CpuEngine.assignment

    def assignment(*arguments):
        if not may_compile.get():
            raise NotCompiledError
        return make_assignment(*arguments)

    monkeypatch.setattr(CpuEngine, "assignment", assignment)
    models = [fit(random_state=np.random.default_rng(0)) for _ in range(3)]
    assert [model.engine_ for model in models] == ["array", "array", "cpu"]
    for model in models:
        assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


def test_a_gpu_starts_once_the_cpu_has_taken_as_long(new_process, cupy):
    new_process(is_cached=False)
    job = job_of((10**5, 64), 100, 30, "auto")._replace(engine="array")
    assert place(job).device == "cpu"
    charge(job, place(job), 4)
    assert place(job).device == "cuda:0"


def test_the_cuda_engine_comes_once_the_gpu_has_taken_as_long(new_process, interpreted):
    new_process(is_cached=False)
    job = job_of((10**6, 3), 4, 30, "cuda")
    assert place(job).engine.name == "array"
    charge(job, place(job), 4)
    assert place(job).engine.name == "cuda"
    assert place(job_of((10**6, 3), 64, 1, "cuda")).engine.name == "array"


def test_the_disk_is_read_without_numba_and_a_short_predict_compiles_nothing(tmp_path):
    program = """
import os, sys
from pathlib import Path
import numpy as np
from gpukmeans import KMeans
from gpukmeans.engines.jit.files import has_kernels

X = np.random.default_rng(0).random((50_000, 8))
model = KMeans.from_centers(X[:20])
labels = model.predict(X)
assert not has_kernels("cpu/kernels") and "numba" not in sys.modules

from gpukmeans.engines.cpu.kernels.row_loader import find_loader
from gpukmeans.placement import waits
find_loader()
assert has_kernels("cpu/kernels") and not has_kernels("sparse")
waits.DENSE_KERNELS.over_for.add(None)
assert (model.predict(X) == labels).all()
assert len(list(Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nbc"))) == 1
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
