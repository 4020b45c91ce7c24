"""scikit-learn's own tests, run on our names."""

import importlib.util
import inspect
from unittest import mock

import numpy as np
import pytest
import sklearn.cluster
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpukmeans

_WEIGHT_EQUIVALENCE = dict.fromkeys(
    [
        "check_sample_weight_equivalence_on_dense_data",
        "check_sample_weight_equivalence_on_sparse_data",
    ],
    "repeating rows changes the random draws, as in scikit-learn's KMeans",
)
_NAMES = "KMeans", "MiniBatchKMeans", "k_means", "kmeans_plusplus"
_OF_PRIVATE_NAMES = ("._n_init", "._init_", "_relocate_empty", "_inertia_dense", "_dense_wrapper")
_OF_PRIVATE_NAMES += ("_is_same_clustering(", "_mini_batch_step(", "._tol", "setattr(_kmeans")
_OF_LIMITS_WE_LACK = ("32-bit integer indices",)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks(
    [
        gpukmeans.KMeans(n_clusters=2),
        gpukmeans.KMeans(n_clusters=2, engine="compiled"),
        gpukmeans.MiniBatchKMeans(n_clusters=2),
    ],
    expected_failed_checks=lambda _: _WEIGHT_EQUIVALENCE,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def _load_k_means_tests():
    """A private copy of the installed module, which imports our names for scikit-learn's."""
    spec = importlib.util.find_spec("sklearn.cluster.tests.test_k_means")
    module = importlib.util.module_from_spec(spec)
    ours = {name: getattr(gpukmeans, name) for name in _NAMES}
    with mock.patch.multiple(sklearn.cluster, **ours):
        spec.loader.exec_module(module)
    return {
        name: test
        for name, test in vars(module).items()
        if name.startswith("test_")
        and not any(
            word in inspect.getsource(test) for word in _OF_PRIVATE_NAMES + _OF_LIMITS_WE_LACK
        )
    }


globals().update(_load_k_means_tests())


@pytest.fixture(params=[0, 42])
def global_random_seed(request):
    return request.param


@pytest.fixture(params=[np.float32, np.float64])
def global_dtype(request):
    return request.param
