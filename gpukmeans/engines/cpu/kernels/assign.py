"""The assignment pass: screen a block, recheck the undecided rows, and note who moved."""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.types import Array, Labels
from gpukmeans.engines.cpu.kernels import bounds, layout, measure, tiles, yinyang
from gpukmeans.engines.cpu.kernels.centers import Panels, largest_of
from gpukmeans.engines.cpu.kernels.codes import Codes, Quantizer, encode_rows
from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, LIST, MAX_ROWS, Layout
from gpukmeans.engines.cpu.kernels.screen import Block, screen_in_lanes
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.cpu.kernels.update import Moves, note_moves
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, row_at, store
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer


class State(NamedTuple):
    """What is known of each row: kept for every block, or as scratch for every worker."""

    labels: Labels
    """For all rows."""
    positions: Array
    """int32, (n_stored, block): of each row's centre in the panels."""
    upper_bounds: Array
    """uint16, (n_stored, block)."""
    lower_bounds: Array
    """uint16, (n_stored, n_groups, block). There are no groups if rows are screened in lanes."""
    is_kept: bool


def allocate_state(rows: Layout, n_stored: int, n_groups: int, *, is_kept: bool) -> State:
    return State(
        np.empty(rows.n_rows, np.int32),
        zeros((n_stored, rows.block), np.int32),
        zeros((n_stored, rows.block), np.uint16),
        zeros((n_stored, n_groups, rows.block), np.uint16),
        is_kept,
    )


@inlined
def _multiply(block: Block, row: int, panel: Ptr) -> simd.Vec:
    """One row with a panel, in chains of eight words, which the processor overlaps."""
    sums = nothing = simd.full(PANEL, 0, np.int32)
    for word in range(0, block.n_words, 8):
        words, part = at(block.words, word * block.step), at(panel, word * PANEL)
        starts, count = (block.starts[row],), simd.minimum(block.n_words - word, 8)
        sums = sums + tiles.add_products(nothing, words, starts, block.step, part, count)
    return sums


@routine
def _recheck(
    block: Block,
    row: int,
    values: Ptr,
    n_features: int,
    quantizer: Quantizer,
    panels: Panels,
    has_bounds: bool,
    screened: int,
) -> int:
    """The exact winner among the centres that the screen's winner doesn't rule out."""
    labels = at(panels.labels, 0)
    row_rounding = simd.minimum(quantizer.worst_rounding, block.slacks[row])
    winner, point, home = screened, row_at(panels.points, screened), screened >> panels.group_bits
    shortest = measure.squared_distance(values, point, n_features)
    limit = simd.sqrt(shortest) * quantizer.scale + row_rounding
    for group in range(panels.group_drifts.shape[0]):
        if has_bounds and group != home and block.lower_bounds[group * block.size + row] > limit:
            continue
        end = simd.minimum((group + 1) << panels.group_bits, panels.labels.shape[0])
        for first in range(group << panels.group_bits, end, PANEL):
            products = _multiply(block, row, row_at(panels.words, first // PANEL))
            scores = (products >> load(panels.shifts, first, PANEL)) + block.half_norms[row]
            scores = scores + load(panels.half_norms, first, PANEL)
            is_open = bounds.lower(scores, 0, at(panels.group_roundings, 0)[group]) <= limit
            positions = simd.lane_numbers(PANEL, np.int32) + first
            mask = simd.bits(is_open & (positions < end) & (positions != screened))
            while mask:
                position = first + simd.lowest_bit(mask)
                mask &= mask - 1
                other = row_at(panels.points, position)
                square = measure.squared_distance(values, other, n_features)
                gap = measure.exact_gap(values, other, square, point, shortest, n_features)
                if gap < 0 or (gap == 0 and labels[position] < labels[winner]):
                    winner, point, shortest = position, other, square
                    limit = simd.sqrt(shortest) * quantizer.scale + row_rounding
    if has_bounds:
        block.upper_bounds[row] = bounds.ceiling(limit)
        if winner != screened:  # that bound left the screen's winner out
            block.lower_bounds[home * block.size + row] = 0
    return winner


@kernel
def assign_rows(
    queue: Queue, rows: Layout, codes: Codes, panels: Panels, state: State, moves: Moves
) -> None:
    """Label every row. A kept state also notes the moves; without one, positions must be labels."""
    values, has_bounds = own_buffer(queue), state.lower_bounds.shape[1] > 0
    winners, homes = local(np.int32, MAX_ROWS), local(np.uint16, MAX_ROWS)
    active, undecided = local(np.uint16, LIST), local(np.uint16, LIST)
    for number in claimed(queue):
        start, n_rows = layout.block_span(rows, number)
        coded = number if codes.is_kept else queue.worker
        stored = number if state.is_kept else queue.worker
        block = Block(
            n_rows,
            rows.block,
            row_at(codes.words, coded),
            row_at(codes.half_norms, coded),
            row_at(codes.slacks, coded),
            at(codes.starts, 0),
            codes.step,
            codes.n_words,
            row_at(state.positions, stored),
            row_at(state.upper_bounds, stored),
            row_at(state.lower_bounds, stored),
        )
        needed, count = at(IN_ORDER, 0), n_rows
        if has_bounds:
            for row in range(0, rows.block if moves.is_first else 0, PANEL):
                store(block.positions, row, simd.full(PANEL, 0, np.int32))
            needed = active
            count = yinyang.loosen_bounds(block, panels, moves.is_first, homes, active)
            if count == 0:  # never so at first
                at(moves.counts, 0)[number] = 0
                continue
        if not codes.is_ready:
            encode_rows(rows, number, needed, count, codes, coded, values)

        if has_bounds:
            count = yinyang.screen_by_groups(
                block, panels, homes, active, count, winners, undecided
            )
        else:
            rounding = largest_of(panels.group_roundings)
            count = screen_in_lanes(block, panels, rounding, winners, undecided)
        for first in range(0, count, rows.batch):
            for index in range(layout.read_rows(rows, start, undecided, first, count, values)):
                row, point = undecided[first + index] + 0, at(values, index * rows.pitch)
                quantizer, screened = codes.quantizer, winners[row] + 0
                winners[row] = _recheck(
                    block, row, point, rows.n_columns, quantizer, panels, has_bounds, screened
                )

        labels = at(state.labels, start)
        if state.is_kept:
            note_moves(queue, rows, number, winners, block.positions, labels, moves)
        else:
            for row in range(n_rows):
                labels[row] = winners[row]
