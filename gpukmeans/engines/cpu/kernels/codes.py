"""Rows and centres as 16-bit integer points, and what their distances prove.

A point's *code* is `rint((point − origin) · scale)`. A point farther out than `RADIUS` is first
moved straight in to that sphere. The *score* of a row and a centre is half the squared distance
between their codes, which integer arithmetic gives exactly but for the halving. Bounds are in the
codes' unit, and follow from the triangle inequality:

- A point's *rounding* is the distance from its code to the unrounded point, at most √d / 2. The
  true distance differs from that of the codes by at most the two roundings.
- Moving points in to a sphere brings none farther apart, so lower bounds hold for moved points
  too. Upper bounds don't: a point's *slack* is its rounding, or infinite if it was moved.
- A centre near the origin is coded on a finer grid, by a power of two that its products are then
  shifted back by. Its rounding shrinks alike. The shifts and halvings lower a score by at most 3.
- A score may carry a centre's index in its low bits, under `index_mask`, which blurs it by that.

A row's own rounding is left out of its lower bounds, and counted twice in its upper bound.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpukmeans.core.pilot import PilotSample
from gpukmeans.engines.cpu.kernels.measure import FIRST_EIGHT, PLAINLY_IN_RANGE, squared_distance
from gpukmeans.engines.cpu.kernels.memory import (
    IN_ORDER,
    MAX_NARROW_COLUMNS,
    Layout,
    block_span,
    read_rows,
)
from gpukmeans.engines.cpu.kernels.tiles import (
    PANEL,
    add_word_products,
    in_every_run,
    load_runs,
    store_as_panel,
)
from gpukmeans.engines.jit.allocation import empty, zeros
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, store
from gpukmeans.engines.jit.simd import (
    Vec,
    bits,
    convert,
    full,
    lane,
    lowest_bit,
    maximum,
    minimum,
    multiply_add,
    rint,
    sqrt,
    total,
    view,
    where,
)

RADIUS = 32000.0
"""With rounding, codes lie within 32,500, so that scores fit int32 and distances uint16."""
PADDING_SCORE = 1_600_000_000
"""Of a panel's unused lanes, before the row's norm is added: above 1.5 · 32,500²."""
FAR = 65535
"""An upper bound that rules nothing out."""

FLOAT32_ERROR = 0.05
"""Added to each rounding. Covers all float32 arithmetic on codes and bounds, whose values are
below 2¹⁶, and the exact distance's own rounding."""
_STAGED_WORDS = 8 * PANEL
_SURELY_INSIDE = int(0.98 * RADIUS**2)


class Frame(NamedTuple):
    origin: np.ndarray
    """A padded float64 row."""
    scale: float
    worst_rounding: float
    alarm: np.ndarray
    """One int64, set on meeting a point that is not within `PLAINLY_IN_RANGE` of the origin."""


class Codes(NamedTuple):
    """The rows' codes, for every block or as scratch for every worker."""

    words: np.ndarray
    """int32, (n_slots, block · n_words + 16): with room to read a vector past the last row."""
    half_norms: np.ndarray
    """int32, (n_slots, block)."""
    slacks: np.ndarray
    """float32, (n_slots, block)."""
    starts: np.ndarray
    """int64: word w of a block's row r is at `starts[r] + w · step`."""
    step: int
    """16 for rows that lie in panels, so that they can fill a vector's lanes; else 1."""
    n_words: int
    is_kept: bool
    """Whether slots are blocks rather than workers."""
    is_ready: bool
    """Whether the kept codes have been filled in."""


