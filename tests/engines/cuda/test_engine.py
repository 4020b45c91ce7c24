"""What is particular to the cuda engine: its rechecks, its bounds, and what it spends."""

from unittest import mock

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans
from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd
from gpukmeans.algorithms.seeding import greedy_kmeans_plusplus
from gpukmeans.core.arrays import ScaledRows
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.cuda import tiles
from gpukmeans.engines.cuda.engine import CudaEngine
from gpukmeans.engines.cuda.kernels.ranking import best_two
from gpukmeans.engines.cuda.launcher import Launch, describe_gpu
from tests.engines.cuda.variants import prepared_engine
from tests.engines.cuda.work import last_work
from tests.support import reference
from tests.support.reference import mixture


@triton.jit
def rank_scores(scores, found, OWNERS: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    best, second = best_two(tl.load(scores + rows[:, None] * 128 + tl.arange(0, 128)), OWNERS)
    tl.store(found + rows, best)
    tl.store(found + 256 + rows, second)


def iterate(backend, X, centers, n_passes):
    """Lloyd's passes, each checked against the array engine's. Returns what each had to do."""
    engine = backend.engine(X)
    centers, work = centers.astype(engine.dtype), []
    assignment = engine.assignment(backend.put(centers))
    trusted = ArrayEngine(X.astype(engine.dtype)).assignment(centers)
    for _ in range(n_passes):
        means = assignment.step(backend.put(centers)).means.get()
        centers = trusted.step(centers).means
        assert_array_equal(assignment.labels.get(), trusted.labels)
        assert_array_equal(means, centers)
        work.append(last_work(assignment))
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
def test_offset_and_range_leave_no_row_undecided(cuda, n_features, dtype, scale, offset):
    X = (blobs(n_features, np.float64) * scale + offset).astype(dtype)
    work = iterate(cuda, X, X[:4], 2)
    assert [(done.n_undecided, done.n_crowded) for done in work] == [(0, 0)] * 2


@pytest.mark.parametrize("n_features", [2, 16])
@pytest.mark.parametrize("far", [1e8, 3e38])
def test_a_sentinel_is_the_only_undecided_row(cuda, n_features, far):
    X = blobs(n_features)
    X[4] = far
    for done in iterate(cuda, X, X[:5], 2):
        assert done.n_undecided + done.n_crowded <= 1


def test_a_row_that_no_screen_can_place_is_measured_in_one_go(cuda):
    X = mixture(150, 16, 5, np.float32)
    X[-1] = 1e8
    assert iterate(cuda, X, X[:100], 1)[0].n_crowded == 1


@pytest.mark.parametrize("n_features", [2, 16])
def test_cancellation_is_rechecked_and_does_not_mislead_seeding(cuda, n_features):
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
    assert (done.n_undecided, done.n_crowded) == (200, 0)


def test_rows_that_tie_with_every_centre_are_crowded(cuda):
    X = np.eye(70, dtype=np.float32)
    assert iterate(cuda, X, X[:60], 1)[0].n_crowded == 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_that_differ_in_their_last_bits_are_ordered_exactly(cuda, dtype):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(2, 24)).astype(dtype)
    across = centers[1] - centers[0]
    X = rng.normal(size=(64, 24))
    X = centers.mean(axis=0) + X - np.outer(X @ across, across) / (across @ across)
    assert iterate(cuda, X.astype(dtype), centers, 1)[0].n_undecided == 64


def test_image_like_rows_are_decided_by_the_recheck(cuda):
    rng = np.random.default_rng(0)
    brightness = rng.choice([0.1, 0.5, 0.9], size=(300, 1))
    X = (brightness + rng.normal(scale=0.002, size=(300, 48))).astype(np.float32)
    for done in iterate(cuda, X, X[:12], 2):
        assert done.n_undecided > 100
        assert done.n_crowded == 0


