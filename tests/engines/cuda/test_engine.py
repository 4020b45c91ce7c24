"""What is particular to the cuda engine: its tiers, its bounds, and what it spends."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans
from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd
from gpukmeans.algorithms.seeding import greedy_kmeans_plusplus
from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import ScaledRows
from gpukmeans.engines.cuda.engine import CudaEngine
from tests import reference
from tests.engines.cuda.variants import prepared_engine
from tests.reference import mixture


def iterate(backend, X, centers, n_passes):
    """Lloyd's passes, each checked against the array engine's. Returns what each had to do."""
    engine = backend.engine(X)
    trusted, work = ArrayEngine(X.astype(engine.dtype)), []
    centers = centers.astype(engine.dtype)
    for _ in range(n_passes):
        means = engine.reassign(backend.put(centers)).means.get()
        centers = trusted.reassign(centers).means
        assert_array_equal(engine.labels.get(), trusted.labels)
        assert_array_equal(means, centers)
        work.append(engine.last_work())
    return work


def blobs(n_features, dtype=np.float32, n_rows=400):
    """Four well separated blobs, whose first four rows lie one in each."""
    rng = np.random.default_rng(0)
    means = rng.choice([-8.0, 8.0], (4, n_features))
    means[:, 0] = -24, -8, 8, 24
    return (means[np.arange(n_rows) % 4] + rng.normal(size=(n_rows, n_features))).astype(dtype)


@pytest.mark.parametrize("n_features", [2, 16])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (np.float32, 1e-3, 40.75),
        (np.float32, 300, 1.7e9),
        (np.float64, 1, 1.7e12),
        (np.float32, 1e19, 0),
        (np.float32, 1e-25, 0),
        (np.float64, 1e130, 0),
        (np.float64, 1e-130, 0),
        (np.float16, 1, 1000),
    ],
)
def test_offset_and_range_leave_no_row_in_doubt(cuda, n_features, dtype, scale, offset):
    X = (blobs(n_features, np.float64) * scale + offset).astype(dtype)
    work = iterate(cuda, X, X[:4], 2)
    assert [(done.n_doubtful, done.n_crowded) for done in work] == [(0, 0)] * 2


@pytest.mark.parametrize("n_features", [2, 16])
@pytest.mark.parametrize("far", [1e8, 3e38])
def test_a_sentinel_is_the_only_row_in_doubt(cuda, n_features, far):
    X = blobs(n_features)
    X[4] = far
    for done in iterate(cuda, X, X[:5], 2):
        assert done.n_doubtful + done.n_crowded <= 1


def test_a_row_that_no_screen_can_place_is_measured_in_one_go(cuda):
    X = mixture(150, 16, 5, np.float32)
    X[-1] = 1e8
    assert iterate(cuda, X, X[:100], 1)[0].n_crowded == 1


@pytest.mark.parametrize("n_features", [2, 16])
def test_cancellation_is_settled_and_does_not_mislead_seeding(cuda, n_features):
    X = np.random.default_rng(0).normal(scale=0.05, size=(200, n_features))
    X[:, 0] += np.resize([1e4, -1e4, 1e4 + 1, 1 - 1e4], len(X))
    X = X.astype(np.float32)
    iterate(cuda, X, X[:4], 2)
    seeds = [
        finish(greedy_kmeans_plusplus(engine, 5, np.random.RandomState(0))).tolist()
        for engine in (cuda.engine(X), ArrayEngine(X))
    ]
    assert seeds[0] == seeds[1]


def test_rows_on_twin_centres_try_no_rival(cuda):
    X = np.repeat(blobs(16, n_rows=2), 100, axis=0)
    done = iterate(cuda, X, X[::2], 1)[0]
    assert (done.n_doubtful, done.n_crowded) == (200, 0)


def test_rows_that_tie_with_every_centre_skip_the_second_tier(cuda):
    X = np.eye(70, dtype=np.float32)
    assert iterate(cuda, X, X[:60], 1)[0].n_crowded == 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_that_differ_in_their_last_bits_are_ordered_exactly(cuda, dtype):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(2, 24)).astype(dtype)
    across = centers[1] - centers[0]
    X = rng.normal(size=(64, 24))
    X = centers.mean(axis=0) + X - np.outer(X @ across, across) / (across @ across)
    assert iterate(cuda, X.astype(dtype), centers, 1)[0].n_doubtful == 64


def test_image_like_rows_are_settled_by_the_second_tier(cuda):
    rng = np.random.default_rng(0)
    brightness = rng.choice([0.1, 0.5, 0.9], size=(300, 1))
    X = (brightness + rng.normal(scale=0.002, size=(300, 48))).astype(np.float32)
    for done in iterate(cuda, X, X[:12], 2):
        assert done.n_doubtful > 100
        assert done.n_crowded == 0


def test_bounds_skip_most_tiles_of_clustered_rows(cuda):
    rng = np.random.default_rng(0)
    sites = rng.normal(size=(512, 2)) @ rng.normal(size=(2, 16)) * 30
    X = (sites[rng.integers(512, size=2500)] + rng.normal(size=(2500, 16)) / 4).astype(np.float32)
    first, *later = iterate(cuda, X, sites, 4)
    all_tiles = 4 * 40
    assert first.n_tiles is None
    assert later[0].n_tiles < all_tiles / 2
    assert later[-1].n_tiles < all_tiles / 5


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_bounds_enclose_the_true_distances(cuda, monkeypatch, dtype):
    """Labels alone would show a bound that is slightly too tight only by luck."""
    monkeypatch.setattr("gpukmeans.engines.cuda.tiles.break_even_share", lambda *_: 2)
    rng = np.random.default_rng(0)
    X = (rng.choice([20, 230], size=(300, 1)) + rng.normal(scale=3, size=(300, 24))).astype(dtype)
    engine, rows = cuda.engine(X), np.arange(len(X))
    centers = (X[:140] + rng.random((140, 24))).astype(np.float32)
    for _ in range(4):
        means = engine.reassign(cuda.put(centers)).means.get()
        bounds, labels = engine._loop[0].bounds, engine.labels.get()
        distances = np.sqrt(reference.squared_distances(X, centers)) * engine._framing[0].scale
        assert np.all(distances[rows, labels] < bounds.upper.get())
        distances[rows, labels] = np.inf
        assert np.all(bounds.lower.get()[bounds.groups.get()] < distances.T)
        centers = means


def test_bounds_rest_while_they_skip_too_little(cuda):
    X = mixture(256, 16, 1, np.float32)
    engine, tiles = cuda.engine(X), []
    for step in range(7):  # the centres jump until the last two passes
        centers = X[min(step, 4) * 40 :][:40]
        engine.reassign(cuda.put(centers))
        assert_array_equal(engine.labels.get(), reference.nearest(X, centers))
        tiles.append(engine.last_work().n_tiles)
    assert tiles[:5] == [None, 4, None, None, None]
    assert tiles[5] <= 1
    assert tiles[6] <= 1


@pytest.mark.parametrize("n_groups", [1, 2])
def test_groups_hold_several_tiles_when_memory_is_short(cuda, monkeypatch, n_groups):
    monkeypatch.setattr("gpukmeans.engines.cuda.engine.affordable_groups", lambda *_: n_groups)
    X = mixture(450, 12, 9, np.float32)
    assert iterate(cuda, X, X[:300], 3)[1].n_tiles <= 4 * n_groups


def test_rivals_are_found_in_every_sweep(cuda):
    centers = mixture(1700, 9, 1, np.float32)
    centers[-20:] = np.nextafter(centers[:20], np.float32(9))
    X = centers[:20] + np.random.default_rng(1).normal(scale=0.01, size=(20, 9)).astype(np.float32)
    labels = cuda.engine(X).nearest(cuda.put(centers)).get()
    assert_array_equal(labels, reference.nearest(X, centers))
    assert 0 < np.count_nonzero(labels >= 1680) < 20


def test_measuring_between_passes_leaves_the_bounds_whole(cuda):
    X = mixture(300, 16, 6, np.float32)
    engine = cuda.engine(X)
    means = engine.reassign(cuda.put(X[:140])).means
    assert_array_equal(engine.nearest(cuda.put(X[100:])).get(), reference.nearest(X, X[100:]))
    expected = reference.nearest(X, means.get())
    engine.reassign(means)
    assert_array_equal(engine.labels.get(), expected)


@pytest.mark.parametrize("n_features", [3, 16])
def test_bfloat16_is_read_as_it_is(cuda, n_features):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    X = (mixture(200, n_features, 5) * 1e20).astype(bfloat16)
    iterate(cuda, X, X[:5], 2)


@pytest.mark.parametrize(("n_features", "dtype"), [(3, np.float32), (16, np.uint8)])
def test_scaled_rows_act_as_their_float64_products(cuda, n_features, dtype):
    stored, scales = mixture(200, n_features, 5, dtype), np.random.default_rng(0).random(200)
    X = stored * scales[:, None]
    engine = cuda.engine_type(ScaledRows(cuda.put(stored), cuda.put(scales)))
    trusted = ArrayEngine(X)
    assert engine.magnitudes == trusted.magnitudes
    assert_array_equal(engine.take(cuda.put(np.array([7]))).get(), X[[7]])
    assert_array_equal(engine.reassign(cuda.put(X[:5])).means.get(), trusted.reassign(X[:5]).means)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_small_types_are_screened_in_place(interpreted, dtype):
    cupy, _ = interpreted
    X = mixture(300, 256, 1, dtype, spread=0.5)
    engine, centers = CudaEngine(cupy.asarray(X)), X[:4].astype(np.float32)
    _ = engine.survey
    before = cupy.machine.used_bytes
    labels = engine.nearest(cupy.asarray(centers))
    assert_array_equal(labels.get(), reference.nearest(X, centers))
    assert cupy.machine.used_bytes - before < X.nbytes / 8


def test_distances_survive_squares_beyond_float32(cuda):
    X = np.array([[0, 0], [3e25, 4e25], [3e-25, 4e-25]], np.float32)
    assert_allclose(cuda.engine(X).distances(cuda.put(X[:1])).get()[:, 0], [0, 5e25, 5e-25], 1e-6)


def test_a_fit_is_the_array_engines_however_often_the_host_looks(cuda):
    X = mixture(400, 10, 4, np.float32, spread=0.5)
    ours = cuda.kmeans(4, init=X[:4], tol=0).fit(X)
    theirs = KMeans(4, init=X[:4], tol=0, device="cpu", engine="array").fit(X)
    assert (ours.engine_, ours.device_) == ("cuda", "cuda:0")
    assert ours.n_iter_ == theirs.n_iter_ > 8
    assert_array_equal(ours.cluster_centers_, theirs.cluster_centers_)
    assert_array_equal(ours.labels_, theirs.labels_)


@pytest.mark.parametrize(("n_features", "n_launches"), [(3, 5), (16, 8)])
def test_a_pass_is_a_few_launches_and_nothing_else(interpreted, n_features, n_launches):
    cupy, interpreter = interpreted
    X = cupy.asarray(mixture(200, n_features, 1, np.float32))
    engine, machine = CudaEngine(X), cupy.machine
    means = engine.reassign(X[:6]).means
    interpreter.launches.clear()
    before = machine.synchronisations, machine.operations, machine.uploads, machine.used_bytes
    engine.reassign(means)
    assert interpreter.launches.total() == n_launches
    assert before == (
        machine.synchronisations,
        machine.operations,
        machine.uploads,
        machine.used_bytes,
    )


def test_the_host_looks_once_in_eight_passes_and_never_while_seeding(interpreted):
    cupy, interpreter = interpreted
    engine = CudaEngine(cupy.asarray(mixture(600, 16, 1, np.float32)))
    engine.reassign(engine.take(cupy.arange(3)))
    before = cupy.machine.synchronisations
    centers = engine.take(finish(greedy_kmeans_plusplus(engine, 3, np.random.RandomState(0))))
    assert cupy.machine.synchronisations == before
    interpreter.launches.clear()
    engine.reassign(centers[::-1])
    operations = cupy.machine.operations
    assert next(lloyd(engine, centers, 100, Tolerance(0))).number == 8
    assert interpreter.launches["screen_groups"] == 1 + 8
    assert cupy.machine.operations - operations <= 2 * 8
    assert cupy.machine.synchronisations - before <= 2  # the flags and the signals


@pytest.mark.parametrize(("n_features", "n_clusters"), [(2, 8), (9, 8), (128, 4096), (768, 4096)])
def test_device_memory_keeps_to_its_limit_for_each_row(interpreted, n_features, n_clusters):
    """Without the limit's fixed 256 MB, which would hide any fault at this size."""
    cupy, interpreter = interpreted
    interpreter.is_dry = True
    spent = []
    for n_rows in 8192, 16384:
        X = mixture(n_rows, n_features, 1, np.float32)
        spent.append(_peak_bytes_of_a_fit(cupy, X, n_clusters))
    assert 30 < (spent[1] - spent[0]) / 8192 <= 0.75 * 4 * n_features + 64


def _peak_bytes_of_a_fit(cupy, X, n_clusters):
    rows, centers, machine = cupy.asarray(X), cupy.asarray(X[:n_clusters]), cupy.machine
    before = machine.peak_bytes = machine.used_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpukmeans.engines.cuda.tiles._FIXED_BUDGET", 0)
        engine = prepared_engine(cupy, rows)
        for _ in range(2):  # the second start seeds beside the first one's state
            engine.start_seeding(centers[:1])
            engine.gains(centers[:8])
            engine.forget_labels()
            engine.reassign(centers)
            engine.errors(centers, engine.labels)
            best = engine.labels.copy()
    assert len(best) == len(X)
    return machine.peak_bytes - before