def fit_frame(pilot: PilotSample, pitch: int) -> Frame:
    """Spend the 16 bits on the bulk of the rows. The few beyond it are settled directly."""
    squares = np.sort(pilot.squared_radii)
    most = squares.searchsorted((16 * pilot.radius(0.9)) ** 2, "right") - 1
    bulk = squares[most] or squares[-1] or 1.0
    # A far minority would leave too few bits to tell anything apart, within it or outside it.
    outer = squares[(len(squares) - 1) // 2 :]
    if outer[-1] > 100**2 * outer[0]:
        before_gap = outer[:-1][(outer[1:] > 100**2 * outer[:-1]) & (outer[:-1] > 0)]
        bulk = before_gap.min(initial=bulk)
    origin = zeros((pitch,), np.float64)
    origin[: len(pilot.origin)] = pilot.origin
    scale = min(RADIUS / (1.25 * math.sqrt(bulk)), 2.0**480)
    return Frame(
        origin, scale, 0.5 * math.sqrt(len(pilot.origin)) + FLOAT32_ERROR, np.zeros(1, np.int64)
    )


@lru_cache(maxsize=16)
def _row_starts(block: int, step: int, n_words: int) -> np.ndarray:
    in_block = np.arange(block, dtype=np.int64)
    return in_block // step * step * n_words + in_block % step


def _layout(rows: Layout, is_in_lanes: bool) -> tuple[np.ndarray, int]:
    step = PANEL if is_in_lanes or rows.n_columns <= MAX_NARROW_COLUMNS else 1
    return _row_starts(rows.block, step, (rows.n_columns + 1) // 2), step


def allocate_codes(
    n_slots: int, rows: Layout, *, is_kept: bool, is_in_lanes: bool = False
) -> Codes:
    n_words = (rows.n_columns + 1) // 2
    return Codes(
        empty((n_slots, rows.block * n_words + PANEL), np.int32),
        zeros((n_slots, rows.block), np.int32),
        zeros((n_slots, rows.block), np.float32),
        *_layout(rows, is_in_lanes),
        n_words,
        is_kept,
        False,
    )


def laid_out(codes: Codes, rows: Layout, *, is_in_lanes: bool) -> Codes:
    """The same memory, as a screen needs it. If that differs, it has to be filled again."""
    starts, step = _layout(rows, is_in_lanes)
    return codes if step == codes.step else codes._replace(starts=starts, step=step, is_ready=False)


@routine
def encode(
    values: Ptr, frame: Frame, factor: float, words: Ptr, step: int, n_words: int
) -> tuple[int, float]:
    """Write the code of a padded row, scaled further by `factor`. Gives its half norm and slack.

    A factor other than ±1 must leave the point well inside the sphere.
    """
    origin, scale, is_moved = at(frame.origin, 0), frame.scale * factor, False
    while True:
        lengths, misses = full(16, 0, np.float32), full(16, 0, np.float32)
        squares = full(16, 0, np.int32)
        for word in range(0, n_words, 8):
            offsets = load(values, 2 * word, 16) - load(origin, 2 * word, 16)
            point = convert(offsets * scale, np.float32)
            rounded = rint(point)
            code = convert(rounded, np.int32)
            lengths = multiply_add(point, point, lengths)
            misses = multiply_add(point - rounded, point - rounded, misses)
            squares = squares + code * code
            pairs = view(convert(code, np.int16), np.int32)
            if step == 1 and word + 8 <= n_words:
                store(words, word, pairs)
            else:
                for index in range(minimum(n_words - word, 8)):
                    words[(word + index) * step] = lane(pairs, index)
        if is_moved or total(lengths) < _SURELY_INSIDE:
            break
        distance = sqrt(squared_distance(values, origin, 2 * n_words))
        if distance * frame.scale <= RADIUS:
            break
        if not distance < PLAINLY_IN_RANGE:
            at(frame.alarm, 0)[0] = 1
        if not distance < np.inf:  # the job is refused, but the pass must end safely
            for word in range(n_words):
                words[word * step] = 0
            return 0, np.inf
        scale, is_moved = factor * RADIUS / distance, True
    rounding = minimum(sqrt(total(misses)) * 1.002 + FLOAT32_ERROR, frame.worst_rounding)
    return total(squares) >> 1, np.inf if is_moved else rounding


@inlined
def _as_words(scaled: Vec) -> Vec:
    """NaN counts as far out."""
    rounded = rint(maximum(minimum(convert(scaled, np.float32), RADIUS), -RADIUS))
    return view(convert(convert(rounded, np.int32), np.int16), np.int32)


@inlined
def _encode_panel(
    values: Ptr, pitch: int, frame: Frame, words: Ptr, n_words: int, half_norms: Ptr
) -> int:
    """`encode` for 16 narrow rows at once. Gives a bit for each that may lie outside the sphere."""
    staged, squares = local(np.int32, _STAGED_WORDS), full(PANEL, 0, np.int32)
    if n_words <= 2:  # a whole vector for each row would be mostly padding
        origins = in_every_run(load(at(frame.origin, 0), 0, 4), 8)
        for row in range(0, PANEL, 8):
            points = load_runs(at(values, row * pitch), at(FIRST_EIGHT, 0), pitch, 4)
            store(staged, 2 * row, _as_words((points - origins) * frame.scale))
        store_as_panel(words, load(staged, 0, 32), n_words)
    else:
        for first in range(0, n_words, 8):
            origin = load(at(frame.origin, 0), 2 * first, 16)
            for row in range(PANEL):
                point = load(values, row * pitch + 2 * first, 16)
                store(staged, 8 * row, _as_words((point - origin) * frame.scale))
            panel = at(words, first * PANEL)
            store_as_panel(panel, load(staged, 0, _STAGED_WORDS), n_words - first)
    for word in range(n_words):
        room = _SURELY_INSIDE - squares  # capped, so that rows far outside don't overflow
        pairs = load(words, word * PANEL, PANEL)
        squares = squares + minimum(add_word_products(full(PANEL, 0, np.int32), pairs, pairs), room)
    store(half_norms, 0, squares >> 1)
    return bits(squares == _SURELY_INSIDE)


@routine
def encode_rows(
    rows: Layout,
    block: int,
    listed: Ptr,
    count: int,
    frame: Frame,
    codes: Codes,
    slot: int,
    values: Ptr,
) -> None:
    """Fill in a slot's codes of a block: of the listed rows, or of all if they lie in panels."""
    words, starts = at(codes.words, slot * codes.words.shape[1]), at(codes.starts, 0)
    half_norms, slacks = (
        at(codes.half_norms, slot * rows.block),
        at(codes.slacks, slot * rows.block),
    )
    start, n_rows = block_span(rows, block)
    if codes.step == PANEL:
        listed, count = at(IN_ORDER, 0), n_rows
    for first in range(0, count, rows.batch):
        n_read = read_rows(rows, start, listed, first, count, values)
        pending = (1 << n_read) - 1
        if codes.step == PANEL:
            outside = 0
            for index in range(0, n_read, PANEL):
                points, row = at(values, index * rows.pitch), first + index
                panel, norms = at(words, starts[row]), at(half_norms, row)
                outside |= (
                    _encode_panel(points, rows.pitch, frame, panel, codes.n_words, norms) << index
                )
                store(slacks, row, full(PANEL, frame.worst_rounding, np.float32))
            pending &= outside
        while pending:
            index = lowest_bit(pending)
            pending &= pending - 1
            row, point = listed[first + index], at(values, index * rows.pitch)
            half_norms[row], slacks[row] = encode(
                point, frame, 1.0, at(words, starts[row]), codes.step, codes.n_words
            )


@inlined
def lower_bound(scores: Vec, index_mask: int, center_rounding: float) -> Vec:
    """Of the distance, given its score. May be negative."""
    halves = convert(maximum(scores - index_mask, 0), np.float32)
    return sqrt(halves + halves) - center_rounding


@inlined
def upper_bound(scores: Vec, index_mask: int, row_slacks: Vec, center_slacks: Vec) -> Vec:
    """Of the distance, given its score. Also on scalars."""
    halves = convert(maximum(scores + (index_mask + 3), 0), np.float32)
    return sqrt(halves + halves) + center_slacks + (row_slacks + row_slacks)


@inlined
def min_lead(
    upper: Vec, index_mask: int, row_slacks: Vec, center_rounding: float, center_radius: float
) -> Vec:
    """By how much a score must beat another to prove its centre the nearer, given `upper`.

    Where the centres are much closer to each other than to the rows, this asks far less than the
    bounds do. A row's rounding e changes the difference of two squared distances by at most 2 e
    times the distance between the centres, which is at most twice their radius. The centres'
    rounding r is outweighed once that difference exceeds (upper + 2 r)² − upper².
    """
    lead = row_slacks * center_radius + (upper + center_rounding) * center_rounding
    return where(upper < FAR, lead * 2.01 + (2 * index_mask + 4), np.inf)


@inlined
def floor_of(bounds: Vec) -> Vec:
    """Lower bounds as they are stored."""
    return convert(convert(maximum(bounds, 0), np.int32), np.uint16)


@inlined
def ceiling_of(bounds: Vec) -> Vec:
    """Upper bounds as they are stored. Also on scalars."""
    return convert(convert(minimum(bounds, FAR - 1), np.int32) + 1, np.uint16)
