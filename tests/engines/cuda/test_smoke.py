"""The first things to try on a card: the launcher's convention, and then each kernel once."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal

from gpukmeans.engines.cuda import self_check
from gpukmeans.engines.cuda.launcher import Later, Launch, Multiple, describe_card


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
def multiply(left, right, out, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    outer, inner = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    a = tl.load(left + outer[:, None] * DEPTH + inner[None, :])
    b = tl.load(right + outer[None, :] * DEPTH + inner[:, None])
    tl.store(out + outer[:, None] * SIZE + outer[None, :], tl.dot(a, b))


def test_each_kind_of_argument_reaches_the_kernel(cuda):
    out = cuda.xp.zeros((2, 6))
    mixed = Mixed(-3, np.int64(2**40), (Multiple(48, 16),))
    arguments = Later(np.int16), out, mixed, None, np.float32(0.5), 0.1
    launch = Launch(echo, describe_card(0), 2, *arguments, OFFSET=100)
    launch(cuda.put(np.array([9, 1, 2], np.int16))[1:])
    assert out.get().tolist() == [[first, -3, 2**40, 48, 0.5, 0.1] for first in (101, 102)]


def _product_on_tensor_cores(cuda, left, right):
    out = cuda.xp.zeros((len(left), len(right)), np.float32)
    arguments = cuda.put(left), cuda.put(right), out
    Launch(multiply, describe_card(0), 1, *arguments, SIZE=len(left), DEPTH=128, n_warps=8)()
    return out.get()


def test_tensor_cores_multiply_in_more_shared_memory_than_the_default_limit(cuda):
    left, right = np.random.default_rng(0).integers(-4, 5, (2, 128, 128)).astype(np.float16)
    product = _product_on_tensor_cores(cuda, left, right)
    assert_array_equal(product, left.astype(np.float32) @ right.T.astype(np.float32))


@pytest.mark.parametrize("size", [32, 128])  # sm_90 has another instruction for large tiles
def test_tensor_cores_lose_no_more_than_the_screen_allows(cuda, size):
    """After a large product, small ones that truncation drops. The last row is subnormal."""
    rows = np.geomspace(2.0**-13, 2.0**-9, size)[:, None].repeat(128, axis=1).astype(np.float16)
    rows[:, 0], rows[-1] = 1, 3 * 2.0**-24
    exact = rows.astype(float) @ rows.T.astype(float)
    errors = np.abs(_product_on_tensor_cores(cuda, rows, -2 * rows) + 2 * exact)
    norms = exact.diagonal()
    assert np.all(errors <= 128 * 1.25 * 2.0**-23 * (norms + norms[:, None]))


@pytest.mark.parametrize(
    ("dtype", "n_features", "n_clusters", "is_weighted"),
    [("float32", 3, 6, False), ("float32", 16, 130, False), ("float64", 145, 6, True)],
)
def test_the_self_check_passes(cuda, dtype, n_features, n_clusters, is_weighted):
    case = self_check.Case(np.dtype(dtype), n_features, n_clusters, is_weighted, is_training=True)
    self_check.check(case, cuda.xp)  # raises KernelError on any difference
