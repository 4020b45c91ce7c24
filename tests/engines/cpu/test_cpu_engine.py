"""What is particular to the cpu engine: its bounds' margins, sizes, threads and targets."""

import gc
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from unittest import mock

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV

from gpukmeans import KMeans, MiniBatchKMeans, elbow
from gpukmeans.core import threads
from gpukmeans.engines.cpu import quantized
from gpukmeans.engines.cpu.engine import CpuEngine
from gpukmeans.engines.cpu.kernels import measure
from gpukmeans.engines.cpu.kernels.layout import locate
from gpukmeans.engines.jit import compiler, thread_pool
from tests.engines.cpu.tiles import QuantizedEngine
from tests.support import reference
from tests.support.awkward import make_drift, make_huddle, make_problem
from tests.support.reference import mixture

COMPILED = {"device": "cpu", "engine": "compiled"}


def _without(*fields):
    """Zero some of what the centres tell the bounds."""
    update = quantized.QuantizedRows.update_panels

    def update_and_spoil(self, panels, *arguments):
        update(self, panels, *arguments)
        for field in fields:
            getattr(panels, field)[:] = 0

    return mock.patch.object(quantized.QuantizedRows, "update_panels", update_and_spoil)


@pytest.mark.parametrize("field", ["drifts", "group_drifts"])
def test_creeping_centres_catch_a_bound_that_is_not_loosened(field):
    X, series = make_drift(0, 130, 70)
    assignment, n_wrong = QuantizedEngine(X).assignment(series[0]), 0
    with _without(field):
        for centers in series:
            assignment.step(centers)
            n_wrong += np.count_nonzero(assignment.labels != reference.nearest(X, centers))
    assert n_wrong > 0


def test_near_ties_catch_a_bound_without_the_centres_rounding():
    problems = [make_problem(seed) for seed in range(70)]
    with _without("slacks", "group_roundings"):
        found = [QuantizedEngine(X).nearest(centers) for X, centers, _ in problems]
    assert any(
        (labels != reference.nearest(X, centers)).any()
        for labels, (X, centers, _) in zip(found, problems, strict=True)
    )


def test_bounds_spare_rows_that_cannot_change():
    X = mixture(2000, 64, 40, spread=5)
    centers = KMeans(40, random_state=0).fit(X).cluster_centers_
    engine = CpuEngine(X)
    assignment = engine.assignment(centers)
    assignment.step(centers)
    codes = engine._kept.codes
    codes.words[:] = codes.half_norms[:] = 0  # a row that is screened goes astray
    assert assignment.step(centers + 1e-3).signals[0] == 0


def test_an_assignment_outlasts_one_that_lays_the_codes_out_anew():
    X = mixture(2000, 40, 9)
    engine = QuantizedEngine(X)
    in_lanes = engine.assignment(X[:3])
    in_lanes.step(X[:3])
    engine.assignment(X[:60]).step(X[:60])
    in_lanes.step(X[3:6])
    assert_array_equal(in_lanes.labels, reference.nearest(X, X[3:6]))


def test_offsets_past_2_to_the_31():
    n_rows, n_features = 2**21 + 100, 1024
    X = np.zeros((n_rows, n_features), np.uint8)  # untouched pages take no memory
    X[-3:] = 200
    model = KMeans(2, init=[[1] * n_features, [190] * n_features], tol=0, max_iter=1, **COMPILED)
    assert np.flatnonzero(model.fit(X).labels_).tolist() == [n_rows - 3, n_rows - 2, n_rows - 1]
    assert model.cluster_centers_[:, -1].tolist() == [0, 200]


def test_rows_times_clusters_past_2_to_the_31_with_65537_clusters():
    X = np.random.default_rng(0).random((70_000, 2))
    X[-3:] += 50
    init = np.vstack([X[:65_536], [40, 40]])
    model = KMeans(len(init), init=init, max_iter=2, **COMPILED).fit(X)
    assert np.flatnonzero(model.labels_ == 65_536).tolist() == [69_997, 69_998, 69_999]
    assert_array_equal(model.labels_[-100:], reference.nearest(X[-100:], model.cluster_centers_))


def test_too_many_features_go_to_the_array_engine():
    X = mixture(3, 2**18 + 1, 2, np.float32)
    assert KMeans(2, init=X[:2], device="cpu").fit(X).engine_ == "array"
    with pytest.raises(ValueError, match="at most 262,144 features"):
        KMeans(2, **COMPILED).fit(X)


def _inertia(seed=0):
    return (
        KMeans(20, max_iter=5, random_state=seed, **COMPILED).fit(mixture(30_000, 40, 9)).inertia_
    )


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_fits(use_threads):
    use_threads(3)
    expected = _inertia()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_inertia).get(timeout=120) == expected


def test_threads_fit_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(_inertia, range(4))) == [_inertia(seed) for seed in range(4)]


def test_a_grid_search_in_worker_processes():
    search = GridSearchCV(
        KMeans(random_state=0, **COMPILED), {"n_clusters": [1, 4]}, cv=2, n_jobs=2
    )
    assert search.fit(mixture(400, 3, 4)).best_params_ == {"n_clusters": 4}


def test_ctrl_c_is_seen_within_a_pass(monkeypatch):
    monkeypatch.setattr(thread_pool, "CYCLES_PER_WAVE", 10**6)
    expected, kernel, calls = _inertia(), quantized.assign_rows, []

    def interrupted(queue, *arguments):
        calls.append(queue.end)
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        kernel(queue, *arguments)

    engine = CpuEngine(mixture(200_000, 40, 9))
    with mock.patch.object(quantized, "assign_rows", interrupted), pytest.raises(KeyboardInterrupt):
        engine.assignment(engine.rows[:20]).step(engine.rows[:20])
    assert max(calls) < engine.data.n_blocks
    assert _inertia() == expected


