import numpy as np

from gpukmeans.engines.grouping import order_in_groups


def test_near_centres_share_a_group():
    rng = np.random.default_rng(0)
    places = rng.permutation(np.repeat(np.arange(5), 10))
    points = places[:, None] * np.array([3.0, -1, 2]) + rng.normal(scale=0.01, size=(50, 3))
    order = order_in_groups(points, 10)
    assert sorted(order) == list(range(50))
    assert np.ptp(places[order].reshape(5, 10), axis=1).max() == 0


def test_equal_centres_each_get_a_place():
    assert sorted(order_in_groups(np.ones((9, 2)), 2)) == list(range(9))
