"""The passes of k-means++.

Each row's distance to its nearest seed is kept in float64. The codes show which rows a candidate
could win, so that only those are read again, and bound the candidates' gains.

In the codes' unit, let s be the distance between the codes of a row and a candidate, D the row's
squared distance, and r twice the worst rounding. The true distance is at least s − r, so the row
gains at most (√D + r)² − s², and nothing if that is negative.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.types import Array, Floats, Indices
from gpukmeans.engines.cpu.kernels import layout, measure, tiles
from gpukmeans.engines.cpu.kernels.centers import Panels
from gpukmeans.engines.cpu.kernels.codes import Codes, Quantizer, encode_rows
from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, LIST, MAX_ROWS, Layout
from gpukmeans.engines.cpu.kernels.tiles import PANEL, TILE_LANES, TILE_ROWS, per_run
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import empty, zeros
from gpukmeans.engines.jit.compiler import kernel
from gpukmeans.engines.jit.pointers import at, load, local, prefetch, row_at, store
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

NO_CHOICE = -1
_WORDS_AHEAD = 4096
_ZERO_LABELS = np.zeros(MAX_ROWS, np.int32)
_SMALLEST_WEIGHT = 2.0**-100
"""Added to each, so that none underflows in float32."""
_REACH_MARGIN, _SUM_MARGIN = 1 + 2.0**-21, 1 + 2.0**-12
"""For the rounding of float32."""


class Seeding(NamedTuple):
    """Arrays for all rows, padded to whole blocks with zeros."""

    squares: Floats
    """The squared distance to the nearest seed."""
    trials: Floats
    """The same with the candidate that was last measured, for the rows that it may win."""
    reaches: Array
    """float32: (√D + r)² as a score."""
    openings: Array
    """uint16, for each panel of candidates: a bit for each that may be nearer."""
    potentials: Floats
    """For each block."""
    weights: Floats
    """Not padded; empty if the rows have none."""


def allocate_seeding(rows: Layout, squares: Floats, weights: Floats) -> Seeding:
    size = len(squares)
    trials, reaches = empty((size,), np.float64), empty((size,), np.float32)
    openings, potentials = zeros((1, 0), np.uint16), np.empty(size // rows.block)
    return Seeding(squares, trials, reaches, openings, potentials, weights)


@kernel
def screen_candidates(
    queue: Queue,
    rows: Layout,
    codes: Codes,
    candidates: Panels,
    panel: int,
    seeding: Seeding,
    bounds: Array,
) -> None:
    """For one panel of candidates, fill in the openings and each block's 16 `bounds` on gains."""
    values = own_buffer(queue)
    weights, sums = local(np.float32, MAX_ROWS), local(np.float32, TILE_LANES)
    candidate_norms = simd.tile(load(candidates.half_norms, panel * PANEL, PANEL), TILE_ROWS)
    candidate_words, n_words = row_at(candidates.words, panel), codes.n_words
    for row in range(0, rows.block, PANEL):
        store(weights, row, simd.full(PANEL, 1, np.float32))
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        stored = block if codes.is_kept else queue.worker
        words, half_norms = row_at(codes.words, stored), row_at(codes.half_norms, stored)
        openings = at(row_at(seeding.openings, panel), start)
        if not codes.is_ready:
            encode_rows(rows, block, at(IN_ORDER, 0), n_rows, codes, stored, values)
        for row in range(n_rows if seeding.weights.shape[0] else 0):
            weights[row] = at(seeding.weights, start)[row] + _SMALLEST_WEIGHT
        savings = simd.full(TILE_LANES, 0, np.float32)
        for row in range(0, n_rows, TILE_ROWS):
            for word in range(0, TILE_ROWS * n_words, 16):
                prefetch(words, row * n_words + word + _WORDS_AHEAD)
            norms = candidate_norms + per_run(at(half_norms, row), 1, TILE_ROWS)
            starts = tiles.pick(at(codes.starts, 0), at(IN_ORDER, row))
            found = tiles.add_products(norms, words, starts, codes.step, candidate_words, n_words)
            scores = simd.convert(simd.maximum(found, 0), np.float32)
            reaches = per_run(at(seeding.reaches, start + row), 1, TILE_ROWS)
            store(openings, row, simd.bit_words(scores < reaches))
            factors = per_run(at(weights, row), 1, TILE_ROWS)
            savings = simd.multiply_add(simd.maximum(reaches - scores, 0), factors, savings)
        store(sums, 0, savings)
        for index in range(PANEL):
            bound = 0.0
            for run in range(TILE_ROWS):
                bound += sums[run * PANEL + index]
            row_at(bounds, block)[index] = 2 * _SUM_MARGIN * bound / codes.quantizer.scale**2


