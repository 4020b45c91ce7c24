"""The rows that a screen leaves undecided: direct differences, and exact float64 for the rest."""

import numpy as np
import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import INFINITY, append, count_true, span
from gpukmeans.engines.cuda.kernels.passes import N_CROWDED, N_UNDECIDED, PassState
from gpukmeans.engines.cuda.kernels.quantizer import TABLE_DEPTH, Rounded, Table, stage_rows
from gpukmeans.engines.cuda.kernels.rows import Rows, as_rows, ordered_distances, paired_distances
from gpukmeans.engines.cuda.kernels.scoring import load_margins, score_limit, score_tile
from gpukmeans.engines.cuda.kernels.yinyang import GROUP_BITS, Bounds, lower_cells

RECHECKED_ROWS = tl.constexpr(32)
_COLUMNS = tl.constexpr(64)
_LANES = tl.constexpr(64)  # centres in a tile
_TILES_PER_SWEEP = tl.constexpr(25)  # the bits of a positive int32 above a lane's number
_MAX_RIVALS = tl.constexpr(48)  # a row with more is *crowded*: too many to try in turn
EXACT_ROWS = tl.constexpr(16)
_EXACT_CENTERS = tl.constexpr(64)


def tie_factor(n_features: int, dtype: np.dtype) -> float:
    """A factor by which two `paired_distances` must differ to order as the exact ones do."""
    n_roundings = n_features / _COLUMNS.value + _COLUMNS.value + 8
    return 1 + 2 * n_roundings * float(np.finfo(dtype).eps) + (n_features + 8) * 2.0**-50


@triton.jit
def _exact(
    is_needed: Block, rows: Rows, indices: Block, centers: Pointer, clusters: Block
) -> Block:
    """Exact distances. Other lanes all read one row, which costs little."""
    indices, clusters = tl.where(is_needed, indices, 0), tl.where(is_needed, clusters, 0)
    given = as_rows(centers, rows.n_features)
    return ordered_distances(rows, indices, given, clusters, tl.float64, 1)


@triton.jit
def _groups_within(bounds: Bounds, n_rows: Scalar, indices: Block, reach: Block) -> Scalar:
    """A bit for each group that may have a rival within some row's reach."""
    groups = tl.arange(0, GROUP_BITS)
    cells = lower_cells(bounds, n_rows, groups[None, :], indices[:, None])
    lower = tl.load(cells, mask=groups[None, :] < bounds.n_groups, other=INFINITY)
    return tl.sum(tl.max((lower <= reach[:, None]).to(tl.int32), 0) << groups)


@triton.jit
def _challenge(
    rows: Rows,
    indices: Block,
    centers: Pointer,
    scale: Scalar,
    factor: Scalar,
    holders: Block,
    least: Block,  # the holders' scaled squared distances
    rivals: Block,
    has_rival: Block,
) -> tuple[Block, Block]:
    """The nearer of each row's holder and rival, and its scaled squared distance."""
    tried = tl.where(has_rival, indices, 0)
    squares = paired_distances(rows, tried, centers, rivals, scale, least.dtype, _COLUMNS)
    low, high = tl.minimum(squares, least), tl.maximum(squares, least)
    is_clear = (low * factor.to(least.dtype) + 2.0**-80 < high) & (high < INFINITY)
    is_close = has_rival & ~is_clear
    wins = has_rival & (squares < least)
    if count_true(is_close) > 0:
        needed, twice = tl.interleave(is_close, is_close), tl.interleave(indices, indices)
        exact = _exact(needed, rows, twice, centers, tl.interleave(rivals, holders))
        rival, holder = tl.split(tl.reshape(exact, (RECHECKED_ROWS, 2)))
        wins = tl.where(is_close, (rival < holder) | ((rival == holder) & (rivals < holders)), wins)
    return tl.where(wins, rivals, holders), tl.where(wins, squares, least)


@triton.jit
def _distance_bound(squares: Block, factor: Scalar) -> Block:
    return tl.sqrt((squares * factor.to(squares.dtype)).to(tl.float32)) * (1 + 2.0**-20) + 2.0**-40


