"""Costs other than speed against a peer: waits, threads, memory, growth, ceilings, hard data."""

import multiprocessing
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import joblib
import numpy as np

from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import Job, lloyd_job
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds
from benchmarks.workloads import Workload

MB = 1e6
_CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
_fit = CONTENDERS["cpu"].fit


def in_fresh_process(environment: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def caches_in(folder: str) -> dict[str, str]:
    """The environment in which every compiler keeps its cache under this folder."""
    return {name: os.path.join(folder, name) for name in _CACHE_VARIABLES}


def _seconds_per_iteration(options: Options, *jobs: Job) -> list[float]:
    calls = [partial(_fit, job) for job in jobs]
    times = median_seconds(options, *calls)
    return [seconds / call().n_iter_ for call, seconds in zip(calls, times, strict=True)]


def _first_call_wait(contender: str, workload: Workload) -> float:
    job = Job(workload.rows(), workload.k, {"max_iter": 10, "random_state": 0})
    clock = [time.perf_counter()]
    for _ in range(2):
        CONTENDERS[contender].fit(job).predict(job.X)
        clock.append(time.perf_counter())
    first, second = np.diff(clock)
    return float(first - second)


def first_call_waits(contender: str, workload: Workload) -> list[float]:
    """In a process whose compilers' caches are empty, and in the next one."""
    with TemporaryDirectory() as folder:
        caches = caches_in(folder)
        return [in_fresh_process(caches, _first_call_wait, contender, workload) for _ in range(2)]


@step("limits", "pixels:100000x3:k=64", "mixture:50000x64:k=100")
def compile_wait(workload: Workload, options: Options) -> Iterator[Row]:
    """A wait is a process's first `fit` and `predict` on the compiled engine, less its second."""
    cold, later = first_call_waits("cpu", workload)
    yield Figure(f"wait, empty cache: {workload}", cold, "s", at_most=10)
    yield Figure(f"wait, later process: {workload}", later, "s", at_most=1)


@step("limits")
def import_time(options: Options) -> Iterator[Row]:
    """Imports are timed in new processes."""

    def seconds(module: str) -> float:
        code = f"from time import perf_counter as t; s = t(); import {module}; print(t() - s)"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    extras = [seconds("gpukmeans") - seconds("sklearn.cluster") for _ in range(options.repeats)]
    yield Figure("import, beyond sklearn.cluster's", median(extras), "s", at_most=0.1)


def _time_fit(workload: Workload, options: Options) -> float:
    return median_seconds(options, partial(_fit, lloyd_job(workload.rows(), workload.k)))[0]


@step("limits", "pixels", "mixture16", "mixture64")
def threads(workload: Workload, options: Options) -> Iterator[Row]:
    """Threads are set by OMP_NUM_THREADS, and fits are 30 iterations from random rows."""
    one, two = (
        in_fresh_process({"OMP_NUM_THREADS": count}, _time_fit, workload, options)
        for count in ("1", "2")
    )
    yield Figure(f"two threads against one: {workload}", one / two, "×", at_least=1.7)


def _peak_bytes(job: Job) -> int:
    tracemalloc.start()
    try:
        _fit(job)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@step("limits", "tall", "mixture64", "many")
def memory(workload: Workload, options: Options) -> Iterator[Row]:
    """Memory is the peak that tracemalloc sees in a fit with seeding; the budget is half of X,
    64 bytes a row and 64 MB."""
    X = workload.rows()
    job = Job(X, workload.k, {"max_iter": 5, "random_state": 0})
    _fit(job._replace(X=X[: 2 * workload.k]))  # Loading the compiler isn't the fit's memory.
    peak, budget = _peak_bytes(job), X.nbytes / 2 + 64 * len(X) + 64 * MB
    yield Figure(f"memory beyond X: {workload}", peak / MB, "MB", at_most=budget / MB)


@step("limits", "mixture:200000x16:k=10", "mixture:50000x64:k=100")
def growth(workload: Workload, options: Options) -> Iterator[Row]:
    """Growth is from the stated rows to ten times as many."""
    jobs = [lloyd_job(each.rows(), each.k) for each in (workload, workload.scaled(10))]
    small, large = _seconds_per_iteration(options, *jobs)
    yield Figure(f"growth of an iteration's time: {workload}", large / small, "×", at_most=12)
    small, large = map(_peak_bytes, jobs)
    yield Figure(f"growth of memory: {workload}", large / small, "×", at_most=12)


@step("limits", "mixture:2000000x32:k=4", "mixture64", "mixture384")
def full_pass(workload: Workload, options: Options) -> Iterator[Row]:
    """A full pass is `predict`, counted as 2ndk operations and one read of X. Its ceilings are
    sgemm on 2048 × 2048 matrices, and all cores taking the maximum of 512 MB."""
    X = workload.rows()
    model = _fit(lloyd_job(X, workload.k, n_iter=1))
    square = np.ones((2048, 2048), np.float32)
    blocks = np.ones((128, 10**6), np.float32)
    with ThreadPoolExecutor(joblib.cpu_count()) as pool:
        ours, sgemm, read = median_seconds(
            options,
            partial(model.predict, X),
            partial(np.matmul, square, square, out=np.empty_like(square)),
            lambda: list(pool.map(np.max, blocks)),
        )
    flops, bandwidth = 2 * len(square) ** 3 / sgemm, blocks.nbytes / read
    yield Figure("ceiling: sgemm", flops / 1e9, "GFLOP/s")
    yield Figure("ceiling: memory bandwidth", bandwidth / 1e9, "GB/s")
    n_operations = 2 * X.size * workload.k
    yield Figure(f"full pass, of sgemm: {workload}", 100 * n_operations / ours / flops, "%")
    yield Figure(f"full pass, of bandwidth: {workload}", 100 * X.nbytes / ours / bandwidth, "%")


@step("limits", "mixture:500000x3:k=64", "mixture:100000x64:k=100")
def hard_data(workload: Workload, options: Options) -> Iterator[Row]:
    """Hard data is timed per iteration against the clean mixture: moved by 10,000; with one row
    of 1e8; and with many ties, as whole numbers (d < 16) or one-hot groups of 8 columns."""
    X = workload.rows()
    sentinel = X.copy()
    sentinel[len(X) // 2] = 1e8
    if workload.d < 16 or workload.d % 8:
        tied = np.rint(2 * X)
    else:
        groups = X.reshape(len(X), -1, 8)
        tied = (groups == groups.max(axis=2, keepdims=True)).reshape(X.shape).astype(X.dtype)
    cases = {"offset": (X + 10_000, None), "sentinel": (sentinel, 2), "ties": (tied, 2)}
    tables = X, *(rows for rows, _ in cases.values())
    jobs = (lloyd_job(rows, workload.k) for rows in tables)
    clean, *others = _seconds_per_iteration(options, *jobs)
    for (name, (_, limit)), seconds in zip(cases.items(), others, strict=True):
        yield Figure(f"{name} against clean: {workload}", seconds / clean, "×", at_most=limit)
