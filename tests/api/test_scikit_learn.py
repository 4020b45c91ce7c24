"""scikit-learn's own tests, run on our names. Any that isn't listed here must pass."""

import importlib.util
import inspect
import re
from unittest import mock

import numpy as np
import pytest
import sklearn.cluster
from sklearn.utils.estimator_checks import estimator_checks_generator
from sklearn.utils.fixes import parse_version

import gpukmeans

_OURS = {
    name: getattr(gpukmeans, name)
    for name in ("KMeans", "MiniBatchKMeans", "k_means", "kmeans_plusplus")
}

_OTHER_DRAWS = "it shuffles and repeats rows, which changes the draws; scikit-learn's fail it too"
FAILING_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": _OTHER_DRAWS,
    "check_sample_weight_equivalence_on_sparse_data": _OTHER_DRAWS,
}
"""scikit-learn itself skips `check_array_api_input` unless SCIPY_ARRAY_API is set."""

LEFT_OUT = {
    "test_relocate_empty_clusters": "_relocate_empty_clusters_dense",
    "test_minibatch_update_consistency": "_mini_batch_step",
    "test_minibatch_reassign": "_mini_batch_step",
    "test_euclidean_distance": "_euclidean_dense_dense_wrapper",
    "test_inertia": "_inertia_dense",
    "test_is_same_clustering": "_is_same_clustering",
    "test_kmeans_plusplus_sample_candidates": "_kmeans_plusplus_sample_candidates",
    "test_kmeans_plusplus_sample_candidates_rounding": "_kmeans_plusplus_sample_candidates",
}
"""Each tests the given private function of scikit-learn's, and would run none of our code."""

FAILING = {
    "test_kmeans_init_auto_with_initial_centroids": (AttributeError, "reads the private _n_init"),
    "test_n_init_auto": (AttributeError, "reads the private _n_init"),
    "test_minibatch_kmeans_init_size": (AttributeError, "reads the private _init_size"),
    "test_kmeans_tol_scaled_by_mean_feature_variance": (AttributeError, "reads the private _tol"),
    "test_sample_weight_init": (AttributeError, "calls the private _init_centroids"),
    "test_sample_weight_zero": (AttributeError, "calls the private _init_centroids"),
    "test_kmeans_blas_limited_in_openmp_loop": (AssertionError, "spies on scikit-learn's kernel"),
    "test_kmeans_plusplus_sparse_int64_indices": (pytest.fail.Exception, "we take 64-bit indices"),
}
"""These are run, and must fail in this way."""

_IS_NEWER_THAN_THE_LISTS = parse_version(sklearn.__version__).release[:2] > (1, 10)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def _checks(label, estimator):
    for checked, check in estimator_checks_generator(estimator):
        name = check.func.__name__
        reason = FAILING_CHECKS.get(name, "")
        mark = pytest.mark.xfail(bool(reason), reason=reason, raises=AssertionError, strict=True)
        yield pytest.param(checked, check, id=f"{label}-{name}", marks=mark)


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        *_checks("KMeans", gpukmeans.KMeans(n_clusters=2)),
        *_checks("compiled", gpukmeans.KMeans(n_clusters=2, engine="compiled")),
        *_checks("MiniBatchKMeans", gpukmeans.MiniBatchKMeans(n_clusters=2)),
        *_checks("BalancedKMeans", gpukmeans.BalancedKMeans(n_clusters=2)),
    ],
)
def test_estimator_checks(estimator, check):
    check(estimator)


def _load_their_tests():
    """From a private copy of the installed module, which imports our names for scikit-learn's."""
    spec = importlib.util.find_spec("sklearn.cluster.tests.test_k_means")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.multiple(sklearn.cluster, **_OURS):
        spec.loader.exec_module(module)
    return module


def _marked(test):
    if test.__name__ in FAILING:
        error, reason = FAILING[test.__name__]
        return pytest.mark.xfail(raises=error, reason=reason, strict=True)(test)
    names = inspect.unwrap(test).__code__.co_names
    is_unsure = _IS_NEWER_THAN_THE_LISTS and any(re.match("_[a-z]", name) for name in names)
    return pytest.mark.xfail(is_unsure, reason="uses private names, and may be new")(test)


_THEIRS = _load_their_tests()
globals().update(
    (name, _marked(test))
    for name, test in vars(_THEIRS).items()
    if name.startswith("test_") and name not in LEFT_OUT
)


def test_each_of_theirs_is_run_on_our_names_or_listed():
    assert {name: getattr(_THEIRS, name) for name in _OURS} == _OURS
    names = set(re.findall(r"^\s*def (test_\w+)", inspect.getsource(_THEIRS), re.MULTILINE))
    adopted = {name for name in names if name in globals()}
    assert len(adopted) > 40
    assert names - adopted == names & LEFT_OUT.keys()


@pytest.mark.parametrize(("name", "function"), LEFT_OUT.items())
def test_what_is_left_out_would_run_none_of_our_code(name, function):
    if not hasattr(_THEIRS, name):
        pytest.skip("this scikit-learn has no such test")
    used = set(getattr(_THEIRS, name).__code__.co_names)
    assert function in used
    assert not used & _OURS.keys()


@pytest.fixture(params=[0, 42])
def global_random_seed(request):
    return request.param


@pytest.fixture(params=[np.float32, np.float64])
def global_dtype(request):
    return request.param
