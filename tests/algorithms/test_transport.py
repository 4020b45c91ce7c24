import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from gpukmeans.algorithms.transport import cheapest_choices


def _lowest_cost(costs, low, high):
    """Each cluster has `high` seats, and its first `low` are too good to leave empty."""
    seats = np.repeat(costs, high, axis=1)
    bonus = np.tile(np.arange(high) < low, costs.shape[1]) * 2 * costs.sum()
    return seats[linear_sum_assignment(seats - bonus)].sum()


@pytest.mark.parametrize(("low", "high"), [(25, 25), (24, 26), (0, 30), (20, 200), (0, 200)])
@pytest.mark.parametrize("spread", [0, 3], ids=["no-prices", "wrong-prices"])
@pytest.mark.parametrize("decimals", [0, 9], ids=["ties", "no-ties"])
def test_the_choices_keep_to_the_limits_at_nearly_the_lowest_cost(low, high, spread, decimals):
    rng = np.random.default_rng(0)
    costs = (rng.uniform(1, 3, (200, 8)) + np.arange(8)).round(decimals)
    options, prices = np.tile(np.arange(8), (200, 1)), rng.normal(size=9) * spread
    for _ in range(6):  # each call leaves better prices
        choices = cheapest_choices(costs, options, np.full(8, low), np.full(8, high), prices)
        sizes = np.bincount(choices, minlength=8)
        assert low <= sizes.min() <= sizes.max() <= high
    found = costs[np.arange(200), choices].sum()
    assert found == pytest.approx(_lowest_cost(costs, low, high), rel=0.005)


def test_rows_make_way_along_a_chain():
    costs = np.array([[0, np.inf], [0, 1], [0, 100], [0, np.inf]])
    options, ones = np.array([[0, 0], [0, 1], [1, 2], [3, 3]]), np.ones(4, int)
    assert cheapest_choices(costs, options, ones, ones, np.zeros(5)).tolist() == [0, 1, 1, 0]
