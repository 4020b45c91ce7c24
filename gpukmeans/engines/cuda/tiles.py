"""How the screen's work is cut up: tiles by shape and shared memory, groups by device memory."""

from functools import lru_cache
from typing import NamedTuple, SupportsIndex

import numpy as np

from gpukmeans.core.types import Matrix
from gpukmeans.engines.cuda.compiler import Gpu, Options
from gpukmeans.engines.cuda.kernels.yinyang import GROUP_BITS

MAX_WIDTH = 128
_BYTES_PER_BOUND = 10  # for each row and group: a lower bound, a best score, and a place in a list
_FIXED_BUDGET = 200 * 10**6
_SKETCH_COLUMNS = 32


def n_blocks(count: int, size: SupportsIndex) -> int:
    return -(-count // int(size))


def round_up(count: int, size: int) -> int:
    return n_blocks(count, size) * size


class Tiling(NamedTuple):
    rows: int
    width: int  # centres in a tile
    depth: int  # columns in one matrix product
    n_owners: int
    """How many threads share a row's scores, as Triton lays them out. It only affects speed."""
    is_resident: bool
    """Whether a whole group is one such product, and so stays on the chip as rows stream by."""
    tiles_per_group: int
    n_groups: int
    options: Options

    def keywords(self, are_rows_aligned: bool) -> dict[str, int | None]:
        """For binding a screen."""
        shape = {"ROWS": self.rows, "WIDTH": self.width, "DEPTH": self.depth}
        options = self.options if are_rows_aligned else self.options._replace(max_registers=None)
        return shape | {"OWNERS": self.n_owners} | options._asdict()


def is_hopper(gpu: Gpu) -> bool:
    """Or like it: tensor cores read their factors from shared memory, and a warp has whole rows."""
    return 90 <= gpu.architecture < 120


def plan_tiles(
    n_features: int, n_clusters: int, max_groups: int, gpu: Gpu, *, is_single: bool = False
) -> Tiling:
    width = 32 if n_clusters <= 32 else MAX_WIDTH
    n_tiles = n_blocks(n_clusters, width)
    tiles_per_group = n_blocks(n_tiles, min(max(max_groups, 1), GROUP_BITS.value))
    n_groups = n_blocks(n_tiles, tiles_per_group)
    n_owners = 4 if is_hopper(gpu) or width == 32 else 16
    depth = max(1 << (n_features - 1).bit_length(), 32)
    is_resident = not is_single and depth <= 128 and tiles_per_group == 1
    if is_resident:
        # Small programs, three to a processor, so that one's argmin overlaps another's product.
        rows = 128 if width == 32 else 64
        options = Options(max_registers=96 if width == depth == 32 else 168, has_products=True)
    else:
        # Loads run as far ahead as leaves shared memory for two programs.
        rows, depth = 128, min(depth, 64)
        n_stages = min(max(gpu.shared_bytes // 2 // (2 * depth * (rows + width)), 2), 4)
        n_warps = 4 if width == 32 and not is_single else 8
        max_registers = 128 if is_hopper(gpu) or (n_warps, width) == (8, 32) else None
        options = Options(n_warps, n_stages, max_registers, has_products=True)
    return Tiling(rows, width, depth, n_owners, is_resident, tiles_per_group, n_groups, options)


def count_staged_rows(n_rows: int, n_features: int, gpu: Gpu) -> int:
    """Four tiles for each processor, within 32 MB or a quarter of the rows."""
    affordable = max(2**24 // n_features, n_rows // 4) // 128
    return 128 * min(n_blocks(n_rows, 128), 4 * gpu.n_processors, max(affordable, 1))


def affordable_groups(n_rows: int, n_features: int, copy_bytes: int) -> int:
    """How many fit in 0.75 of X's float32 size, 64 bytes a row and 256 MB, beside the rest.

    The rest takes the screen's copies of rows, up to 54 bytes a row, and a share for the centres.
    """
    budget = n_rows * (3 * n_features + 64 - 54) + _FIXED_BUDGET - copy_bytes
    return budget // (n_rows * _BYTES_PER_BOUND)


def break_even_share(tiling: Tiling, n_features: int) -> float:
    """The share of tiles left above which keeping bounds costs more than it saves.

    Costs are for one row and group, in bytes of memory traffic. A byte takes as long as about
    100 multiply-adds on tensor cores, or two scores' argmin.
    """
    n_centers = tiling.width * tiling.tiles_per_group
    screening = max(2 * n_features / tiling.n_groups, n_centers * (n_features / 100 + 0.5)) + 16
    return 1 - (16 + 24 / tiling.n_groups) / screening


def narrow_break_even_share(n_features: int, n_clusters: int) -> float:
    """The same for narrow rows, where a byte takes as long as about ten instructions."""
    return 1 - (4 * n_features + 16) / (n_clusters * (2 * n_features + 5) / 10 + 15)


@lru_cache(maxsize=4)
def sketch_matrix(n_features: int) -> Matrix:
    """A fixed projection, after which near centres are still near."""
    return np.random.default_rng(0).standard_normal((n_features, _SKETCH_COLUMNS))