@triton.jit
def recheck_undecided(
    rows: Rows,
    centers: Pointer,
    stage: Rounded,
    table: Table,
    bounds: Bounds,
    state: PassState,
    factor: Scalar,  # the `tie_factor`
) -> None:
    """Measure each row to the screen's choice, and to every centre that scores within that."""
    TYPE: tl.constexpr = centers.dtype.element_ty
    n_undecided, scale = tl.load(state.status + N_UNDECIDED).to(tl.int32), stage.quantizer.scale
    n_tiles = tl.cdiv(table.n_clusters, _LANES)
    lanes = tl.arange(0, _LANES)
    for batch in range(tl.program_id(0), tl.cdiv(n_undecided, RECHECKED_ROWS), tl.num_programs(0)):
        places, is_row = span(batch * RECHECKED_ROWS, n_undecided, RECHECKED_ROWS)
        indices = tl.load(state.undecided + places)
        chosen_slots = tl.load(bounds.active + indices)
        chosen = tl.load(table.clusters + chosen_slots)
        least = paired_distances(rows, indices, centers, chosen, scale, TYPE, _COLUMNS)
        staged = stage_rows(rows, indices, stage)
        margins = load_margins(stage, table, staged)
        reach = _distance_bound(least, factor)
        limits = score_limit(reach, margins)
        near_groups = _groups_within(bounds, rows.n_rows, indices, reach)
        # Rivals have indices below this. A row on a centre can only lose it to an earlier twin.
        ceilings = tl.where(is_row, table.n_clusters, 0)
        may_be_on = is_row & (least == 0)
        if count_true(may_be_on) > 0:
            exact = _exact(may_be_on, rows, indices, centers, chosen)
            ceilings = tl.where(may_be_on & (exact == 0), chosen, ceilings)

        holders = chosen
        is_crowded = tl.zeros((RECHECKED_ROWS,), tl.int1)
        for first in range(0, n_tiles, _TILES_PER_SWEEP):
            # A mark is a lane's number, under a bit for each tile that has a rival in that lane.
            marks = tl.zeros((RECHECKED_ROWS, _LANES), tl.int32) + lanes[None, :]
            for tile in range(first, tl.minimum(first + _TILES_PER_SWEEP, n_tiles)):
                if (near_groups >> (tile * _LANES // bounds.group_size)) & 1 != 0:
                    slots = tile * _LANES + lanes
                    clusters = tl.load(table.clusters + slots)[None, :]
                    scores = score_tile(stage, table, staged, slots, TABLE_DEPTH)
                    is_rival = (clusters < ceilings[:, None]) & (clusters != chosen[:, None])
                    is_rival &= scores <= limits[:, None]
                    marks |= is_rival.to(tl.int32) * _LANES << (tile - first)
            is_crowded |= tl.sum((marks >= _LANES).to(tl.int32), 1) > _MAX_RIVALS
            marks = tl.where(is_crowded[:, None], 0, marks)
            top = tl.max(marks, 1)
            while tl.max(top) >= _LANES:
                has_rival, lane, tiles = top >= _LANES, top % _LANES, top // _LANES
                bit = tiles & -tiles
                exponent = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
                rival_slots = tl.where(has_rival, (first + exponent) * _LANES + lane, 0)
                rivals = tl.load(table.clusters + rival_slots)
                holders, least = _challenge(
                    rows, indices, centers, scale, factor, holders, least, rivals, has_rival
                )
                marks -= tl.where(marks == top[:, None], (bit * _LANES)[:, None], 0)
                top = tl.max(marks, 1)

        tl.debug_barrier()
        tl.store(state.labels + indices, holders, mask=is_row)
        tl.store(bounds.upper + indices, _distance_bound(least, factor), mask=is_row)
        # The lower bound of the screen's choice's group had left that centre out.
        cells = lower_cells(bounds, rows.n_rows, chosen_slots // bounds.group_size, indices)
        tl.store(cells, 0.0, mask=is_crowded | (holders != chosen))
        append(state.crowded, state.status + N_CROWDED, indices, is_crowded)


@triton.jit
def recheck_crowded(rows: Rows, centers: Pointer, n_clusters: Scalar, state: PassState) -> None:
    """The last resort: exact distances to every centre."""
    given = as_rows(centers, rows.n_features)
    n_crowded = tl.load(state.status + N_CROWDED).to(tl.int32)
    for batch in range(tl.program_id(0), tl.cdiv(n_crowded, EXACT_ROWS), tl.num_programs(0)):
        places, is_row = span(batch * EXACT_ROWS, n_crowded, EXACT_ROWS)
        indices = tl.load(state.crowded + places)
        least = tl.full((EXACT_ROWS, _EXACT_CENTERS), INFINITY, tl.float64)
        holders = tl.zeros((EXACT_ROWS, _EXACT_CENTERS), tl.int32)
        for start in range(0, n_clusters, _EXACT_CENTERS):
            clusters, _ = span(start, n_clusters, _EXACT_CENTERS)
            exact = ordered_distances(rows, indices[:, None], given, clusters[None, :], tl.float64)
            holders = tl.where(exact < least, clusters[None, :], holders)
            least = tl.minimum(exact, least)
        nearest = tl.min(tl.where(least == tl.min(least, 1)[:, None], holders, n_clusters), 1)
        tl.store(state.labels + indices, nearest, mask=is_row)
