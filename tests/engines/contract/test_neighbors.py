import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from tests.support.awkward import KINDS, make_huddle, make_problem
from tests.support.contract import SHAPES, Case, rows_for
from tests.support.reference import mixture


def _check(backend, X, centers, m, prices=None):
    case = Case(backend, X)
    if case.engine.data.is_remote:
        pytest.skip("it brings back no array with a value for each row")
    squares, m = case.squares(centers), min(m, len(centers))
    if backend.is_spherical:
        squares[~case.rows.any(axis=1)] = 2
    expected = np.argsort(squares + (0 if prices is None else prices), 1, kind="stable")[:, :m]
    found = case.engine.nearest_m(backend.put(centers), m, backend.put(prices))
    assert_array_equal(to_host(found.indices), expected.astype(np.int32), strict=True)
    tolerance = 1e-9 if backend.is_sparse else 0
    assert_allclose(to_host(found.squares), np.take_along_axis(squares, expected, 1), tolerance)


@pytest.mark.parametrize(("n_rows", "n_features", "n_clusters"), SHAPES)
def test_the_nearest_centres_come_in_order(backend, n_rows, n_features, n_clusters):
    X, centers = (
        rows_for(backend, n_rows, n_features, np.float32),
        mixture(n_clusters, n_features, 7),
    )
    X[0] = centers[0]
    for m in 1, 9, 32, 33:
        _check(backend, X[:100] if backend.is_slow or m > 9 else X, centers, m)


@pytest.mark.parametrize("kind", range(len(KINDS)), ids=[kind.__name__[1:] for kind in KINDS])
def test_near_ties_are_ordered_exactly(backend, kind):
    for seed in range(kind, 3 * len(KINDS), len(KINDS)):
        X, centers, _ = make_problem(seed, 240, 40)
        _check(backend, X, centers, 2 + seed % 5)


def test_centres_that_huddle_amid_far_rows(backend):
    _check(backend, *make_huddle(0, 70, 40, 100), 3)


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e30, 1e200])
def test_prices_count_for_the_order_alone(backend, size):
    if backend.is_sparse:
        pytest.skip("only dense rows take prices")
    rng = np.random.default_rng(0)
    X, prices = rng.integers(1, 5, size=(200, 3)).astype(float), rng.integers(-3, 4, 50) * size
    _check(backend, X, X[:50], 12, prices)
    prices[2:] /= size
    _check(backend, X + rng.random(X.shape), X[:50], 4, prices)
