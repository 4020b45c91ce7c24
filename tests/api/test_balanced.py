import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import make_blobs

from gpukmeans import BalancedKMeans, KMeans
from gpukmeans.core.arrays import is_on_gpu, to_host
from gpukmeans.placement.partition import Partition
from tests.support.reference import mixture, squared_distances

UNEVEN = make_blobs([300, 150, 100, 40, 10], 4, random_state=0)[0]


def _check(model, X, low, high):
    sizes = np.bincount(model.labels_, minlength=model.n_clusters)
    assert low <= sizes.min() <= sizes.max() <= high
    squares = squared_distances(X, model.cluster_centers_)
    assert model.inertia_ == pytest.approx(squares[np.arange(len(X)), model.labels_].sum())
    assert_array_equal(model.predict(X), squares.argmin(axis=1))
    assert model.labels_.dtype == np.int32
    assert model.converged_


def test_a_case_worked_out_by_hand():
    X = np.array([[0.0], [1.0], [2.0], [10.0]])
    model = BalancedKMeans(2, init=[[1.0], [10.0]])
    assert model.fit_predict(X).tolist() == [0, 0, 1, 1]
    assert (model.cluster_centers_.tolist(), model.inertia_) == ([[0.5], [6]], 32.5)
    assert model.predict(X).tolist() == [0, 0, 0, 1]
    assert_array_equal(pickle.loads(pickle.dumps(model)).labels_, model.labels_)


@pytest.mark.parametrize(
    ("limits", "low", "high"),
    [
        ({}, 85, 86),
        ({"size_min": 70}, 70, 600),
        ({"size_max": 90}, 0, 90),
        ({"size_min": 60, "size_max": 95}, 60, 95),
        ({"size_min": 85, "size_max": 10**30}, 85, 90),
    ],
)
def test_labels_keep_to_the_limits(limits, low, high):
    _check(BalancedKMeans(7, **limits, random_state=0).fit(UNEVEN), UNEVEN, low, high)


