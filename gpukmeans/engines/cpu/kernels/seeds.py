"""The passes of k-means++.

Each row's distance to its nearest seed is kept in float64. The codes show which rows a candidate
could win, so that only those are read again, and estimate the candidates' gains.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cpu.kernels.centers import Panels
from gpukmeans.engines.cpu.kernels.codes import FAR, Codes, Frame, encode_rows
from gpukmeans.engines.cpu.kernels.measure import (
    FIRST_CENTER,
    measure_rows,
    squared_distance,
    weight_of,
    weighted_total,
)
from gpukmeans.engines.cpu.kernels.memory import (
    IN_ORDER,
    LIST,
    MAX_ROWS,
    Layout,
    block_span,
    read_row,
)
from gpukmeans.engines.cpu.kernels.tiles import (
    PANEL,
    TILE_LANES,
    TILE_ROWS,
    add_products,
    append_rows,
    first_bits,
    in_every_run,
    per_run,
    pick,
)
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import kernel
from gpukmeans.engines.jit.pointers import at, load, local, prefetch, store
from gpukmeans.engines.jit.simd import (
    bit_words,
    bits,
    convert,
    full,
    lowest_bit,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    where,
)

_WORDS_AHEAD = 4096
_TRUSTED_ROUNDINGS = 16
"""The codes estimate a row's gain only if its seed is this many worst roundings away."""


class Seeding(NamedTuple):
    """Arrays for all rows, padded to whole blocks with zeros."""

    errors: np.ndarray
    """float64: the squared distance to the nearest seed."""
    scores: np.ndarray
    """int32: that distance as a score, or 0 if the codes can't be trusted to estimate gains."""
    reaches: np.ndarray
    """int32: a candidate that scores this much or more is no nearer."""
    openings: np.ndarray
    """uint16, for each panel of candidates: a bit for each that may be nearer."""
    potentials: np.ndarray
    """float64, for each block."""
    weights: np.ndarray
    """float64, not padded; empty if the rows have none."""


