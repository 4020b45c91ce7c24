"""The screen of narrow rows: float32 differences, with each thread's rows in its registers.

Between passes, a row keeps one lower bound on its distance to all centres but its own (Hamerly,
2010). It needs no upper bound, since measuring to its own centre costs no more than keeping one.

Quantizing moves a distance δ from a point x by under 2⁻²³ (2 ‖x‖ + δ). The margins below cover
that, the keys' low bits and the arithmetic.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar, passes
from gpukmeans.engines.cuda.kernels.blocks import INFINITY, append, span
from gpukmeans.engines.cuda.kernels.passes import DRIFT, N_ACTIVE, N_CROWDED, PassState
from gpukmeans.engines.cuda.kernels.quantizer import Quantizer, may_be_clipped, quantize
from gpukmeans.engines.cuda.kernels.ranking import as_score, no_keys
from gpukmeans.engines.cuda.kernels.rows import Rows, load_centers, load_rows

POINT_WIDTH = tl.constexpr(8)
"""Up to this many features, direct differences cost no more than a matrix product's argmin."""

CENTERS_PER_PROGRAM = tl.constexpr(16)
_NEIGHBOURS = tl.constexpr(128)
_RUN = tl.constexpr(32)  # centres that the low bits of a key tell apart


class Points(NamedTuple):
    """The quantized centres."""

    coordinates: Any  # (n_clusters, POINT_WIDTH)
    separations: Any  # (n_clusters,): lower bounds on the distance to the nearest other one
    n_clusters: Any
    quantizer: Quantizer


class Bounds(NamedTuple):
    lower: Any  # (n_rows,)
    active: Any  # (n_rows,): a list of the rows that they leave to screen


@triton.jit
def _at_least(squares: Block, lengths: Block) -> Block:
    return tl.sqrt(squares) * (1 - 2.0**-16) - (lengths * 2.0**-20 + 2.0**-40)


@triton.jit
def _at_most(squares: Block, lengths: Block) -> Block:
    distances = tl.sqrt(squares) * (1 + 2.0**-16) + (lengths * 2.0**-20 + 2.0**-40)
    return tl.where(may_be_clipped(lengths, distances), INFINITY, distances)


@triton.jit
def _load_points(
    centers: Pointer, n_features: Scalar, points: Points, clusters: Block, columns: Block
) -> Block:
    values = load_centers(centers, n_features, clusters, columns)
    return quantize(points.quantizer, values, columns, n_features)


@triton.jit
def take_narrow_centers(
    centers: Pointer,
    halted: Pointer,
    held: Pointer,
    n_features: Scalar,
    points: Points,
    n_neighbours: Scalar,  # n_clusters, or 0 if no pass will use bounds
    state: PassState,
    max_rows: Scalar,
) -> None:
    """Open a pass: quantize the centres, and measure their drift and separation."""
    if passes.open_pass(halted, state, max_rows):
        return
    scale, start = points.quantizer.scale, tl.program_id(0) * CENTERS_PER_PROGRAM
    clusters, is_center = span(start, points.n_clusters, CENTERS_PER_PROGRAM)
    moved = passes.hold_centers(centers, held, n_features, clusters, is_center, scale, POINT_WIDTH)
    drift = tl.max(moved).to(tl.int32, bitcast=True).to(tl.int64)
    tl.atomic_max(state.status + DRIFT, drift, sem="relaxed")
    own, columns = clusters[:, None], tl.arange(0, POINT_WIDTH)[None, :]
    quantized = _load_points(centers, n_features, points, own, columns)
    tl.store(points.coordinates + own * POINT_WIDTH + columns, quantized, is_center[:, None])

    least = tl.full((CENTERS_PER_PROGRAM, _NEIGHBOURS), INFINITY, tl.float32)
    for first in range(0, n_neighbours, _NEIGHBOURS):
        others = span(first, n_neighbours, _NEIGHBOURS)[0][None, :]
        squares = tl.zeros(least.shape, tl.float32)
        for column in range(n_features):
            gaps = _load_points(centers, n_features, points, own, column)
            gaps -= _load_points(centers, n_features, points, others, column)
            squares = tl.fma(gaps, gaps, squares)
        least = tl.minimum(least, tl.where(others == own, INFINITY, squares))
    separations = _at_least(tl.min(least, 1), tl.sqrt(tl.sum(quantized * quantized, 1)))
    tl.store(points.separations + clusters, separations, mask=is_center)


