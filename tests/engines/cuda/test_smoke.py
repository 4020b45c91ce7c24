"""The first things to try on a GPU: the launcher's convention, and then each kernel once."""

import threading
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal

from gpukmeans.core.devices import wait_for_gpu
from gpukmeans.engines.cuda import launcher, self_check
from gpukmeans.engines.cuda.launcher import Graph, Launch, Multiple, describe_gpu, later


class Mixed(NamedTuple):
    small: Any
    large: Any
    nested: Any


@triton.jit
def echo(given, out, mixed, absent, single, double, OFFSET: tl.constexpr):
    row = out + 6 * tl.program_id(0)
    tl.store(row, tl.load(given + tl.program_id(0)).to(tl.float64) + OFFSET)
    tl.store(row + 1, mixed.small.to(tl.float64))
    tl.store(row + 2, mixed.large.to(tl.float64))
    tl.store(row + 3, mixed.nested[0].to(tl.float64))
    tl.store(row + 4, single.to(tl.float64))
    tl.store(row + 5, double)


@triton.jit
def multiply(left, right, norms, out, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    outer, inner = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    start = tl.load(norms + outer)[:, None] + tl.load(norms + outer)[None, :]
    a = tl.load(left + outer[:, None] * DEPTH + inner[None, :])
    b = tl.load(right + outer[None, :] * DEPTH + inner[:, None])
    tl.store(out + outer[:, None] * SIZE + outer[None, :], tl.dot(a, b, start))


def test_each_kind_of_argument_reaches_the_kernel(cuda):
    out = cuda.xp.zeros((2, 6))
    mixed = Mixed(-3, np.int64(2**40), (Multiple(48, 16),))
    arguments = later(np.int16), out, mixed, None, np.float32(0.5), 0.1
    launch = Launch(echo, describe_gpu(0), 2, *arguments, OFFSET=100)
    launch(cuda.put(np.array([9, 1, 2], np.int16))[1:])
    assert out.get().tolist() == [[first, -3, 2**40, 48, 0.5, 0.1] for first in (101, 102)]


def test_integers_are_named_by_their_size_and_not_by_their_c_type():
    """On Windows, int32 is C's long, which is int64 elsewhere."""
    long_on_windows = SimpleNamespace(char="l", kind="i", itemsize=4)
    array = SimpleNamespace(dtype=long_on_windows, data=SimpleNamespace(ptr=256))
    assert launcher._describe(array, []).type == "*i32"


@triton.jit
def double(values):
    value = tl.load(values)
    tl.debug_barrier()
    tl.store(values, 2 * value)


def test_a_graph_runs_its_launches_once_for_each_call(cuda):
    value = cuda.put(np.array([1]))
    step = Launch(double, describe_gpu(0), 1, value)
    graph = Graph(step, step)
    for expected in 4, 16, 64:
        graph()
        assert value.get() == expected


def test_no_thread_waits_for_the_whole_gpu_during_a_capture(interpreted):
    device, waits = mock.Mock(), []
    waiter = threading.Thread(target=wait_for_gpu, args=(device,))

    def step():
        if graph._n_calls == 2:
            waiter.start()
            waiter.join(0.05)
            waits.append(device.synchronize.call_count)

    graph = Graph(step)
    graph(), graph()
    waiter.join()
    assert (waits, device.synchronize.call_count) == ([0], 1)


def test_launches_go_one_by_one_if_their_capture_is_spoilt(interpreted, monkeypatch):
    cupy, _ = interpreted
    end_capture = cupy.cuda.Stream.end_capture

    def spoilt(stream):
        end_capture(stream)
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")

    monkeypatch.setattr(cupy.cuda.Stream, "end_capture", spoilt)
    value = cupy.asarray(np.array([1]))
    graph = Graph(Launch(double, describe_gpu(0), 1, value))
    for expected in 2, 4, 8:
        graph()
        assert value.get() == expected


def _product_on_tensor_cores(cuda, left, right, norms):
    out = cuda.xp.zeros((len(left), len(right)), np.float32)
    arguments = describe_gpu(0), 1, cuda.put(left), cuda.put(right), cuda.put(norms), out
    Launch(multiply, *arguments, SIZE=len(left), DEPTH=128, n_warps=8, has_products=True)()
    return out.get()


def test_tensor_cores_multiply_in_more_shared_memory_than_the_default_limit(cuda):
    left, right = np.random.default_rng(0).integers(-4, 5, (2, 128, 128)).astype(np.float16)
    product = _product_on_tensor_cores(cuda, left, right, np.zeros(128, np.float32))
    assert_array_equal(product, left.astype(np.float32) @ right.T.astype(np.float32))


@pytest.mark.parametrize("size", [32, 128])  # sm_90 has another instruction for large tiles
@pytest.mark.parametrize(("column", "sign"), [(0, -1), (-1, 1), (-1, -1)])
def test_tensor_cores_lose_no_more_than_the_screen_allows(cuda, size, column, sign):
    """Small products, which truncation drops from a large sum. The last row is subnormal."""
    rows = np.geomspace(2.0**-13, 2.0**-9, size)[:, None].repeat(128, axis=1).astype(np.float16)
    rows[:, column], rows[-1] = 1, 3 * 2.0**-24
    products = sign * rows.astype(float) @ rows.T.astype(float)
    norms = np.abs(products.diagonal()).astype(np.float32)
    start = norms + norms[:, None]
    exact = start - 2 * products
    errors = np.abs(_product_on_tensor_cores(cuda, rows, -2 * sign * rows, norms) - exact)
    assert np.all(errors <= 128 * 1.25 * 2.0**-23 * (start + exact))


@pytest.mark.parametrize(
    ("dtype", "n_features", "n_clusters", "is_weighted"),
    [("float32", 3, 64, False), ("float32", 16, 130, False), ("float64", 145, 6, True)],
)
def test_the_self_check_passes(cuda, dtype, n_features, n_clusters, is_weighted):
    case = self_check.Case(np.dtype(dtype), n_features, n_clusters, is_weighted, is_training=True)
    self_check.check(case, cuda.xp)  # raises KernelError on any difference
