"""The launches that give each row its exact label, bound once for a number of centres."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.arrays import Array, to_host
from gpukmeans.engines.cuda import direct, screen, settle, tiles
from gpukmeans.engines.cuda.bounds import CHUNK, Bounds, list_active_rows, take_centers
from gpukmeans.engines.cuda.frame import BOX, Frame
from gpukmeans.engines.cuda.launcher import Later, Launch
from gpukmeans.engines.cuda.lists import new_status
from gpukmeans.engines.cuda.rounding import Rounded, new_table, table_programs
from gpukmeans.engines.cuda.rows import Source, is_aligned, n_blocks


class Search(NamedTuple):
    centers: Array
    """A copy of those last given."""
    labels: Array
    status: Array
    """Its counts must be zeroed before the search runs again."""
    opening: Launch
    steps: list[Launch]
    bounds: Bounds | None = None

    def run(self, centers: Array, halted: Array) -> None:
        self.opening(centers, halted)
        for step in self.steps:
            step()


def narrow_search(source: Source, frame: Frame, centers: Array) -> Search:
    xp, (n_clusters, n_features) = source.xp, centers.shape
    held, status = xp.empty(centers.shape, centers.dtype), new_status(xp)
    labels, crowded = xp.empty(source.n_rows, np.int32), xp.empty(source.n_rows, np.int32)
    points = xp.empty((n_clusters, direct.POINT_WIDTH.value), np.float32)
    opening = source.bind(
        direct.take_narrow_centers,
        n_blocks(n_clusters, direct.CENTERS_PER_PROGRAM.value),
        *(Later(centers.dtype), Later(bool), held, n_clusters, n_features, frame, points, status),
    )
    rows, columns = (1024, max(n_features, 2)) if n_features <= 4 else (512, 8)
    screening = source.bind(
        direct.screen_directly,
        n_blocks(source.n_rows, rows),
        *(source.rows, frame, points, n_clusters, status, labels, crowded),
        ROWS=rows,
        COLUMNS=columns,
    )
    last_resort = settle.bind_last_resort(source, held, status, labels, crowded)
    return Search(held, labels, status, opening, [screening, last_resort])


def wide_search(
    source: Source, rounded: Rounded, centers: Array, most_groups: int, *, is_repeated: bool
) -> Search:
    """Only a search that `is_repeated` keeps bounds, and groups its centres by these first ones."""
    xp, n_rows, (n_clusters, n_features) = source.xp, source.n_rows, centers.shape
    tiling = tiles.plan_tiles(n_features, n_clusters, most_groups, source.card)
    bounds = _new_bounds(source, tiling, n_clusters)
    order = np.arange(n_clusters)
    if is_repeated and tiling.n_groups > 2:
        order = tiles.order_by_nearness(_sketch(source, rounded.frame, centers), bounds.group_size)
    table = new_table(source, order)
    held, labels = xp.zeros(centers.shape, centers.dtype), xp.empty(n_rows, np.int32)
    bests, doubtful = xp.empty((tiling.n_groups, n_rows), np.int32), xp.empty(n_rows, np.int32)
    crowded = bests[0]  # free once the groups are merged
    status = new_status(xp, rest=2 if is_repeated else 3)  # each pass starts by counting down

    n_chunks = n_blocks(n_rows, CHUNK.value)
    n_lists = n_chunks * tiling.n_groups
    n_parts = min(n_blocks(8 * source.card.n_processors, n_lists), CHUNK.value // tiling.rows)
    all_tiles = n_blocks(n_rows, tiling.rows) * tiling.n_groups
    most_tiles = np.int64(all_tiles * tiles.break_even_share(tiling, n_features))
    tile_mask = (1 << (tiling.tiles_per_group - 1).bit_length()) - 1
    state = rounded, table, bounds

    opening = source.bind(
        take_centers,
        table_programs(table),
        *(Later(centers.dtype), Later(bool), held, n_features, *state, status, most_tiles),
    )
    screening = source.bind(
        screen.screen_groups,
        n_lists * n_parts,
        *(*state, bests, status, n_parts, -tiling.width, tile_mask),
        ROWS=tiling.rows,
        WIDTH=tiling.width,
        DEPTH=tiling.depth,
        IS_RESIDENT=tiling.is_resident,
        n_warps=tiling.n_warps,
        n_stages=tiling.n_stages,
        max_registers=tiling.max_registers if is_aligned(rounded.rows) else None,
    )
    merging = source.bind(
        screen.merge_groups,
        n_blocks(n_rows, screen.MERGED_ROWS.value),
        *(*state, bests, status, labels, doubtful, tiling.width, tile_mask),
        n_warps=8,
    )
    settling = source.bind(
        settle.settle_doubtful,
        source.resident_programs(n_blocks(n_rows, settle.SETTLED_ROWS.value), 8),
        *(source.rows, held, *state, status, labels, doubtful, crowded),
        settle.comparison_margin(n_features, centers.dtype),
        n_stages=3,
        max_registers=168 if is_aligned(rounded.rows) else None,
    )
    last_resort = settle.bind_last_resort(source, held, status, labels, crowded)
    steps = [screening, merging, settling, last_resort]
    if is_repeated:
        arguments = n_rows, labels, bounds, status
        listing = source.bind(list_active_rows, n_chunks, *arguments, ROWS=tiling.rows, n_warps=8)
        steps.insert(0, listing)
    return Search(held, labels, status, opening, steps, bounds)


def _new_bounds(source: Source, tiling: tiles.Tiling, n_clusters: int) -> Bounds:
    xp, n_rows, n_groups = source.xp, source.n_rows, tiling.n_groups
    n_chunks = n_blocks(n_rows, CHUNK.value)
    return Bounds(
        upper=xp.empty(n_rows, np.float32),
        lower=xp.empty((n_groups, n_rows), np.float32),
        active=xp.empty(n_rows, np.int32),
        lists=xp.empty((n_chunks, n_groups, CHUNK.value), np.int16),
        lengths=xp.empty((n_chunks, n_groups), np.int32),
        drifts=xp.empty(n_clusters, np.float32),
        group_drifts=xp.zeros(tiles.MOST_GROUPS, np.int32),
        groups=xp.empty(n_clusters, np.int32),
        n_groups=n_groups,
        group_size=tiling.tiles_per_group * tiling.width,
    )


def _sketch(source: Source, frame: Frame, centers: Array) -> np.ndarray:
    """A few coordinates of each centre, on the host, with outliers drawn in."""
    xp = source.xp
    offsets = xp.subtract(centers, frame.origin, dtype=np.float64)
    sketch = to_host(offsets @ xp.asarray(tiles.sketch_matrix(source.n_features) * frame.scale))
    return np.nan_to_num(sketch).clip(-BOX.value / 256, BOX.value / 256)
