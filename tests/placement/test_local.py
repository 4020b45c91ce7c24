"""Shortages that may pass, results that can't be kept, and errors that break CUDA for good."""

import pickle
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans
from gpukmeans.inputs.read import read_data
from gpukmeans.placement import choose, gpu, local
from gpukmeans.placement.job import Job
from gpukmeans.placement.local import run
from gpukmeans.placement.partition import Partition
from tests.support import strict_cupy
from tests.support.small_fit import X, assert_is_right, fit

ILLEGAL_ADDRESS = "cudaErrorIllegalAddress: an illegal memory access was encountered"

pytestmark = pytest.mark.usefixtures("every_job_is_large")


def test_out_of_memory_moves_auto_to_the_cpu_and_stops_cuda(cupy):
    cupy.machine.capacity = 3 * X.nbytes
    with pytest.warns(RuntimeWarning, match="cuda:0 ran out of memory") as caught:
        model = fit(engine="array")
    assert (len(caught), model.device_, cupy.machine.used_bytes) == (1, "cpu", 0)
    assert_is_right(model)
    with pytest.raises(MemoryError):
        fit(device="cuda", engine="array")


@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng])
def test_a_second_attempt_draws_the_same_numbers(cupy, make):
    random_state = make(0)

    def work(engine, placement):
        drawn = random_state.random(3)
        return drawn if placement.gpu is None else engine.xp.zeros(cupy.machine.capacity)

    cupy.machine.capacity = 10**5
    with pytest.warns(RuntimeWarning, match="out of memory"):
        drawn = run(Job(read_data(X), 3, 30, "auto", "array", random_state=random_state), work)
    assert_array_equal(drawn, make(0).random(3))


def assert_shortage_passes(owner, name, message, engine):
    with mock.patch.object(owner, name, side_effect=RuntimeError(message)):
        with pytest.warns(RuntimeWarning, match=f"on the CPU.*{message}") as caught:
            model = fit(engine=engine)
        assert (len(caught), model.device_) == (1, "cpu")
        with pytest.raises(MemoryError, match=message):
            fit(device="cuda", engine=engine)
    later = fit(engine=engine)
    assert later.device_ == "cuda:0"
    assert_array_equal(later.labels_, model.labels_)
    return later


@pytest.mark.parametrize("is_first_use", [True, False])
@pytest.mark.parametrize(
    "status",
    ["CUBLAS_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED", "CUSPARSE_STATUS_ALLOC_FAILED"],
)
def test_a_library_that_lacks_memory(cupy, status, is_first_use):
    if not is_first_use:
        fit(engine="array")
    assert_shortage_passes(cupy.ndarray, "__matmul__", status, "array")


def test_a_lack_of_pinned_memory(cupy, monkeypatch):
    monkeypatch.setattr(choose, "partition_for_gpu", lambda *_: Partition(0, 64))
    assert_shortage_passes(cupy.cuda, "alloc_pinned_memory", "cudaErrorMemoryAllocation", "array")


def test_no_room_for_a_module_is_no_fault_of_the_kernels(interpreted):
    later = assert_shortage_passes(interpreted[0], "RawModule", "CUDA_ERROR_OUT_OF_MEMORY", "auto")
    assert later.engine_ == "cuda"


def test_other_errors_are_the_callers(cupy):
    init = mock.Mock(side_effect=RuntimeError("no centres"))
    with pytest.raises(RuntimeError, match="no centres"):
        KMeans(3, init=init, engine="array").fit(X)
    assert (init.call_count, fit(engine="array").device_) == (1, "cuda:0")


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda:1"])
@pytest.mark.parametrize("method", ["transform", "predict", "fit", "partial_fit"])
def test_a_result_that_cannot_come_back_is_not_worked_out_elsewhere(cupy, device, method):
    kind = MiniBatchKMeans if method == "partial_fit" else KMeans
    model, rows = kind(3, init=X[:3], device=device, engine="array"), cupy.asarray(X)
    if "fit" not in method:
        model.fit(X)
    assert [gpu.find_problem(card) for card in (0, 1)] == [None, None]
    cupy.machine.capacity = cupy.machine.used_bytes + 3 * len(X)
    with (
        mock.patch.object(local, "open_engine", wraps=local.open_engine) as opening,
        pytest.raises(MemoryError, match="on cuda:0, where X is"),
    ):
        getattr(model, method)(rows)
    assert {call.args[1].device for call in opening.mock_calls} <= {"cuda:0"}


def test_gpu_data_on_the_cpu_needs_room_on_the_host_too(cupy, monkeypatch):
    model = fit(device="cpu")
    model.cluster_centers_ = np.broadcast_to(X[0], (2**19, 3))
    monkeypatch.setattr("gpukmeans.placement.memory.free_on_host", lambda: 2**27)
    with pytest.raises(MemoryError, match="GB of memory are free"):
        model.transform(cupy.asarray(X))


def break_cuda_at(monkeypatch, owner, name, message):
    """From that call on, the card repeats the error to whoever asks it anything."""

    def fail(*_, **__):
        error = RuntimeError(ILLEGAL_ADDRESS)
        for owner, name in (strict_cupy.Device, "synchronize"), (strict_cupy, "_unwrap"):
            monkeypatch.setattr(owner, name, mock.Mock(side_effect=error))
        raise RuntimeError(message)

    monkeypatch.setattr(owner, name, fail)


def assert_moves_to_the_cpu_for_good(**params):
    with pytest.warns(RuntimeWarning, match=r"on the CPU.*broken CUDA") as caught:
        models = fit(**params), fit(**params)
    assert (len(caught), [model.device_ for model in models]) == (1, ["cpu", "cpu"])
    assert_array_equal(models[0].labels_, fit(device="cpu").labels_)
    with pytest.raises(RuntimeError, match=r"can't be used.*broken CUDA"):
        fit(device="cuda", **params)


@pytest.mark.parametrize("is_first_use", [True, False])
def test_an_illegal_address_that_cublas_reports(cupy, monkeypatch, is_first_use):
    if not is_first_use:
        fit(engine="array")
    break_cuda_at(monkeypatch, cupy.ndarray, "__matmul__", "CUBLAS_STATUS_EXECUTION_FAILED")
    assert_moves_to_the_cpu_for_good(engine="array")
    with pytest.raises(RuntimeError, match="broken CUDA"):
        fit(device="cuda:1")


def test_an_illegal_address_in_the_self_check(interpreted, monkeypatch):
    break_cuda_at(monkeypatch, interpreted[0], "RawModule", "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert_moves_to_the_cpu_for_good()


def test_an_illegal_address_from_before_the_job(cupy, monkeypatch):
    break_cuda_at(monkeypatch, cupy, "get_default_memory_pool", ILLEGAL_ADDRESS)
    assert_moves_to_the_cpu_for_good(engine="array")


def test_what_was_on_a_gpu_is_lost_with_cuda(cupy, monkeypatch):
    rows, weights = cupy.asarray(X), cupy.ones(len(X))
    model = fit(rows, engine="array")
    break_cuda_at(monkeypatch, cupy.ndarray, "__matmul__", ILLEGAL_ADDRESS)
    for call in (
        lambda: fit(rows, engine="array"),
        lambda: fit(rows, device="cpu"),
        lambda: KMeans(3, device="cpu").fit(X, sample_weight=weights),
        lambda: model.set_params(device="cpu").predict(X),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(RuntimeError, match=r"can't be read any more.*IllegalAddress"):
            call()