def allocate_seeding(rows: Layout, weights: np.ndarray) -> Seeding:
    n_blocks = -(-rows.n_rows // rows.block)
    size = n_blocks * rows.block
    return Seeding(
        zeros((size,), np.float64),
        zeros((size,), np.int32),
        zeros((size,), np.int32),
        zeros((1, size), np.uint16),
        np.zeros(n_blocks),
        weights,
    )


@kernel
def score_candidates(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    frame: Frame,
    codes: Codes,
    candidates: Panels,
    panel: int,
    seeding: Seeding,
    gains: np.ndarray,
) -> None:
    """For one panel of candidates, fill in the openings and each block's 16 `gains`."""
    values = at(buffers, worker * buffers.shape[1])
    weights, estimates = local(np.float32, MAX_ROWS), local(np.float32, TILE_LANES)
    listed = local(np.uint16, LIST)
    first = panel * PANEL
    in_use = (1 << minimum(candidates.labels.shape[0] - first, PANEL)) - 1
    moved_in = bits(full(PANEL, FAR, np.float32) < load(at(candidates.slacks, 0), first, PANEL))
    candidate_norms = in_every_run(load(at(candidates.half_norms, 0), first, PANEL), TILE_ROWS)
    for row in range(0, rows.block, PANEL):
        store(weights, row, full(PANEL, 1, np.float32))
    for block in claimed(queue, worker):
        start, n_rows = block_span(rows, block)
        slot = block if codes.is_kept else worker
        if not codes.is_ready:
            encode_rows(rows, block, at(IN_ORDER, 0), n_rows, frame, codes, slot, values)
        words, slacks = (
            at(codes.words, slot * codes.words.shape[1]),
            at(codes.slacks, slot * rows.block),
        )
        scores, openings = at(seeding.scores, start), at(seeding.openings, 0)
        openings = at(openings, panel * seeding.openings.shape[1] + start)
        if not codes.is_ready:
            for row in range(n_rows):
                if slacks[row] > FAR:
                    scores[row] = 0
        if seeding.weights.shape[0]:
            for row in range(n_rows):
                weights[row] = at(seeding.weights, start)[row]

        savings = full(TILE_LANES, 0, np.float32)
        for row in range(0, n_rows, TILE_ROWS):
            for word in range(0, TILE_ROWS * codes.n_words, 16):
                prefetch(words, row * codes.n_words + word + _WORDS_AHEAD)
            found = add_products(
                candidate_norms
                + per_run(at(codes.half_norms, slot * rows.block + row), 1, TILE_ROWS),
                words,
                pick(at(codes.starts, 0), at(IN_ORDER, row), TILE_ROWS),
                codes.step,
                at(candidates.words, first * codes.n_words),
                codes.n_words,
            )
            found = maximum(found, 0)
            is_open = found < per_run(at(seeding.reaches, start + row), 1, TILE_ROWS)
            store(openings, row, bit_words(is_open))
            saved = convert(maximum(per_run(at(scores, row), 1, TILE_ROWS) - found, 0), np.float32)
            savings = multiply_add(saved, per_run(at(weights, row), 1, TILE_ROWS), savings)
        store(estimates, 0, savings)
        block_gains = at(gains, block * PANEL)
        for index in range(PANEL):
            gain = 0.0
            for run in range(TILE_ROWS):
                gain += estimates[run * PANEL + index]
            block_gains[index] = 0.0 if moved_in >> index & 1 else 2 * gain / frame.scale**2

        count = np.int64(0)
        for row in range(0, n_rows, PANEL):
            open_to = load(openings, row, PANEL)
            mask = bits((open_to & in_use) != 0) & bits(load(scores, row, PANEL) == 0)
            mask = mask | bits((open_to & moved_in) != 0)
            if mask:
                mask &= first_bits(n_rows - row)
                count = append_rows(listed, count, mask, row, PANEL)
        for index in range(count):
            row = listed[index]
            read_row(rows, start + row, values)
            mask = openings[row] & (in_use if scores[row] == 0 else moved_in)
            while mask:
                candidate = lowest_bit(mask)
                mask &= mask - 1
                point = at(candidates.points, (first + candidate) * rows.pitch)
                gain = at(seeding.errors, start)[row] - squared_distance(
                    values, point, rows.n_columns
                )
                block_gains[candidate] += maximum(gain, 0) * weight_of(seeding.weights, start + row)


@kernel
def take_seed(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    frame: Frame,
    codes: Codes,
    seed: np.ndarray,
    choice: int,
    seeding: Seeding,
) -> None:
    """Add the candidate `choice`, whose padded row is `seed`; -1 makes it the only seed."""
    values = at(buffers, worker * buffers.shape[1])
    listed, found = local(np.uint16, LIST), local(np.float64, MAX_ROWS)
    for block in claimed(queue, worker):
        start, n_rows = block_span(rows, block)
        errors, scores = at(seeding.errors, start), at(seeding.scores, start)
        openings = at(seeding.openings, maximum(choice >> 4, 0) * seeding.openings.shape[1] + start)
        count = np.int64(0)
        for row in range(0, n_rows, 32):
            mask = -1 if choice < 0 else bits((load(openings, row, 32) & (1 << (choice & 15))) != 0)
            mask = mask & first_bits(n_rows - row)
            if mask:
                count = append_rows(listed, count, mask, row, 32)
        if count == 0:
            continue
        measure_rows(rows, start, listed, count, at(seed, 0), at(FIRST_CENTER, 0), values, found)
        for index in range(count):
            row = listed[index]
            errors[row] = found[index] if choice < 0 else minimum(errors[row], found[index])
        for row in range(0, n_rows, PANEL):
            if choice >= 0 and not bits((load(openings, row, PANEL) & (1 << (choice & 15))) != 0):
                continue
            error = load(errors, row, PANEL)
            distance = minimum(sqrt(error) * frame.scale, FAR)
            reach = minimum(distance + 2 * frame.worst_rounding, FAR - 1)
            reaches = where(error != 0, reach * reach * 0.5 + 1, 0)
            store(at(seeding.reaches, start), row, convert(reaches, np.int32))
            is_trusted = (_TRUSTED_ROUNDINGS * frame.worst_rounding < distance) & (distance < FAR)
            if codes.is_ready:
                is_trusted = is_trusted & (load(at(codes.slacks, start), row, PANEL) < FAR)
            store(scores, row, convert(where(is_trusted, distance * distance * 0.5, 0), np.int32))
        at(seeding.potentials, 0)[block] = weighted_total(errors, seeding.weights, start, n_rows)


@kernel
def draw_rows(
    rows: Layout,
    errors: np.ndarray,
    weights: np.ndarray,
    block_potentials: np.ndarray,
    uniforms: np.ndarray,
    drawn: np.ndarray,
) -> None:
    """`Engine.draw`: find the block, then the row."""
    potentials, n_blocks = at(block_potentials, 0), block_potentials.shape[0]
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
        for row in range(start, minimum(start + rows.block, n_rows)):
            potential = at(errors, 0)[row] * weight_of(weights, row)
            if potential > 0:
                at(drawn, 0)[trial] = row
                before -= potential
                if before < 0:
                    break
