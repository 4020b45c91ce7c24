"""The suites on a GPU. The data is made, and the labels are judged, on the device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import Job, estimator, fit_estimator, race_lloyd, synchronize
from benchmarks.cpu import race_default_fit
from benchmarks.limits import MB, first_call_waits
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds
from benchmarks.workloads import Workload, parse, starting_centers
from gpukmeans.core.types import Array

PEERS = ["flashlib", "flash-kmeans", "cuml", "faiss-gpu"]
FLOAT32 = parse(
    "pixels:10_000_000x3:k=64",
    "mixture:10_000_000x32:k=16",
    "mixture:100_000x128:k=256",
    "mixture:1_000_000x128:k=1024",
    "patches:1_000_000x192:k=1024",
    "noise:1_000_000x128:k=1024",
    "mixture:1_000_000x768:k=4096",
)
_MEMORY_BOUND, _MIDDLE, _COMPUTE_BOUND = FLOAT32[1], FLOAT32[3], FLOAT32[6]


def _device_rows(workload: Workload, dtype: Any = np.float32) -> Array:
    import cupy

    # PyTorch and FAISS can't use what CuPy's pool holds on to.
    cupy.get_default_memory_pool().free_all_blocks()
    X = workload.rows(dtype, cupy)
    synchronize()
    return X


def _synchronized_seconds(options: Options, *calls: Callable[[], Any]) -> list[float]:
    def finish(call: Callable[[], Any]) -> None:
        call()
        synchronize()

    return median_seconds(options, *(partial(finish, call) for call in calls))


@step("gpu", FLOAT32, needs_gpu=True)
def float32(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float32 from the same random rows, with the data on the device (FAISS takes
    it through the host). Peers run at their default precision. flashlib, flash-kmeans and FAISS
    make 30 assignments where a fit makes 31; their labels are judged on one more, not timed."""
    names = ["cuda", "cuda-array", *PEERS]
    yield race_lloyd(str(workload), _device_rows(workload), workload.k, names, options)


@step("gpu-float16", parse("mixture:1_000_000x128:k=4096"), needs_gpu=True)
def float16(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations on float16 data on the device, by the method of `gpu`."""
    X = _device_rows(workload, np.float16)
    yield race_lloyd(str(workload), X, workload.k, ["cuda", *PEERS], options)


@step("gpu-limits", [_MIDDLE], needs_gpu=True)
def float64(workload: Workload, options: Options) -> Iterator[Row]:
    """Fits are 30 iterations from random rows, with the data on the device."""
    X = _device_rows(workload)
    # The factor fills the low bits, which a widened float32 leaves at zero.
    tables = X, X.astype(np.float64) * (1 + np.pi / 1000)
    jobs = (Job(rows, starting_centers(rows, workload.k)) for rows in tables)
    single, double = _synchronized_seconds(
        options, *(partial(fit_estimator, "cuda", job) for job in jobs)
    )
    yield Figure(f"float64 against float32: {workload}", double / single, "×", at_most=1.5)


@step("gpu-limits", [FLOAT32[0], _MIDDLE, _COMPUTE_BOUND], needs_gpu=True)
def memory(workload: Workload, options: Options) -> Iterator[Row]:
    """Memory is all that a new CuPy pool reserves in a fit; the budget is 0.75 of X, 64 bytes a
    row and 256 MB."""
    import cupy

    X = _device_rows(workload)
    job = Job(X, starting_centers(X, workload.k))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        fit_estimator("cuda", job)
    budget = 0.75 * X.nbytes + 64 * len(X) + 256 * MB
    yield Figure(f"memory beyond X: {workload}", pool.total_bytes() / MB, "MB", at_most=budget / MB)
    pool.free_all_blocks()


@step("gpu-limits", [_MEMORY_BOUND, _COMPUTE_BOUND], needs_gpu=True)
def full_pass(workload: Workload, options: Options) -> Iterator[Row]:
    """A full pass is the whole `predict` call, counted as 2ndk operations and one read of X. Its
    ceilings are a copy of 1 GB, counting both read and write, and a float16 product of
    8192 × 8192 matrices."""
    import cupy

    X = _device_rows(workload)
    model = estimator("cuda", workload.k, init=starting_centers(X, workload.k), max_iter=1).fit(X)
    square = Workload("noise", 8192, 8192, 1).rows(np.float16, cupy)
    source, target = cupy.ones((2, 250 * 10**6), np.float32)
    ours, matmul, copy = _synchronized_seconds(
        options,
        partial(model.predict, X),
        partial(square.dot, square),
        partial(cupy.copyto, target, source),
    )
    flops, bandwidth = 2 * len(square) ** 3 / matmul, 2 * source.nbytes / copy
    yield Figure("ceiling: float16 matmul", flops / 1e12, "TFLOP/s")
    yield Figure("ceiling: copy bandwidth", bandwidth / 1e9, "GB/s")
    of_matmul, of_copy = 2 * X.size * workload.k / ours / flops, X.nbytes / ours / bandwidth
    if of_copy > of_matmul:
        yield Figure(f"full pass, of bandwidth: {workload}", 100 * of_copy, "%", at_least=70)
    else:
        yield Figure(f"full pass, of matmul: {workload}", 100 * of_matmul, "%", at_least=50)


@step("gpu-limits", [FLOAT32[2]], needs_gpu=True)
def compile_wait(workload: Workload, options: Options) -> Iterator[Row]:
    """A wait is a process's first `fit` and `predict` less its second, so it includes loading
    CuPy and Triton and starting CUDA."""
    cold, later = first_call_waits("cuda", workload)
    yield Figure(f"wait, later process: {workload}", later, "s")
    yield Figure(f"further wait, empty caches: {workload}", cold - later, "s", at_most=15)


@step("gpu-default", parse("mixture:1_000_000x128:k=256"), needs_gpu=True)
def default(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k, random_state=0).fit(X)` from host memory, against scikit-learn on all cores."""
    yield race_default_fit(str(workload), workload.rows(), workload.k, ["auto", "sklearn"], options)
