"""Inputs on which k-means in float32, or by expanded distances, goes silently wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from gpukmeans import elbow
from tests.support import reference


def _blobs(backend, means, sigma, dtype=np.float64, n_rows=4000):
    """Rows and their true classes."""
    means = np.array(means, float).reshape(len(means), -1)
    classes = np.arange(n_rows // 20 if backend.is_slow else n_rows) % len(means)
    noise = np.random.default_rng(0).normal(scale=sigma, size=(len(classes), means.shape[1]))
    return (means[classes] + noise).astype(dtype), classes


def _check_every_call(backend, X, classes):
    """A default fit finds the classes, and every call on it agrees with direct differences."""
    k = classes.max() + 1
    model = backend.kmeans(k, random_state=0).fit(X)
    squares = reference.squared_distances(X, model.cluster_centers_)
    assert adjusted_rand_score(classes, model.labels_) == 1
    assert_array_equal(model.labels_, squares.argmin(axis=1))
    for batch in slice(None), slice(1), slice(-7, None):
        assert_array_equal(model.predict(X[batch]), model.labels_[batch])
    assert model.inertia_ == pytest.approx(squares.min(axis=1).sum(), rel=1e-9, abs=0)
    assert model.score(X) == -model.inertia_
    assert_allclose(model.transform(X), np.sqrt(squares), rtol=1e-4)
    if not backend.is_slow:
        curve = elbow(X, range(1, k + 2), random_state=0, **backend.params)
        assert curve.inertias[k - 1] == pytest.approx(model.inertia_, rel=1e-6, abs=0)
    return model


SQUARE = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
PAIRS = [[-1e4, 0], [-1e4 + 1, 0], [1e4, 0], [1e4 + 1, 0]]


@pytest.mark.parametrize(
    ("means", "sigma", "dtype"),
    [
        pytest.param(SQUARE * 0.01 + [40.75, -73.98], 0.001, np.float32, id="map-coordinates"),
        pytest.param(1.7e9 + 3600 * np.arange(4), 300, np.float32, id="seconds"),
        pytest.param(1.7e12 + 10 * np.arange(4), 1, np.float64, id="milliseconds"),
        pytest.param(np.eye(4, 50) * 20 + 1e5, 1, np.float32, id="wide-offset"),
        pytest.param(PAIRS, 0.05, np.float32, id="cancellation"),
        pytest.param(np.pad(PAIRS, [(0, 0), (0, 38)]), 0.02, np.float32, id="wide-cancellation"),
        pytest.param(SQUARE * 1e20, 1e19, np.float32, id="huge"),
        pytest.param(SQUARE * 1e-24, 1e-25, np.float32, id="tiny"),
        pytest.param(SQUARE * 1e130, 1e129, np.float64, id="huge-float64"),
        pytest.param(SQUARE * 1e-130, 1e-131, np.float64, id="tiny-float64"),
        pytest.param(SQUARE * 20 + 1000, 1, np.float16, id="float16"),
    ],
)
def test_offsets_and_ranges(backend, means, sigma, dtype):
    _check_every_call(backend, *_blobs(backend, means, sigma, dtype))


@pytest.mark.parametrize("n_features", [2, 40])
@pytest.mark.parametrize("sentinel", [1e8, -2e38])
def test_a_sentinel_row_gets_a_cluster_of_its_own(backend, n_features, sentinel):
    X, classes = _blobs(backend, 5 * np.eye(3, n_features), 0.3, np.float32, n_rows=3000)
    X[17, :2], classes[17] = sentinel, 3
    model = _check_every_call(backend, X, classes)
    assert model.inertia_ == pytest.approx(0.09 * X.size, rel=0.2)


def test_long_sums(backend):
    if backend.is_slow:
        pytest.skip("needs millions of rows")
    X = np.random.default_rng(0).random((6_000_000, 1), np.float32) + np.float32(10)
    X[3_000_000:] += 190
    centers = backend.kmeans(2, init=[[0], [300]]).fit(X).cluster_centers_
    assert_allclose(centers[:, 0], X.reshape(2, -1).mean(axis=1, dtype=float), rtol=1e-7)
    X = np.tile(np.array([[1], [-1]], np.float32), (10_000_000, 1))
    assert backend.kmeans(1, init=[[0]], tol=0).fit(X).inertia_ == 2e7


@pytest.mark.parametrize("n_outliers", [1, 100, 1000, 3000])
def test_outliers_do_not_loosen_tol(backend, n_outliers):
    if backend.is_slow:
        pytest.skip("needs many iterations")
    X = np.random.default_rng(0).random((5000, 2))
    X[:n_outliers] = 9999
    default, strict = (
        backend.kmeans(21, tol=tol, random_state=0, refine=False).fit(X) for tol in (1e-4, 0)
    )
    assert default.n_iter_ > 10
    assert default.inertia_ < 1.02 * strict.inertia_


@pytest.mark.parametrize("init", ["k-means++", "random", [[0, 0], [1, 1], [2, 0], [1e5, 1e5]]])
def test_a_row_of_zero_weight_is_as_if_absent(backend, init):
    X, _ = _blobs(backend, 2 * SQUARE, 1, n_rows=1600)
    params = {
        "init": init,
        "n_init": 1,
        "random_state": 0,
        "max_iter": 5 if backend.is_slow else 99,
    }
    absent = backend.kmeans(4, **params).fit(X)
    present = backend.kmeans(4, **params).fit(
        np.vstack([[1e5, 1e5], X]), sample_weight=np.r_[0, np.ones(len(X))]
    )
    assert_array_equal(present.cluster_centers_, absent.cluster_centers_)
    assert present.inertia_ == pytest.approx(absent.inertia_, rel=1e-12)
    assert present.n_iter_ == absent.n_iter_


def test_an_empty_cluster_is_refilled_before_the_fit_ends(backend):
    X = np.array([[1.0], [3], [5], [0], [1], [5], [1]])
    model = backend.kmeans(3, init=[[8], [2], [11]]).fit(X)
    assert model.cluster_centers_.tolist() == [[5], [0.75], [3]]
    assert model.labels_.tolist() == [1, 2, 0, 1, 1, 0, 1]
    assert model.inertia_ == 0.75


@pytest.mark.parametrize("n_distinct", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fewer_distinct_rows_than_clusters(backend, n_distinct, dtype, is_weighted):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(n_distinct, 4)), 50, axis=0).astype(dtype)
    weights = rng.random(len(X)) if is_weighted else None
    with pytest.warns(ConvergenceWarning, match=rf"distinct clusters \({n_distinct}\)"):
        model = backend.kmeans(5, tol=0, random_state=0).fit(X, sample_weight=weights)
    assert (model.n_iter_, model.inertia_, model.converged_) == (1, 0, True)
    assert np.isfinite(model.cluster_centers_).all()


@pytest.mark.parametrize("fitted_on", [np.float32, np.float64, np.uint8])
def test_a_model_takes_other_types_than_it_was_fitted_on(backend, fitted_on):
    X = reference.mixture(100, 3, 4, np.uint8)
    model = backend.kmeans(4, init=X[:4], max_iter=2).fit(X.astype(fitted_on))
    assert model.cluster_centers_.dtype == (np.float64 if fitted_on is np.float64 else np.float32)
    for other in X, X.astype(np.float32), X.astype(np.float64), X.astype(np.int64), X.tolist():
        assert_array_equal(model.predict(other), model.labels_)
        assert model.score(other) == pytest.approx(-model.inertia_, rel=1e-12)


def _unaligned(X):
    return np.frombuffer(b"-" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        pytest.param(lambda X: np.repeat(X, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(lambda X: X[::-1, ::-1].copy()[::-1, ::-1], id="reversed"),
        pytest.param(lambda X: X.astype(">f4"), id="big-endian"),
        pytest.param(lambda X: X.astype(bool), id="bool"),
        pytest.param(np.ma.masked_invalid, id="nothing-masked"),
        _unaligned,
    ],
)
def test_layouts_give_the_result_of_a_plain_copy(backend, arrange):
    X = (reference.mixture(90, 37, 4) > 0).astype(np.float32)
    arranged = arrange(X)
    plain, other = (backend.kmeans(3, init=X[:3], max_iter=2).fit(rows) for rows in (X, arranged))
    assert other.cluster_centers_.tobytes() == plain.cluster_centers_.tobytes()
    assert_array_equal(other.labels_, plain.labels_)
    assert_array_equal(arranged, X)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_clusters"),
    [(1, 1, 1), (1, 4096, 1), (33, 15, 33), (50, 4096, 3), (70, 1536, 33), (70, 17, 3)],
)
def test_odd_shapes(backend, n_rows, n_features, n_clusters):
    if backend.is_slow and n_features > 1000:
        pytest.skip("the contract suite covers very wide rows")
    # Far from zero, so that a centre of padding would not be the nearest by luck, and the reverse.
    for offset in 0, 100:
        X = reference.mixture(n_rows, n_features, 3, np.float32) + offset
        model = backend.kmeans(n_clusters, init=X[:n_clusters], max_iter=1).fit(X)
        assert_array_equal(model.labels_, reference.nearest(X, model.cluster_centers_))
        origin = np.zeros((1, n_features), np.float32)
        assert model.predict(origin) == reference.nearest(origin, model.cluster_centers_)


def test_more_clusters_than_16_bits_count(backend):
    if backend.is_slow:
        pytest.skip("needs 65,537 centres")
    centers = np.random.default_rng(0).random((65_537, 2), np.float32)
    model = backend.kmeans(1).fit(centers[:1])
    model.cluster_centers_ = centers
    assert model.predict(centers[[0, 40_000, 65_535, 65_536]]).tolist() == [
        0,
        40_000,
        65_535,
        65_536,
    ]
