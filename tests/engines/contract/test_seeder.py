import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukmeans.core.arrays import to_host
from tests.support.contract import Case, check_draw, rows_for, uniforms_for, weights_for
from tests.support.reference import mixture


def _gains(case, seeds, candidates):
    squares = case.squares(seeds).min(axis=1, keepdims=True)
    return case.weights @ np.maximum(squares - case.squares(candidates), 0)


def _check_gains(case, seeder, seeds, candidates):
    gains, expected = to_host(seeder.gains(case.put(candidates))), _gains(case, seeds, candidates)
    assert_allclose(gains / gains.max(), expected / expected.max(), atol=2e-3)


@pytest.mark.parametrize(
    ("n_features", "is_weighted", "n_trials"),
    [(2, False, 3), (2, True, 40), (40, True, 3), (40, False, 40)],
)
def test_draws_and_gains_follow_the_seeds(backend, n_features, is_weighted, n_trials):
    X = rows_for(backend, 1300, n_features, np.float32)
    case = Case(backend, X, weights_for(1300, decades=1) if is_weighted else None)
    seeds, seeder = X[:1], case.engine.seeder(backend.put(X[:1]))
    for step in range(3):
        uniforms = uniforms_for(n_trials, step)
        drawn = seeder.draw(backend.put(uniforms))
        check_draw(drawn, case.weights * case.squares(seeds).min(axis=1), uniforms)
        candidates = X[to_host(drawn)]
        _check_gains(case, seeder, seeds, candidates)
        seeder.add(backend.put(candidates), backend.put(np.array(n_trials - 1)))
        seeds = np.vstack([seeds, candidates[-1]])


def test_gains_see_detail_far_below_the_spread_of_the_rows(backend):
    X = mixture(200, 2, 6)
    X[1::2] += 1e7
    case, second = Case(backend, X), backend.put(X[1:2])
    seeder = case.engine.seeder(backend.put(X[:1]))
    seeder.gains(second)
    seeder.add(second, backend.put(np.array(0)))
    _check_gains(case, seeder, X[:2], X[2:8])


@pytest.mark.parametrize("n_features", [2, 40])
def test_the_next_seed_is_the_drawn_row_that_gains_most(backend, n_features):
    X = rows_for(backend, 200, n_features, np.float32)
    case = Case(backend, X, weights_for(200, decades=1))
    uniforms = np.random.default_rng(0).random((3, 3))
    seeds, placed, expected = backend.put(np.array([7, -1, -1, -1])), backend.put(uniforms), [7]
    seeder = case.engine.seeder(backend.put(X[7:8]))
    for count in 1, 2, 3:
        seeder.choose_next(seeds, count, placed)
        running = np.cumsum(case.weights * case.squares(X[expected]).min(axis=1))
        drawn = np.searchsorted(running, uniforms[count - 1] * running[-1])
        expected.append(drawn[_gains(case, X[expected], X[drawn]).argmax()])
    assert to_host(seeds).tolist() == expected


def test_once_every_row_lies_on_a_seed_none_is_drawn_and_the_first_repeats(backend):
    X, uniforms = np.tile([0.1, 0], (20, 1)), backend.put(np.array([[0.0, 0.5]]))
    X[13] = 0, 5
    engine, first = backend.engine(X, 1.0 * (np.arange(20) != 13)), backend.put(X[4:5])
    assert to_host(engine.draw_by_distance(first, uniforms[0])).tolist() == [20, 20]
    seeder, seeds = engine.seeder(first), backend.put(np.array([4, -1]))
    assert to_host(seeder.draw(uniforms[0])).tolist() == [20, 20]
    seeder.choose_next(seeds, 1, uniforms)
    assert to_host(seeds).tolist() == [4, 4]
