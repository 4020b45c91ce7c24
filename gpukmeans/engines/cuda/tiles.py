"""How the screen's work is cut up: tiles by shape and shared memory, groups by device memory."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cuda.launcher import Card
from gpukmeans.engines.cuda.rows import n_blocks

MOST_GROUPS = 32
"""A row's active groups are the bits of one word."""

BYTES_PER_BOUND = 10
"""For each row and group: a lower bound, a best score, and a place in a list."""

_FIXED_BUDGET = 200 * 10**6
_SKETCH_COLUMNS = 32


class Tiling(NamedTuple):
    rows: int
    width: int
    """Centres in a tile."""
    depth: int
    """Columns in one matrix product."""
    is_resident: bool
    """Whether a whole group is one such product, and so stays on the chip as rows stream by."""
    n_warps: int
    n_stages: int
    max_registers: int | None
    n_tiles: int
    """Across all centres."""
    tiles_per_group: int

    @property
    def n_groups(self) -> int:
        return n_blocks(self.n_tiles, self.tiles_per_group)


def plan_tiles(n_features: int, n_clusters: int, most_groups: int, card: Card) -> Tiling:
    width = 32 if n_clusters <= 32 else 128
    n_tiles = n_blocks(n_clusters, width)
    tiles_per_group = n_blocks(n_tiles, min(max(most_groups, 1), MOST_GROUPS))
    if n_features <= 128 and tiles_per_group == 1:
        # Small programs, three to a processor, so that one's argmin overlaps another's product.
        depth = max(1 << (n_features - 1).bit_length(), 32)
        return Tiling(128 if width == 32 else 64, width, depth, True, 4, 1, 168, n_tiles, 1)
    # Loads run as far ahead as leaves shared memory for two programs.
    rows, depth = 128, 64
    n_stages = min(max(card.shared_bytes // 2 // (2 * depth * (rows + width)), 2), 4)
    n_warps = 4 if width == 32 else 8
    # Two also fit in the registers where tensor cores read their factors from shared memory.
    registers = 128 if 90 <= card.architecture < 120 else None
    return Tiling(rows, width, depth, False, n_warps, n_stages, registers, n_tiles, tiles_per_group)


def affordable_groups(n_rows: int, n_features: int, copy_bytes: int) -> int:
    """How many fit in 0.75 of X's float32 size, 64 bytes a row and 256 MB, beside the rest.

    The rest takes the screen's copy of X, up to 54 bytes a row, and a share for the centres.
    """
    budget = n_rows * (3 * n_features + 64 - 54) + _FIXED_BUDGET - copy_bytes
    return budget // (n_rows * BYTES_PER_BOUND)


def break_even_share(tiling: Tiling, n_features: int) -> float:
    """The share of tiles left above which keeping bounds costs more than it saves.

    Costs are for one row and group, in bytes of memory traffic. A byte takes as long as about
    100 multiply-adds on tensor cores, or two scores' argmin.
    """
    n_centers = tiling.width * tiling.tiles_per_group
    screening = max(2 * n_features / tiling.n_groups, n_centers * (n_features / 100 + 0.5)) + 16
    return 1 - (16 + 24 / tiling.n_groups) / screening


@lru_cache(maxsize=4)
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
