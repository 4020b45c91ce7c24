import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans, MiniBatchKMeans
from gpukmeans.core.arrays import to_host
from tests.support import reference
from tests.support.blobs import class_means, grid_blobs
from tests.support.reference import mixture


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fit_keeps_the_promises_and_gives_the_same_bits_on_every_engine(backend, metric):
    X = mixture(200, 12, 4, np.float32) + np.float32(1000 * (metric == "euclidean"))
    weights = np.random.default_rng(0).integers(3, size=len(X))
    params = {"init": X[:4], "batch_size": 64, "max_iter": 1, "random_state": 0, "metric": metric}
    model = MiniBatchKMeans(4, **params, **backend.params)
    model.fit(backend.put(X), sample_weight=weights)
    plain = MiniBatchKMeans(4, **params, device="cpu", engine="array").fit(X, None, weights)
    assert isinstance(model.cluster_centers_, backend.xp.ndarray)
    assert_array_equal(to_host(model.cluster_centers_), plain.cluster_centers_, strict=True)
    assert_array_equal(to_host(model.labels_), model.predict(X))
    assert model.inertia_ == -model.score(X, sample_weight=weights)
    if metric == "euclidean":
        assert_array_equal(plain.labels_, reference.nearest(X, plain.cluster_centers_))
    else:
        assert_allclose(np.linalg.norm(plain.cluster_centers_, axis=1), 1, rtol=1e-6)


def test_partial_fit_keeps_weighted_running_means(backend):
    model = MiniBatchKMeans(2, init=[[0.0], [10.0]], reassignment_ratio=0, **backend.params)
    model.partial_fit([[1.0], [3.0], [12.0]])
    assert model.cluster_centers_.tolist() == [[2], [12]]
    model.partial_fit([[5.0], [1e9]], sample_weight=[6, 0])
    assert model.cluster_centers_.tolist() == [[4.25], [12]]
    assert (model.counts_.tolist(), model.n_steps_) == ([8, 1], 2)
    assert (model.labels_.tolist(), model.inertia_) == ([0, 1], 6 * 0.75**2)


@pytest.mark.parametrize(("first", "later"), [(np.float32, np.float64), (np.float64, np.uint8)])
def test_partial_fit_keeps_the_centres_type_and_precision(first, later):
    start = np.array([[0.1], [100.1]], first)
    model = MiniBatchKMeans(2, init=start, reassignment_ratio=0).partial_fit(start)
    model.partial_fit(np.array([[2]], later))
    assert_allclose(
        model.cluster_centers_,
        np.array([[1.05], [100.1]], first),
        rtol=2 * np.finfo(first).eps,
        strict=True,
    )


def test_a_stored_model_carries_on_as_if_it_had_stayed():
    batches = np.split(mixture(600, 3, 9), 12)
    model = MiniBatchKMeans(9, random_state=0, reassignment_ratio=0.5).partial_fit(batches[0])
    stored = pickle.loads(pickle.dumps(model))
    for batch in batches[1:]:
        assert_array_equal(model.partial_fit(batch).labels_, stored.partial_fit(batch).labels_)


def test_a_refused_batch_leaves_the_model_as_it_was():
    table = pytest.importorskip("pandas").DataFrame(mixture(50, 2, 3), columns=["a", "b"])
    model = MiniBatchKMeans(3, random_state=0).partial_fit(table).partial_fit(table)
    before = pickle.dumps(model)
    for bad, message in (table * np.nan, "NaN"), (table[["b", "a"]], "feature names"):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(bad)
    assert pickle.dumps(model) == before


def test_rows_of_zero_weight_never_become_centres():
    X = np.vstack([mixture(30, 2, 3), np.full((3000, 2), 1e6)])
    weights = np.arange(len(X)) < 30
    model = MiniBatchKMeans(5, batch_size=20, random_state=0, reassignment_ratio=0.9)
    assert np.abs(model.fit(X, sample_weight=weights).cluster_centers_).max() < 100
    for _ in range(5):
        assert np.abs(model.partial_fit(X, sample_weight=weights).cluster_centers_).max() < 100


def test_the_result_is_near_that_of_lloyd_and_its_estimate_is_too():
    X, weights = mixture(20_000, 8, 6, spread=5), np.full(20_000, 3.0)
    best = KMeans(6, random_state=0).fit(X, sample_weight=weights).inertia_
    model = MiniBatchKMeans(6, random_state=0, n_init=5).fit(X, sample_weight=weights)
    assert best <= model.inertia_ < 1.01 * best
    assert model.converged_
    model.set_params(compute_labels=False).fit(X, sample_weight=weights)
    assert not hasattr(model, "labels_")
    assert model.inertia_ == pytest.approx(best, rel=0.05)