def test_bounds_skip_most_tiles_of_clustered_rows(cuda):
    rng = np.random.default_rng(0)
    sites = rng.normal(size=(512, 2)) @ rng.normal(size=(2, 16)) * 30
    X = (sites[rng.integers(512, size=2500)] + rng.normal(size=(2500, 16)) / 4).astype(np.float32)
    first, *others = iterate(cuda, X, sites, 4)
    all_tiles = 4 * 40
    assert first.n_active is None
    assert others[0].n_active < all_tiles / 2
    assert others[-1].n_active < all_tiles / 5


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_bounds_enclose_the_true_distances(cuda, monkeypatch, dtype):
    """Labels alone would show a bound that is slightly too tight only by luck."""
    monkeypatch.setattr(tiles, "break_even_share", lambda *_: 2)
    rng = np.random.default_rng(0)
    X = (rng.choice([20, 230], size=(300, 1)) + rng.normal(scale=3, size=(300, 24))).astype(dtype)
    engine, rows = cuda.engine(X), np.arange(len(X))
    centers = (X[:140] + rng.random((140, 24))).astype(np.float32)
    assignment = engine.assignment(cuda.put(centers))
    for _ in range(4):
        means = assignment.step(cuda.put(centers)).means.get()
        _, bounds, drifts, *_ = assignment._search.screening[0]._arguments
        labels = assignment.labels.get()
        distances = np.sqrt(reference.squared_distances(X, centers)) * engine._quantizer.scale
        assert np.all(distances[rows, labels] < bounds.upper.get())
        distances[rows, labels] = np.inf
        assert np.all(bounds.lower.get()[drifts.groups.get()] < distances.T)
        centers = means


@pytest.mark.parametrize(("n_features", "dtype"), [(2, np.float32), (3, np.uint8), (7, np.float64)])
def test_narrow_bounds_stay_below_the_true_distances(cuda, monkeypatch, n_features, dtype):
    monkeypatch.setattr(tiles, "narrow_break_even_share", lambda *_: 2)
    X = np.random.default_rng(0).uniform(0, 250, (400, n_features)).astype(dtype)
    engine = cuda.engine(X)
    centers = X[:40].astype(engine.dtype)
    assignment = engine.assignment(cuda.put(centers))
    for step in range(5):
        means = assignment.step(cuda.put(centers)).means.get()
        distances = np.sqrt(reference.squared_distances(X, centers)) * engine._quantizer.scale
        assert_array_equal(assignment.labels.get(), distances.argmin(axis=1))
        lower = assignment._search.screening[0]._arguments[2].lower.get()
        assert np.all(lower < np.sort(distances)[:, 1])
        assert (last_work(assignment).n_active is None) == (step == 0)
        centers = means


@pytest.mark.parametrize(("n_clusters", "has_bounds"), [(8, False), (100, True)])
def test_bounds_skip_most_narrow_rows_where_they_pay(cuda, n_clusters, has_bounds):
    rng = np.random.default_rng(0)
    sites = rng.uniform(0, 100, (n_clusters, 3))
    X = (sites[rng.integers(n_clusters, size=1500)] + rng.normal(size=(1500, 3))).astype(np.float32)
    n_active = iterate(cuda, X, sites, 3)[-1].n_active
    assert n_active < len(X) / 10 if has_bounds else n_active is None


@pytest.mark.parametrize("n_owners", [4, 16])
def test_the_best_two_are_found_in_every_place_of_a_tile(cuda, n_owners):
    rng = np.random.default_rng(0)
    scores = rng.integers(2, 100, (256, 128)).astype(np.float32)
    for lowest in 1, 0:  # 0 has each place twice, and 1 is often in its quarter or thread
        places = (np.arange(256) + lowest * rng.choice([1, 2, 8, 9, 32, 64, 77], 256)) % 128
        scores[np.arange(256), places] = lowest
    scores[::7] = np.maximum(scores[::7], 1)  # ties
    found = cuda.xp.empty((2, 256), np.int32)
    Launch(rank_scores, describe_gpu(0), 4, cuda.put(scores), found, OWNERS=n_owners)()
    best = found.get()[0]
    assert_array_equal(best & 127, scores.argmin(axis=1))
    assert_array_equal((found.get() & -128).view(np.float32).T, np.sort(scores)[:, :2])


def test_bounds_rest_while_they_skip_too_little(cuda):
    X = mixture(256, 16, 1, np.float32)
    assignment, left = cuda.engine(X).assignment(cuda.put(X[:40])), []
    for step in range(7):  # the centres jump until the last two passes
        centers = X[min(step, 4) * 40 :][:40]
        assignment.step(cuda.put(centers))
        assert_array_equal(assignment.labels.get(), reference.nearest(X, centers))
        left.append(last_work(assignment).n_active)
    assert left[:5] == [None, 4, None, None, None]
    assert left[5] <= 1
    assert left[6] <= 1


