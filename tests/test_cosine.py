from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from gpukmeans import KMeans, MiniBatchKMeans, elbow
from gpukmeans.placement import choose
from gpukmeans.placement.partition import Partition
from tests.support.reference import mixture


def _unit(rows):
    rows = rows.astype(np.longdouble)
    return rows / np.sqrt((rows**2).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.uint8])
@pytest.mark.parametrize(("n_features", "n_clusters"), [(3, 5), (50, 20)])
def test_the_promises_hold_in_cosines(backend, dtype, n_features, n_clusters):
    X = mixture(100 if backend.is_slow else 3000, n_features, 6, dtype)
    X.flags.writeable = False
    weights = np.random.default_rng(0).random(len(X))
    params = {"init": X[:n_clusters], "max_iter": 2 if backend.is_slow else 9, "metric": "cosine"}
    model = backend.kmeans(n_clusters, **params).fit(X, sample_weight=weights)
    centers = model.cluster_centers_
    assert centers.dtype == (np.float64 if dtype is np.float64 else np.float32)
    assert_allclose(np.linalg.norm(centers, axis=1), 1, rtol=4 * np.finfo(centers.dtype).eps)

    gaps = (1 - _unit(X) @ _unit(centers).T).astype(float)
    assert_array_equal(model.labels_, gaps.argmin(axis=1))
    assert_array_equal(model.predict(X), model.labels_)
    assert model.inertia_ == pytest.approx(weights @ gaps.min(axis=1), rel=1e-9)
    assert model.inertia_ == -model.score(X, sample_weight=weights)
    assert_allclose(model.transform(X), gaps, rtol=1e-6, atol=1e-15)
    assert not model.transform(centers).diagonal().any()

    plain = KMeans(n_clusters, **params, device="cpu", engine="array").fit(X, None, weights)
    assert centers.tobytes() == plain.cluster_centers_.tobytes()


def test_a_centre_is_the_direction_of_its_rows_weighted_unit_vectors(backend):
    X = np.array([[100.0, 0], [0, 0.01], [-3, -4]])
    model = backend.kmeans(2, init=[[5, 5], [-1, -1]], metric="cosine")
    model.fit(X, sample_weight=[3, 4, 1])
    assert_allclose(model.cluster_centers_, [[0.6, 0.8], [-0.6, -0.8]], rtol=1e-15)
    assert model.inertia_ == pytest.approx(3 * 0.4 + 4 * 0.2)


def test_labels_follow_direction_where_float32_centres_differ_in_length(backend):
    model = backend.kmeans(2, metric="cosine", init=np.eye(2)).fit(np.eye(2, dtype=np.float32))
    model.cluster_centers_ = np.array([[1 + 2**-23, 0], [0, 1]], np.float32)
    assert model.predict([[1 + 1e-12, 1], [1, 1 + 1e-12], [7, 7]]).tolist() == [0, 1, 0]


def test_the_lengths_of_the_rows_change_nothing(backend):
    X = mixture(90, 10, 3, np.float32)
    stretched = np.ldexp(X, np.random.default_rng(0).integers(-90, 90, (len(X), 1)))
    plain, other = (
        backend.kmeans(3, metric="cosine", random_state=0).fit(rows) for rows in (X, stretched)
    )
    assert_array_equal(plain.cluster_centers_, other.cluster_centers_)


def test_a_zero_row_or_centre_is_named(backend):
    X = mixture(30, 4, 2)
    model = backend.kmeans(2, metric="cosine", max_iter=1, init=X[:2]).fit(X)
    X[17] = 0
    for call in model.fit, model.score:
        with pytest.raises(ValueError, match="Row 17 of X has no direction"):
            call(X)
    with pytest.raises(ValueError, match="Row 1 of init has no direction"):
        model.set_params(init=X[16:18]).fit(X[:10])


def _assert_an_empty_row_is_ignored(hold, **params):
    X, weights = np.random.default_rng(0).random((100, 5)), np.arange(100) != 7
    X[7] = 0
    params |= {"init": X[:6], "max_iter": 2, "metric": "cosine"}
    model = KMeans(6, **params).fit(hold(X), sample_weight=weights)
    without = KMeans(6, **params).fit(hold(X[weights]))
    assert_array_equal(model.cluster_centers_, without.cluster_centers_)
    assert model.inertia_ == pytest.approx(without.inertia_, rel=1e-12)
    assert model.inertia_ == -model.score(hold(X), sample_weight=weights)
    for labels in model.labels_, model.predict(hold(X)):
        assert_array_equal(labels, np.insert(np.asarray(without.labels_), 7, 0))
    assert np.asarray(model.transform(hold(X)))[7].tolist() == [1] * 6


def test_an_empty_row_is_equally_unlike_every_centre(backend):
    _assert_an_empty_row_is_ignored(np.asarray, **backend.params)


def test_an_empty_row_among_sparse_rows_or_shards(monkeypatch):
    _assert_an_empty_row_is_ignored(scipy.sparse.csr_array)
    _assert_an_empty_row_is_ignored(lambda X: pytest.importorskip("dask.array").from_array(X, 40))
    monkeypatch.setattr(
        choose, "partition_for_file", part := mock.Mock(return_value=Partition(0, 40))
    )
    _assert_an_empty_row_is_ignored(np.asarray)
    assert part.called


def test_batches_and_sweeps_take_empty_rows_of_no_weight():
    X, weights = mixture(200, 4, 3), np.arange(200) % 2
    X[::2] = 0
    model = MiniBatchKMeans(3, metric="cosine", random_state=0).fit(X, sample_weight=weights)
    swept = elbow(X, sample_weight=weights, metric="cosine").model(3)
    for fitted in model.partial_fit(X, sample_weight=weights), swept:
        assert_allclose(np.linalg.norm(fitted.cluster_centers_, axis=1), 1)
        assert not fitted.labels_[::2].any()
    with pytest.raises(ValueError, match="Row 0 of X has no direction"):
        model.partial_fit(X)


def test_rows_that_cancel_leave_a_unit_centre(backend):
    model = backend.kmeans(1, metric="cosine", init=[[0, 2]]).fit([[1.0, 0], [-1, 0]])
    assert (model.cluster_centers_.tolist(), model.inertia_) == ([[0, 1]], pytest.approx(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fewer_directions_than_clusters(backend, dtype):
    X = np.outer(np.arange(1, 21), [1, 2, 3]).astype(dtype)
    X[10:, 0] *= -1
    model = backend.kmeans(4, metric="cosine", tol=0, init=X[[0, 10, 0, 10]])
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        model.fit(X)
    assert model.n_iter_ <= 2
    assert model.inertia_ < 1e-12


def test_elbow_finds_directions():
    rng = np.random.default_rng(0)
    classes = rng.integers(5, size=1500)
    X = (np.eye(5, 16)[classes] + 0.1 * rng.normal(size=(1500, 16))) * rng.lognormal(
        0, 2, (1500, 1)
    )
    result = elbow(X, metric="cosine")
    assert (result.k, result.is_clear) == (5, True)
    assert adjusted_rand_score(classes, result.model().labels_) == 1
    assert result.model(3).score(X) == pytest.approx(-result.inertias[2], rel=1e-12)