@pytest.mark.parametrize(
    "name",
    ["batch_size", "max_iter", "max_no_improvement", "init_size", "reassignment_ratio", "tol"],
)
def test_a_bad_parameter_is_named(name):
    for method in "fit", "partial_fit":
        with pytest.raises(ValueError, match=name):
            getattr(MiniBatchKMeans(2, **{name: -1}), method)(mixture(10, 2, 2))


def test_partial_fit_goes_on_learning_below_the_resolution_of_float32():
    model = MiniBatchKMeans(1).partial_fit(np.full((10_000, 1), 1.7e9, np.float32))
    for _ in range(100):
        model.partial_fit(np.full((100, 1), 1.7e9 + 512, np.float32))
    assert float(model.cluster_centers_[0, 0]) == 1.7e9 + 256


def test_batches_that_cancel_leave_a_unit_centre():
    model = MiniBatchKMeans(1, metric="cosine").partial_fit([[0, 1]]).partial_fit([[0, -1]])
    assert np.linalg.norm(model.cluster_centers_) == 1


@pytest.mark.parametrize("seed", range(3))
def test_fit_leaves_the_local_optimum_of_its_seeds(seed):
    X, classes = grid_blobs(40, n_each=300)
    model = MiniBatchKMeans(40, random_state=seed).fit(X)
    assert model.inertia_ < 1.02 * reference.inertia(X, class_means(X, classes))


def _learn(X, k, size, **params):
    model = MiniBatchKMeans(k, **params)
    for start in range(0, X.shape[0], size):
        model.partial_fit(X[start : start + size])
    return model


def _with_a_rare_cluster(n_rows, n_rare, place=100):
    classes = np.arange(n_rows) % 3
    classes[:n_rare] = 3
    X = np.random.default_rng(0).normal(size=(n_rows, 2)) + np.c_[[0, 10, 20, place]][classes]
    return X, reference.inertia(X, class_means(X, classes))


@pytest.mark.parametrize(("n_rows", "n_rare", "place"), [(20_000, 100, 100), (50_000, 4, 1000)])
def test_fit_finds_a_rare_cluster(n_rows, n_rare, place):
    X, best = _with_a_rare_cluster(n_rows, n_rare, place)
    assert all(MiniBatchKMeans(4, random_state=s).fit(X).inertia_ < 1.03 * best for s in range(10))


def test_fit_finds_one_far_row_beside_many_clusters():
    X = np.vstack([mixture(20_000, 2, 10), [[1e4, 1e4]]])
    for seed in range(3):
        assert [1e4, 1e4] in MiniBatchKMeans(120, random_state=seed).fit(
            X
        ).cluster_centers_.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_partial_fit_keeps_a_rare_cluster_that_later_batches_lack(seed):
    X, best = _with_a_rare_cluster(20_000, 20)
    assert -_learn(X, 4, 250, random_state=seed).score(X) < 1.03 * best


def test_partial_fit_swaps_centres_with_the_same_bits_on_every_engine(backend):
    X, best = _with_a_rare_cluster(1000, 250, 30)
    X = np.random.default_rng(0).permutation(X)
    params = {"init": [[0, -1], [0, 1], [10, 10], [25, 25]]}
    plain = _learn(X, 4, 100, **params, device="cpu", engine="array")
    assert -plain.score(X) < 1.1 * best
    model = _learn(backend.put(X), 4, 100, **params, **backend.params)
    assert_array_equal(to_host(model.cluster_centers_), plain.cluster_centers_)


@pytest.mark.parametrize(
    "params", [{}, {"init": "random", "compute_labels": False}, {"init": np.zeros((20, 2))}]
)
def test_fit_fills_every_cluster_among_duplicates(params):
    X = np.vstack([np.zeros((9900, 2)), np.random.default_rng(0).normal(size=(100, 2))])
    model = MiniBatchKMeans(20, random_state=0, max_iter=2, **params)
    assert len(set(model.fit(X).predict(X))) == 20


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("n_each", [50, 2000])
def test_too_few_distinct_rows_are_warned_of(init, method, n_each):
    model = MiniBatchKMeans(5, init=init, random_state=0, max_iter=2)
    with pytest.warns(ConvergenceWarning, match=r"clusters \(3\)"):
        getattr(model, method)(np.repeat(np.eye(3), n_each, 0))
    assert len(set(model.labels_)) == 3