@pytest.mark.parametrize("n_groups", [1, 2])
def test_groups_hold_several_tiles_when_memory_is_short(cuda, monkeypatch, n_groups):
    monkeypatch.setattr(tiles, "affordable_groups", lambda *_: n_groups)
    X = mixture(450, 12, 9, np.float32)
    assert iterate(cuda, X, X[:300], 3)[1].n_active <= 4 * n_groups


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
    assignment = engine.assignment(centers := cuda.put(X[:140]))
    means = assignment.step(centers).means
    assert_array_equal(engine.nearest(cuda.put(X[100:])).get(), reference.nearest(X, X[100:]))
    expected = reference.nearest(X, means.get())
    assignment.step(means)
    assert_array_equal(assignment.labels.get(), expected)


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
    assert engine.value_range == trusted.value_range
    assert_array_equal(engine.take(cuda.put(np.array([7]))).get(), X[[7]])
    means = engine.batch_means(cuda.put(X[:5])).means
    assert_array_equal(means.get(), trusted.batch_means(X[:5]).means)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_small_types_are_screened_in_place(interpreted, dtype):
    cupy, _ = interpreted
    X = mixture(2000, 256, 1, dtype, spread=0.5)
    engine, centers = CudaEngine(cupy.asarray(X)), X[:4].astype(np.float32)
    _ = engine._stage
    before = cupy.machine.used_bytes
    assignment = engine.assignment(cupy.asarray(centers))
    assignment.step(cupy.asarray(centers))
    assert_array_equal(assignment.labels.get(), reference.nearest(X, centers))
    assert cupy.machine.used_bytes - before < X.size  # a copy would take twice that


@pytest.mark.parametrize(("n_features", "screen"), [(3, "screen_directly"), (64, "screen_once")])
def test_predict_reads_the_rows_in_one_kernel_and_copies_none(interpreted, n_features, screen):
    cupy, interpreter = interpreted
    X = mixture(4000, n_features, 5, np.float32)
    model = KMeans(5, init=X[:5], device="cpu").fit(X).set_params(device="cuda", engine="compiled")
    rows, machine = cupy.asarray(X), cupy.machine
    model.predict(rows[:9])
    interpreter.launches.clear()
    before = machine.peak_bytes = machine.used_bytes
    assert_array_equal(model.predict(rows).get(), model.labels_)
    few_rows = {
        "copy_rows",
        "fill_table",
        "take_narrow_centers",
        "recheck_undecided",
        "recheck_crowded",
    }
    assert {name: n for name, n in interpreter.launches.items() if name not in few_rows} == {
        screen: 1
    }
    assert machine.peak_bytes - before < 64 * len(X)


@pytest.mark.parametrize("n_features", [3, 16])
@pytest.mark.parametrize("row", [0, 299], ids=["sampled", "not-sampled"])
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (2e140, "limit")]
)
@pytest.mark.parametrize("scale", [0, 1, 1e139])
def test_labelling_sees_a_bad_value(cuda, n_features, row, value, word, scale):
    X = np.random.default_rng(0).random((300, n_features)) * scale
    model = cuda.kmeans(2)
    model.cluster_centers_, model.n_features_in_ = X[1:3], n_features
    X[row, -1] = value
    with pytest.raises(ValueError, match=f"(?=.*{word}).*row {row}, column {n_features - 1}"):
        model.predict(X)


@pytest.mark.parametrize("n_features", [3, 16])
def test_centres_of_another_type_and_layout_are_converted(cuda, n_features):
    X = blobs(n_features, n_rows=100)
    engine, plain = cuda.engine(X), cuda.put(X[:4])
    odd = cuda.put(np.asfortranarray(X[:4], np.float64))
    gains = [engine.seeder_at(given[:1]).screen(given) for given in (odd, plain)]
    assert_array_equal(*gains)
    means = [engine.assignment(given).step(given).means.get() for given in (odd, plain)]
    assert_array_equal(*means)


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


def spent(interpreter, call):
    """The host's launches, CuPy's operations, uploads and waits, and the memory that is kept."""
    machine = interpreter.machine
    counters = "operations", "uploads", "synchronisations", "used_bytes"

    def read():
        return np.array([interpreter.n_host_launches, *(getattr(machine, n) for n in counters)])

    before = read()
    call()
    return (read() - before).tolist()


