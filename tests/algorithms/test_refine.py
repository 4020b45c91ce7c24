from unittest import mock

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpukmeans import KMeans
from gpukmeans.algorithms import refine, split_merge
from gpukmeans.algorithms.split_merge import find_merges, find_splits
from gpukmeans.core.arrays import to_host
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support import reference
from tests.support.backends import assigned, interpreted_gpu, strict_gpu
from tests.support.blobs import HARD_SCALES, class_means, grid_blobs, stuck_start


def test_a_swap_frees_a_stuck_fit(backend):
    X, classes = grid_blobs(6, 20)
    start = stuck_start(X, classes)
    plain = backend.kmeans(6, init=start).fit(X)
    refined = backend.kmeans(6, init=start, refine=True).fit(X)
    best = reference.inertia(X, class_means(X, classes))
    assert plain.inertia_ > 3 * best
    assert refined.inertia_ == pytest.approx(best)
    assert refined.converged_
    assert refined.n_iter_ == plain.n_iter_
    np.testing.assert_array_equal(refined.labels_, reference.nearest(X, refined.cluster_centers_))


@pytest.mark.parametrize("scale", [1, 1e-40])
def test_a_gpu_proposes_the_swaps_that_the_host_does(backend, scale):
    X, classes = grid_blobs(6, 20)
    X = (X * scale).astype(np.float32)
    assignment = assigned(backend.engine(X), stuck_start(X, classes).astype(np.float32))

    def propose():
        return [to_host(found) for found in refine._propose(assignment, scale**2, refine.QUICK)]

    on_host = propose()
    with mock.patch.object(split_merge, "_MAX_VALUES_ON_HOST", 0):
        np.testing.assert_array_equal(propose(), on_host)
    assert on_host


def test_small_centres_are_swapped_without_array_operations_on_the_gpu():
    X, classes = grid_blobs(6, 20)
    with interpreted_gpu() as (cupy, _):
        from gpukmeans.engines.cuda.engine import CudaEngine

        assignment = assigned(CudaEngine(cupy.asarray(X)), stuck_start(X, classes))
        assignment.cluster_weights = mock.Mock(return_value=assignment.cluster_weights())
        before = cupy.machine.operations
        assert list(refine._propose(assignment, 1.0, refine.QUICK))
        assert cupy.machine.operations == before


def test_large_centres_stay_on_the_gpu():
    X = np.random.default_rng(0).random((1200, 768), np.float32)
    with strict_gpu() as cupy:
        assignment = assigned(ArrayEngine(cupy.asarray(X)), X[:128])
        before = cupy.machine.operations
        find_merges(assignment.centers, np.ones(128))
        assert cupy.machine.operations > before
        assert isinstance(find_splits(assignment, np.ones(128)).axes, cupy.ndarray)


@pytest.mark.parametrize("spread", [0.1, 0.25])
def test_the_default_fit_finds_every_blob(spread):
    X, classes = grid_blobs(49, spread=spread)
    best = KMeans(49, init=class_means(X, classes)).fit(X).inertia_

    def n_found(**params):
        fits = (KMeans(49, random_state=seed, **params).fit(X) for seed in range(10))
        return sum(fit.inertia_ < 1.005 * best for fit in fits)

    assert n_found() == 10
    assert n_found(refine=False) <= 5


@pytest.mark.parametrize(("dtype", "scale", "offset"), HARD_SCALES)
def test_swaps_work_at_any_scale_and_offset(dtype, scale, offset):
    X, classes = grid_blobs(6)
    X = (X * scale + offset).astype(dtype)
    model = KMeans(6, init=stuck_start(X.astype(float), classes), refine=True).fit(X)
    assert len(set(zip(classes, model.labels_, strict=True))) == 6


def test_a_sentinel_keeps_its_centre_and_hides_no_swap():
    X, classes = grid_blobs(6, 5000, dtype=np.float32)
    start = np.vstack([stuck_start(X, classes), [1e8, 1e8]])
    model = KMeans(7, init=start, refine=True).fit(np.vstack([X, start[-1:]], dtype=np.float32))
    assert model.inertia_ == pytest.approx(reference.inertia(X, class_means(X, classes)))


def test_rows_of_zero_weight_are_absent(backend):
    X, classes = grid_blobs(6, 20)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X)) * 1e6
    model = backend.kmeans(6, init=stuck_start(X, classes), refine=True)
    alone = model.fit(X, sample_weight=weights).cluster_centers_
    model.fit(np.vstack([X[:30] + 50, X]), sample_weight=np.r_[np.zeros(30), weights])
    np.testing.assert_array_equal(model.cluster_centers_, alone)
    assert len(set(zip(classes, model.labels_[30:], strict=True))) == 6


def test_a_few_heavy_rows_attract_a_centre():
    X, classes = grid_blobs(3, 20_000, spread=0.001)
    X = np.vstack([X, [[9, 9], [9, 10]]])
    weights = np.r_[np.ones(len(classes)), 1e9, 1e9]
    start = np.vstack([class_means(X[:-2], classes), [9, 9.5]])
    model = KMeans(4, init=start, refine=True).fit(X, sample_weight=weights)
    assert model.labels_[-1] != model.labels_[-2]


