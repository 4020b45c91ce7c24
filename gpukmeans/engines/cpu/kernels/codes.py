"""Quantising points to the 16-bit codes that `bounds` defines."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.types import Array, Floats, Indices
from gpukmeans.engines.cpu.kernels import layout, measure, tiles
from gpukmeans.engines.cpu.kernels.bounds import FLOAT32_ERROR, RADIUS
from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, Layout
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import empty, zeros
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, row_at, store

_STAGED_WORDS = 8 * PANEL
_SURELY_INSIDE = int(0.98 * RADIUS**2)


class Quantizer(NamedTuple):
    origin: Floats
    """A padded row."""
    scale: float
    worst_rounding: float
    alarm: Indices
    """One cell, set on meeting a point that is not within `PLAINLY_IN_RANGE` of the origin."""


class Codes(NamedTuple):
    """The rows' codes: kept for every block, or as scratch for every worker."""

    quantizer: Quantizer
    words: Array
    """int32, (n_stored, block · n_words + 16): with room to read a vector past the last row."""
    half_norms: Array
    """int32, (n_stored, block)."""
    slacks: Array
    """float32, (n_stored, block)."""
    starts: Indices
    """Word w of a block's row r is at `starts[r] + w · step`."""
    step: int
    """16 for rows that lie in panels, so that they can fill a vector's lanes; else 1."""
    n_words: int
    is_kept: bool
    is_ready: bool = False
    """Whether the kept codes have been filled in."""


def fit_quantizer(pilot: PilotSample, pitch: int) -> Quantizer:
    """Spend the 16 bits on the bulk of the rows. The few beyond it are left to the recheck."""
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
    worst_rounding = 0.5 * math.sqrt(len(pilot.origin)) + FLOAT32_ERROR
    return Quantizer(origin, scale, worst_rounding, np.zeros(1, np.int64))


@lru_cache(maxsize=16)
def _row_starts(block: int, step: int, n_words: int) -> Indices:
    in_block = np.arange(block, dtype=np.int64)
    return in_block // step * step * n_words + in_block % step


def allocate_codes(
    quantizer: Quantizer, n_stored: int, rows: Layout, step: int, *, is_kept: bool
) -> Codes:
    n_words, shape = (rows.n_columns + 1) // 2, (n_stored, rows.block)
    words = empty((n_stored, rows.block * n_words + PANEL), np.int32)
    half_norms, slacks = zeros(shape, np.int32), zeros(shape, np.float32)
    starts = _row_starts(rows.block, step, n_words)
    return Codes(quantizer, words, half_norms, slacks, starts, step, n_words, is_kept)


@routine
def encode(
    values: Ptr, quantizer: Quantizer, factor: float, words: Ptr, step: int, n_words: int
) -> tuple[int, float]:
    """Write the code of a padded row, scaled further by `factor`. Gives its half norm and slack.

    A factor other than ±1 must leave the point well inside the sphere.
    """
    origin, scale, is_moved = at(quantizer.origin, 0), quantizer.scale * factor, False
    while True:
        lengths = misses = simd.full(16, 0, np.float32)
        squares = simd.full(16, 0, np.int32)
        for word in range(0, n_words, 8):
            offsets = load(values, 2 * word, 16) - load(origin, 2 * word, 16)
            point = simd.convert(offsets * scale, np.float32)
            rounded = simd.rint(point)
            code = simd.convert(rounded, np.int32)
            lengths = simd.multiply_add(point, point, lengths)
            misses = simd.multiply_add(point - rounded, point - rounded, misses)
            squares = squares + code * code
            pairs = simd.reinterpret(simd.convert(code, np.int16), np.int32)
            if step == 1 and word + 8 <= n_words:
                store(words, word, pairs)
            else:
                for index in range(simd.minimum(n_words - word, 8)):
                    words[(word + index) * step] = simd.lane(pairs, index)
        if is_moved or simd.total(lengths) < _SURELY_INSIDE:
            break
        distance = simd.sqrt(measure.squared_distance(values, origin, 2 * n_words))
        if distance * quantizer.scale <= RADIUS:
            break
        if not distance < measure.PLAINLY_IN_RANGE:
            at(quantizer.alarm, 0)[0] = 1
        if not distance < np.inf:  # the job is refused, but the pass must end safely
            for word in range(n_words):
                words[word * step] = 0
            return 0, np.inf
        scale, is_moved = factor * RADIUS / distance, True
    rounding = simd.sqrt(simd.total(misses)) * 1.002 + FLOAT32_ERROR
    slack = np.inf if is_moved else simd.minimum(rounding, quantizer.worst_rounding)
    return simd.total(squares) >> 1, slack


@inlined
def _encode_panel(values: Ptr, pitch: int, codes: Codes, words: Ptr, half_norms: Ptr) -> int:
    """`encode` for 16 narrow rows at once. Gives a bit for each that may lie outside the sphere."""
    staged, quantizer = local(np.int32, _STAGED_WORDS), codes.quantizer
    for first in range(0, codes.n_words, 8):
        origin = load(quantizer.origin, 2 * first, 16)
        for row in range(PANEL):
            offsets = load(values, row * pitch + 2 * first, 16) - origin
            point = simd.convert(offsets * quantizer.scale, np.float32)
            point = simd.maximum(simd.minimum(point, RADIUS), -RADIUS)  # NaN counts as far out
            code = simd.convert(simd.convert(simd.rint(point), np.int32), np.int16)
            store(staged, 8 * row, simd.reinterpret(code, np.int32))
        points = load(staged, 0, _STAGED_WORDS)
        tiles.store_as_panel(at(words, first * PANEL), points, codes.n_words - first)
    squares = nothing = simd.full(PANEL, 0, np.int32)
    for word in range(codes.n_words):
        room = _SURELY_INSIDE - squares  # capped, so that rows far outside don't overflow
        pairs = load(words, word * PANEL, PANEL)
        squares = squares + simd.minimum(tiles.add_word_products(nothing, pairs, pairs), room)
    store(half_norms, 0, squares >> 1)
    return simd.bits(squares == _SURELY_INSIDE)


@routine
def encode_rows(
    rows: Layout, block: int, listed: Ptr, count: int, codes: Codes, stored: int, values: Ptr
) -> None:
    """Fill in a block's codes at the index `stored`: of the listed rows, or of all if they lie in
    panels. A batch is then one panel."""
    words, starts = row_at(codes.words, stored), at(codes.starts, 0)
    half_norms, slacks = row_at(codes.half_norms, stored), row_at(codes.slacks, stored)
    start, n_rows = layout.block_span(rows, block)
    if codes.step == PANEL:
        listed, count = at(IN_ORDER, 0), n_rows
    for first in range(0, count, rows.batch):
        pending = (1 << layout.read_rows(rows, start, listed, first, count, values)) - 1
        if codes.step == PANEL:
            panel = at(words, starts[first])
            pending &= _encode_panel(values, rows.pitch, codes, panel, at(half_norms, first))
            store(slacks, first, simd.full(PANEL, codes.quantizer.worst_rounding, np.float32))
        while pending:
            index = simd.lowest_bit(pending)
            pending &= pending - 1
            row, point = listed[first + index], at(values, index * rows.pitch)
            half_norms[row], slacks[row] = encode(
                point, codes.quantizer, 1.0, at(words, starts[row]), codes.step, codes.n_words
            )
