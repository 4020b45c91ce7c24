"""The assignment pass: screen a block, settle what is left in float64, and note who moved."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cpu.kernels.centers import Panels, largest_of
from gpukmeans.engines.cpu.kernels.codes import Codes, Frame, ceiling_of, encode_rows, lower_bound
from gpukmeans.engines.cpu.kernels.measure import (
    exact_distance,
    squared_distance,
    squared_distances_to_eight,
    tie_margin,
)
from gpukmeans.engines.cpu.kernels.memory import (
    IN_ORDER,
    LIST,
    MAX_ROWS,
    Layout,
    block_span,
    read_rows,
)
from gpukmeans.engines.cpu.kernels.screen import (
    Block,
    loosen_bounds,
    screen_by_groups,
    screen_in_lanes,
)
from gpukmeans.engines.cpu.kernels.tiles import PANEL, add_products
from gpukmeans.engines.cpu.kernels.update import Moves, Sums, note_moves
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, store
from gpukmeans.engines.jit.simd import (
    bits,
    count_bits,
    full,
    lane_numbers,
    lowest_bit,
    minimum,
    sqrt,
)

_WORDS_IN_A_CHAIN = 8
"""One row's products are added in short chains, which the processor overlaps."""


class State(NamedTuple):
    """What is known of each row: kept for every block, or as scratch for every worker."""

    labels: np.ndarray
    """int32, for all rows."""
    positions: np.ndarray
    """int32, (n_slots, block): of each row's centre in the panels."""
    upper_bounds: np.ndarray
    """uint16, (n_slots, block): on the distance to that centre."""
    lower_bounds: np.ndarray
    """uint16, (n_slots, n_groups, block): on the distance to the group's other centres.
    There are no groups if rows are screened in lanes."""
    is_kept: bool


def allocate_state(rows: Layout, n_slots: int, n_groups: int, *, is_kept: bool) -> State:
    return State(
        np.empty(rows.n_rows, np.int32),
        zeros((n_slots, rows.block), np.int32),
        zeros((n_slots, rows.block), np.uint16),
        zeros((n_slots, n_groups, rows.block), np.uint16),
        is_kept,
    )


@routine
def _settle(
    block: Block,
    row: int,
    values: Ptr,
    rows: Layout,
    frame: Frame,
    panels: Panels,
    has_bounds: bool,
    screened: int,
) -> int:
    """The exact winner among the centres that the screen's winner doesn't rule out."""
    n_clusters, labels = panels.labels.shape[0], at(panels.labels, 0)
    row_rounding = minimum(frame.worst_rounding, block.slacks[row])
    winner, point = screened, at(panels.points, screened * rows.pitch)
    shortest = squared_distance(values, point, rows.n_columns)
    shortest_exact = -1.0  # until a near tie calls for it
    limit = sqrt(shortest) * frame.scale + row_rounding
    home = screened >> panels.group_bits
    for group in range(panels.group_drifts.shape[0]):
        if has_bounds and group != home and block.lower_bounds[group * rows.block + row] > limit:
            continue
        end = minimum((group + 1) << panels.group_bits, n_clusters)
        for first in range(group << panels.group_bits, end, PANEL):
            products = full(PANEL, 0, np.int32)
            for word in range(0, block.n_words, _WORDS_IN_A_CHAIN):
                products = products + add_products(
                    full(PANEL, 0, np.int32),
                    at(block.words, word * block.step),
                    (block.starts[row],),
                    block.step,
                    at(panels.words, first * block.n_words + word * PANEL),
                    minimum(block.n_words - word, _WORDS_IN_A_CHAIN),
                )
            scores = (products >> load(at(panels.shifts, 0), first, PANEL)) + block.half_norms[row]
            scores = scores + load(at(panels.half_norms, 0), first, PANEL)
            is_open = lower_bound(scores, 0, at(panels.group_roundings, 0)[group]) <= limit
            positions = lane_numbers(PANEL, np.int32) + first
            mask = bits(is_open & (positions < end) & (positions != screened))
            for eighth in range(0, PANEL, 8):
                if count_bits(mask >> eighth & 255) > 2:
                    others = at(panels.points, (first + eighth) * rows.pitch)
                    found = squared_distances_to_eight(values, others, rows.pitch, rows.n_columns)
                    is_farther = shortest + tie_margin(shortest, rows.n_columns) < found
                    mask &= ~(bits(is_farther) << eighth)
            while mask:
                position = first + lowest_bit(mask)
                mask &= mask - 1
                other = at(panels.points, position * rows.pitch)
                distance = squared_distance(values, other, rows.n_columns)
                gap, exact = distance - shortest, -1.0
                if abs(gap) <= tie_margin(shortest, rows.n_columns):
                    if shortest_exact < 0:
                        shortest_exact = exact_distance(values, point, rows.n_columns)
                    exact = exact_distance(values, other, rows.n_columns)
                    gap = exact - shortest_exact
                if gap < 0 or (gap == 0 and labels[position] < labels[winner]):
                    winner, point, shortest, shortest_exact = position, other, distance, exact
                    limit = sqrt(shortest) * frame.scale + row_rounding
    if has_bounds:
        block.upper_bounds[row] = ceiling_of(limit)
        if winner != screened:  # that bound left the screen's winner out
            block.lower_bounds[home * rows.block + row] = 0
    return winner


