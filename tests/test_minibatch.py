import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans
from gpukmeans.engines.arrays import to_host
from tests import reference
from tests.blobs import class_means, grid_blobs
from tests.reference import mixture
from tests.test_kmeans import STORED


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


def test_a_model_stored_in_format_1_loads_and_learns():
    model = pickle.loads((STORED / "minibatch-format-1.pickle").read_bytes())
    assert (model.cluster_centers_.tolist(), model.counts_.tolist()) == ([[2], [12]], [2, 1])
    assert model.partial_fit([[5.0]]).cluster_centers_.tolist() == [[3], [12]]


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
