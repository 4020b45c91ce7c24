"""What the small engine does differently: several passes at once, and estimated gains."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd
from gpukmeans.core import distances
from gpukmeans.engines.array import small
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.array.small import SmallEngine
from tests.support.awkward import make_problem
from tests.support.reference import mixture


def _ends_alike(X, centers, weights=None, shift=0.0):
    assignments = [kind(X, weights).assignment(centers) for kind in (SmallEngine, ArrayEngine)]
    ours, plain = (finish(lloyd(each, centers, 25, Tolerance(shift))) for each in assignments)
    same_labels = np.array_equal(*(each.labels for each in assignments))
    return same_labels and ours[1:] == plain[1:] and np.array_equal(ours.centers, plain.centers)


def _coarse_problem(seed):
    """So far out that a mean's last place is a large part of the rows' spread."""
    X = 2.0**48 + np.random.default_rng(seed).normal(size=(1500, 2))
    return X, X[:6].copy()


@pytest.mark.parametrize("seed", range(42))
def test_passes_made_at_once_end_as_single_ones_do(seed):
    X, centers, weights = make_problem(seed, max_clusters=20)
    assert _ends_alike(X, centers, weights)
    assert _ends_alike(X, centers, weights, shift=1e-3 * X.var(dtype=np.float64))


def test_a_step_makes_many_passes():
    X = mixture(500, 2, 1)
    assert SmallEngine(X).assignment(X[:5]).step(X[:5], 0.0, 4).n_passes == 4


def test_coarse_rows_catch_a_screen_that_trusts_plain_quotients():
    problems = [_coarse_problem(seed) for seed in range(5)]
    margins, step = distances.screen_margins, small.SmallAssignment.step

    def step_as_if_exact(assignment, *arguments):
        assignment._roughness = 0.0
        return step(assignment, *arguments)

    with mock.patch.object(small, "_MAX_ROUGHNESS", np.inf):
        assert all(_ends_alike(*problem) for problem in problems)
        with (
            mock.patch.object(distances, "screen_margins", lambda *given: margins(*given[:2])),
            mock.patch.object(small.SmallAssignment, "step", step_as_if_exact),
        ):
            assert not all(_ends_alike(*problem) for problem in problems)


def test_an_outlier_leaves_the_screen_deciding():
    X = mixture(3000, 4, 5)
    X[7] = 1e15
    engine = SmallEngine(X)
    with mock.patch.object(engine, "recheck", wraps=engine.recheck) as recheck:
        finish(lloyd(engine.assignment(X[:8]), X[:8], 10, Tolerance(0)))
    assert sum(len(call.args[0]) for call in recheck.call_args_list) < 100


@pytest.mark.parametrize("gap", [0, 1e5], ids=["estimated", "too-small-to-estimate"])
def test_gains_and_the_draws_after_them(gap):
    X, weights = mixture(4000, 10, 8), np.arange(4000) % 3.0
    X[::2] += gap
    found = []
    for engine in SmallEngine(X, weights), ArrayEngine(X, weights):
        seeder = engine.seeder(X[:1])
        for candidates in X[1:4:2], X[10:14], X[20:24]:
            gains = seeder.gains(candidates)
            seeder.add(candidates, np.int64(1))
        found.append((gains, seeder.draw(np.linspace(0, 0.99, 50))))
    assert_allclose(found[0][0], found[1][0], rtol=1e-4)
    assert_array_equal(found[0][1], found[1][1])