@pytest.mark.parametrize("seed", range(2))
def test_noisy_rows_in_many_dimensions_do_not_collapse_into_a_few_clusters(seed):
    """Like token embeddings: weak groups, and noise whose size differs from row to row."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6400, 128)) * rng.uniform(0.7, 1.3, (6400, 1))
    X = (X + 0.3 * rng.normal(size=(64, 128))[rng.integers(64, size=6400)]).astype(np.float32)
    best = KMeans(64, random_state=0).fit(X).inertia_
    fitted = MiniBatchKMeans(64, batch_size=640, random_state=seed).fit(X)
    for model in fitted, _learn(X, 64, 640, random_state=seed):
        assert np.bincount(model.predict(X)).max() < 0.08 * len(X)
        assert -model.score(X) < 1.04 * best


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_counts_add_up_to_the_weight_of_the_rows(metric):
    X = np.random.default_rng(0).normal(size=(1000, 8))
    model = MiniBatchKMeans(4, metric=metric, random_state=0).partial_fit(X)
    assert model.counts_.sum() == 1000
    for _ in range(4):
        model.partial_fit(X, sample_weight=np.full(1000, 3.0))
    assert model.counts_.sum() == pytest.approx(13_000)


def test_later_batches_weigh_more():
    model = MiniBatchKMeans(2, init=[[0.0], [100.0]])
    for value in 6, 12, 18:
        model.partial_fit([[value], [100.0]])
    assert model.cluster_centers_[0, 0] == pytest.approx((6 + 2 * 12 + 3 * 18) / 6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_columns", [300, 9000])
def test_sparse_rows_give_the_bits_of_dense_ones(sparse_backend, dtype, n_columns):
    rng = np.random.default_rng(0)
    X = np.zeros((60, n_columns), dtype)
    X[np.arange(60)[:, None], rng.integers(20, size=(60, 3)) * 14] = rng.normal(size=(60, 3))
    weights = rng.random(60) * (np.arange(60) % 7 > 0)
    dense = MiniBatchKMeans(5, init=X[:5], device="cpu", engine="array")
    sparse = MiniBatchKMeans(5, init=X[:5], **sparse_backend.params)
    for part in np.split(np.arange(60), 3):
        dense.partial_fit(X[part], sample_weight=weights[part])
        sparse.partial_fit(sparse_backend.matrix(X[part]), sample_weight=weights[part])
    assert_array_equal(to_host(sparse.cluster_centers_), dense.cluster_centers_, strict=True)
    assert_array_equal(sparse.counts_, dense.counts_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_step_on_wide_sparse_rows_holds_under_three_copies_of_the_centres(dtype):
    X = scipy.sparse.random_array((1650, 2**18), density=1e-4, format="csr", dtype=dtype, rng=0)
    _learn(X[:100], 20, 50, random_state=0)  # so that nothing is left to load
    tracemalloc.start()
    try:
        model = _learn(X, 20, 50, random_state=0)
        assert tracemalloc.get_traced_memory()[1] < 3 * model.cluster_centers_.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_partial_fit_refuses_centres_that_were_set_to_nan(form):
    X = form(mixture(50, 4, 3))
    model = MiniBatchKMeans(3, random_state=0).partial_fit(X)
    model.cluster_centers_[1, 2] = np.nan
    with pytest.raises(ValueError, match="cluster_centers_ contains NaN"):
        model.partial_fit(X)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 2.0**100), (np.float64, 2.0**-400)])
def test_the_scale_of_wide_sparse_rows_changes_no_label(dtype, scale):
    X = scipy.sparse.random_array((660, 9000), density=1e-3, format="csr", dtype=dtype, rng=0)
    found, expected = (_learn(rows, 4, 20, random_state=0) for rows in (X * dtype(scale), X))
    assert_array_equal(found.labels_, expected.labels_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_default_fit_finds_a_rare_cluster_in_chunks(metric):
    chunked = pytest.importorskip("dask.array").from_array
    X = mixture(6000, 3, 2) + 50
    X[:6] = [-1e4, 0, 0]
    rows, weights = chunked(X, (2500, 3)), np.arange(6000) % 3
    model = MiniBatchKMeans(3, random_state=0, metric=metric)
    for method in model.fit, model.partial_fit:
        labels = np.asarray(method(rows, sample_weight=weights).labels_)
        assert np.count_nonzero(labels == labels[0]) == 6


def test_without_reassignment_an_unused_centre_stays():
    X = mixture(500, 2, 2)
    model = MiniBatchKMeans(3, init=[X[0], X[1], [500, 0]], reassignment_ratio=0)
    with pytest.warns(ConvergenceWarning, match=r"clusters \(2\)"):
        assert model.fit(X).cluster_centers_[2].tolist() == [500, 0]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("metric", "value", "word"),
    [("cosine", 0, "direction"), ("cosine", 1e200, "limit"), ("euclidean", np.nan, "NaN")],
)
def test_partial_fit_refuses_centres_that_are_edited_badly(form, metric, value, word):
    X = form(mixture(60, 4, 3))
    model = MiniBatchKMeans(3, metric=metric, random_state=0).partial_fit(X)
    model.cluster_centers_[1] = value
    with pytest.raises(ValueError, match=f"cluster_centers_ .*{word}"):
        model.partial_fit(X)


def test_rows_whose_squared_distances_are_subnormal():
    X = np.column_stack([np.ones(5000), mixture(5000, 2, 3) * 1e-158])
    model = MiniBatchKMeans(3, random_state=0).fit(X)
    assert_array_equal(model.labels_, model.predict(X))
