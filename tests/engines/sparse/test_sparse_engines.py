"""The sparse engines, pass by pass, against the dense array engine and the reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.sparse import array
from tests.engines.sparse.backends import documents, each_sparse_backend  # noqa: F401
from tests.support import awkward, reference


def _weights(n_rows):
    weights = 10.0 ** np.random.default_rng(1).uniform(-6, 6, n_rows)
    weights[1::5] = 0
    return weights


def _check_passes(backend, X, weights, starts, n_passes=1):
    """From each start in turn, every pass must give just what the dense engine's does."""
    engine, dense = backend.engine(X, weights), ArrayEngine(X, weights)
    for centers in starts:
        placed = backend.put(centers)
        for _ in range(n_passes):
            found, expected = engine.reassign(placed), dense.reassign(centers)
            assert_array_equal(to_host(engine.labels), reference.nearest(X, centers))
            assert_array_equal(to_host(engine.centers), centers)
            assert to_host(found.means).tobytes() == expected.means.tobytes()
            assert_array_equal(to_host(engine.sums()), dense.sums())
            assert_allclose(to_host(found.signals), expected.signals, rtol=1e-9)
            placed, centers = found.means, expected.means
    return engine, dense


def _check_measurements(backend, X, centers):
    engine, placed = backend.engine(X), backend.put(centers)
    squares = reference.squared_distances(X, centers)
    labels = engine.nearest(placed)
    assert_array_equal(to_host(labels), squares.argmin(axis=1))
    assert_allclose(to_host(engine.errors(placed, labels)), squares.min(axis=1), rtol=1e-9)
    distances = to_host(engine.distances(placed))
    assert distances.dtype == np.promote_types(X.dtype, centers.dtype)
    assert_allclose(distances, np.sqrt(squares), rtol=1e-4 if distances.itemsize == 4 else 1e-9)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_words", "n_clusters"),
    [
        pytest.param(1, 1, 1, 1, id="one-value"),
        pytest.param(700, 21, 9, 11, id="every-column-used"),
        pytest.param(200, 500, 3, 30, id="unused-columns"),
        pytest.param(300, 70, 5, 70, id="two-runs-of-centres"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_passes_give_the_dense_bits(
    sparse_backend, n_rows, n_features, n_words, n_clusters, dtype, is_weighted
):
    X = documents(n_rows, n_features, n_words, dtype)
    weights = _weights(n_rows) if is_weighted else None
    _check_passes(sparse_backend, X, weights, [X[:n_clusters]], n_passes=5)


@pytest.mark.parametrize("seed", range(14))
def test_near_ties_offsets_and_sentinels(sparse_backend, seed):
    X, centers, weights = awkward.make_problem(seed, max_rows=300, max_clusters=40)
    X[:, 1::3] = centers[:, 1::3] = 0
    X[len(X) // 2 :: 2, -1] = 0
    _check_passes(sparse_backend, X, weights, [centers], n_passes=3)
    _check_measurements(sparse_backend, X, centers)


def test_creeping_centres_never_leave_a_stale_label(sparse_backend):
    X, starts = awkward.make_drift(0, 5, 6, n_rows=200)
    _check_passes(sparse_backend, X, None, starts)


def test_centres_may_jump_empty_return_and_change_in_number(sparse_backend):
    X = documents(150, 400, 4, np.float32)
    first = X[:6].copy()
    jumped, far = first.copy(), first.copy()
    jumped[1], far[0] = X[-1], 1e30  # also in the columns that no row uses
    starts = [first, jumped, first, far, far, first, first[::-1].copy(), first[1:].copy()]
    engine, dense = _check_passes(sparse_backend, X, None, starts)
    found = engine.reassign(sparse_backend.put(far[1:]), halted=sparse_backend.put(np.array(True)))
    assert_array_equal(to_host(found.means), dense.reassign(starts[-1]).means)
    engine.forget_labels()
    assert to_host(engine.reassign(sparse_backend.put(starts[-1])).signals)[0] == len(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_decides_for_rows_that_share_no_column_with_unit_centres(
    sparse_backend, dtype, monkeypatch
):
    monkeypatch.setattr(array, "_MIN_TIES_TO_COMPILE", 0 if dtype == np.float64 else 2**30)
    rng = np.random.default_rng(0)
    X = rng.random((200, 900)) * (rng.permutation(200 * 900).reshape(200, 900) % 150 == 0)
    X = (X / np.linalg.norm(X, axis=1, keepdims=True).clip(1e-9)).astype(dtype)
    assert np.mean((X[20:] @ X[:20].T).max(axis=1) == 0) > 0.3
    _check_measurements(sparse_backend, X, X[:20])


@pytest.mark.parametrize("offset", [1e4, 1.7e9, 1.7e12, 1e100])
def test_a_huge_column_cancels_without_trace(sparse_backend, offset):
    X = documents(120, 60, 4)
    X[:, 7] = offset + 10 * (np.arange(120) % 3)
    _check_measurements(sparse_backend, X, np.stack([X[j::3].mean(axis=0) for j in range(3)]))
    _check_measurements(sparse_backend, X, X[:5] + (np.arange(60) == 59) * 1e-30)


@pytest.mark.parametrize(("dtype", "center_dtype"), ["fd", "df"])
def test_centres_of_another_type(sparse_backend, dtype, center_dtype):
    X = documents(100, 50, 5, np.float32).astype(dtype)
    centers = np.concatenate([X[:3], documents(4, 50, 40, seed=1)]).astype(center_dtype)
    _check_measurements(sparse_backend, X, centers)


def test_the_survey_and_the_magnitudes_are_the_dense_ones(sparse_backend):
    X, weights = documents(400, 40, 20, np.float32), _weights(400)
    engine, dense = sparse_backend.engine(X, weights), ArrayEngine(X, weights)
    assert engine.value_range == dense.value_range
    assert dense.pilot.origin.any()
    assert_array_equal(to_host(engine.pilot.origin), dense.pilot.origin)
    assert_allclose(engine.pilot.squared_radii, dense.pilot.squared_radii, rtol=1e-9)


def test_far_rows_and_their_moves_are_the_dense_ones(sparse_backend):
    X, weights = (documents(150, 300, 4) > 0).astype(float), _weights(150)
    engine, dense = _check_passes(sparse_backend, X, weights, [X[[0, 0, 2, 2, 3]]])
    assert_array_equal(to_host(engine.farthest(200)), dense.farthest(200))
    assert_array_equal(to_host(engine.cluster_weights()), dense.cluster_weights())
    moved = engine.means_if_moved(engine.farthest(2), sparse_backend.put(np.array([1, 3])))
    assert_array_equal(to_host(moved), dense.means_if_moved(dense.farthest(2), np.array([1, 3])))


def test_offsets_along_few_axes_are_the_true_ones(sparse_backend):
    X, origins = documents(50, 400, 3), documents(3, 400, 90, seed=1)
    members = np.array([[0, 1, 2, 2], [22, 45, 22, 45], [3, 4, 5, 22]])
    put = sparse_backend.put
    offsets, as_features = sparse_backend.engine(X).offsets(put(members), put(origins))
    assert offsets.shape[2] <= 10
    for index in range(4):
        expected = X[members[:, index]] - origins
        assert_allclose(to_host(as_features(offsets[:, index])), expected, atol=1e-15)
        assert_allclose((to_host(offsets)[:, index] ** 2).sum(axis=1), (expected**2).sum(axis=1))


def test_rows_can_be_chosen_and_scaled(sparse_backend):
    X = documents(60, 90, 40, np.float32)
    rows, put = sparse_backend.engine(X).rows, sparse_backend.put
    for chosen in slice(3, 30), slice(None, None, -7), slice(22, 23), np.array([22, 5, 5, 0]):
        part = rows[chosen if isinstance(chosen, slice) else put(chosen)]
        assert_array_equal(to_host(part.to_dense(np.float32)), X[chosen])
    norms = to_host(rows.squared_norms())
    assert_allclose(norms, (X.astype(float) ** 2).sum(axis=1), rtol=1e-15)
    assert_array_equal(norms, rows.to(np).squared_norms())
    factors = np.arange(60) / 7
    assert_array_equal(to_host(rows.scaled(put(factors)).to_dense(float)), X * factors[:, None])
