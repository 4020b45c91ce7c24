"""The screen for narrow rows: float32 differences, with each thread's rows in its registers."""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.frame import Frame, into_frame, may_be_clipped
from gpukmeans.engines.cuda.lists import HALTED, N_CROWDED, append, span
from gpukmeans.engines.cuda.rows import MOST_NARROW_FEATURES, Rows, load_centers, load_rows
from gpukmeans.engines.cuda.screen import NO_KEY

POINT_WIDTH = tl.constexpr(MOST_NARROW_FEATURES)
CENTERS_PER_PROGRAM = tl.constexpr(64)
_RUN = tl.constexpr(32)  # centres that the low bits of a key tell apart


@triton.jit
def take_narrow_centers(
    centers: tl.tensor,
    halted: tl.tensor,
    held: tl.tensor,
    n_clusters: tl.tensor,
    n_features: tl.tensor,
    frame: Frame,
    points: tl.tensor,  # (n_clusters, POINT_WIDTH): the centres in the frame
    status: tl.tensor,
) -> None:
    """Open a pass."""
    is_halted = tl.load(halted) != 0
    tl.store(status + HALTED, is_halted.to(tl.int64), mask=tl.program_id(0) == 0)
    if is_halted:
        return
    start = tl.program_id(0) * CENTERS_PER_PROGRAM
    clusters, is_center = span(start, n_clusters, CENTERS_PER_PROGRAM)
    clusters, is_center = clusters[:, None], is_center[:, None]
    columns = tl.arange(0, POINT_WIDTH)[None, :]
    values = load_centers(centers, n_features, clusters, columns)
    tl.store(held + clusters * n_features + columns, values, is_center & (columns < n_features))
    framed = into_frame(frame, values, columns, n_features)
    tl.store(points + clusters * POINT_WIDTH + columns, framed, is_center)


@triton.jit
def screen_directly(
    rows: Rows,
    frame: Frame,
    points: tl.tensor,
    n_clusters: tl.tensor,
    status: tl.tensor,
    labels: tl.tensor,
    crowded: tl.tensor,  # (n_rows,), a list of the rows left in doubt
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.load(status + HALTED) != 0:
        return
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    coordinates = ()  # type: tuple[tl.tensor, ...]
    norms = tl.zeros((ROWS,), tl.float32)
    for column in tl.static_range(COLUMNS):
        framed = into_frame(frame, load_rows(rows, indices, column), column, rows.n_features)
        coordinates = coordinates + (framed,)  # noqa: RUF005 (Triton has no unpacking)
        norms = tl.fma(framed, framed, norms)

    best = tl.full((ROWS,), NO_KEY, tl.int32)
    second = tl.full((ROWS,), NO_KEY, tl.int32)
    best_run = tl.zeros((ROWS,), tl.int32)
    for run in range(0, n_clusters, _RUN):
        best_before = best
        for lane in tl.range(0, tl.minimum(n_clusters - run, _RUN), loop_unroll_factor=4):
            point = points + (run + lane) * POINT_WIDTH
            gaps = coordinates[0] - tl.load(point)
            squares = gaps * gaps
            for column in tl.static_range(1, COLUMNS):
                gaps = coordinates[column] - tl.load(point + column)
                squares = tl.fma(gaps, gaps, squares)
            keys = (squares.to(tl.int32, bitcast=True) & -_RUN) | lane
            second = tl.minimum(second, tl.maximum(best, keys))
            best = tl.minimum(best, keys)
        best_run = tl.where(best < best_before, run, best_run)

    # Entering the frame moves a distance δ by under 2⁻²³ (2 ‖x‖ + δ). The factor covers that
    # share of δ, the keys' low bits and the arithmetic.
    lengths = tl.sqrt(norms)
    upper = tl.sqrt(best.to(tl.float32, bitcast=True)) * (1 + 2.0**-16)
    upper += lengths * 2.0**-20 + 2.0**-40
    is_close = tl.sqrt(second.to(tl.float32, bitcast=True)) <= upper
    tl.store(labels + indices, best_run + best % _RUN, mask=is_row)
    is_doubtful = is_row & (is_close | may_be_clipped(lengths, upper))
    append(crowded, status + N_CROWDED, indices, is_doubtful)
