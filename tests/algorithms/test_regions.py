from unittest import mock

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from gpukmeans import KMeans, elbow
from gpukmeans.algorithms import regions
from gpukmeans.algorithms.lloyd import finish
from gpukmeans.core.arrays import to_host
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support import reference
from tests.support.blobs import HARD_SCALES, class_means, grid_blobs

K = regions.MIN_CLUSTERS


def start(engine, n_clusters):
    return to_host(finish(regions.start_by_regions(engine, n_clusters, np.random.RandomState(0))))


def mixture(n_rows, n_features, n_clusters=K):
    rng = np.random.default_rng(0)
    classes = np.arange(n_rows) % n_clusters
    means = rng.normal(scale=3, size=(n_clusters, n_features))
    return (means[classes] + rng.normal(size=(n_rows, n_features))).astype(np.float32), classes


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_rows", [300, 900])
def test_the_start_has_the_same_bits_on_every_engine(backend, n_rows, is_weighted):
    X = mixture(n_rows, 10)[0]
    weights = np.random.default_rng(1).exponential(size=n_rows).round(1) if is_weighted else None
    expected = start(ArrayEngine(X, weights), 5)
    np.testing.assert_array_equal(start(backend.engine(X, weights), 5), expected)


def test_subnormal_rows_give_the_same_start(array_backend):
    X = mixture(300, 3)[0] * np.float32(1e-40)
    np.testing.assert_array_equal(start(array_backend.engine(X), 5), start(ArrayEngine(X), 5))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_dask_chunks_give_the_same_fit(metric):
    X = mixture(3000, 10)[0]
    chunked = pytest.importorskip("dask.array").from_array(X, chunks=(1100, -1))
    whole, parts = (KMeans(K, random_state=0, metric=metric).fit(rows) for rows in (X, chunked))
    np.testing.assert_array_equal(parts.cluster_centers_, whole.cluster_centers_)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["array", "compiled"])
def test_a_gpu_gives_the_same_fit(engine):
    X = mixture(3000, 10)[0]
    params = {"n_clusters": K, "random_state": 0, "max_samples": 2500}
    on_gpu = KMeans(device="cuda", engine=engine, **params).fit(X)
    on_cpu = KMeans(device="cpu", **params).fit(X)
    np.testing.assert_array_equal(on_gpu.cluster_centers_, on_cpu.cluster_centers_)
    np.testing.assert_array_equal(on_gpu.labels_, on_cpu.labels_)


def test_the_default_fit_finds_the_clusters_of_a_large_mixture():
    X, classes = mixture(20 * K, 32)
    model = KMeans(K, random_state=0).fit(X)
    assert model.converged_
    assert model.inertia_ < 1.003 * reference.inertia(X, class_means(X, classes))
    np.testing.assert_array_equal(model.labels_, reference.nearest(X, model.cluster_centers_))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_it_ends_no_higher_than_kmeans_plusplus(metric):
    rng = np.random.default_rng(0)
    X, weights = rng.standard_t(4, size=(20 * K, 6)), rng.exponential(size=20 * K)
    auto, plus = (
        KMeans(K, init=init, metric=metric, random_state=0).fit(X, sample_weight=weights)
        for init in ("auto", "k-means++")
    )
    assert plus.inertia_ != auto.inertia_ < 1.003 * plus.inertia_


@pytest.mark.parametrize(("n_clusters", "convert"), [(K - 1, np.asarray), (K, csr_matrix)])
def test_few_clusters_and_sparse_rows_get_kmeans_plusplus(n_clusters, convert):
    X = convert(mixture(1500, 3)[0])
    auto, plus = (KMeans(n_clusters, init=i, random_state=0).fit(X) for i in ("auto", "k-means++"))
    np.testing.assert_array_equal(auto.cluster_centers_, plus.cluster_centers_)


def test_the_passes_over_all_rows_do_not_grow_with_k():
    X = np.random.default_rng(0).random((5000, 2))

    def count(n_clusters):
        engine = mock.Mock(wraps=(inner := ArrayEngine(X)), xp=np, data=inner.data)
        start(engine, n_clusters)
        names = [call[0] for call in engine.method_calls]
        return [name for name in names if name not in ("subset", "over", "as_centers")]

    assert count(64) == count(1024) == ["draw_by_distance", "nearest"]


def test_a_row_that_the_sample_misses_still_gets_a_centre():
    X = np.random.default_rng(0).random((200_000, 1))
    X[54_321] = 1.25
    with mock.patch.object(regions, "_FAR_SURPLUS", 0):
        assert 1.25 in start(ArrayEngine(X), 200)


def test_each_of_many_outliers_takes_one_centre():
    X = np.random.default_rng(0).random((50_000, 2))
    X[:60] = np.random.default_rng(1).normal(scale=1e4, size=(60, 2))
    centers = start(ArrayEngine(X), 100)
    assert (np.abs(centers - 0.5).max(axis=1) > 1).sum() == 60


def test_a_sentinel_takes_one_centre_and_leaves_the_rest_as_good():
    X, classes = mixture(20 * K, 32, K - 1)
    model = KMeans(K, random_state=0).fit(np.vstack([X, np.full((1, 32), 1e12, np.float32)]))
    assert model.inertia_ < 1.003 * reference.inertia(X, class_means(X, classes))


def test_rows_of_zero_weight_attract_nothing():
    X = np.random.default_rng(0).random((4000, 2))
    X[::2] += 100
    assert start(ArrayEngine(X, np.arange(4000.0) % 2), 100).max() < 1


@pytest.mark.parametrize(("dtype", "scale", "offset"), HARD_SCALES)
def test_it_works_at_any_scale_and_offset(dtype, scale, offset):
    X, classes = grid_blobs(9)
    X = (X * scale + offset).astype(dtype)
    with mock.patch.object(regions, "MIN_CLUSTERS", 9):
        labels = KMeans(9, random_state=0).fit_predict(X)
    assert len(set(zip(classes, labels, strict=True))) == len(set(labels)) == 9


@pytest.mark.parametrize("copies", [1, 7])
def test_as_many_distinct_rows_as_clusters_each_get_a_centre(copies):
    X = np.random.default_rng(0).standard_t(2, size=(K, 3)).repeat(copies, axis=0)
    assert KMeans(K, random_state=0).fit(X).inertia_ == 0


@pytest.mark.parametrize("n_distinct", [1, 100])
def test_too_few_distinct_rows_give_the_usual_warning(n_distinct):
    X = np.arange(2000.0)[:, None] % n_distinct
    with pytest.warns(UserWarning, match=rf"distinct clusters \({n_distinct}\)"):
        assert KMeans(K, random_state=0).fit(X).inertia_ == 0


def test_elbow_tries_the_start():
    X = mixture(1500, 3)[0]
    result = elbow(X, [K], n_init=2)
    assert result.inertias[0] <= KMeans(K, random_state=0).fit(X).inertia_
