"""Sparse input through the public names."""

import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans, elbow, kmeans_plusplus, silhouette_score
from gpukmeans.core.arrays import to_host
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.inputs.read import read_data
from gpukmeans.inputs.sparse import dense_if_quicker
from tests.support import reference
from tests.support.backends import strict_sparse_gpu
from tests.support.blobs import documents

DENSE = documents(200, 120, 8)


def _assert_same_fit(model, expected):
    assert model.cluster_centers_.dtype == expected.cluster_centers_.dtype
    assert_array_equal(to_host(model.cluster_centers_), expected.cluster_centers_)
    assert_array_equal(to_host(model.labels_), expected.labels_)
    assert model.n_iter_ == expected.n_iter_
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-9)


def _fit_dense(X, n_clusters, weights=None, **params):
    return KMeans(n_clusters, device="cpu", engine="array", **params).fit(X, sample_weight=weights)


def _untidy(dense):
    """CSR in falling column order, with each value stored as two halves, and explicit zeros."""
    rows, columns = np.nonzero((dense != 0) | (np.arange(dense.shape[1]) == 5))
    order = np.lexsort((-columns, rows)).repeat(2)
    starts = np.searchsorted(rows[order], np.arange(len(dense) + 1))
    return sp.csr_matrix((dense[rows, columns][order] / 2, columns[order], starts), dense.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_every_method_agrees_with_dense_input(sparse_backend, dtype, is_weighted):
    dense = DENSE.astype(dtype)
    X, weights = sparse_backend.matrix(dense), np.arange(200) % 4 / 3 if is_weighted else None
    start = dense[[0, 1, 1, 2, 3]]  # the repeated centre is left empty
    model = sparse_backend.kmeans(5, init=sparse_backend.matrix(start))
    steps = list(model.iter_fit(X, sample_weight=weights))
    _assert_same_fit(model, _fit_dense(dense, 5, weights, init=start))
    assert isinstance(model.labels_, sparse_backend.xp.ndarray)
    assert len(steps) == model.n_iter_
    assert_array_equal(to_host(model.predict(X)), to_host(model.labels_))
    assert model.score(X, sample_weight=weights) == -model.inertia_
    centers = to_host(model.cluster_centers_)
    squares = reference.squared_distances(dense, centers)
    assert_allclose(to_host(model.transform(X)), np.sqrt(squares), rtol=1e-6)
    assert not to_host(model.transform(sparse_backend.matrix(centers))).diagonal().any()


class TestSmallMatricesMadeDense:
    @pytest.fixture
    def sparse_stays_sparse(self):
        """Lifted here."""

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_the_fit_is_that_of_dense_input(self, sparse_backend, dtype):
        dense = DENSE.astype(dtype)
        X, weights = sparse_backend.matrix(dense), np.arange(200) % 4 / 3
        with mock.patch.object(SparseEngine, "__init__", side_effect=AssertionError):
            model = sparse_backend.kmeans(6, random_state=0).fit(X, sample_weight=weights)
        _assert_same_fit(model, _fit_dense(dense, 6, weights, random_state=0))
        assert_array_equal(to_host(model.predict(X)), to_host(model.labels_))
        assert model.score(X, sample_weight=weights) == -model.inertia_

    def test_a_callable_init_still_gets_a_sparse_matrix(self):
        init = mock.Mock(return_value=DENSE[:3])
        KMeans(3, init=init, n_init=1).fit(sp.csr_matrix(DENSE))
        assert sp.issparse(init.call_args.args[0])

    @pytest.mark.parametrize(("shape", "density"), [((2000, 600), 0.5), ((500, 1000), 0.01)])
    def test_large_or_very_sparse_rows_stay_sparse(self, shape, density):
        rows = read_data(sp.random(*shape, density, random_state=0)).rows
        assert dense_if_quicker(rows) is rows


def test_seeding_and_refinement_agree_with_dense_input(sparse_backend):
    dense = documents(400, 120, 12, n_topics=12) * np.linspace(1, 1.1, 400)[:, None]
    X, weights = sparse_backend.matrix(dense), np.arange(400) % 4
    model = sparse_backend.kmeans(12, random_state=1)
    assert list(model.iter_fit(X, sample_weight=weights))[-1].is_swap
    _assert_same_fit(model, _fit_dense(dense, 12, weights, random_state=1))
    centers, indices = kmeans_plusplus(X, 6, sample_weight=weights, random_state=1)
    expected = kmeans_plusplus(dense, 6, sample_weight=weights, random_state=1, device="cpu")[1]
    assert_array_equal(to_host(indices), expected)
    assert_array_equal(to_host(centers), dense[expected])


def test_the_elbow_finds_the_topics(sparse_backend):
    rng = np.random.default_rng(0)
    topics = rng.random((4, 900)) * (rng.random((4, 900)) < 0.02)
    dense = topics[np.arange(240) % 4] * rng.uniform(0.5, 1.5, (240, 900))
    result = elbow(sparse_backend.matrix(dense), range(1, 7), **sparse_backend.params)
    assert (result.k, result.is_clear) == (4, True)
    centers = to_host(result.model().cluster_centers_)
    assert result.inertias[3] == pytest.approx(reference.inertia(dense, centers), rel=1e-9)


@pytest.mark.parametrize(
    ("metric", "offset"), [("euclidean", 0), ("euclidean", 1e9), ("cosine", 0)]
)
def test_the_silhouette_agrees_with_dense_input(sparse_backend, metric, offset):
    dense, labels = documents(530, 30, 3), np.arange(530) % 3
    dense[:, 0] += offset + (labels == 0)
    found = silhouette_score(sparse_backend.matrix(dense), labels, metric=metric)
    assert found == pytest.approx(silhouette_score(dense, labels, metric=metric), rel=1e-6)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_every_format(layout, kind):
    X = getattr(sp, f"{layout}_{kind}")(DENSE)
    _assert_same_fit(KMeans(4, init=DENSE[:4]).fit(X), _fit_dense(DENSE, 4, init=DENSE[:4]))


@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.uint64, np.longdouble])
def test_every_type(engine, dtype):
    dense = np.ceil(DENSE * 9).astype(dtype)
    model = KMeans(4, init=dense[:4], engine=engine).fit(sp.csr_array(dense))
    _assert_same_fit(model, _fit_dense(dense, 4, init=dense[:4]))


