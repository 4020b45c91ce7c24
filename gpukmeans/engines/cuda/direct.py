"""Narrow rows: float32 differences, with each thread's rows in its registers.

Between passes, a row keeps one lower bound on its distance to all centres but its own (Hamerly,
2010). It needs no upper bound, since measuring to its own centre costs no more than keeping one.

Entering the frame moves a distance δ from a point x by under 2⁻²³ (2 ‖x‖ + δ). The margins below
cover that, the keys' low bits and the arithmetic.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.bounds import hold_centers, open_pass
from gpukmeans.engines.cuda.frame import Frame, into_frame, may_be_clipped, report_clipped
from gpukmeans.engines.cuda.keys import as_score, no_keys
from gpukmeans.engines.cuda.lists import DRIFT, HALTED, N_ACTIVE, N_CROWDED, REST, append, span
from gpukmeans.engines.cuda.rows import INFINITY, MAX_NARROW_FEATURES, Rows, load_centers, load_rows

POINT_WIDTH = tl.constexpr(MAX_NARROW_FEATURES)
CENTERS_PER_PROGRAM = tl.constexpr(16)
_NEIGHBOURS = tl.constexpr(128)
_RUN = tl.constexpr(32)  # centres that the low bits of a key tell apart


class Points(NamedTuple):
    """The centres in the frame."""

    coordinates: Any
    """(n_clusters, POINT_WIDTH)"""
    separations: Any
    """(n_clusters,): lower bounds on the distance to the nearest other one."""
    n_clusters: Any
    frame: Frame


@triton.jit
def _at_least(squares: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    return tl.sqrt(squares) * (1 - 2.0**-16) - (lengths * 2.0**-20 + 2.0**-40)


@triton.jit
def _at_most(squares: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    distances = tl.sqrt(squares) * (1 + 2.0**-16) + (lengths * 2.0**-20 + 2.0**-40)
    return tl.where(may_be_clipped(lengths, distances), INFINITY, distances)


@triton.jit
def _load_points(
    centers: tl.tensor, n_features: tl.tensor, frame: Frame, clusters: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    values = load_centers(centers, n_features, clusters, columns)
    return into_frame(frame, values, columns, n_features)


@triton.jit
def take_narrow_centers(
    centers: tl.tensor,
    halted: tl.tensor,
    held: tl.tensor,
    n_features: tl.tensor,
    points: Points,
    n_neighbours: tl.tensor,  # n_clusters, or 0 if no pass will use bounds
    status: tl.tensor,
    max_rows: tl.tensor,
) -> None:
    """Open a pass: place the centres in the frame, and measure their drift and separation."""
    if open_pass(halted, status, max_rows):
        return
    frame, start = points.frame, tl.program_id(0) * CENTERS_PER_PROGRAM
    clusters, is_center = span(start, points.n_clusters, CENTERS_PER_PROGRAM)
    moved = hold_centers(centers, held, n_features, clusters, is_center, frame.scale, POINT_WIDTH)
    drift = tl.max(moved).to(tl.int32, bitcast=True).to(tl.int64)
    tl.atomic_max(status + DRIFT, drift, sem="relaxed")
    own, columns = clusters[:, None], tl.arange(0, POINT_WIDTH)[None, :]
    framed = _load_points(centers, n_features, frame, own, columns)
    tl.store(points.coordinates + own * POINT_WIDTH + columns, framed, is_center[:, None])

    least = tl.full((CENTERS_PER_PROGRAM, _NEIGHBOURS), INFINITY, tl.float32)
    for first in range(0, n_neighbours, _NEIGHBOURS):
        others = span(first, n_neighbours, _NEIGHBOURS)[0][None, :]
        squares = tl.zeros(least.shape, tl.float32)
        for column in range(n_features):
            gaps = _load_points(centers, n_features, frame, own, column)
            gaps -= _load_points(centers, n_features, frame, others, column)
            squares = tl.fma(gaps, gaps, squares)
        least = tl.minimum(least, tl.where(others == own, INFINITY, squares))
    separations = _at_least(tl.min(least, 1), tl.sqrt(tl.sum(framed * framed, 1)))
    tl.store(points.separations + clusters, separations, mask=is_center)


@triton.jit
def _load_coordinates(
    rows: Rows, indices: tl.tensor, frame: Frame, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tuple of the rows' columns in the frame, and their distances from its origin."""
    coordinates = ()  # type: tuple[tl.tensor, ...]
    norms = tl.zeros(indices.shape, tl.float32)
    for column in tl.static_range(COLUMNS):
        framed = into_frame(frame, load_rows(rows, indices, column), column, rows.n_features)
        coordinates = coordinates + (framed,)  # noqa: RUF005 (Triton has no unpacking)
        norms = tl.fma(framed, framed, norms)
    return coordinates, tl.sqrt(norms)