_CHECK_PROBLEMS = """
from gpukmeans.engines.jit.cache import KernelCache
KernelCache.load_overload = KernelCache.save_overload = lambda *_: None  # files keep no assembly
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.cpu.kernels import assign
from tests.engines.cpu.tiles import DirectEngine, QuantizedEngine
from tests.support.awkward import make_problem
for seed in range(21):
    X, centers, weights = make_problem(seed)
    labels = DirectEngine(X).nearest(centers[:5])
    assert (labels == ArrayEngine(X).nearest(centers[:5])).all()
    ours, plain = (kind(X, weights).assignment(centers) for kind in (QuantizedEngine, ArrayEngine))
    for _ in range(3):
        means = ours.step(centers).means
        centers = plain.step(centers).means
        assert (ours.labels == plain.labels).all() and (means == centers).all()
print(*assign.assign_rows.generic.inspect_asm().values())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("name", "features", "has_ymm"),
    [("haswell", "+avx,+avx2,+fma,+bmi,+popcnt", True), ("x86-64", "", False)],
    ids=["avx2", "portable-128-bit"],
)
def test_narrower_vectors_give_the_same_bits(name, features, has_ymm):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", _CHECK_PROBLEMS]
    assembly = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    assert b"zmm" not in assembly
    assert (b"ymm" in assembly) == has_ymm


def test_huddled_centres_catch_a_margin_that_ignores_rounding():
    X, centers = make_huddle(0, 300, 4, 2000)
    with _without("group_radii", "group_roundings"):
        assert (QuantizedEngine(X).nearest(centers) != reference.nearest(X, centers)).any()


def test_a_matrix_keeps_its_memory_alive():
    result = np.empty((4, 4))
    matrix, is_alive = locate(result), weakref.ref(result)
    del result
    assert is_alive().ctypes.data == matrix.address


def test_a_fit_goes_on_when_the_pool_has_closed(monkeypatch, use_threads):
    use_threads(3)
    expected = _inertia()
    with ThreadPoolExecutor() as closed:
        monkeypatch.setattr(threads, "_pool", lambda: closed)
    assert _inertia() == expected


@pytest.mark.parametrize("share", [0.001, 0.15, 0.4])
def test_far_rows_leave_the_codes_their_resolution(share):
    X = mixture(5000, 40, 9, np.float32)
    clean = CpuEngine(X)._quantized(1).codes.quantizer.scale
    X[np.random.default_rng(0).random(len(X)) < share] = -9999
    assert CpuEngine(X)._quantized(1).codes.quantizer.scale > clean / 2


def test_no_input_changes_the_types_that_a_kernel_is_called_with(monkeypatch):
    seen, call = {}, compiler.Kernel.__call__

    def note_types(kernel, *arguments):
        kinds = tuple(map(numba.typeof, arguments))
        assert seen.setdefault(kernel, kinds) == kinds
        call(kernel, *arguments)

    monkeypatch.setattr(compiler.Kernel, "__call__", note_types)
    X = np.abs(mixture(120, 40, 4)) + 1
    frozen = X.copy()
    frozen.flags.writeable = False
    tables = X, frozen, X[:, :3], X.astype("f2"), X.astype("u1"), np.asfortranarray(X, "f4")
    weights = None, frozen[:, 0], 2, np.arange(120) % 3
    for rows, weight, metric in zip(tables, cycle(weights), cycle(["euclidean"] * 2 + ["cosine"])):
        params = COMPILED | {"metric": metric, "random_state": 0}
        for model in (
            KMeans(5, max_iter=3, **params),
            MiniBatchKMeans(np.int8(3), max_iter=1, **params),
        ):
            model.fit(rows, sample_weight=weight).transform(rows[::2])
            model.score(rows, sample_weight=weight)
    KMeans(3, init=X[[0, 0, 1]], tol=1, **COMPILED).fit(X)
    elbow(X, range(1, 3), **COMPILED)
    assert len(seen) >= 9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_rows", "n_features"), [(600, 3), (523, 16), (521, 77), (40, 4200)])
def test_contiguous_columns_are_read_in_squares_with_the_same_result(n_rows, n_features, dtype):
    X = mixture(n_rows, n_features, 5, dtype)
    beside_nan = np.full((n_rows + 9, n_features + 9), np.nan, dtype, order="F")
    columns = beside_nan[1 : n_rows + 1, :n_features]
    columns[:] = X
    by_rows, by_columns = (KMeans(6, random_state=0, **COMPILED).fit(rows) for rows in (X, columns))
    assert_array_equal(by_columns.cluster_centers_, by_rows.cluster_centers_)
    assert_array_equal(by_rows.predict(columns), by_rows.labels_)
    assert_array_equal(by_rows.transform(columns), by_rows.transform(X))
    centers, labels = by_rows.cluster_centers_, by_rows.labels_
    squares = (CpuEngine(rows).squared_distances(centers, labels) for rows in (X, columns))
    assert_array_equal(*squares)
    assert by_rows.score(columns) == by_columns.score(X) == -by_rows.inertia_


@pytest.mark.parametrize("is_enabled", [False, True])
def test_compiling_leaves_the_garbage_collector_as_it_was(monkeypatch, is_enabled):
    monkeypatch.setattr(measure.find_value_range, "_entry", None)
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert CpuEngine(np.eye(2)).value_range == (1, 1)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("row", [0, 25_000, -1])
def test_the_value_range_of_many_short_rows_misses_no_value(order, row):
    X = np.ones((50_003, 3), np.float32, order=order)
    X[row] = 0.25, 0, 8
    assert CpuEngine(X).value_range == (0.25, 8)
