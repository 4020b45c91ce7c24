"""Sharing a kernel's items between threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from gpukmeans.core import threads
from gpukmeans.engines.jit import slots, thread_pool
from gpukmeans.engines.jit.compiler import routine
from gpukmeans.engines.jit.pointers import at


@routine
def _wait_for(cell, value):
    """Gives up in the end."""
    for n_looks in range(2_000_000):
        if slots._atomic_load(cell) == value:
            break
        slots._pause(n_looks)


@numba.njit(nogil=True)
def _sign(queue, visits, signatures, n_arrived, n_expected):
    """Note who took each item. Items wait until `n_expected` have begun."""
    for item in slots.claimed(queue):
        slots._fetch_and_increment(at(visits, item))
        if n_expected:
            slots._fetch_and_increment(at(n_arrived, 0))
            _wait_for(at(n_arrived, 0), n_expected)
        signatures[item] = queue.worker


def _run(n_items, cycles, n_expected=0):
    visits, signatures = np.zeros(n_items, np.int64), np.full(n_items, -1)
    thread_pool.ThreadPool().run(
        _sign, n_items, cycles, visits, signatures, np.zeros(1, np.int64), n_expected
    )
    return visits.tolist(), signatures.tolist()


def _run_many(seed):
    rng = np.random.default_rng(seed)
    for n_items, cycles in zip(rng.integers(0, 70, 500), 10 ** rng.uniform(2, 9, 500), strict=True):
        visits, signatures = _run(int(n_items), cycles)
        assert visits == [1] * n_items
        assert -1 not in signatures


@pytest.mark.parametrize("n_threads", [1, 2, 7])
def test_each_item_is_done_once_before_the_call_returns(use_threads, n_threads):
    use_threads(n_threads)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(_run_many, range(3)))


def test_helpers_join_in_then_sleep_and_are_woken_again(monkeypatch, use_threads):
    use_threads(3)
    monkeypatch.setattr(thread_pool, "_own", threading.local())
    for _ in range(3):
        with ThreadPoolExecutor(4) as pool:  # which waits for the helpers to leave
            monkeypatch.setattr(threads, "_pool", lambda pool=pool: pool)
            # On a busy machine, a helper may lose patience before the call is posted.
            assert any(_run(3, 1e6, n_expected=3)[1] == [0, 1, 2] for _ in range(300))


_BUSY_DAEMON = """
import threading, numpy as np
from gpukmeans.engines.jit import thread_pool
from gpukmeans.engines.cpu.engine import CpuEngine
thread_pool._PATIENCE = 2**24  # so that no gap between calls sends the helper away
engine, started = CpuEngine(np.random.default_rng(0).random((20000, 8))), threading.Event()
def keep_calling():
    while True:
        engine.nearest(engine.rows[:8])
        started.set()
threading.Thread(target=keep_calling, daemon=True).start()
started.wait()
"""


def test_a_daemon_threads_calls_do_not_keep_the_process_alive(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    subprocess.run([sys.executable, "-c", _BUSY_DAEMON], check=True, timeout=200)
