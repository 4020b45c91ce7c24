"""Which device a job gets, and where its results go."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from gpukmeans.inputs.data import Data
from gpukmeans.placement.choose import place
from gpukmeans.placement.job import Job
from tests.support.backends import strict_gpu
from tests.support.small_fit import X, assert_is_right, fit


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
    assert place(Job(data, n_clusters, n_passes, "auto", "array")).device == device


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
