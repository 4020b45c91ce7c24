"""The passes of k-means++.

Each row's distance to its nearest seed is kept in float64. The codes show which rows a candidate
could win, so that only those are read again, and estimate the candidates' gains.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.types import Array, Floats, Indices
from gpukmeans.engines.cpu.kernels import layout, measure, tiles
from gpukmeans.engines.cpu.kernels.bounds import FAR
from gpukmeans.engines.cpu.kernels.centers import Panels
from gpukmeans.engines.cpu.kernels.codes import Codes, encode_rows
from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, LIST, MAX_ROWS, Layout
from gpukmeans.engines.cpu.kernels.tiles import PANEL, TILE_LANES, TILE_ROWS, per_run
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.compiler import kernel
from gpukmeans.engines.jit.pointers import at, load, local, prefetch, row_at, store
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

_WORDS_AHEAD = 4096
_TRUSTED_ROUNDINGS = 16
"""The codes estimate a row's gain only if its seed is this many worst roundings away."""
_ZERO_LABELS = np.zeros(MAX_ROWS, np.int32)


class Seeding(NamedTuple):
    """Arrays for all rows, padded to whole blocks with zeros."""

    squares: Floats
    """The squared distance to the nearest seed."""
    scores: Array
    """int32: that distance as a score, or 0 if the codes can't be trusted to estimate gains."""
    reaches: Array
    """int32: a candidate that scores this much or more is no nearer."""
    openings: Array
    """uint16, for each panel of candidates: a bit for each that may be nearer."""
    potentials: Floats
    """For each block."""
    weights: Floats
    """Not padded; empty if the rows have none."""


