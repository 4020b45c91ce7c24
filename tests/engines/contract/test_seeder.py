from bisect import bisect_right
from fractions import Fraction
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukmeans.core.arrays import to_host
from gpukmeans.engines import seeder as stepwise
from tests.support import reference
from tests.support.contract import Case, check_draw, rows_for, uniforms_for, weights_for
from tests.support.reference import mixture


def _squares(case, rows):
    return reference.squared_distances(case.rows, case.rows[rows])


def _potentials(case, seeds):
    return case.weights * _squares(case, seeds).min(axis=1)


def _seeder(case, seeds):
    return case.engine.seeder(case.put(np.array(seeds)))


def _check_gains(case, seeder, seeds, candidates):
    potentials, scale = _potentials(case, seeds), case.engine.data.weight_scale
    expected = np.maximum(potentials - case.weights * _squares(case, candidates).T, 0).sum(axis=1)
    slack = seeder.slack * potentials.sum()
    assert seeder.total() * scale == pytest.approx(potentials.sum(), rel=seeder.slack)
    bounds = seeder.screen(case.put(case.rows[candidates])) * scale
    assert not (bounds < expected - slack).any()
    measured = np.array([seeder.gain(choice) for choice in range(len(candidates))[-3:]])
    assert_allclose(measured * scale, expected[-3:], rtol=0, atol=slack)
    return bounds, expected


def _exact_seeds(case, first, uniforms):
    seeds = [first]
    for shares in uniforms:
        running = list(accumulate(map(Fraction, _potentials(case, seeds))))
        drawn = [bisect_right(running, Fraction(share) * running[-1]) for share in shares]
        totals = [sum(map(Fraction, _potentials(case, [*seeds, row]))) for row in drawn]
        cutoff = min(totals) + running[-1] / 2**32
        seeds.append(next(row for row, total in zip(drawn, totals, strict=True) if total <= cutoff))
    return seeds


def _chosen_seeds(case, first, uniforms):
    seeds, seeder = case.put(np.full(1 + len(uniforms), first)), _seeder(case, [first])
    for count in range(1, len(seeds)):
        seeder.choose_next(seeds, count, uniforms)
    return to_host(seeds).tolist()


@pytest.mark.parametrize(
    ("n_features", "is_weighted", "n_trials"),
    [(2, False, 3), (2, True, 40), (40, True, 3), (40, False, 40)],
)
def test_draws_and_gains_follow_the_seeds(backend, n_features, is_weighted, n_trials):
    n_rows = 1300 if backend.is_slow else 4400
    X = rows_for(backend, n_rows, n_features, np.float32)
    case = Case(backend, X, weights_for(n_rows, decades=1) if is_weighted else None)
    seeds, seeder = [0], _seeder(case, [0])
    for step in range(3):
        uniforms = uniforms_for(n_trials + 2, step)[2:]
        drawn = seeder.draw(uniforms)
        check_draw(drawn, _potentials(case, seeds), uniforms)
        bounds, gains = _check_gains(case, seeder, seeds, drawn)
        assert_allclose(bounds, gains, atol=0.05 * gains.max())
        seeder.add(n_trials - 1 - step)  # which wasn't always the last to be measured
        seeds.append(drawn[n_trials - 1 - step])
    _check_gains(case, _seeder(case, seeds), seeds, np.arange(5))


@pytest.mark.parametrize("n_features", [2, 12])
@pytest.mark.parametrize("change", ["far group", "outlier", "tiny weights"])
def test_gains_are_bounded_where_a_screen_sees_nothing(backend, n_features, change):
    X, weights = mixture(200, n_features, 6), np.ones(200)
    if change == "far group":
        X[1::2] += 1e7
    elif change == "outlier":
        X[5:7] = [[1e30], [1.1e30]]
    else:
        weights[2:] = 1e-60
    case = Case(backend, X, weights)
    _check_gains(case, _seeder(case, [0, 1]), [0, 1], np.arange(2, 8))


@pytest.mark.parametrize(("n_rows", "n_features"), [(200, 2), (200, 40), (12, 12)])
def test_the_next_seed_is_the_first_drawn_row_that_gains_most(backend, n_rows, n_features):
    X, uniforms = rows_for(backend, n_rows, n_features, np.float32), uniforms_for(26)[2:]
    case, uniforms = (
        Case(backend, X, weights_for(200, 1) if n_rows > 12 else None),
        uniforms.reshape(6, 4),
    )
    with mock.patch.object(stepwise, "_choose_exactly", side_effect=AssertionError):
        assert _chosen_seeds(case, 7, uniforms) == _exact_seeds(case, 7, uniforms)


@pytest.mark.parametrize("n_features", [2, 12])
def test_a_draw_at_the_end_of_a_rows_share_is_exact(backend, n_features):
    case = Case(backend, rows_for(backend, 60, n_features), weights_for(60, decades=1))
    if backend.is_sparse:  # whose exact potentials are not added in column order
        case = Case(backend, np.rint(case.rows * 8), case.weights)
    running = list(accumulate(map(Fraction, _potentials(case, [7]))))
    for row in 3, 14, 40, 52:
        end, found = float(running[row] / running[-1]), set()
        for share in np.nextafter(end, [0, 1]):
            uniforms = np.array([[share], [0.3]])
            seeds = _chosen_seeds(case, 7, uniforms)
            assert seeds == _exact_seeds(case, 7, uniforms)
            found.add(seeds[1])
        assert len(found) == 2


@pytest.mark.parametrize("n_features", [2, 12])
def test_a_gain_at_the_edge_of_a_tie_is_exact(backend, n_features):
    X, uniforms, found = np.zeros((3, n_features)), np.array([[0.2, 0.8]]), []
    X[:, :2] = [[1, 0], [0, -1], [0, 1]]  # each of the last two wins only itself
    for excess in -(2.0**-46), 2.0**-46:
        case = Case(backend, X, np.array([1, 1, 1 + 2.0**-31 + excess]))
        found.append(_chosen_seeds(case, 0, uniforms))
        assert found[-1] == _exact_seeds(case, 0, uniforms)
    assert found == [[0, 1], [0, 2]]


def test_once_every_row_lies_on_a_seed_none_is_drawn_and_the_first_repeats(backend):
    X, uniforms = np.tile([0.1, 0], (20, 1)), np.array([[0.0, 0.5]])
    X[13] = 0, 5
    case = Case(backend, X, 1.0 * (np.arange(20) != 13))
    drawn = case.engine.draw_by_distance(backend.put(X[4:5]), backend.put(uniforms[0]))
    assert to_host(drawn).tolist() == [20, 20]
    assert _chosen_seeds(case, 4, uniforms) == [4, 4]
