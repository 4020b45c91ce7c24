"""What only sparse rows can get wrong."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.engines.sparse import array
from gpukmeans.engines.sparse.array import SparseEngine
from tests.support import reference
from tests.support.awkward import make_problem
from tests.support.blobs import documents
from tests.support.contract import Case


@pytest.mark.parametrize("seed", range(14))
def test_near_ties_offsets_and_sentinels_beside_zeros(sparse_backend, seed):
    X, centers, weights = make_problem(seed, max_rows=300, max_clusters=40)
    X[:, 1::3] = centers[:, 1::3] = 0
    X[len(X) // 2 :: 2, -1] = 0
    Case(sparse_backend, X, weights).check_passes([centers], n_passes=3)
    Case(sparse_backend, X).check_measurements(centers)


def test_centres_may_have_values_in_columns_that_no_row_uses(sparse_backend):
    X = documents(150, 400, 4, np.float32)
    first, far = X[:6], np.vstack([np.full(400, 1e30, np.float32), X[1:6]])
    Case(sparse_backend, X).check_passes([first, far, far, first, first + np.float32(0.01)])


def test_the_range_leaves_out_zeros(sparse_backend):
    X = documents(400, 40, 20, np.float32)
    assert sparse_backend.engine(X).value_range == (X[X > 0].min(), X.max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_decides_for_rows_that_share_no_column_with_unit_centres(
    sparse_backend, dtype, monkeypatch
):
    monkeypatch.setattr(array, "_MIN_TIES_TO_COMPILE", 0 if dtype == np.float64 else 2**30)
    rng = np.random.default_rng(0)
    X = rng.random((200, 900)) * (rng.permutation(200 * 900).reshape(200, 900) % 150 == 0)
    X = (X / np.linalg.norm(X, axis=1, keepdims=True).clip(1e-9)).astype(dtype)
    assert np.mean((X[20:] @ X[:20].T).max(axis=1) == 0) > 0.3
    Case(sparse_backend, X).check_measurements(X[:20])


@pytest.mark.parametrize("offset", [1e4, 1.7e9, 1.7e12, 1e100])
def test_a_huge_column_cancels_without_trace(sparse_backend, offset):
    X = documents(120, 60, 4)
    X[:, 7] = offset + 10 * (np.arange(120) % 3)
    Case(sparse_backend, X).check_measurements(np.stack([X[j::3].mean(axis=0) for j in range(3)]))
    Case(sparse_backend, X).check_measurements(X[:5] + (np.arange(60) == 59) * 1e-30)


@pytest.mark.parametrize("scale", [1, 2.0**-70, 2.0**40])
def test_a_float32_screen_leaves_near_ties_to_the_recheck(monkeypatch, scale):
    monkeypatch.setattr(SparseEngine, "_screens_in_float32", lambda *_: True)
    rng = np.random.default_rng(0)
    X = (rng.random((500, 60)) * (rng.random((500, 60)) < 0.5) * scale).astype(np.float32)
    centers = (X[0] * (1 + rng.normal(size=(9, 60)) * 2.0**-22)).astype(np.float32)
    engine = SparseEngine(SparseRows.from_dense(X))
    assert_array_equal(engine.nearest(centers), reference.nearest(X, centers))
