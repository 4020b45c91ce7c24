"""Finding out whether a GPU works, and the cuda engine on it."""

import multiprocessing
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from gpukmeans.inputs.read import read_data
from gpukmeans.placement import gpu
from gpukmeans.placement.job import Job
from tests.support.reference import mixture
from tests.support.small_fit import X, assert_is_right, fit


@pytest.mark.usefixtures("without_cupy", "every_job_is_large")
def test_without_cupy_auto_says_nothing_and_cuda_says_why():
    assert fit().device_ == "cpu"
    with pytest.raises(RuntimeError, match=r"device='cuda' can't be used: .*cupy"):
        fit(device="cuda")


def test_a_card_that_is_not_there_is_named(cupy):
    with pytest.raises(RuntimeError, match="there is no GPU 2; CUDA sees 2"):
        fit(device="cuda:2")


@pytest.mark.usefixtures("every_job_is_large")
def test_cupy_without_a_driver_is_no_surprise(cupy):
    error = RuntimeError("cudaErrorInsufficientDriver")
    cupy.cuda.runtime.getDeviceCount = mock.Mock(side_effect=error)
    cupy.cuda.runtime.driverGetVersion = lambda: 0
    assert fit().device_ == "cpu"


@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.parametrize("reason", ["cudaErrorInsufficientDriver", "libnvrtc.so not found"])
def test_a_gpu_that_is_there_but_unusable_is_reported_once(cupy, monkeypatch, reason):
    compiling = cupy.ndarray, "__mul__"
    owner, name = compiling if "nvrtc" in reason else (cupy.cuda.runtime, "getDeviceCount")
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=RuntimeError(reason)))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        models = fit(), fit(), fit(cupy.asarray(X))
    assert len(caught) == 1
    for model in models:
        assert model.device_ == "cpu"
        assert_is_right(model)
    with pytest.raises(RuntimeError, match=reason):
        fit(device="cuda")


@pytest.mark.usefixtures("every_job_is_large")
def test_a_card_before_turing_gets_the_array_engine(cupy):
    cupy.machine.compute_capability = "70"
    model = fit()
    assert (model.device_, model.engine_) == ("cuda:0", "array")
    with pytest.raises(RuntimeError, match="need sm_75 or later, not sm_70"):
        fit(engine="compiled")


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_missing_triton_is_a_surprise_from_turing_on(cupy, monkeypatch, platform):
    cupy.machine.compute_capability = "75"
    monkeypatch.setitem(sys.modules, "gpukmeans.engines.cuda.engine", None)
    with mock.patch.object(sys, "platform", platform):
        assert gpu.find_engine_problem(Job(read_data(X), 3, 30, "auto"), 0).is_surprising


def test_finding_a_card_takes_one_kernel_and_one_product(cupy):
    assert gpu.find_problem(0) is None
    assert cupy.machine.operations == 2


@pytest.mark.usefixtures("every_job_is_large")
def test_the_self_check_runs_once(interpreted):
    launches = interpreted[1].launches
    model = fit()
    assert (model.device_, model.engine_) == ("cuda:0", "cuda")
    assert_is_right(model)
    assert launches["scan_value_range"] == 2
    fit()
    assert launches["scan_value_range"] == 3


@pytest.mark.usefixtures("every_job_is_large")
def test_the_kernels_of_predict_are_checked_only_once_a_job_needs_them(interpreted):
    rows, launches = mixture(60, 16, 3, np.float32), interpreted[1].launches
    model = KMeans(3, random_state=0).fit(rows)
    assert launches["screen_once"] == 0
    model.predict(rows)
    assert launches["screen_once"] == 2


def _assert_falls_back_with_one_warning(reason, call):
    with pytest.warns(RuntimeWarning, match=f"array engine runs there.*{reason}") as caught:
        results = call(), call()
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=f"engine='compiled' can't run.*{reason}"):
        fit(engine="compiled")
    return results


@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.parametrize("fault", ["compile", "load", "agree"])
def test_a_failed_self_check_leaves_the_array_engine_on_the_gpu(interpreted, monkeypatch, fault):
    target, value, reason = {
        "compile": ("launcher.compile_variant", mock.Mock(side_effect=OSError("ptxas")), "ptxas"),
        "load": ("RawModule", mock.Mock(side_effect=RuntimeError("NO_BINARY")), "NO_BINARY"),
        "agree": ("kernels.update.round_to_grid", lambda value, _: value * 2, "means differ"),
    }[fault]
    if fault == "load":
        monkeypatch.setattr(interpreted[0], target, value)
    else:
        monkeypatch.setattr(f"gpukmeans.engines.cuda.{target}", value)
    for model in _assert_falls_back_with_one_warning(reason, fit):
        assert (model.device_, model.engine_) == ("cuda:0", "array")
        assert_is_right(model)


@pytest.mark.usefixtures("every_job_is_large")
def test_a_kernel_that_fails_later_leaves_the_array_engine_too(interpreted, monkeypatch):
    model = fit()
    model.predict(X)
    monkeypatch.setattr(interpreted[0], "RawModule", mock.Mock(side_effect=RuntimeError("late")))
    distances, _ = _assert_falls_back_with_one_warning("late", lambda: model.transform(X))
    assert_array_equal(distances.argmin(axis=1), model.labels_)


def _fit_in_child(pipe):
    with pytest.warns(RuntimeWarning, match="before this process was forked"):
        pipe.send(fit(engine="array"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.usefixtures("cupy", "every_job_is_large")
def test_a_child_forked_after_cuda_has_started_uses_the_cpu():
    assert fit(engine="array").device_ == "cuda:0"
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_fit_in_child, args=(theirs,))
    child.start()
    assert ours.poll(60)
    model = ours.recv()
    child.join()
    assert (child.exitcode, model.device_) == (0, "cpu")
    assert_is_right(model)
    assert fit(engine="array").device_ == "cuda:0"
