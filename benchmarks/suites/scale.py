"""Data beyond one engine: on Dask workers, in a mapped file, and streamed to a GPU."""

import logging
import os
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import psutil

from benchmarks.contenders import Contender
from benchmarks.jobs import lloyd_job
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.suites.limits import MB, in_fresh_process
from benchmarks.timing import median_seconds, race
from benchmarks.workloads import Workload
from gpukmeans import KMeans, precompile

_ON_DASK = "mixture:50000x16:k=10", "mixture:2000000x64:k=256"
_MIN_ROWS_FOR_TARGETS = 10**6
_ROWS_PER_PART = 2**18


@contextmanager
def _on_two_workers(X: np.ndarray) -> Iterator[Any]:
    """X as a Dask array, of which each of two one-thread worker processes holds two chunks."""
    import dask.array as da
    import distributed

    with distributed.Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        silence_logs=logging.ERROR,
    ) as client:
        client.run(precompile)
        workers = 2 * sorted(client.nthreads())
        yield da.concatenate(
            [
                da.from_delayed(client.scatter(part, [worker]), part.shape, part.dtype)
                for part, worker in zip(np.array_split(X, 4), workers, strict=True)
            ]
        )


def _fit_and_label(model: Any, X: Any) -> Any:
    np.asarray(model.fit(X).labels_)
    return model


@step("scale", *_ON_DASK)
def workers(workload: Workload, options: Options) -> Iterator[Row]:
    """Two one-thread Dask workers on loopback, which already hold X, are timed against two threads
    in one process: for 30 iterations from random rows, and for the default fit. Both times include
    fetching the labels."""
    X = workload.rows()
    limit = 1.5 if workload.n >= _MIN_ROWS_FOR_TARGETS else None
    cases = {"30 iterations": lloyd_job(X, workload.k).params, "default fit": {"random_state": 0}}
    with _on_two_workers(X) as chunked, mock.patch.dict(os.environ, OMP_NUM_THREADS="2"):
        for name, params in cases.items():
            models = [KMeans(workload.k, device="cpu", **params) for _ in range(2)]
            calls = map(partial(partial, _fit_and_label), models, (chunked, X))
            remote, local = median_seconds(options, *calls)
            title = f"{name}: {workload}"
            yield Figure(f"two workers, {title}", remote, "s")
            yield Figure(f"two workers against two threads, {title}", remote / local, "×", limit)
            yield Figure(f"their inertia, {title}", models[0].inertia_ / models[1].inertia_, "×")


@step("scale", *_ON_DASK)
def against_dask_ml(workload: Workload, options: Options) -> Iterator[Row]:
    """Against dask-ml, both run 10 iterations from the same rows on those workers. The target is
    3× at 2,000,000 rows."""
    X = workload.rows()
    params = lloyd_job(X, workload.k, n_iter=10).params

    def fit(contender: Contender, **changes: int) -> Any:
        return _fit_and_label(contender.call("KMeans", workload.k, **params | changes), chunked)

    with _on_two_workers(X) as chunked, warnings.catch_warnings(action="ignore"):
        yield race(
            f"on Dask: {workload}",
            ["cpu-auto", "dask-ml"],
            options,
            call=fit,
            judge=lambda model: {"iterations": int(model.n_iter_)},
            warm_up=partial(fit, max_iter=1),
        )


def _write_file(path: Path, workload: Workload, dtype: str) -> None:
    """In parts, which repeat one set of rows with fresh noise. The mixture has k means."""
    rows = workload._replace(n=min(workload.n, _ROWS_PER_PART), k=-(-4 * workload.k // 3)).rows()
    file = np.lib.format.open_memmap(path, "w+", dtype, (workload.n, workload.d))
    rng = np.random.default_rng(0)
    for start in range(0, workload.n, len(rows)):
        part = rows + rng.random(rows.shape, np.float32) / 4
        file[start : start + len(rows)] = 100 * part[: workload.n - start]
    file.flush()


def _fit_file(path: Path, k: int) -> tuple[float, int, int]:
    peak, is_done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not is_done.wait(0.005):
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))

    (watcher := threading.Thread(target=watch)).start()
    try:
        start = time.perf_counter()
        model = KMeans(k, device="cpu", random_state=0).fit(np.load(path, mmap_mode="r"))
        return time.perf_counter() - start, model.n_iter_, peak
    finally:
        is_done.set()
        watcher.join()


