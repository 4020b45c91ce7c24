"""How the screen's work is cut up: tiles by shape and shared memory, groups by device memory."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cuda.rows import n_blocks

TILE_ROWS = 128
MOST_GROUPS = 32
"""A row's active groups are the bits of one word."""

BYTES_PER_BOUND = 10
"""For each row and group: a lower bound, a best score, and a place in a list."""

_SKETCH_COLUMNS = 32


class Tiling(NamedTuple):
    width: int
    """Centres in a tile."""
    depth: int
    """Columns in one matrix product."""
    is_resident: bool
    """Whether a whole group is one such product, and so stays on the chip as rows stream by."""
    n_warps: int
    n_stages: int
    n_tiles: int
    """Across all centres."""
    tiles_per_group: int

    @property
    def n_groups(self) -> int:
        return n_blocks(self.n_tiles, self.tiles_per_group)


def plan_tiles(n_features: int, n_clusters: int, most_groups: int, shared_bytes: int) -> Tiling:
    width = 32 if n_clusters <= 32 else 128
    n_tiles = n_blocks(n_clusters, width)
    tiles_per_group = n_blocks(n_tiles, min(max(most_groups, 1), MOST_GROUPS))
    is_resident = n_features <= 128 and tiles_per_group == 1
    depth = max(1 << (n_features - 1).bit_length(), 32) if is_resident else 64
    # Loads run as far ahead as leaves room for two programs on a processor, so that one's argmin
    # overlaps the other's product.
    columns = shared_bytes // 2 // (2 * depth)
    n_stages = (columns - width) // TILE_ROWS if is_resident else columns // (TILE_ROWS + width)
    n_warps = 4 if width == 32 else 8
    return Tiling(
        width, depth, is_resident, n_warps, min(max(n_stages, 2), 3), n_tiles, tiles_per_group
    )


def affordable_groups(n_rows: int, n_features: int, copy_bytes: int) -> int:
    """How many fit in 0.75 of X's float32 size, 64 bytes a row and 256 MB, beside the rest.

    The rest takes the screen's copy of X, up to 54 bytes a row, and a share for the centres.
    """
    budget = n_rows * (3 * n_features + 64 - 54) + 200 * 10**6 - copy_bytes
    return budget // (n_rows * BYTES_PER_BOUND)


def break_even_share(tiling: Tiling, n_features: int) -> float:
    """The share of tiles left above which keeping bounds costs more than it saves.

    Costs are for one row and group, in bytes of memory traffic. A byte takes as long as about
    100 multiply-adds on tensor cores, or two scores' argmin.
    """
    n_centers = tiling.width * tiling.tiles_per_group
    screening = max(2 * n_features / tiling.n_groups, n_centers * (n_features / 100 + 0.5)) + 16
    return 1 - (16 + 24 / tiling.n_groups) / screening


def sketch_matrix(n_features: int) -> np.ndarray:
    """A fixed projection, after which near centres are still near."""
    return np.random.default_rng(0).standard_normal((n_features, _SKETCH_COLUMNS))


def order_by_nearness(points: np.ndarray, group_size: int) -> np.ndarray:
    """An order in which each run of `group_size` lies together, by cuts across principal axes."""
    if len(points) <= group_size:
        return np.arange(len(points))
    offsets = points - points.mean(axis=0)
    scatter = offsets.T @ offsets
    axis = np.ones(len(scatter))
    for _ in range(4):
        axis = scatter @ axis
        axis /= np.abs(axis).max() or 1
    order = np.argsort(offsets @ axis, kind="stable")
    halves = np.split(order, [n_blocks(len(points), group_size) // 2 * group_size])
    return np.concatenate([half[order_by_nearness(points[half], group_size)] for half in halves])
