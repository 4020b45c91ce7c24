import copy
from unittest import mock

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_sample_image
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.preprocessing import scale

from gpukmeans import KMeans
from tests.support import reference
from tests.support.reference import mixture


def test_breast_cancer(backend):
    if backend.is_slow:
        pytest.skip("needs 10 starts")
    X = load_breast_cancer().data
    model = backend.kmeans(2, n_init=10, random_state=0).fit(X)
    assert model.inertia_ == pytest.approx(77_943_099.88, abs=0.005)
    assert sorted(np.bincount(model.labels_)) == [131, 438]


def test_many_starts_find_the_best_known_halves_of_the_scaled_breast_cancer_table():
    model = KMeans(2, n_init=50, random_state=0).fit(scale(load_breast_cancer().data))
    assert model.inertia_ == pytest.approx(11_595.46, abs=0.005)


@pytest.mark.parametrize("patch_size", [1, 4])
def test_a_photo_takes_the_compiled_engine_by_itself(patch_size):
    photo = load_sample_image("flower.jpg")[::3, ::3]
    X = extract_patches_2d(photo, (patch_size, patch_size)).reshape(-1, 3 * patch_size**2)
    model = KMeans(40, random_state=0, device="cpu").fit(X)
    assert (model.device_, model.engine_, model.converged_) == ("cpu", "cpu", True)
    assert_array_equal(model.labels_, reference.nearest(X, model.cluster_centers_))


@pytest.mark.parametrize("seed", range(3))
def test_a_seed_means_what_it_does_in_scikit_learn(backend, seed):
    X = mixture(150 if backend.is_slow else 2000, 6, 5)
    params = {"n_clusters": 5, "random_state": seed, "tol": 1e-2}
    ours = backend.kmeans(**params, refine=False).fit(X)
    theirs = sklearn.cluster.KMeans(**params).fit(X)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=1e-10)
    assert ours.n_iter_ == theirs.n_iter_


def test_restarts_keep_the_best():
    X = np.array([[0.0], [1], [10], [11], [20], [21]])
    starts = iter([X[[0, 1, 2]], X[[0, 2, 4]], X[[3, 4, 5]]])
    model = KMeans(3, init=lambda X, k, random_state: next(starts), n_init=3).fit(X)
    assert model.cluster_centers_.tolist() == [[0.5], [10.5], [20.5]]
    assert model.labels_.tolist() == [0, 0, 1, 1, 2, 2]


def test_converged_is_false_at_max_iter():
    X = mixture(500, 2, 1)
    assert not KMeans(8, max_iter=2, random_state=0).fit(X).converged_
    assert KMeans(8, random_state=0).fit(X).converged_


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_clusters", value) for value in (0, 2.5, "3", None, 11)],
        *[("init", value) for value in ("kmeans", None, 3, [[0.0]], [[np.nan, 0]] * 2)],
        *[("n_init", value) for value in (0, "many")],
        *[("tol", value) for value in (-1, np.nan, "small")],
        *[("random_state", value) for value in (-1, "seed", 0.5)],
        *[("device", value) for value in ("gpu", "cuda:x", 0)],
        ("max_iter", -1),
        ("verbose", -1),
        ("copy_x", "yes"),
        ("algorithm", "full"),
        ("engine", "numba"),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    X = mixture(10, 2, 2)
    model = KMeans(**{"n_clusters": 2, name: value})
    with pytest.raises(ValueError, match=name):
        model.fit(X)
    assert_array_equal(X, mixture(10, 2, 2))
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failed_fit_leaves_the_model_as_it_was(failure):
    pandas = pytest.importorskip("pandas")
    model = KMeans(2, random_state=0).fit(pandas.DataFrame(mixture(30, 2, 2), columns=["a", "b"]))
    before = copy.deepcopy(vars(model))
    with (
        mock.patch("gpukmeans.engines.array.small.SmallAssignment.step", side_effect=failure),
        pytest.raises(failure),
    ):
        model.fit(mixture(30, 5, 2))
    np.testing.assert_equal(vars(model), before)
    assert not hasattr(model.fit(mixture(30, 5, 2)), "feature_names_in_")


@pytest.mark.parametrize("seed", [0, 7, np.uint32(2**32 - 1)])
def test_an_integer_seed_gives_numpys_own_stream(seed):
    def init(X, n_clusters, random_state):
        drawn.append(random_state.normal(size=700))
        return X

    drawn = []
    KMeans(2, init=init, n_init=1, random_state=seed).fit(np.eye(2))
    assert_array_equal(drawn[0], np.random.RandomState(seed).normal(size=700))
