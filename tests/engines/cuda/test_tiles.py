import numpy as np
import pytest

from gpukmeans.engines.cuda import tiles
from tests.engines.cuda.variants import card_of


@pytest.mark.parametrize("n_clusters", [1, 33, 128, 129, 4096, 65_537, 2**22])
@pytest.mark.parametrize("max_groups", [-5, 1, 3, 1000])
def test_groups_cover_the_centres_and_none_is_empty(n_clusters, max_groups):
    tiling = tiles.plan_tiles(64, n_clusters, max_groups, card_of(90))
    size = tiling.tiles_per_group * tiling.width
    assert 1 <= tiling.n_groups <= min(max(max_groups, 1), tiles.MAX_GROUPS)
    assert (tiling.n_groups - 1) * size < n_clusters <= tiling.n_groups * size


def test_near_centres_share_a_group():
    rng = np.random.default_rng(0)
    places = rng.permutation(np.repeat(np.arange(5), 10))
    points = places[:, None] * np.array([3.0, -1, 2]) + rng.normal(scale=0.01, size=(50, 3))
    order = tiles.order_by_nearness(points, 10)
    assert sorted(order) == list(range(50))
    assert np.ptp(places[order].reshape(5, 10), axis=1).max() == 0


def test_equal_centres_keep_their_order():
    assert tiles.order_by_nearness(np.ones((9, 2)), 2).tolist() == list(range(9))
