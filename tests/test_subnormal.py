"""Float32 values below 1.2e-38, which CuPy's kernels take for zero: a GPU must match the CPU."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans, elbow, silhouette_score
from gpukmeans.core.arrays import to_host
from tests.support import reference
from tests.support.backends import GPU_BACKENDS
from tests.support.blobs import documents, grid_blobs, stuck_start


@pytest.fixture(scope="module", params=GPU_BACKENDS)
def backend(request):
    with request.param() as backend:
        yield backend


def _tiny(n_features=4, dtype=np.float32):
    return (reference.mixture(120, n_features, 4) * 1e-40).astype(dtype)


def _check_same(model, expected, X):
    assert to_host(model.cluster_centers_).tobytes() == expected.cluster_centers_.tobytes()
    assert_array_equal(to_host(model.labels_), expected.labels_)
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-9, abs=0)
    assert_allclose(model.transform(X), expected.transform(X), rtol=1e-4, atol=2.0**-149)


def _check_fit(backend, X, *args, kind=KMeans, weights=None, **params):
    expected = kind(*args, device="cpu", random_state=0, **params).fit(X, sample_weight=weights)
    model = kind(*args, **backend.params, random_state=0, **params)
    _check_same(model.fit(X, sample_weight=backend.put(weights)), expected, X)
    return model, expected


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n_features", "name"), [(4, "float32"), (20, "float32"), (4, "bfloat16")])
def test_default_fits(backend, n_features, name, metric):
    dtype = np.float32 if name == "float32" else pytest.importorskip("ml_dtypes").bfloat16
    _check_fit(backend, _tiny(n_features, dtype), 4, metric=metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_one_such_column_among_ordinary_ones(backend, metric):
    X = np.c_[reference.mixture(120, 3, 4, np.float32), _tiny(1)]
    assert _check_fit(backend, X, 4, metric=metric)[1].cluster_centers_[:, 3].all()


def test_means_of_normal_values(backend):
    X = np.float32([[2e-38, 0], [-1.9e-38, 0], [3e-38, 1], [-3.1e-38, 1]])
    assert _check_fit(backend, X, 2, init=X[1:3])[1].cluster_centers_[:, 0].all()


def test_weights(backend):
    X = reference.mixture(120, 4, 4, np.float32)
    _check_fit(backend, X, 4, weights=np.abs(_tiny(1)[:, 0]))


def test_a_swap(backend):
    X, classes = grid_blobs(6, 20)
    X = (X * 1e-40).astype(np.float32)
    model, _ = _check_fit(backend, X, 6, init=stuck_start(X.astype(float), classes), refine=True)
    assert len(set(zip(classes, model.labels_, strict=True))) == 6


def test_empty_clusters(backend):
    X = _tiny()
    _check_fit(backend, X, 4, init=X[[0, 0, 0, 1]])


def test_rows_and_centres_of_different_types(backend):
    X = _tiny()
    for fitted, given in (X, X.astype(np.float64)), (X.astype(np.float64), X):
        model, expected = _check_fit(backend, fitted, 4, init=X[:4], max_iter=2)
        _check_same(model, expected, given)
        assert_array_equal(model.predict(given), expected.predict(given))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_minibatches(backend, metric):
    X = _tiny()
    params = {"batch_size": 40, "max_iter": 2, "n_init": 1, "metric": metric}
    model, expected = _check_fit(backend, X, 4, kind=MiniBatchKMeans, **params)
    for batch in X[:50], X[50:].astype(np.float64):
        _check_same(model.partial_fit(backend.put(batch)), expected.partial_fit(batch), X)


def test_a_float64_model_learns_from_them(backend):
    X = _tiny()
    model, expected = _check_fit(backend, X.astype(np.float64), 4, kind=MiniBatchKMeans, max_iter=1)
    _check_same(model.partial_fit(backend.put(X)), expected.partial_fit(X), X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_silhouettes(backend, metric):
    X, labels = _tiny(), np.arange(120) % 3
    found = silhouette_score(backend.put(X), labels, metric=metric)
    assert found == pytest.approx(silhouette_score(X, labels, metric=metric), rel=1e-6)


def test_an_elbow(backend):
    X, ks = _tiny(), range(1, 4 if backend.is_slow else 7)
    found = elbow(X, ks, random_state=0, **backend.params)
    expected = elbow(X, ks, random_state=0, device="cpu")
    assert_allclose(found.inertias, expected.inertias, rtol=1e-9)


@pytest.mark.parametrize(
    "params",
    [{}, {"metric": "cosine"}, {"kind": MiniBatchKMeans, "max_iter": 2}, {"init": "repeated"}],
    ids=str,
)
def test_sparse_rows(sparse_backend, params):
    X = (documents(200, 60, 6) * 1e-39).astype(np.float32)
    X = X[X.any(axis=1)]
    if "init" in params:
        params = {"init": X[[0, 0, 1, 2, 3]], "refine": True}
    _check_fit(sparse_backend, scipy.sparse.csr_array(X), 5, **params)


def test_a_float64_model_learns_from_sparse_rows(sparse_backend):
    X = scipy.sparse.csr_array((documents(200, 60, 6) * 1e-39).astype(np.float32))
    wide = X.astype(np.float64)
    model, expected = _check_fit(sparse_backend, wide, 4, kind=MiniBatchKMeans, max_iter=1)
    _check_same(model.partial_fit(sparse_backend.matrix(X)), expected.partial_fit(X), X)


def test_tol_stops_a_fit_at_the_same_pass(backend):
    X = (np.random.default_rng(0).random((300, 6)) * 1e-40).astype(np.float32)
    _check_fit(backend, X, 8, tol=0.1, refine=False)
