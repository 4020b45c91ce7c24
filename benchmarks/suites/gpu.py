"""The suites on a GPU. The data is made, and the labels are judged, on the device."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from benchmarks import datasets
from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import Job, lloyd_job
from benchmarks.machine import synchronize
from benchmarks.races import race_default_fit, race_lloyd
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.suites.limits import MB, first_call_waits
from benchmarks.timing import median_seconds
from benchmarks.workloads import Workload, with_low_bits

PEERS = ["flashlib", "flash-kmeans", "cuml", "faiss-gpu"]
PIXELS = "pixels:10_000_000x3:k=64"
MEMORY_BOUND = "mixture:10_000_000x32:k=16"
SMALL = "mixture:100_000x128:k=256"
MIDDLE = "mixture:1_000_000x128:k=1024"
HARD = "patches:1_000_000x192:k=1024", "noise:1_000_000x128:k=1024"
COMPUTE_BOUND = "mixture:1_000_000x768:k=4096"
_fit = CONTENDERS["cuda"].fit


def _device_job(workload: Workload, dtype: DTypeLike = np.float32) -> Job:
    import cupy

    # PyTorch and FAISS can't use what CuPy's pool holds on to.
    cupy.get_default_memory_pool().free_all_blocks()
    job = lloyd_job(workload.rows(dtype, cupy), workload.k)
    synchronize()
    return job


def _finish(call: Callable[..., object], *args: object) -> None:
    call(*args)
    synchronize()


@step("gpu", PIXELS, MEMORY_BOUND, SMALL, MIDDLE, *HARD, COMPUTE_BOUND)
def float32(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float32 from the same random rows, with the data on the device (FAISS takes
    it through the host). Peers run at their default precision. flashlib, flash-kmeans and FAISS
    make 30 assignments where a fit makes 31; their labels are judged on one more, not timed."""
    yield race_lloyd(str(workload), ["cuda", "cuda-array", *PEERS], options, _device_job(workload))


@step("gpu-float16", "mixture:1_000_000x128:k=4096")
def float16(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations on float16 data on the device, by the method of `gpu`."""
    yield race_lloyd(str(workload), ["cuda", *PEERS], options, _device_job(workload, np.float16))


@step("gpu-limits", MIDDLE)
def float64(workload: Workload, options: Options) -> Iterator[Row]:
    """Fits are 30 iterations from random rows, with the data on the device."""
    job = _device_job(workload)
    wide = lloyd_job(with_low_bits(job.X), workload.k)
    single, double = median_seconds(options, partial(_fit, job), partial(_fit, wide))
    yield Figure(f"float64 against float32: {workload}", double / single, "×", at_most=1.5)


@step("gpu-limits", PIXELS, MIDDLE, COMPUTE_BOUND)
def memory(workload: Workload, options: Options) -> Iterator[Row]:
    """Memory is all that a new CuPy pool reserves in a fit; the budget is 0.75 of X, 64 bytes a
    row and 256 MB."""
    import cupy

    job, pool = _device_job(workload), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        _fit(job)
    budget = 0.75 * job.X.nbytes + 64 * workload.n + 256 * MB
    yield Figure(f"memory beyond X: {workload}", pool.total_bytes() / MB, "MB", at_most=budget / MB)
    pool.free_all_blocks()


@step("gpu-limits", MEMORY_BOUND, COMPUTE_BOUND)
def full_pass(workload: Workload, options: Options) -> Iterator[Row]:
    """A full pass is the whole `predict` call, counted as 2ndk operations and one read of X. Its
    ceilings are a copy of 1 GB, counting both read and write, and a float16 product of
    8192 × 8192 matrices."""
    import cupy

    job = _device_job(workload)
    X, model = job.X, _fit(job.but(max_iter=1))
    square = datasets.noise(8192, 8192, 1, cupy).astype(np.float16)
    source, target = cupy.ones((2, 250 * 10**6), np.float32)
    ours, matmul, copy = median_seconds(
        options,
        partial(_finish, model.predict, X),
        partial(_finish, square.dot, square),
        partial(_finish, cupy.copyto, target, source),
    )
    flops, bandwidth = 2 * len(square) ** 3 / matmul, 2 * source.nbytes / copy
    yield Figure("ceiling: float16 matmul", flops / 1e12, "TFLOP/s")
    yield Figure("ceiling: copy bandwidth", bandwidth / 1e9, "GB/s")
    of_matmul, of_copy = 2 * X.size * workload.k / ours / flops, X.nbytes / ours / bandwidth
    if of_copy > of_matmul:
        yield Figure(f"full pass, of bandwidth: {workload}", 100 * of_copy, "%", at_least=70)
    else:
        yield Figure(f"full pass, of matmul: {workload}", 100 * of_matmul, "%", at_least=50)


@step("gpu-limits", SMALL)
def compile_wait(workload: Workload, options: Options) -> Iterator[Row]:
    """A wait is a process's first `fit` and `predict` less its second, so it includes loading
    CuPy and Triton and starting CUDA."""
    cold, later = first_call_waits("cuda", workload)
    yield Figure(f"wait, later process: {workload}", later, "s")
    yield Figure(f"further wait, empty caches: {workload}", cold - later, "s", at_most=15)


@step("gpu-default", "mixture:1_000_000x128:k=256")
def default(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k, random_state=0).fit(X)` from host memory, against scikit-learn on all cores."""
    yield race_default_fit(str(workload), ["auto", "sklearn"], options, workload.rows(), workload.k)
