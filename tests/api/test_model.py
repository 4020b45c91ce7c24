"""What the estimators share: pickles, and centres that users set."""

import pickle
import pickletools

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from tests.support.reference import mixture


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
