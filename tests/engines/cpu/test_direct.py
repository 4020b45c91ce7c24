"""The tile of direct differences: its margins, its readers, and its agreement with the codes."""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, kmeans_plusplus
from gpukmeans.engines.cpu.engine import CpuEngine
from gpukmeans.engines.cpu.kernels import direct
from tests.engines.cpu.tiles import DirectEngine
from tests.support import reference
from tests.support.awkward import make_problem
from tests.support.reference import mixture

COMPILED = {"device": "cpu", "engine": "compiled"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_near_ties_catch_a_margin_that_ignores_rounding(dtype):
    problems = (make_problem(seed, max_clusters=12) for seed in range(70))
    with mock.patch.object(direct, "margins", return_value=(1.0, 0.0, np.inf)):
        assert any(
            (DirectEngine(X).nearest(centers) != reference.nearest(X, centers)).any()
            for X, centers, _ in problems
            if X.dtype == dtype
        )


@pytest.mark.parametrize("seed", range(42))
def test_the_fused_inertia_has_the_bits_of_the_separate_one(seed):
    X, centers, weights = make_problem(seed, max_rows=6000, max_clusters=12)
    labels = reference.nearest(X, centers).astype(np.int32)
    expected = CpuEngine(X[::-1].copy()[::-1], weights).inertia(centers, labels)
    assert DirectEngine(X, weights).label(centers)[1] == expected
    assert DirectEngine(X, weights).inertia(centers, labels) == expected


def _between_guard_pages(size):
    """Bytes that end where reading would crash, and that start so too if they fill whole pages."""
    page = mmap.PAGESIZE
    length = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for offset in 0, page + length:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    return memory[page + length - size : page + length]


_LAYOUTS = {
    "rows": lambda flat, n, d: flat[-n * d :].reshape(n, d),
    "columns": lambda flat, n, d: flat[-n * d :].reshape(d, n).T,
    "last columns": lambda flat, n, d: flat.reshape(n, 2 * d)[:, d:],
    "every other column": lambda flat, n, d: flat.reshape(n, 2 * d)[:, 1::2],
    "reversed": lambda flat, n, d: flat[-n * d :].reshape(n, d)[::-1],
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("layout", _LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "f2"])
def test_rows_that_end_at_unreadable_memory(dtype, layout):
    rng = np.random.default_rng(0)
    for n in 16, 17, 19, 23, 64, 67, 71, 256, 259, 300:
        for d in 1, 2, 3, 5, 9, 70:
            flat = _between_guard_pages(2 * n * d * np.dtype(dtype).itemsize).view(dtype)
            flat[:] = 255 if dtype == "u1" else np.nan
            X = _LAYOUTS[layout](flat, n, d)
            X[:] = rng.random((n, d)) * 100
            engine, plain = DirectEngine(X), DirectEngine(X.astype(DirectEngine(X).dtype, "C"))
            centers = plain.rows[:3] + 0.25
            assert_array_equal(engine.nearest(centers), reference.nearest(plain.rows, centers))
            assert engine.label(centers)[1] == plain.label(centers)[1]
            means = (each.assignment(centers).step(centers).means for each in (engine, plain))
            assert_array_equal(*means)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e141])
@pytest.mark.parametrize("row", [0, 63, 64, 999])
def test_a_bad_value_is_refused_even_in_a_row_without_weight(row, bad, dtype):
    X, weights = mixture(1000, 3, 4, dtype), np.ones(1000)
    model = KMeans(4, random_state=0, **COMPILED).fit(X)
    with np.errstate(over="ignore"):
        X[row, 2], weights[row] = bad, 0
    with pytest.raises(ValueError, match=f"row {row}, column 2"):
        model.score(X, sample_weight=weights)
    with pytest.raises(ValueError, match=f"row {row}, column 2"):
        model.predict(X)


def test_rows_whose_distances_underflow_float32_are_still_seeds():
    X = np.tile(np.array([[0], [1e-30], [2e-30], [1]], np.float32), (20_000, 1))
    seeds, _ = kmeans_plusplus(X, 4, random_state=0, device="cpu")
    assert_array_equal(np.sort(seeds, axis=0), X[:4])
