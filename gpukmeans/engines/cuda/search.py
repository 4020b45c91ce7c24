"""The launches that give each row its exact label: once, or pass after pass.

    narrow rows  take_narrow_centers, list_narrow_rows, screen_directly
    wide rows    take_centers, list_active_rows, screen_groups, merge_groups, recheck_undecided
    wide, once   fill_table, screen_once, recheck_undecided

Each ends with `recheck_crowded`.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.cuda import quantizing, tiles
from gpukmeans.engines.cuda.dataset import CudaDataset, is_aligned
from gpukmeans.engines.cuda.kernels import narrow, passes, recheck, screen, yinyang
from gpukmeans.engines.cuda.kernels.quantizer import BOX, Quantizer, Rounded, Table
from gpukmeans.engines.cuda.launcher import Launch, later
from gpukmeans.engines.cuda.tiles import n_blocks
from gpukmeans.engines.grouping import order_in_groups

_MIN_BREAK_EVEN_SHARE = 1 / 3  # bounds seldom leave fewer narrow rows than this


class Search(NamedTuple):
    """For one number of centres. The state's counts must be zeroed before it runs again."""

    centers: Matrix  # those last given
    state: passes.PassState
    opening: Launch  # takes the centres and, unless it is `fill_table`, whether to halt
    screening: list[Launch]
    rechecking: list[Launch]


def narrow_search(
    data: CudaDataset, quantizer: Quantizer, centers: Matrix, *, is_single: bool = False
) -> Search:
    """With Hamerly bounds where they pay, unless it is for a single pass."""
    xp, n_rows, (n_clusters, n_features) = data.xp, data.n_rows, centers.shape
    share = tiles.narrow_break_even_share(n_features, n_clusters)
    uses_bounds = not is_single and share > _MIN_BREAK_EVEN_SHARE
    n_bounded, n_neighbours = (n_rows, n_clusters) if uses_bounds else (1, 0)
    held, crowded = xp.zeros(centers.shape, centers.dtype), xp.empty(n_rows, np.int32)
    state = _new_state(data, crowded, crowded, uses_bounds=uses_bounds)
    bounds = narrow.Bounds(xp.empty(n_bounded, np.float32), xp.empty(n_bounded, np.int32))
    coordinates = xp.empty((n_clusters, narrow.POINT_WIDTH.value), np.float32)
    points = narrow.Points(coordinates, xp.empty(n_clusters, np.float32), n_clusters, quantizer)

    max_rows = np.int64(n_rows * max(share, 0))
    opening = data.bind(
        narrow.take_narrow_centers,
        n_blocks(n_clusters, narrow.CENTERS_PER_PROGRAM),
        (later(held.dtype), later(bool), held, n_features, points, n_neighbours, state, max_rows),
    )
    rows, columns = (1024, max(n_features, 2)) if n_features <= 4 else (512, 8)
    n_programs, arguments = n_blocks(n_rows, rows), (data.view, points, bounds, state)
    kernels = [narrow.list_narrow_rows] if uses_bounds else []
    screening = [
        data.bind(kernel, n_programs, arguments, ROWS=rows, COLUMNS=columns)
        for kernel in (*kernels, narrow.screen_directly)
    ]
    return Search(held, state, opening, screening, [_bind_crowded(data, held, state)])


