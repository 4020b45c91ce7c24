"""Which device and engine a job gets, and what happens when a GPU lets it down."""

import multiprocessing
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from gpukmeans.core import transfer
from gpukmeans.inputs import gpu_arrays
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.read import read_data
from gpukmeans.placement import gpu
from gpukmeans.placement.choose import place
from gpukmeans.placement.job import Job
from gpukmeans.placement.local import run
from tests.support.backends import strict_gpu
from tests.support.reference import mixture

X = mixture(120, 3, 3, np.float32)


def fit(rows=X, **params):
    return KMeans(3, init=X[:3], **params).fit(rows)


def assert_is_right(model):
    expected = fit(device="cpu", engine="array")
    assert model.cluster_centers_.tolist() == expected.cluster_centers_.tolist()
    assert model.labels_.tolist() == expected.labels_.tolist()


@pytest.mark.parametrize(
    ("shape", "n_clusters", "n_passes", "device"),
    [
        ((1_000_000, 128), 256, 30, "cuda:0"),
        ((10_000_000, 3), 64, 30, "cuda:0"),
        ((10_000, 16), 8, 30, "cpu"),
        ((100_000_000, 128), 8, 1, "cpu"),  # much work, but less than the copy
    ],
)
def test_auto_uploads_only_jobs_that_repay_it(cupy, shape, n_clusters, n_passes, device):
    data = Data(np.broadcast_to(np.float32(0), shape), None, None)
    assert place(Job(data, n_clusters, n_passes, "auto", "array", True)).device == device


def test_a_small_job_loads_no_compiler_and_no_gpu_library():
    program = (
        "import sys, gpukmeans; gpukmeans.KMeans(2).fit([[0], [1], [5]]).predict([[2]]);"
        "print({'cupy', 'triton', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_gpu_data_stays_on_its_card(cupy):
    with cupy.cuda.Device(1):
        rows, weights = cupy.asarray(X).astype(np.int64), cupy.ones(len(X)) * 2
    model = KMeans(3, random_state=0).fit(rows, sample_weight=weights)
    assert (model.device_, model.engine_) == ("cuda:1", "array")
    results = model.labels_, model.cluster_centers_, model.predict(rows), model.transform(rows)
    assert [result.device.id for result in results] == [1] * 4
    assert cupy.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize(("device", "used"), [("cuda:1", "cuda:1"), ("cpu", "cpu")])
def test_results_come_back_to_where_the_data_was(cupy, device, used):
    model = fit(cupy.asarray(X), device=device)
    assert (model.device_, model.labels_.device.id) == (used, 0)
    assert_is_right(model)
    assert isinstance(fit(np.asfortranarray(X), device=device).labels_, np.ndarray)


def test_cuda_means_the_current_card(cupy):
    with cupy.cuda.Device(1):
        assert fit(device="cuda").device_ == "cuda:1"


class Tensor:
    """Another library's GPU array, which like PyTorch's isn't exported while it has gradients."""

    def __init__(self, array, requires_grad):
        self._array, self.requires_grad = array, requires_grad

    def detach(self):
        return Tensor(self._array, False)

    def __dlpack_device__(self):
        return 2, self._array.device.id

    def __dlpack__(self, stream):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient")
        return self._array


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dlpack_arrays_are_used_in_place(cupy, requires_grad):
    rows = cupy.asarray(X)
    assert read_data(Tensor(rows, requires_grad)).rows is rows
    model = fit(Tensor(rows, requires_grad))
    assert isinstance(model.labels_, cupy.ndarray)
    assert_is_right(model)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_clusters_as_its_values_do(cupy, device):
    rows = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    expected = fit(rows.astype(np.float32), device="cpu")
    assert_array_equal(fit(rows, device=device).cluster_centers_, expected.cluster_centers_)


def test_bfloat16_beside_an_old_numpy(interpreted, monkeypatch):
    cupy, rows = interpreted[0], X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    for module in gpu_arrays, transfer:
        monkeypatch.setattr(module, "NUMPY_ALLOWS_BFLOAT16", False)
    monkeypatch.setattr(cupy.machine, "adopt", adopt := mock.Mock(wraps=cupy.machine.adopt))
    assert fit(rows, device="cuda", engine="compiled", max_iter=1).engine_ == "cuda"
    assert rows.dtype not in {call.args[0].dtype for call in adopt.mock_calls}
    cupy.from_dlpack = mock.Mock(side_effect=NotImplementedError("No bfloat16: install ml_dtypes"))
    with pytest.raises(NotImplementedError, match=r"needs NumPy 2\.1\.2"):
        fit(Tensor(cupy.asarray(X), False))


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
        assert gpu.find_engine_problem(
            Job(read_data(X), 3, 30, "auto", "auto", True), 0
        ).is_surprising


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
    fit(max_iter=1)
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
        "agree": ("update.round_to_grid", lambda value, _: value * 2, "means differ"),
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
    model = fit(max_iter=1)
    model.predict(X)
    monkeypatch.setattr(interpreted[0], "RawModule", mock.Mock(side_effect=RuntimeError("late")))
    distances, _ = _assert_falls_back_with_one_warning("late", lambda: model.transform(X))
    assert_array_equal(distances.argmin(axis=1), model.labels_)


@pytest.mark.usefixtures("every_job_is_large")
def test_out_of_memory_moves_auto_to_the_cpu_and_stops_cuda(cupy):
    cupy.machine.capacity = 3 * X.nbytes
    with pytest.warns(RuntimeWarning, match="cuda:0 ran out of memory") as caught:
        model = fit(engine="array")
    assert (len(caught), model.device_, cupy.machine.used_bytes) == (1, "cpu", 0)
    assert_is_right(model)
    with pytest.raises(MemoryError):
        fit(device="cuda", engine="array")


@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng])
def test_a_second_attempt_draws_the_same_numbers(cupy, make):
    random_state = make(0)

    def work(engine, placement):
        drawn = random_state.random(3)
        return drawn if placement.gpu is None else engine.xp.zeros(cupy.machine.capacity)

    cupy.machine.capacity = 10**5
    with pytest.warns(RuntimeWarning, match="out of memory"):
        drawn = run(Job(read_data(X), 3, 30, "auto", "array", True, random_state), work)
    assert_array_equal(drawn, make(0).random(3))


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_model_fitted_on_a_gpu_works_where_cupy_is_absent(request, device):
    with strict_gpu(n_cards=2) as cupy:
        model = fit(cupy.asarray(X), device=device)
        stored, expected = pickle.dumps(model), (model.predict(X), model.transform(X))
    request.getfixturevalue("without_cupy")
    moved = pickle.loads(stored)
    assert_array_equal(moved.predict(X), expected[0])
    assert_array_equal(moved.transform(X), expected[1])
    assert moved.score(X) == pytest.approx(-model.inertia_, rel=1e-14)  # in another order
    with pytest.raises(RuntimeError, match="can't be used"):
        moved.fit(X)


@pytest.mark.usefixtures("without_cupy")
def test_asking_a_cpu_model_for_a_missing_gpu_still_raises():
    with pytest.raises(RuntimeError, match="can't be used"):
        fit().set_params(device="cuda").predict(X)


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
