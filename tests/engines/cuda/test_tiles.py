import pytest

from gpukmeans.engines.cuda import tiles
from tests.engines.cuda.variants import gpu_of


@pytest.mark.parametrize("n_clusters", [1, 33, 128, 129, 4096, 65_537, 2**22])
@pytest.mark.parametrize("max_groups", [-5, 1, 3, 1000])
def test_groups_cover_the_centres_and_none_is_empty(n_clusters, max_groups):
    tiling = tiles.plan_tiles(64, n_clusters, max_groups, gpu_of(90))
    size = tiling.tiles_per_group * tiling.width
    assert 1 <= tiling.n_groups <= min(max(max_groups, 1), 32)
    assert (tiling.n_groups - 1) * size < n_clusters <= tiling.n_groups * size