@kernel
def measure_candidate(
    queue: Queue, rows: Layout, point: Floats, choice: int, seeding: Seeding, gains: Floats
) -> None:
    """For the candidate whose padded row is `point`, fill in the trials and each block's gain."""
    values, listed, found = own_buffer(queue), local(np.uint16, LIST), local(np.float64, MAX_ROWS)
    bit, labels = 1 << (choice & 15), at(_ZERO_LABELS, 0)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        squares, trials = at(seeding.squares, start), at(seeding.trials, start)
        openings = at(row_at(seeding.openings, choice >> 4), start)
        count, gain = np.int64(0), 0.0
        for row in range(0, n_rows, 32):
            mask = simd.bits((load(openings, row, 32) & bit) != 0) & tiles.first_bits(n_rows - row)
            if mask:
                count = tiles.append_rows(listed, count, mask, row, 32)
        measure.measure_rows(rows, start, listed, count, at(point, 0), labels, values, found)
        for index in range(count):
            row = listed[index]
            trials[row] = square = simd.minimum(squares[row], found[index])
            gain += (squares[row] - square) * measure.weight_of(seeding.weights, start + row)
        at(gains, 0)[block] = gain


@kernel
def take_seed(
    queue: Queue, rows: Layout, quantizer: Quantizer, choice: int, seeding: Seeding
) -> None:
    """Keep the trials of a candidate, and renew what follows from the squares; all of that, for
    `NO_CHOICE`."""
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        squares, is_changed = at(seeding.squares, start), False
        for row in range(0, n_rows, PANEL):
            square = load(squares, row, PANEL)
            if choice != NO_CHOICE:
                openings = load(row_at(seeding.openings, choice >> 4), start + row, PANEL)
                is_open = (openings & (1 << (choice & 15))) != 0
                if not simd.bits(is_open):
                    continue
                square = simd.where(is_open, load(seeding.trials, start + row, PANEL), square)
                store(squares, row, square)
            reach = simd.sqrt(square) * quantizer.scale + 2 * quantizer.worst_rounding
            reaches = simd.where(square != 0, reach * reach * (_REACH_MARGIN / 2) + 1, 0)
            store(seeding.reaches, start + row, simd.convert(reaches, np.float32))
            is_changed = True
        if is_changed:
            potential = measure.weighted_total(squares, seeding.weights, start, n_rows)
            at(seeding.potentials, 0)[block] = potential


@kernel
def draw_rows(
    rows: Layout, squares: Floats, weights: Floats, running: Floats, shares: Floats, drawn: Indices
) -> None:
    """Find the block by the blocks' `running` total of potential, and then the row."""
    totals, last = at(running, 0), running.shape[0] - 1
    for index in range(shares.shape[0]):
        target, block = at(shares, 0)[index] * totals[last], 0
        while block < last and totals[block] <= target:
            block += 1
        start, n_rows = layout.block_span(rows, block)
        remaining = target - totals[block - 1] if block else target
        for row in range(start, start + n_rows):
            remaining -= at(squares, 0)[row] * measure.weight_of(weights, row)
            if remaining < 0:
                break
        at(drawn, 0)[index] = row