@pytest.mark.parametrize(("n_features", "n_clusters"), [(3, 6), (3, 40), (16, 6)])
def test_a_pass_is_two_launches_and_the_host_looks_once_in_eight(
    interpreted, n_features, n_clusters
):
    cupy, interpreter = interpreted
    X = cupy.asarray(np.random.default_rng(0).random((1000, n_features), np.float32))
    assignment = CudaEngine(X).assignment(X[:n_clusters])
    means = assignment.step(assignment.step(X[:n_clusters]).means).means
    assert spent(interpreter, lambda: assignment.step(means)) == [2, 0, 0, 0, 0]
    passes, steps = lloyd(assignment, X[-n_clusters:], 100, Tolerance(0)), []
    assert spent(interpreter, lambda: steps.append(next(passes))) == [2 * 8, 1, 1, 1, 0]
    assert steps[0].number == 8


@pytest.mark.parametrize("n_features", [3, 16])
def test_a_seed_is_one_launch_and_nothing_else(interpreted, n_features):
    cupy, interpreter = interpreted
    X = mixture(300, n_features, 8, np.float32)
    seeding = greedy_kmeans_plusplus(CudaEngine(cupy.asarray(X)), 6, np.random.RandomState(0))
    for _ in range(3):
        next(seeding)
    assert spent(interpreter, lambda: next(seeding)) == [1, 0, 0, 0, 0]
    expected = finish(greedy_kmeans_plusplus(ArrayEngine(X), 6, np.random.RandomState(0)))
    assert_array_equal(finish(seeding).get(), expected)


@pytest.mark.parametrize(("n_features", "n_trials"), [(2, 1), (2, 40), (16, 40)])
def test_seeds_are_the_array_engines_and_repeat_the_first_once_no_row_is_left(
    cuda, n_features, n_trials
):
    X = np.tile(mixture(4, n_features, 4, np.float32), (30, 1))
    ours, theirs = (
        finish(greedy_kmeans_plusplus(engine, 6, np.random.RandomState(0), n_trials)).tolist()
        for engine in (cuda.engine(X), ArrayEngine(X))
    )
    assert ours == theirs
    assert ours[4:] == [ours[0]] * 2


@pytest.mark.parametrize(
    ("n_features", "n_clusters"), [(2, 8), (2, 100), (9, 8), (128, 4096), (768, 4096)]
)
def test_device_memory_keeps_to_its_limit_for_each_row(interpreted, n_features, n_clusters):
    """Without the limit's fixed 256 MB, which would hide any fault at this size."""
    cupy, interpreter = interpreted
    interpreter.is_dry = True
    spent = []
    for n_rows in 8192, 16384:
        X = mixture(n_rows, n_features, 1, np.float32)
        spent.append(_peak_bytes_of_a_fit(cupy, X, n_clusters))
    assert 30 < (spent[1] - spent[0]) / 8192 <= 0.75 * 4 * n_features + 64


def test_a_later_start_seeds_in_the_memory_of_the_last_ones_bounds(interpreted):
    cupy, _ = interpreted
    X, used = cupy.asarray(mixture(2000, 16, 3, np.float32)), []

    def init(X, n_clusters, random_state):
        used.append(cupy.machine.used_bytes)
        return X[:n_clusters]

    KMeans(3, init=init, n_init=2, max_iter=1, engine="compiled").fit(X)
    copies = (2 * 16 + 8) * (len(X) + 512)  # and the stage
    assert used[1] - used[0] < copies + 10 * len(X)  # the best labels, and the last


def test_each_start_has_memory_for_its_groups_of_bounds(interpreted, monkeypatch):
    """An assignment that outlived its start would leave the next a single group."""
    plan_tiles = mock.Mock(wraps=tiles.plan_tiles)
    monkeypatch.setattr(tiles, "plan_tiles", plan_tiles)
    X = interpreted[0].asarray(mixture(200, 16, 3, np.float32))
    KMeans(3, init="random", n_init=2, max_iter=1, engine="compiled").fit(X)
    max_groups = [call.args[2] for call in plan_tiles.call_args_list if call.args[1] == 3]
    assert [count > 1 for count in max_groups] == [True, True]


def _peak_bytes_of_a_fit(cupy, X, n_clusters):
    rows, centers, machine = cupy.asarray(X), cupy.asarray(X[:n_clusters]), cupy.machine
    before = machine.peak_bytes = machine.used_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_FIXED_BUDGET", 0)
        engine = prepared_engine(cupy, rows)
        for _ in range(2):  # the second start seeds beside the first one's state
            seeder = engine.seeder_at(centers[:1])
            seeder.screen(centers[:8])
            seeder = assignment = None
            assignment = engine.assignment(centers)
            assignment.step(centers)
            engine.squared_distances(centers, assignment.labels)
            best = assignment.labels.copy()
    assert len(best) == len(X)
    return machine.peak_bytes - before
