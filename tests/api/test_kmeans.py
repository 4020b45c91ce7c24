import copy
import pickle
import pickletools
from unittest import mock

import joblib
import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_sample_image
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.preprocessing import scale

from gpukmeans import KMeans, k_means, kmeans_plusplus
from tests.support import reference
from tests.support.reference import mixture


def test_breast_cancer(backend):
    if backend.is_slow:
        pytest.skip("needs 60 starts")
    X = load_breast_cancer().data
    model = backend.kmeans(2, n_init=10, random_state=0).fit(X)
    assert model.inertia_ == pytest.approx(77_943_099.88, abs=0.005)
    assert sorted(np.bincount(model.labels_)) == [131, 438]
    model = backend.kmeans(2, n_init=50, random_state=0).fit(scale(X))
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


def test_the_functions_agree_with_the_estimator():
    X, weights = mixture(300, 4, 5), np.arange(300) % 3
    seeds, indices = kmeans_plusplus(X, 5, sample_weight=weights, random_state=1)
    assert_array_equal(seeds, X[indices])
    assert weights[indices].all()
    model = KMeans(5, init=seeds).fit(X, sample_weight=weights)
    found = k_means(X, 5, sample_weight=weights, random_state=1, refine=False, return_n_iter=True)
    assert_array_equal(found[0], model.cluster_centers_)
    assert found[2:] == (model.inertia_, model.n_iter_)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_clusters", value) for value in (0, 2.5, "3", None, 11)],
        *[("init", value) for value in ("kmeans", None, 3, [[0.0]], [[np.nan, 0]] * 2)],
        *[("n_init", value) for value in (0, "many")],
        *[("tol", value) for value in (-1, np.nan, "small")],
        *[("random_state", value) for value in (-1, "seed", 0.5)],
        *[("device", value) for value in ("gpu", "cuda:x", 0)],
        ("max_iter", 0),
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


def test_a_pickle_names_only_the_public_class_and_numpy(backend, tmp_path):
    X = mixture(60, 3, 3)
    model = backend.kmeans(3, init=backend.put(X[:3]), max_iter=2).fit(backend.put(X))
    stored = pickle.dumps(model, protocol=3)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in names if not name.startswith("numpy")} == {"gpukmeans KMeans"}
    joblib.dump(model, tmp_path / "model")
    for loaded in pickle.loads(stored), joblib.load(tmp_path / "model"):
        assert type(loaded.cluster_centers_) is type(loaded.labels_) is np.ndarray
        assert_array_equal(loaded.predict(X), loaded.labels_)


@pytest.mark.parametrize("hold", [np.array, list])
def test_centres_that_are_set_by_hand_are_converted_or_refused(backend, hold):
    for model in backend.kmeans(2, init=np.eye(2)).fit(np.eye(2)), backend.kmeans():
        model.cluster_centers_ = hold([[9, 12], [0, 0]])
        assert model.predict([[1, 1], [8, 8]]).tolist() == [1, 0]
        assert model.transform([[3, 4]]).tolist() == [[10, 5]]
        model.cluster_centers_ = hold(np.eye(3))
        with pytest.raises(ValueError, match=r"shape \(3, 3\), but X has 2"):
            model.predict([[1, 1]])


@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-1e200, "limit"), (0, "direction")]
)
def test_centres_that_are_edited_are_checked(backend, value, word):
    X = backend.put(np.eye(2))
    metric = "cosine" if value == 0 else "euclidean"
    model = backend.kmeans(2, init=np.eye(2), metric=metric).fit(X)
    model.cluster_centers_[1, 1] = value
    for call in model.predict, model.transform, model.score:
        with pytest.raises(ValueError, match=f"cluster_centers_ .*{word}"):
            call(X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_saved_centres_give_the_model_back(backend, metric):
    X = mixture(60, 3, 3, np.float32)
    fitted = backend.kmeans(3, init=X[:3], max_iter=2, metric=metric).fit(X)
    centers = backend.put(fitted.cluster_centers_.copy())
    built = KMeans.from_centers(centers, metric=metric, **backend.params)
    centers[:] = 0
    for model in built, pickle.loads(pickle.dumps(built)):
        assert (model.n_clusters, model.n_features_in_) == (3, 3)
        assert_array_equal(model.predict(X), fitted.labels_)
        assert_array_equal(model.transform(X), fitted.transform(X), strict=True)
        assert model.score(X) == -fitted.inertia_


def test_saved_centres_keep_a_tables_names():
    table = pytest.importorskip("pandas").DataFrame({"x": [0, 9], "y": [1, 1]})
    model = KMeans.from_centers(table)
    assert model.predict(table).tolist() == [0, 1]
    with pytest.raises(ValueError, match="same order"):
        model.predict(table[["y", "x"]])


@pytest.mark.parametrize(
    ("centers", "params", "message"),
    [
        ([1, 2], {}, "2D array"),
        ([[1, np.nan]], {}, "centers contains NaN"),
        ([[1], [2]], {"n_clusters": 3}, "2, the number of centres"),
        ([[1], [0]], {"metric": "cosine"}, "Row 1 of centers has no direction"),
        ([[1], [2]], {"metric": "cos"}, "'metric' parameter"),
    ],
)
def test_bad_saved_centres_are_refused_at_once(centers, params, message):
    with pytest.raises(ValueError, match=message):
        KMeans.from_centers(centers, **params)


@pytest.mark.parametrize("seed", [0, 7, np.uint32(2**32 - 1)])
def test_an_integer_seed_gives_numpys_own_stream(seed):
    def init(X, n_clusters, random_state):
        drawn.append(random_state.normal(size=700))
        return X

    drawn = []
    KMeans(2, init=init, n_init=1, random_state=seed).fit(np.eye(2))
    assert_array_equal(drawn[0], np.random.RandomState(seed).normal(size=700))