@triton.jit
def _load_coordinates(
    rows: Rows, indices: Block, quantizer: Quantizer, COLUMNS: tl.constexpr
) -> tuple[tl.tuple, Block]:
    """A tuple of the quantized rows' columns, and the rows' lengths."""
    coordinates = ()  # type: tuple[tl.tensor, ...]
    norms = tl.zeros(indices.shape, tl.float32)
    for column in tl.static_range(COLUMNS):
        quantized = quantize(quantizer, load_rows(rows, indices, column), column, rows.n_features)
        coordinates = coordinates + (quantized,)  # noqa: RUF005 (Triton has no unpacking)
        norms = tl.fma(quantized, quantized, norms)
    return coordinates, tl.sqrt(norms)


@triton.jit
def _squares(coordinates: tl.tuple, points: Points, clusters: Block) -> Block:
    point = points.coordinates + clusters * POINT_WIDTH
    gaps = coordinates[0] - tl.load(point)
    squares = gaps * gaps
    for column in tl.static_range(1, len(coordinates)):
        gaps = coordinates[column] - tl.load(point + column)
        squares = tl.fma(gaps, gaps, squares)
    return squares


@triton.jit
def list_narrow_rows(
    rows: Rows,
    points: Points,
    bounds: Bounds,
    state: PassState,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Loosen the bounds, and list the rows that another centre may have come nearer to."""
    if passes.is_halted(state) | (passes.load_rest(state) != 0):
        return
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    coordinates, lengths = _load_coordinates(rows, indices, points.quantizer, COLUMNS)
    clusters = tl.load(state.labels + indices)
    upper = _at_most(_squares(coordinates, points, clusters), lengths)
    drift = tl.load(state.status + DRIFT).to(tl.int32).to(tl.float32, bitcast=True)
    beyond = tl.load(points.separations + clusters) - upper
    lower = tl.maximum(tl.load(bounds.lower + indices) - drift, beyond) * (1 - 2.0**-22)
    tl.debug_barrier()
    tl.store(bounds.lower + indices, lower, mask=is_row)
    append(bounds.active, state.status + N_ACTIVE, indices, is_row & (lower <= upper))


@triton.jit
def screen_directly(
    rows: Rows,
    points: Points,
    bounds: Bounds,
    state: PassState,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Label the active rows, renew their bounds, and list those whose label is not proven."""
    rest, n_active = passes.load_rest(state), rows.n_rows
    if rest == 0:
        n_active = tl.load(state.status + N_ACTIVE).to(tl.int32)
    if passes.is_halted(state) | (tl.program_id(0) * ROWS >= n_active):
        return
    indices, is_row = span(tl.program_id(0) * ROWS, n_active, ROWS)
    if rest == 0:
        indices = tl.load(bounds.active + indices)
    coordinates, lengths = _load_coordinates(rows, indices, points.quantizer, COLUMNS)

    best, second, best_run = no_keys(ROWS)
    for run in range(0, points.n_clusters, _RUN):
        best_before = best
        for lane in tl.range(0, tl.minimum(points.n_clusters - run, _RUN), loop_unroll_factor=4):
            squares = _squares(coordinates, points, run + lane)
            keys = (squares.to(tl.int32, bitcast=True) & -_RUN) | lane
            second = tl.minimum(second, tl.maximum(best, keys))
            best = tl.minimum(best, keys)
        best_run = tl.where(best < best_before, run, best_run)

    lower = _at_least(as_score(second), lengths)
    is_undecided = lower <= _at_most(as_score(best), lengths)
    tl.store(state.labels + indices, best_run + (best & _RUN - 1), mask=is_row)
    if rest <= 1:
        tl.store(bounds.lower + indices, tl.where(is_undecided, 0.0, lower), mask=is_row)
    else:
        passes.report_clipped(state, lengths)
    append(state.crowded, state.status + N_CROWDED, indices, is_row & is_undecided)