@pytest.mark.parametrize("n_clusters", [6, 40])
@pytest.mark.parametrize("seed", range(3))
def test_labels_and_centres_are_nearly_the_best_for_each_other(n_clusters, seed):
    model = BalancedKMeans(n_clusters, random_state=seed).fit(UNEVEN)
    seats = squared_distances(UNEVEN, model.cluster_centers_).repeat(600 // n_clusters, axis=1)
    assert model.inertia_ == pytest.approx(seats[linear_sum_assignment(seats)].sum(), rel=3e-3)
    clusters = (UNEVEN[model.labels_ == label] for label in range(n_clusters))
    assert model.inertia_ == pytest.approx(sum(x.var(0).sum() * len(x) for x in clusters), rel=3e-3)


@pytest.mark.parametrize("seed", range(3))
def test_equal_rows_that_fill_many_clusters_get_nearly_the_best_labels(seed):
    X = np.random.default_rng(seed).normal(size=(600, 2))
    X[:450] = 0
    model = BalancedKMeans(20, random_state=0).fit(X)
    seats = squared_distances(X, model.cluster_centers_).repeat(30, axis=1)
    assert model.inertia_ == pytest.approx(seats[linear_sum_assignment(seats)].sum(), rel=0.01)


def test_limits_that_dont_bind_change_nothing():
    free = KMeans(5, random_state=0, tol=0).fit(UNEVEN)
    model = BalancedKMeans(5, 1, 500, random_state=0, tol=0).fit(UNEVEN)
    assert_array_equal(model.labels_, free.labels_)
    assert_array_equal(model.cluster_centers_, free.cluster_centers_)


def test_more_starts_end_no_higher():
    one, four = (BalancedKMeans(9, n_init=n, random_state=1).fit(UNEVEN) for n in (1, 4))
    assert four.inertia_ < one.inertia_


HARD = {
    "equal rows": np.ones((600, 3)),
    "three distinct rows": np.eye(3)[np.arange(600) ** 2 % 7 % 3],
    "lattice": np.random.default_rng(0).integers(4, size=(600, 2)).astype(np.uint8),
    "far row": np.r_[UNEVEN[1:], [[1e30] * 4]],
    "far group": UNEVEN + 1e12 * (np.arange(600) < 70)[:, None],
    "offset": UNEVEN + 1e9,
    "huge": UNEVEN * 1e130,
    "tiny": UNEVEN * 1e-130,
    "float16": UNEVEN.astype(np.float16),
    "heavy tail": np.random.default_rng(0).standard_cauchy((600, 1)),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(name):
    X = HARD[name]
    models = [BalancedKMeans(12, random_state=0, engine=e).fit(X) for e in ("array", "compiled")]
    _check(models[0], X, 50, 50)
    assert_array_equal(models[0].labels_, models[1].labels_)


@pytest.mark.parametrize("n_clusters", [1, 2, 30])
def test_one_cluster_and_one_row_in_each(n_clusters):
    X = UNEVEN[:30]
    _check(BalancedKMeans(n_clusters, random_state=0).fit(X), X, *[30 // n_clusters] * 2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_one_seed_gives_one_result(backend, metric):
    X, params = mixture(150, 10, 3, np.float32), {"metric": metric, "random_state": 0}
    expected = BalancedKMeans(4, device="cpu", engine="array", max_iter=4, **params).fit(X)
    model = BalancedKMeans(4, **backend.params, max_iter=4, **params).fit(placed := backend.put(X))
    assert is_on_gpu(model.labels_) == is_on_gpu(model.cluster_centers_) == is_on_gpu(placed)
    assert_array_equal(to_host(model.labels_), expected.labels_, strict=True)
    assert_array_equal(to_host(model.cluster_centers_), expected.cluster_centers_, strict=True)
    assert model.inertia_ == expected.inertia_


def test_rows_that_are_read_in_parts_give_the_same_result(monkeypatch):
    expected = BalancedKMeans(7, random_state=0).fit(UNEVEN)
    monkeypatch.setattr(
        "gpukmeans.placement.choose.partition_for_file", lambda *_: Partition(100, 200)
    )
    assert_array_equal(BalancedKMeans(7, random_state=0).fit_predict(UNEVEN), expected.labels_)


def test_cosine_has_unit_centres_and_its_own_inertia():
    model = BalancedKMeans(6, metric="cosine", random_state=0).fit(UNEVEN)
    assert np.bincount(model.labels_).tolist() == [100] * 6
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    distances = model.transform(UNEVEN)[np.arange(600), model.labels_]
    assert model.inertia_ == pytest.approx(distances.sum())


def test_many_rows_are_relabelled_in_blocks_within_a_fits_memory():
    X = np.random.default_rng(0).exponential(size=(200_000, 2)).astype(np.float32)
    model = BalancedKMeans(8, init=X[:8], max_iter=2, engine="compiled")
    model.fit(X[:100])
    tracemalloc.start()
    model.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= X.nbytes / 2 + 64 * len(X) + 64e6
    assert np.bincount(model.labels_).tolist() == [25_000] * 8
    assert (model.n_iter_, model.converged_) == (2, False)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"size_min": 86}, "'size_min' parameter must be at most 85 for 600 rows in 7 clusters"),
        ({"size_max": 85}, "'size_max' parameter must be at least 86 for 600 rows in 7 clusters"),
        ({"size_min": -1}, "size_min"),
        ({"size_max": 0.5}, "size_max"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
    ],
)
def test_bad_parameters_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        BalancedKMeans(7, **params).fit(UNEVEN)


def test_what_it_doesnt_take_is_refused():
    with pytest.raises(TypeError, match=r"sparse.*toarray"):
        BalancedKMeans().fit(sp.csr_array(UNEVEN))
    with pytest.raises(TypeError, match="sample_weight"):
        BalancedKMeans().fit_predict(UNEVEN, sample_weight=np.ones(600))
    with pytest.raises(TypeError, match=r"Dask.*compute"):
        BalancedKMeans().fit(pytest.importorskip("dask.array").from_array(UNEVEN))