@kernel
def assign_rows(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    frame: Frame,
    codes: Codes,
    panels: Panels,
    state: State,
    is_fresh: bool,
    moves: Moves,
    sums: Sums,
) -> None:
    """Label every row. With a kept state, also record the moves and, if `sums` allows, make them.

    If `is_fresh`, what the state holds is ignored. Without a kept state, positions must be labels.
    """
    values = at(buffers, worker * buffers.shape[1])
    winners, homes = local(np.int32, MAX_ROWS), local(np.uint16, MAX_ROWS)
    active, listed = local(np.uint16, LIST), local(np.uint16, LIST)
    n_groups = state.lower_bounds.shape[1]
    rounding = largest_of(panels.group_roundings)
    for number in claimed(queue, worker):
        start, n_rows = block_span(rows, number)
        code_slot = number if codes.is_kept else worker
        slot = number if state.is_kept else worker
        block = Block(
            n_rows,
            rows.block,
            at(codes.words, code_slot * codes.words.shape[1]),
            at(codes.half_norms, code_slot * rows.block),
            at(codes.slacks, code_slot * rows.block),
            at(codes.starts, 0),
            codes.step,
            codes.n_words,
            at(state.positions, slot * rows.block),
            at(state.upper_bounds, slot * rows.block),
            at(state.lower_bounds, slot * n_groups * rows.block),
        )
        if is_fresh and n_groups:
            for row in range(0, rows.block, PANEL):
                store(block.positions, row, full(PANEL, 0, np.int32))

        needed, n_needed = at(IN_ORDER, 0), block.n_rows
        if n_groups:
            needed, n_needed = active, loosen_bounds(block, panels, is_fresh, homes, active)
            if n_needed == 0:  # never so when fresh
                at(moves.counts, 0)[number] = 0
                continue
        if not codes.is_ready:
            encode_rows(rows, number, needed, n_needed, frame, codes, code_slot, values)
        if n_groups:
            count = screen_by_groups(
                block, panels, rounding, homes, active, n_needed, winners, listed
            )
        else:
            count = screen_in_lanes(block, panels, rounding, winners, listed)

        for first in range(0, count, rows.batch):
            for index in range(read_rows(rows, start, listed, first, count, values)):
                row, point = listed[first + index] + 0, at(values, index * rows.pitch)
                winners[row] = _settle(
                    block, row, point, rows, frame, panels, n_groups > 0, winners[row] + 0
                )

        labels = at(state.labels, start)
        if state.is_kept:
            positions = block.positions
            note_moves(
                rows, number, worker, winners, positions, labels, is_fresh, moves, sums, values
            )
        else:
            for row in range(n_rows):
                labels[row] = winners[row]