@triton.jit
def _squares(coordinates: tl.tensor, points: Points, clusters: tl.tensor) -> tl.tensor:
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
    status: tl.tensor,
    labels: tl.tensor,
    lower: tl.tensor,  # (n_rows,)
    active: tl.tensor,  # (n_rows,), a list
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Loosen the bounds, and list the rows that another centre may have come nearer to."""
    if (tl.load(status + HALTED) != 0) | (tl.load(status + REST) != 0):
        return
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    coordinates, lengths = _load_coordinates(rows, indices, points.frame, COLUMNS)
    clusters = tl.load(labels + indices)
    upper = _at_most(_squares(coordinates, points, clusters), lengths)
    drift = tl.load(status + DRIFT).to(tl.int32).to(tl.float32, bitcast=True)
    beyond = tl.load(points.separations + clusters) - upper
    bounds = tl.maximum(tl.load(lower + indices) - drift, beyond) * (1 - 2.0**-22)
    tl.debug_barrier()
    tl.store(lower + indices, bounds, mask=is_row)
    append(active, status + N_ACTIVE, indices, is_row & (bounds <= upper))


@triton.jit
def screen_directly(
    rows: Rows,
    points: Points,
    status: tl.tensor,
    labels: tl.tensor,
    lower: tl.tensor,
    active: tl.tensor,
    crowded: tl.tensor,  # (n_rows,), a list of the rows left in doubt
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rest, n_active = tl.load(status + REST), rows.n_rows
    if rest == 0:
        n_active = tl.load(status + N_ACTIVE).to(tl.int32)
    if (tl.load(status + HALTED) != 0) | (tl.program_id(0) * ROWS >= n_active):
        return
    indices, is_row = span(tl.program_id(0) * ROWS, n_active, ROWS)
    if rest == 0:
        indices = tl.load(active + indices)
    coordinates, lengths = _load_coordinates(rows, indices, points.frame, COLUMNS)

    best, second, best_run = no_keys(ROWS)
    for run in range(0, points.n_clusters, _RUN):
        best_before = best
        for lane in tl.range(0, tl.minimum(points.n_clusters - run, _RUN), loop_unroll_factor=4):
            squares = _squares(coordinates, points, run + lane)
            keys = (squares.to(tl.int32, bitcast=True) & -_RUN) | lane
            second = tl.minimum(second, tl.maximum(best, keys))
            best = tl.minimum(best, keys)
        best_run = tl.where(best < best_before, run, best_run)

    bounds = _at_least(as_score(second), lengths)
    is_doubtful = bounds <= _at_most(as_score(best), lengths)
    tl.store(labels + indices, best_run + (best & _RUN - 1), mask=is_row)
    if rest <= 1:
        tl.store(lower + indices, tl.where(is_doubtful, 0.0, bounds), mask=is_row)
    else:
        report_clipped(status, lengths)
    append(crowded, status + N_CROWDED, indices, is_row & is_doubtful)