@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("build", [sp.csr_array, _untidy])
def test_untidy_and_read_only_matrices_are_left_as_they_are(engine, index_type, build):
    X = build(DENSE)
    X.indices, X.indptr = X.indices.astype(index_type), X.indptr.astype(index_type)
    for array in X.data, X.indices, X.indptr:
        array.flags.writeable = False
    before = pickle.dumps(X)
    model = KMeans(4, init=DENSE[:4], engine=engine).fit(X)
    _assert_same_fit(model, _fit_dense(DENSE, 4, init=DENSE[:4]))
    assert pickle.dumps(X) == before


def test_a_matrix_without_entries(sparse_backend):
    X = sparse_backend.matrix(np.zeros((6, 9)))
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(1\)"):
        model = sparse_backend.kmeans(3).fit(X)
    assert model.inertia_ == 0
    assert not to_host(model.cluster_centers_).any()
    assert not to_host(model.transform(X)).any()


def test_a_callable_init_gets_a_sparse_matrix(sparse_backend):
    def first_rows(X, n_clusters, random_state):
        assert X.format == "csr"
        return (X if sp.issparse(X) else X.get())[:n_clusters]

    model = sparse_backend.kmeans(4, init=first_rows, n_init=1)
    dense = DENSE > 0
    _assert_same_fit(model.fit(sparse_backend.matrix(dense)), _fit_dense(dense, 4, init=dense[:4]))


@pytest.mark.parametrize("engine", ["array", "compiled"])
def test_memory_goes_by_the_centres_and_not_by_the_rows(engine):
    rng, n_rows, n_features = np.random.default_rng(0), 3000, 2**18
    columns = rng.integers(40, size=(n_rows, 6)) * 6000 + np.arange(n_rows)[:, None] % 3
    X = sp.csr_array(
        (np.ones(columns.size, np.float32), columns.ravel(), np.arange(n_rows + 1) * 6),
        (n_rows, n_features),
    )
    model = KMeans(3, engine=engine, random_state=0)
    model.fit(X[:50, :7000])  # compiles
    tracemalloc.start()
    model.fit(X).transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * model.cluster_centers_.nbytes


def test_the_thread_count_changes_no_bit(use_threads):
    X, fits = sp.csr_array(documents(6000, 300, 30, np.float32)), set()
    for n_threads in 1, 3, 8:
        use_threads(n_threads)
        model = KMeans(20, random_state=0, max_iter=8).fit(X)
        fits.add((model.engine_, model.cluster_centers_.tobytes(), model.inertia_))
    assert [engine for engine, *_ in fits] == ["cpu"]


def test_data_moves_between_devices_and_results_come_back():
    expected = _fit_dense(DENSE, 4, init=DENSE[:4])
    with strict_sparse_gpu(n_cards=2) as (cupy, sparse):
        model = KMeans(4, init=DENSE[:4], device="cuda:1").fit(sp.csr_array(DENSE))
        assert (model.device_, type(model.labels_)) == ("cuda:1", np.ndarray)
        _assert_same_fit(model, expected)
        for build, device, used in [
            (sparse.csr_matrix, "auto", "cuda:1"),
            (sparse.csc_matrix, "cuda:0", "cuda:0"),
            (sparse.coo_matrix, "cpu", "cpu"),
        ]:
            with cupy.cuda.Device(1):
                X = build(_untidy(DENSE))
            before = to_host(X.data)
            model = KMeans(4, init=DENSE[:4], device=device).fit(X)
            assert (model.device_, model.labels_.device.id) == (used, 1)
            _assert_same_fit(model, expected)
            assert_array_equal(to_host(X.data), before)
        with pytest.raises(RuntimeError, match="the cuda engine takes no sparse input"):
            KMeans(4, engine="compiled").fit(X)