def _mapped(workload: Workload, dtype: str) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        _write_file(path := Path(folder, "rows.npy"), workload, dtype)
        title = f"{path.stat().st_size / MB:,.0f} MB of {dtype}, {workload}"
        seconds, n_iter, peak = in_fresh_process({}, _fit_file, path, workload.k)
    yield Figure(f"own memory: {title}", peak / MB, "MB", at_most=1000)
    yield Figure(f"fit of {n_iter} iterations: {title}", seconds, "s")


@step("scale", "mixture:200000x64:k=16", "mixture:16000000x64:k=16", "mixture:64000000x16:k=8")
def mapped_floats(workload: Workload, options: Options) -> Iterator[Row]:
    """A mapped file gets one default fit, in a new process. Its own memory is the peak of the
    resident set less the pages that files back (on Linux), libraries and `labels_` included."""
    yield from _mapped(workload, "float32")


@step("scale", "mixture:8000000x64:k=8")
def mapped_integers(workload: Workload, options: Options) -> Iterator[Row]:
    """Wide integers are converted a part at a time."""
    yield from _mapped(workload, "int64")


def _fit_under_cap(folder: str, k: int, cap: int) -> tuple[float, KMeans]:
    import dask.dataframe as dd

    table, process = dd.read_parquet(folder), psutil.Process()
    model = KMeans(k, device="cpu", engine="compiled", max_iter=10, random_state=0)
    model.fit(table.partitions[:2])  # which loads the kernels and starts the threads
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + cap,) * 2)
    start = time.perf_counter()
    model.fit(table)
    return time.perf_counter() - start, model


@step("scale", "mixture:4000000x32:k=8")
def parquet_files(workload: Workload, options: Options) -> Iterator[Row]:
    """64 Parquet files get one fit through Dask, without a client. Beyond its loaded
    libraries, the process may take a quarter of their size (by Linux's `RLIMIT_DATA`)."""
    import pandas as pd

    X, title = workload.rows(), f"Parquet files of 4× the memory, {workload}"
    with TemporaryDirectory() as folder:
        for number, part in enumerate(np.array_split(X, 64)):
            path = Path(folder, f"{number}.parquet")
            pd.DataFrame(part).rename(columns=str).to_parquet(path, use_dictionary=False)
        # Arrow's own allocator reserves a gigabyte ahead, which would escape the cap.
        arguments = {"ARROW_DEFAULT_MEMORY_POOL": "system"}, _fit_under_cap, folder, workload.k
        seconds, model = in_fresh_process(*arguments, X.nbytes // 4)
    expected = KMeans(**model.get_params()).fit(X)
    yield Figure(f"fit of {model.n_iter_} iterations: {title}", seconds, "s")
    n_different = int(np.count_nonzero(model.cluster_centers_ != expected.cluster_centers_))
    yield Figure(f"centres' values that differ: {title}", n_different, at_most=0)


@step("gpu-scale", "mixture:1000000x64:k=100", "mixture:16000000x128:k=256")
def streaming(workload: Workload, options: Options) -> Iterator[Row]:
    """Streaming is forced by limiting CuPy's pool to the size of X, and timed for 10 iterations
    against the fit that uploads X once."""
    import cupy

    X = workload.rows()
    params = lloyd_job(X, workload.k, n_iter=10).params
    whole, streamed = (KMeans(workload.k, device="cuda", **params) for _ in range(2))
    (at_once,) = median_seconds(options, partial(whole.fit, X))
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    limit = pool.get_limit()
    pool.set_limit(max(X.nbytes, 2**28))
    try:
        (in_parts,) = median_seconds(options, partial(streamed.fit, X))
    finally:
        pool.set_limit(limit)
    yield Figure(f"streamed: {workload}", in_parts, "s")
    yield Figure(f"streamed against resident: {workload}", in_parts / at_once, "×")
    n_different = int(np.count_nonzero(whole.labels_ != streamed.labels_))
    yield Figure(f"labels that differ: {workload}", n_different, at_most=0)