def allocate_seeding(rows: Layout, weights: Floats) -> Seeding:
    size = round_up(rows.n_rows, rows.block)
    squares, (scores, reaches) = zeros((size,), np.float64), zeros((2, size), np.int32)
    openings, potentials = zeros((1, size), np.uint16), np.zeros(size // rows.block)
    return Seeding(squares, scores, reaches, openings, potentials, weights)


@kernel
def score_candidates(
    queue: Queue,
    rows: Layout,
    codes: Codes,
    candidates: Panels,
    panel: int,
    seeding: Seeding,
    gains: Array,
) -> None:
    """For one panel of candidates, fill in the openings and each block's 16 `gains`."""
    values, listed, first = own_buffer(queue), local(np.uint16, LIST), panel * PANEL
    weights, estimates = local(np.float32, MAX_ROWS), local(np.float32, TILE_LANES)
    in_use = (1 << simd.minimum(candidates.labels.shape[0] - first, PANEL)) - 1
    moved_in = simd.bits(simd.full(PANEL, FAR, np.float32) < load(candidates.slacks, first, PANEL))
    candidate_norms = simd.tile(load(candidates.half_norms, first, PANEL), TILE_ROWS)
    candidate_words, n_words = row_at(candidates.words, panel), codes.n_words
    for row in range(0, rows.block, PANEL):
        store(weights, row, simd.full(PANEL, 1, np.float32))
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        stored = block if codes.is_kept else queue.worker
        words, half_norms = row_at(codes.words, stored), row_at(codes.half_norms, stored)
        scores, openings = at(seeding.scores, start), at(row_at(seeding.openings, panel), start)
        if not codes.is_ready:
            encode_rows(rows, block, at(IN_ORDER, 0), n_rows, codes, stored, values)
            for row in range(n_rows):
                if row_at(codes.slacks, stored)[row] > FAR:
                    scores[row] = 0
        for row in range(n_rows if seeding.weights.shape[0] else 0):
            weights[row] = at(seeding.weights, start)[row]

        # Estimate the gains from the codes.
        savings = simd.full(TILE_LANES, 0, np.float32)
        for row in range(0, n_rows, TILE_ROWS):
            for word in range(0, TILE_ROWS * n_words, 16):
                prefetch(words, row * n_words + word + _WORDS_AHEAD)
            norms = candidate_norms + per_run(at(half_norms, row), 1, TILE_ROWS)
            starts = tiles.pick(at(codes.starts, 0), at(IN_ORDER, row))
            found = tiles.add_products(norms, words, starts, codes.step, candidate_words, n_words)
            found = simd.maximum(found, 0)
            is_open = found < per_run(at(seeding.reaches, start + row), 1, TILE_ROWS)
            store(openings, row, simd.bit_words(is_open))
            saved = simd.maximum(per_run(at(scores, row), 1, TILE_ROWS) - found, 0)
            factors = per_run(at(weights, row), 1, TILE_ROWS)
            savings = simd.multiply_add(simd.convert(saved, np.float32), factors, savings)
        store(estimates, 0, savings)
        totals = row_at(gains, block)
        for index in range(PANEL):
            gain = 0.0
            for run in range(TILE_ROWS):
                gain += estimates[run * PANEL + index]
            totals[index] = 0.0 if moved_in >> index & 1 else 2 * gain / codes.quantizer.scale**2

        # Measure those of the rows and candidates whose codes can't be trusted.
        count = np.int64(0)
        for row in range(0, n_rows, PANEL):
            open_to = load(openings, row, PANEL)
            mask = simd.bits((open_to & in_use) != 0) & simd.bits(load(scores, row, PANEL) == 0)
            mask = mask | simd.bits((open_to & moved_in) != 0)
            if mask:
                mask &= tiles.first_bits(n_rows - row)
                count = tiles.append_rows(listed, count, mask, row, PANEL)
        for index in range(count):
            row = listed[index]
            layout.read_row(rows, start + row, values)
            before = at(seeding.squares, start)[row]
            weight = measure.weight_of(seeding.weights, start + row)
            mask = openings[row] & (in_use if scores[row] == 0 else moved_in)
            while mask:
                candidate = simd.lowest_bit(mask)
                mask &= mask - 1
                point = row_at(candidates.points, first + candidate)
                gain = before - measure.squared_distance(values, point, rows.n_columns)
                totals[candidate] += simd.maximum(gain, 0) * weight


@kernel
def take_seed(
    queue: Queue, rows: Layout, codes: Codes, seed: Floats, choice: int, seeding: Seeding
) -> None:
    """Add the candidate `choice`, whose padded row is `seed`; -1 makes it the only seed."""
    values, listed, found = own_buffer(queue), local(np.uint16, LIST), local(np.float64, MAX_ROWS)
    scale, rounding = codes.quantizer.scale, codes.quantizer.worst_rounding
    panel, bit, labels = simd.maximum(choice >> 4, 0), 1 << (choice & 15), at(_ZERO_LABELS, 0)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        squares, openings = at(seeding.squares, start), at(row_at(seeding.openings, panel), start)
        count = np.int64(0)
        for row in range(0, n_rows, 32):
            mask = -1 if choice < 0 else simd.bits((load(openings, row, 32) & bit) != 0)
            mask = mask & tiles.first_bits(n_rows - row)
            if mask:
                count = tiles.append_rows(listed, count, mask, row, 32)
        if count == 0:
            continue
        measure.measure_rows(rows, start, listed, count, at(seed, 0), labels, values, found)
        for index in range(count):
            row = listed[index]
            squares[row] = found[index] if choice < 0 else simd.minimum(squares[row], found[index])
        for row in range(0, n_rows, PANEL):
            if choice >= 0 and not simd.bits((load(openings, row, PANEL) & bit) != 0):
                continue
            square = load(squares, row, PANEL)
            distance = simd.minimum(simd.sqrt(square) * scale, FAR)
            reach = simd.minimum(distance + 2 * rounding, FAR - 1)
            reaches = simd.where(square != 0, reach * reach * 0.5 + 1, 0)
            store(seeding.reaches, start + row, simd.convert(reaches, np.int32))
            is_trusted = (_TRUSTED_ROUNDINGS * rounding < distance) & (distance < FAR)
            if codes.is_ready:
                is_trusted = is_trusted & (load(codes.slacks, start + row, PANEL) < FAR)
            scores = simd.where(is_trusted, distance * distance * 0.5, 0)
            store(seeding.scores, start + row, simd.convert(scores, np.int32))
        potential = measure.weighted_total(squares, seeding.weights, start, n_rows)
        at(seeding.potentials, 0)[block] = potential


@kernel
def draw_rows(
    rows: Layout, squares: Floats, weights: Floats, totals: Floats, uniforms: Floats, drawn: Indices
) -> None:
    """`Seeder.draw`: find the block by the blocks' `totals` of potential, and then the row."""
    potentials, n_blocks = at(totals, 0), totals.shape[0]
    n_rows, overall = rows.n_rows, 0.0
    for block in range(n_blocks):
        overall += potentials[block]
    for trial in range(uniforms.shape[0]):
        # Each search falls back on the last place with potential, in case rounding overshoots.
        remaining, start, before = at(uniforms, 0)[trial] * overall, n_rows, 0.0
        for block in range(n_blocks):
            if potentials[block] > 0 and remaining >= 0:
                start, before = block * rows.block, remaining
                remaining -= potentials[block]
        at(drawn, 0)[trial] = n_rows
        for row in range(start, simd.minimum(start + rows.block, n_rows)):
            potential = at(squares, 0)[row] * measure.weight_of(weights, row)
            if potential > 0:
                at(drawn, 0)[trial] = row
                before -= potential
                if before < 0:
                    break
