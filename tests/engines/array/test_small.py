"""What the small engine does differently: members as a matrix, and estimated gains."""

from unittest import mock

import numpy as np
import pytest

from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.small import SmallEngine
from tests.support.awkward import make_problem
from tests.support.reference import mixture


def _ends_alike(X, centers, weights=None, shift=0.0):
    assignments = [kind(X, weights).assignment(centers) for kind in (SmallEngine, ArrayEngine)]
    ours, plain = (finish(lloyd(each, centers, 25, Tolerance(shift))) for each in assignments)
    same_arrays = all(map(np.array_equal, ours[:2], plain[:2]))
    return same_arrays and ours[3:] == plain[3:]


@pytest.mark.parametrize("seed", range(42))
def test_the_loop_ends_as_on_the_array_engine(seed):
    X, centers, weights = make_problem(seed, max_clusters=20)
    assert _ends_alike(X, centers, weights)
    assert _ends_alike(X, centers, weights, shift=1e-3 * X.var(dtype=np.float64))


@pytest.mark.parametrize("seed", range(5))
def test_rows_as_close_as_their_last_places_end_as_on_the_array_engine(seed):
    X = 2.0**48 + np.random.default_rng(seed).normal(size=(1500, 2))
    assert _ends_alike(X, X[:6].copy())


def test_an_outlier_leaves_the_screen_deciding():
    X = mixture(3000, 4, 5)
    X[7] = 1e15
    engine = SmallEngine(X)
    with mock.patch.object(engine, "recheck", wraps=engine.recheck) as recheck:
        finish(lloyd(engine.assignment(X[:8]), X[:8], 10, Tolerance(0)))
    assert sum(len(call.args[0]) for call in recheck.call_args_list) < 100