def test_an_unconverged_fit_is_left_alone():
    X = grid_blobs(25)[0]
    fits = [KMeans(25, max_iter=1, random_state=3, refine=flag).fit(X) for flag in (True, False)]
    assert not fits[0].converged_
    np.testing.assert_array_equal(fits[0].cluster_centers_, fits[1].cluster_centers_)


def test_a_swap_that_fails_leaves_no_trace(backend):
    X, classes = grid_blobs(6, 20)
    start = class_means(X, classes)
    plain = backend.kmeans(6, init=start).fit(X)
    bad = backend.put(stuck_start(X, classes))
    with mock.patch.object(refine, "_propose", return_value=[bad]) as propose:
        refined = backend.kmeans(6, init=start, refine=True).fit(X)
    assert propose.call_count == 1
    assert refined.inertia_ == plain.inertia_
    np.testing.assert_array_equal(refined.labels_, plain.labels_)
    np.testing.assert_array_equal(refined.cluster_centers_, plain.cluster_centers_)


@pytest.mark.parametrize("n_features", [2, 16, 200])
def test_noise_is_not_worth_a_single_pass(n_features):
    X = np.random.default_rng(0).normal(size=(4000, n_features))
    with mock.patch.object(refine, "_try", wraps=refine._try) as trial:
        assert KMeans(8, random_state=0).fit(X).converged_
    assert trial.call_count == 0


@pytest.mark.parametrize("n_clusters", [3, 17, 29, 30])
def test_k_near_n_never_ends_higher(n_clusters):
    X = np.random.default_rng(1).normal(size=(30, 3))
    plain, refined = (KMeans(n_clusters, random_state=0, refine=f).fit(X) for f in (False, True))
    assert refined.inertia_ <= plain.inertia_
    assert refined.inertia_ == pytest.approx(reference.inertia(X, refined.cluster_centers_))


def test_auto_refines_only_after_kmeans_plusplus():
    X = grid_blobs(25)[0]

    def inertia(**params):
        return KMeans(25, init="random", n_init=1, random_state=0, **params).fit(X).inertia_

    assert inertia() == inertia(refine=False) > inertia(refine=True)


@pytest.mark.parametrize("value", ["yes", 1, None])
def test_bad_values_are_refused(value):
    with pytest.raises(ValueError, match="'refine' parameter must be 'auto', True or False"):
        KMeans(2, refine=value).fit(np.eye(3))


def test_gains_and_costs_worked_out_by_hand(backend):
    # 100 rows at each of x = 0 and 2, and 100 at x = 10.
    X = np.repeat([[0.0, 5], [2, 5], [10, 5]], 100, axis=0)
    assignment = assigned(backend.engine(X), np.array([[1.0, 5], [10, 5]]))
    weights = to_host(assignment.cluster_weights())
    assert weights.tolist() == [200, 100]
    merges, splits = find_merges(assignment.centers, weights), find_splits(assignment, weights)
    assert merges.partners.tolist() == [1, 0]
    np.testing.assert_allclose(merges.costs, 200 * 100 / 300 * 9**2)
    np.testing.assert_allclose(splits.gains, [200, 0], rtol=0.01)
    halves = to_host(splits.halves(assignment.centers, np.array([0])))[:, 0]
    np.testing.assert_allclose(np.sort(halves, axis=0), [[0, 5], [2, 5]], atol=1e-12)


def test_few_rows_in_many_dimensions_promise_no_false_gain():
    engine = ArrayEngine(np.random.default_rng(0).normal(size=(4000, 500)))
    assignment = assigned(engine, np.zeros((1, 500)))
    # Cutting a unit Gaussian gains 2/π a row.
    assert find_splits(assignment, to_host(assignment.cluster_weights())).gains[0] < 4000


@pytest.mark.parametrize("n_features", [2, 40])
def test_splits_and_merges_have_the_same_bits_on_every_device(backend, n_features):
    X = np.random.default_rng(0).normal(size=(1500, n_features)).astype(np.float32)

    def find(engine):
        assignment = assigned(engine, X[:300])
        weights = to_host(assignment.cluster_weights())
        found = *find_splits(assignment, weights), *find_merges(assignment.centers, weights)
        return [to_host(part) for part in found]

    for found, expected in zip(find(backend.engine(X)), find(ArrayEngine(X)), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("n_features", [2, 40])
def test_many_centres_find_their_cheapest_partners_beside_a_far_one(n_features):
    rng = np.random.default_rng(0)
    centers, weights = rng.normal(size=(500, n_features)), rng.uniform(1, 2, 500)
    centers[0] = 1e9
    table = cdist(centers, centers, "sqeuclidean") / np.add.outer(1 / weights, 1 / weights)
    np.fill_diagonal(table, np.inf)
    merges = find_merges(centers, weights)
    np.testing.assert_array_equal(merges.partners[1:], table.argmin(axis=1)[1:])
    np.testing.assert_allclose(merges.costs[1:], table.min(axis=1)[1:])
