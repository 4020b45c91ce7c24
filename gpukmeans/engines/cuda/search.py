"""The launches that give each row its exact label: once, or pass after pass."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.types import Array
from gpukmeans.engines.cuda import direct, screen, settle, tiles
from gpukmeans.engines.cuda.bounds import (
    CHUNK,
    ActiveRows,
    Bounds,
    Drifts,
    list_active_rows,
    take_centers,
)
from gpukmeans.engines.cuda.frame import BOX, Frame
from gpukmeans.engines.cuda.launcher import Later, Launch
from gpukmeans.engines.cuda.lists import SAW_CLIPPED, new_status
from gpukmeans.engines.cuda.rounding import Rounded, bind_table, new_table, table_programs
from gpukmeans.engines.cuda.rows import Source, is_aligned, n_blocks

_MIN_BREAK_EVEN_SHARE = 1 / 3
"""Bounds seldom leave fewer narrow rows than this."""


class Search(NamedTuple):
    """For one number of centres."""

    centers: Array
    """A copy of those last given."""
    labels: Array
    status: Array
    """Its counts must be zeroed before the search runs again."""
    opening: Launch
    """Takes the centres, and whether the pass is halted."""
    steps: list[Launch]


def _label(
    status: Array, screening: list[Callable[[], None]], check: Callable[[], None], *settling: Launch
) -> None:
    """`check` comes before the rows in doubt, among which those with bad values would be slow."""
    for step in screening:
        step()
    if to_host(status)[SAW_CLIPPED.value]:
        check()
    for step in settling:
        step()


def label_narrow_rows(
    source: Source, frame: Frame, centers: Array, check: Callable[[], None]
) -> Array:
    """`Engine.nearest`. `check` is called if any value may be out of range."""
    search = narrow_search(source, frame, centers, is_repeated=False)
    screening, last_resort = search.steps
    opening = partial(search.opening, centers, source.xp.zeros(1, bool))
    _label(search.status, [opening, screening], check, last_resort)
    return search.labels


def label_wide_rows(
    source: Source, stage: Rounded, centers: Array, max_groups: int, check: Callable[[], None]
) -> Array:
    """As `label_narrow_rows`."""
    xp, n_rows, (n_clusters, n_features) = source.xp, source.n_rows, centers.shape
    tiling = tiles.plan_tiles(n_features, n_clusters, max_groups, source.card, is_repeated=False)
    table, bounds = new_table(source, np.arange(n_clusters)), _new_bounds(source, tiling)
    labels, doubtful, crowded = (xp.empty(n_rows, np.int32) for _ in range(3))
    status = new_status(xp, uses_bounds=False)
    screening = source.bind(
        screen.screen_once,
        source.resident_programs(stage.rows.n_rows // tiling.rows, 16 // tiling.n_warps),
        *(source.rows, stage, table, bounds, status, labels, doubtful),
        **tiling.keywords(is_aligned(source.rows)),
    )
    lists = status, labels, doubtful, crowded
    _label(
        status,
        [partial(bind_table(source, stage, table, centers.dtype), centers), screening],
        check,
        settle.bind_second_tier(source, centers, stage, table, bounds, *lists),
        settle.bind_last_resort(source, centers, status, labels, crowded),
    )
    return labels


def narrow_search(
    source: Source, frame: Frame, centers: Array, *, is_repeated: bool = True
) -> Search:
    xp, n_rows, (n_clusters, n_features) = source.xp, source.n_rows, centers.shape
    share = tiles.narrow_break_even_share(n_features, n_clusters)
    uses_bounds = is_repeated and share > _MIN_BREAK_EVEN_SHARE
    held, status = xp.zeros(centers.shape, centers.dtype), new_status(xp, uses_bounds=uses_bounds)
    labels, crowded = xp.empty(n_rows, np.int32), xp.empty(n_rows, np.int32)
    lower, active = (
        xp.empty(n_rows if uses_bounds else 1, kind) for kind in (np.float32, np.int32)
    )
    coordinates = xp.empty((n_clusters, direct.POINT_WIDTH.value), np.float32)
    points = direct.Points(coordinates, xp.empty(n_clusters, np.float32), n_clusters, frame)
    opening = source.bind(
        direct.take_narrow_centers,
        n_blocks(n_clusters, direct.CENTERS_PER_PROGRAM.value),
        *(Later(centers.dtype), Later(bool), held, n_features, points),
        *(n_clusters if uses_bounds else 0, status, np.int64(n_rows * max(share, 0))),
    )
    rows, columns = (1024, max(n_features, 2)) if n_features <= 4 else (512, 8)
    n_programs, tile = n_blocks(n_rows, rows), {"ROWS": rows, "COLUMNS": columns}
    arguments = source.rows, points, status, labels, lower, active
    steps = [
        source.bind(direct.screen_directly, n_programs, *arguments, crowded, **tile),
        settle.bind_last_resort(source, held, status, labels, crowded),
    ]
    if uses_bounds:
        steps.insert(0, source.bind(direct.list_narrow_rows, n_programs, *arguments, **tile))
    return Search(held, labels, status, opening, steps)


def wide_search(
    source: Source, rounded: Rounded, stage: Rounded, centers: Array, max_groups: int
) -> Search:
    """The centres are grouped for good by these first ones."""
    xp, n_rows, (n_clusters, n_features) = source.xp, source.n_rows, centers.shape
    tiling = tiles.plan_tiles(n_features, n_clusters, max_groups, source.card)
    bounds, n_chunks = _new_bounds(source, tiling), n_blocks(n_rows, CHUNK.value)
    order = np.arange(n_clusters)
    if tiling.n_groups > 1:
        order = tiles.order_by_nearness(_sketch(source, rounded.frame, centers), bounds.group_size)
    table = new_table(source, order)
    held, labels = xp.zeros(centers.shape, centers.dtype), xp.empty(n_rows, np.int32)
    bests, doubtful = xp.empty((tiling.n_groups, n_rows), np.int32), xp.empty(n_rows, np.int32)
    crowded = bests[0]  # free once the groups are merged
    status = new_status(xp, uses_bounds=True)
    drifts = Drifts(
        xp.empty(n_clusters, np.float32),
        xp.zeros(tiles.MAX_GROUPS, np.int32),
        xp.empty(n_clusters, np.int32),
    )
    last_length = n_rows - (n_chunks - 1) * CHUNK.value
    listed = ActiveRows(
        xp.zeros((n_chunks, tiling.n_groups, CHUNK.value), np.uint16),
        xp.empty((n_chunks, tiling.n_groups), np.int32),
        xp.asarray((np.arange(CHUNK.value) % [[CHUNK.value], [last_length]]).astype(np.uint16)),
    )

    n_lists = n_chunks * tiling.n_groups
    n_parts = min(n_blocks(8 * source.card.n_processors, n_lists), CHUNK.value // tiling.rows)
    all_tiles = n_blocks(n_rows, tiling.rows) * tiling.n_groups
    max_tiles = np.int64(all_tiles * tiles.break_even_share(tiling, n_features))
    tile_mask = (1 << (tiling.tiles_per_group - 1).bit_length()) - 1

    opening = source.bind(
        take_centers,
        table_programs(table),
        *(Later(centers.dtype), Later(bool), held, n_features, rounded, table),
        *(bounds.group_size, drifts, status, max_tiles),
    )
    listing = source.bind(
        list_active_rows,
        n_chunks,
        *(n_rows, labels, bounds, drifts, listed, status),
        ROWS=tiling.rows,
        n_warps=8,
    )
    screening = source.bind(
        screen.screen_groups,
        n_lists * n_parts,
        *(rounded, table, bounds, listed, bests, status, n_parts, tile_mask),
        IS_RESIDENT=tiling.is_resident,
        AS_WORDS=tiles.is_hopper(source.card),  # elsewhere, Triton 3.6 lays words out badly
        **tiling.keywords(is_aligned(rounded.rows)),
    )
    merging = source.bind(
        screen.merge_groups,
        n_blocks(n_rows, screen.MERGED_ROWS.value),
        *(rounded, table, bounds, drifts, bests, status, labels, doubtful, tiling.width, tile_mask),
        n_warps=8,
    )
    lists = status, labels, doubtful, crowded
    settling = settle.bind_second_tier(source, held, stage, table, bounds, *lists)
    last_resort = settle.bind_last_resort(source, held, status, labels, crowded)
    steps = [listing, screening, merging, settling, last_resort]
    return Search(held, labels, status, opening, steps)


def _new_bounds(source: Source, tiling: tiles.Tiling) -> Bounds:
    xp, n_rows = source.xp, source.n_rows
    return Bounds(
        upper=xp.empty(n_rows, np.float32),
        lower=xp.empty((tiling.n_groups, n_rows), np.float32),
        active=xp.empty(n_rows, np.int32),
        n_groups=tiling.n_groups,
        group_size=tiling.tiles_per_group * tiling.width,
    )


def _sketch(source: Source, frame: Frame, centers: Array) -> np.ndarray:
    """A few coordinates of each centre, on the host, with outliers drawn in."""
    xp = source.xp
    offsets = convert(centers, np.float64) - convert(frame.origin, np.float64)
    sketch = to_host(offsets @ xp.asarray(tiles.sketch_matrix(source.n_features) * frame.scale))
    return np.nan_to_num(sketch).clip(-BOX.value / 256, BOX.value / 256)