def single_wide_search(
    data: CudaDataset, stage: Rounded, centers: Matrix, max_groups: int
) -> Search:
    """For one pass with these centres. It reads the rows once, and keeps no rounded copy."""
    tiling = tiles.plan_tiles(data.n_features, len(centers), max_groups, data.gpu, is_single=True)
    table, bounds = quantizing.new_table(data, np.arange(len(centers))), _new_bounds(data, tiling)
    undecided, crowded = (data.xp.empty(data.n_rows, np.int32) for _ in range(2))
    state = _new_state(data, undecided, crowded, uses_bounds=False)
    opening = quantizing.bind_table(data, stage, table, centers.dtype)
    n_tiles, keywords = stage.rows.n_rows // tiling.rows, tiling.keywords(is_aligned(data.view))
    n_programs = data.gpu.resident_programs(n_tiles, 16 // tiling.options.n_warps)
    arguments = data.view, stage, table, bounds, state
    screening = data.bind(screen.screen_once, n_programs, arguments, **keywords)
    rechecking = _bind_rechecks(data, centers, stage, table, bounds, state)
    return Search(centers, state, opening, [screening], rechecking)


def wide_search(
    data: CudaDataset, rounded: Rounded, stage: Rounded, centers: Matrix, max_groups: int
) -> Search:
    """With Yinyang bounds. The centres are grouped for good by these first ones."""
    xp, n_rows, (n_clusters, n_features) = data.xp, data.n_rows, centers.shape
    tiling = tiles.plan_tiles(n_features, n_clusters, max_groups, data.gpu)
    bounds, order = _new_bounds(data, tiling), np.arange(n_clusters)
    if tiling.n_groups > 1:
        order = order_in_groups(_sketch(data, rounded.quantizer, centers), bounds.group_size)
    table, held = quantizing.new_table(data, order), xp.zeros(centers.shape, centers.dtype)
    bests = xp.empty((tiling.n_groups, n_rows), np.int32)  # free once the groups are merged
    state = _new_state(data, xp.empty(n_rows, np.int32), crowded=bests[0], uses_bounds=True)
    drifts = yinyang.Drifts(
        by_cluster=xp.empty(n_clusters, np.float32),
        by_group=xp.zeros(yinyang.GROUP_BITS.value, np.int32),
        groups=xp.empty(n_clusters, np.int32),
        group_size=bounds.group_size,
    )
    n_chunks, chunk = n_blocks(n_rows, yinyang.CHUNK), yinyang.CHUNK.value
    last_length = n_rows - (n_chunks - 1) * chunk
    listed = yinyang.ActiveRows(
        lists=xp.zeros((n_chunks, tiling.n_groups, chunk), np.uint16),
        lengths=xp.empty((n_chunks, tiling.n_groups), np.int32),
        every_row=xp.asarray((np.arange(chunk) % [[chunk], [last_length]]).astype(np.uint16)),
    )

    all_tiles = n_blocks(n_rows, tiling.rows) * tiling.n_groups
    max_tiles = np.int64(all_tiles * tiles.break_even_share(tiling, n_features))
    given = later(held.dtype), later(bool)
    opening = data.bind(
        yinyang.take_centers,
        quantizing.table_programs(table),
        (*given, held, n_features, rounded, table, drifts, state, max_tiles),
    )
    arguments = n_rows, bounds, drifts, listed, state
    listing = data.bind(yinyang.list_active_rows, n_chunks, arguments, ROWS=tiling.rows, n_warps=8)
    n_lists = n_chunks * tiling.n_groups
    n_parts = min(n_blocks(8 * data.gpu.n_processors, n_lists), chunk // tiling.rows)
    tile_mask = (1 << (tiling.tiles_per_group - 1).bit_length()) - 1
    scoring = data.bind(
        screen.screen_groups,
        n_lists * n_parts,
        (rounded, table, bounds, listed, bests, state, n_parts, tile_mask),
        IS_RESIDENT=tiling.is_resident,
        AS_WORDS=tiles.is_hopper(data.gpu),  # elsewhere, Triton 3.6 lays words out badly
        **tiling.keywords(is_aligned(rounded.rows)),
    )
    merged = rounded, table, bounds, drifts, bests, state, tiling.width, tile_mask
    n_programs = n_blocks(n_rows, screen.MERGED_ROWS)
    merging = data.bind(screen.merge_groups, n_programs, merged, n_warps=8)
    rechecking = _bind_rechecks(data, held, stage, table, bounds, state)
    return Search(held, state, opening, [listing, scoring, merging], rechecking)


def _new_state(
    data: CudaDataset, undecided: Array, crowded: Array, *, uses_bounds: bool
) -> passes.PassState:
    xp, status = data.xp, np.zeros(2 * passes.LAST.value, np.int64)
    status[passes.REST.value] = 2 if uses_bounds else 2**62  # each pass starts by counting down
    return passes.PassState(xp.asarray(status), xp.empty(data.n_rows, np.int32), undecided, crowded)


def _new_bounds(data: CudaDataset, tiling: tiles.Tiling) -> yinyang.Bounds:
    return yinyang.Bounds(
        upper=data.xp.empty(data.n_rows, np.float32),
        lower=data.xp.empty((tiling.n_groups, data.n_rows), np.float32),
        active=data.xp.empty(data.n_rows, np.int32),
        n_groups=tiling.n_groups,
        group_size=tiling.tiles_per_group * tiling.width,
    )


def _sketch(data: CudaDataset, quantizer: Quantizer, centers: Matrix) -> Matrix:
    """A few coordinates of each centre, on the host, with outliers drawn in."""
    offsets = convert(centers, np.float64) - convert(quantizer.origin, np.float64)
    projection = data.xp.asarray(tiles.sketch_matrix(data.n_features) * quantizer.scale)
    return np.nan_to_num(to_host(offsets @ projection)).clip(-BOX.value / 256, BOX.value / 256)


def _bind_rechecks(
    data: CudaDataset,
    centers: Matrix,
    stage: Rounded,
    table: Table,
    bounds: yinyang.Bounds,
    state: passes.PassState,
) -> list[Launch]:
    factor = recheck.tie_factor(data.n_features, centers.dtype)
    undecided = data.bind(
        recheck.recheck_undecided,
        data.gpu.resident_programs(stage.rows.n_rows // recheck.RECHECKED_ROWS.value),
        (data.view, centers, stage, table, bounds, state, factor),
        n_stages=3,
        max_registers=168 if is_aligned(data.view) else None,
        has_products=True,
    )
    return [undecided, _bind_crowded(data, centers, state)]


def _bind_crowded(data: CudaDataset, centers: Matrix, state: passes.PassState) -> Launch:
    n_programs = data.gpu.resident_programs(n_blocks(data.n_rows, recheck.EXACT_ROWS))
    return data.bind(recheck.recheck_crowded, n_programs, (data.view, centers, len(centers), state))
