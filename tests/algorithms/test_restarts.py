import numpy as np
import pytest
from scipy.sparse import csr_matrix

from gpukmeans import KMeans, elbow
from tests.support import reference
from tests.support.blobs import class_means, grid_blobs, stuck_start


def test_max_samples_trains_on_so_many_rows_and_labels_all(backend):
    X = np.random.default_rng(0).normal(size=(300, 3))
    model = backend.kmeans(20, max_samples=20, random_state=0).fit(X)
    assert (model.cluster_centers_[:, None] == X).all(axis=2).sum() == 20
    np.testing.assert_array_equal(model.labels_, reference.nearest(X, model.cluster_centers_))
    assert model.inertia_ == pytest.approx(reference.inertia(X, model.cluster_centers_))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("form", ["sparse", "dask"])
def test_sparse_and_chunked_rows_give_the_same_sample(form, metric):
    X = grid_blobs(4, 100)[0] + 1
    other = (
        csr_matrix(X)
        if form == "sparse"
        else pytest.importorskip("dask.array").from_array(X, (90, 2))
    )
    params = {"n_clusters": 4, "max_samples": 60, "metric": metric, "random_state": 0}
    dense, model = KMeans(**params).fit(X), KMeans(**params).fit(other)
    np.testing.assert_array_equal(np.asarray(model.labels_), dense.labels_)
    assert model.inertia_ == pytest.approx(dense.inertia_)


def test_the_sample_is_drawn_by_weight():
    X, weights = np.repeat([[0.0], [1], [50]], 1000, axis=0), np.repeat([3.0, 1, 0], 1000)
    model = KMeans(1, max_samples=100, random_state=0).fit(X, sample_weight=weights)
    assert model.cluster_centers_.item() == 0.25
    assert model.inertia_ == -model.score(X, sample_weight=weights) == 750


def test_room_for_all_rows_changes_nothing():
    X = grid_blobs(6, 20)[0]
    fits = [KMeans(9, max_samples=size, random_state=0).fit(X) for size in (None, len(X))]
    np.testing.assert_array_equal(fits[0].cluster_centers_, fits[1].cluster_centers_)


def test_steps_on_a_sample_describe_all_rows():
    X, classes = grid_blobs(6, 100)
    model = KMeans(6, init=stuck_start(X, classes), refine=True, max_samples=200, random_state=0)
    steps = list(model.iter_fit(X))
    for step in steps:
        assert step.inertia == pytest.approx(np.square(X - step.centers[step.labels]).sum())
    assert steps[-1].is_swap
    assert steps[-1].inertia == model.inertia_ < 1.1 * reference.inertia(X, class_means(X, classes))


@pytest.mark.parametrize("value", [2, 0.5, "all"])
def test_a_sample_needs_a_row_for_each_cluster(value):
    with pytest.raises(
        ValueError, match="'max_samples' parameter must be an integer of at least 3"
    ):
        KMeans(3, max_samples=value).fit(np.eye(5))


def test_elbow_refuses_a_sample():
    with pytest.raises(TypeError, match="max_samples"):
        elbow(np.eye(20), max_samples=10)


def test_no_iterations_label_the_rows_by_the_start(backend):
    X, start = np.array([[0.0], [1], [10]]), np.array([[0.0], [4]])
    model = backend.kmeans(2, init=start, max_iter=0)
    assert not list(model.iter_fit(X))
    np.testing.assert_array_equal(model.cluster_centers_, start)
    assert model.labels_.tolist() == [0, 0, 1]
    assert (model.inertia_, model.n_iter_, model.converged_) == (37, 0, False)
    with pytest.raises(ValueError, match="'max_iter' parameter must be an integer of at least 1"):
        elbow(X, [1, 2], max_iter=0)


@pytest.mark.parametrize(("n_clusters", "is_same"), [(127, True), (128, False)])
def test_a_sample_starts_by_regions_from_fewer_clusters(n_clusters, is_same):
    X = np.random.default_rng(0).random((2000, 2))
    params = {"n_clusters": n_clusters, "max_samples": 1000, "max_iter": 0, "random_state": 0}
    auto, plus = (KMeans(init=init, **params).fit(X).inertia_ for init in ("auto", "k-means++"))
    assert auto == plus if is_same else auto < plus
