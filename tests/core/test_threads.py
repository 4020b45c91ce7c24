"""NumPy's work over many rows gives the same results in parts as it does whole."""

import sys
import threading
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from gpukmeans import KMeans
from gpukmeans.core import sampling, threads
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support.backends import assigned
from tests.support.reference import mixture


@pytest.fixture
def cut_into_parts(monkeypatch, use_threads):
    use_threads(3)
    return lambda: monkeypatch.setattr(threads, "_VALUES_IN_A_PART", 37)


def _weights(n_rows):
    weights = np.random.default_rng(0).integers(4, size=n_rows).astype(np.float32)
    weights[:80] = weights[-50:] = 0  # whole parts
    return weights


@pytest.mark.parametrize(
    ("setting", "expected"), [("3", 3), ("4,2", 4), ("", 8), ("0", 8), ("64", 8)]
)
def test_omp_num_threads_limits_the_thread_count(monkeypatch, use_threads, setting, expected):
    use_threads(8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.count_threads() == expected


@pytest.mark.parametrize(("limit", "expected"), [(1, 1), (3, 3), (64, 8)])
def test_threadpoolctl_limits_the_thread_count(monkeypatch, limit, expected):
    monkeypatch.setattr(threads, "_usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    with threadpool_limits(limit, user_api="openmp"):
        assert threads.count_threads() == expected


def test_helpers_that_are_slow_to_leave_do_not_multiply(use_threads):
    use_threads(3)
    may_leave, before = threading.Event(), set(threading.enumerate())
    for _ in range(20):
        threads.start_helper(may_leave.wait)
    started = set(threading.enumerate()) - before
    may_leave.set()
    assert len(started) == 3


@pytest.mark.skipif(
    getattr(sys, "_is_gil_enabled", lambda: True)(), reason="a race without the GIL"
)
def test_each_item_runs_once(use_threads):
    use_threads(4)
    for _ in range(20):
        done = []
        threads.map_on_threads(done.append, list(range(5000)))
        assert sorted(done) == list(range(5000))


def test_ctrl_c_leaves_the_helpers_nothing_to_do(use_threads, monkeypatch):
    use_threads(2)
    monkeypatch.setattr(threads, "start_helper", (helpers := []).append)
    function = mock.Mock(side_effect=[KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        threads.map_on_threads(function, list(range(9)))
    helpers[0]()
    assert function.call_count == 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_fit_takes_the_same_steps(cut_into_parts, metric, init):
    X = np.asfortranarray(mixture(600, 3, 9) * 100, np.int64)

    def steps():
        model = KMeans(12, init=init, n_init=1, metric=metric, refine=True, random_state=3)
        return [
            (s.labels.tolist(), s.inertia, s.n_changed) for s in model.iter_fit(X, _weights(600))
        ]

    whole = steps()
    cut_into_parts()
    assert steps() == whole


@pytest.mark.parametrize("count", [1, 5, 50, 700])
def test_the_farthest_rows_are_the_same_among_ties(cut_into_parts, count):
    engine = ArrayEngine(np.rint(mixture(600, 2, 3)), _weights(600).astype(float))
    assignment = assigned(engine, engine.rows[100:102])
    whole = assignment.farthest(count)
    cut_into_parts()
    assert_array_equal(assignment.farthest(count), whole)


def test_draws_meet_only_rows_with_weight(cut_into_parts):
    cut_into_parts()
    weights, shares = _weights(600).astype(float), np.array([1 - 2**-53, 0.0])
    assert_array_equal(sampling.draw_weighted(weights, shares), np.flatnonzero(weights)[[-1, 0]])
    assert sampling.draw_weighted(np.zeros(600), shares).tolist() == [600, 600]


@pytest.mark.parametrize("bad", [np.nan, -1, np.inf])
def test_a_bad_weight_in_any_part_is_named(cut_into_parts, bad):
    cut_into_parts()
    weights = _weights(600)
    weights[333] = bad
    with pytest.raises(ValueError, match="in row 333"):
        KMeans(2).fit(mixture(600, 2, 2), sample_weight=weights)


def test_a_failure_on_any_thread_reaches_the_caller(cut_into_parts):
    for failing in range(12):
        with pytest.raises(ZeroDivisionError):
            threads.map_on_threads(lambda item: 1 / item, [i - failing for i in range(12)])


def test_items_are_waited_for_even_if_their_helper_seemed_not_to_start(cut_into_parts, monkeypatch):
    has_begun, caller_is_done = threading.Event(), threading.Event()

    def submit(work):
        threading.Thread(target=work).start()
        has_begun.wait()
        raise RuntimeError("can't start new thread")

    def double(item):
        if item == 0:
            has_begun.set()
            caller_is_done.wait(0.2)
        return 2 * item

    monkeypatch.setattr(threads, "_pool", lambda: mock.Mock(submit=submit))
    assert threads.map_on_threads(double, [0, 1, 2, 3]) == [0, 2, 4, 6]
    caller_is_done.set()


def _blas_threads():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


def test_blas_has_one_thread_until_the_last_of_overlapping_callers_leaves(use_threads):
    use_threads(1)
    with threadpool_limits(2, "blas"):
        before, first, second = _blas_threads(), *(threads.one_blas_thread() for _ in range(2))
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert _blas_threads() <= {1}
        assert _blas_threads() == before
