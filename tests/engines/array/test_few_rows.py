"""A few rows among many centres: exact labels, with nothing kept and nothing compiled."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from gpukmeans.core.directions import directions_of
from gpukmeans.engines.array import few_rows
from tests.support.awkward import make_problem
from tests.support.reference import mixture, nearest

METRICS = ["euclidean", "cosine"]


def _expected(X, centers, metric):
    if metric == "cosine":
        X, centers = directions_of(X.astype(float)), directions_of(centers.astype(float))
    return nearest(X, centers)


def _near_ties(centers, n_rows, metric):
    """Between centres and their nearest neighbours, off the border by about float32's rounding."""
    points = directions_of(centers) if metric == "cosine" else centers.astype(float)
    neighbours = [np.square(points - point).sum(axis=1).argsort()[1] for point in points[:n_rows]]
    shares = 0.5 + 1e-8 * np.random.default_rng(0).normal(size=(n_rows, 1))
    return shares * points[:n_rows] + (1 - shares) * points[neighbours]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [16, 200])
@pytest.mark.parametrize("n_rows", [1, 7, 90], ids=["one", "bound-by-memory", "many"])
def test_near_ties_are_decided_without_an_engine(metric, dtype, n_features, n_rows):
    centers = mixture(1500, n_features, 30, dtype)
    model = KMeans.from_centers(centers, metric=metric)
    ties = _near_ties(centers, n_rows, metric)
    with mock.patch("gpukmeans.api.model.run_by_rows", side_effect=AssertionError):
        for X in ties, ties.astype(np.float32), centers[-n_rows:].astype(np.float16):
            expected = _expected(X, centers, metric).astype(np.int32)
            assert_array_equal(model.predict(X), expected, strict=True)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("seed", range(42))
def test_labels_are_exact_on_awkward_data(metric, seed):
    X, centers, _ = make_problem(seed)
    X, centers = X[X.any(axis=1)], centers[centers.any(axis=1)]
    model = KMeans.from_centers(centers, metric=metric, engine="array")
    for rows in X[:1], X[1:9], X[9:40], X[-5:]:
        assert_array_equal(model.predict(rows), _expected(rows, centers, metric))


@pytest.mark.parametrize("metric", METRICS)
def test_float64_decides_among_centres_far_from_the_origin(metric):
    points = mixture(2020, 8, 5, np.float32)
    points[::2] += 1e4
    X, centers = points[:20], points[20:]
    found = few_rows.nearest(X, centers, is_cosine=metric == "cosine")
    assert_array_equal(found, _expected(X, centers, metric))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("n_copies", [3, 100, 9000])
def test_the_first_of_equal_centres_wins(metric, n_copies):
    centers = mixture(10000, 50, 5, np.float32)
    centers[-n_copies:] = centers[50]
    model = KMeans.from_centers(centers, metric=metric, engine="array")
    assert model.predict(centers[[-1, 7, 50]]).tolist() == [50, 7, 50]


@pytest.mark.parametrize("metric", METRICS)
def test_edited_centres_count_at_once_and_predict_leaves_no_trace(metric):
    centers = mixture(1001, 40, 5, np.float32)
    X, model = centers[-1:], KMeans.from_centers(centers[:-1], metric=metric)
    stored = pickle.dumps(model)
    assert model.predict(X) != 123
    assert pickle.dumps(model) == stored
    model.cluster_centers_[123] = X
    assert model.predict(X) == 123
    model.cluster_centers_ = model.cluster_centers_[::-1]
    assert model.predict(X) == 999 - 123


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("n_rows", [1, 5, 50])
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "limit")]
)
def test_bad_values_are_refused(metric, n_rows, value, word):
    centers = mixture(1000, 40, 5)
    model = KMeans.from_centers(centers, metric=metric, engine="array")
    X = centers[:n_rows].copy()
    X[:, 3] = value
    with pytest.raises(ValueError, match=f"Input X .*{word}"):
        model.predict(X)
    model.cluster_centers_[900, 3] = value
    with pytest.raises(ValueError, match=f"cluster_centers_ .*(row 900.*{word}|{word}.*row 900)"):
        model.predict(centers[:n_rows])


def test_under_cosine_a_zero_row_gets_the_first_label_and_a_zero_centre_is_refused():
    centers = mixture(100, 4, 5)
    model = KMeans.from_centers(centers, metric="cosine")
    assert model.predict([centers[9], np.zeros(4)]).tolist() == [9, 0]
    model.cluster_centers_[60] = 0
    with pytest.raises(ValueError, match="Row 60 of cluster_centers_ has no direction"):
        model.predict(centers[:1])


def test_threads_share_a_model():
    points = mixture(2300, 64, 5, np.float32)
    X, centers = points[:300], points[300:]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(KMeans.from_centers(centers).predict, np.split(X, 60))
    assert_array_equal(np.concatenate(list(found)), nearest(X, centers))
