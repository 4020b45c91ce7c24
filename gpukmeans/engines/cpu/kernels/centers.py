"""The centres as the kernels need them: in groups of nearby ones, as panels of codes."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cpu.kernels.codes import (
    FLOAT32_ERROR,
    PADDING_SCORE,
    RADIUS,
    Frame,
    ceiling_of,
    encode,
)
from gpukmeans.engines.cpu.kernels.lines import is_quicker_along_lines, place_in_lines
from gpukmeans.engines.cpu.kernels.measure import squared_distance
from gpukmeans.engines.cpu.kernels.memory import MAX_NARROW_COLUMNS, Layout, read_row
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import inlined, kernel
from gpukmeans.engines.jit.pointers import at, load, store
from gpukmeans.engines.jit.simd import maximum, minimum, sqrt


class Panels(NamedTuple):
    """Centres by *position*: group after group, each a whole number of panels."""

    labels: np.ndarray
    """int32: the centre at each position."""
    points: np.ndarray
    """float64 padded rows."""
    words: np.ndarray
    """int32, (n_panels, n_words, 16): the codes, negated."""
    lines: np.ndarray
    """int32: the same words, a padded line for each centre; empty unless that is quicker."""
    half_norms: np.ndarray
    """int32."""
    shifts: np.ndarray
    """int32: each code's grid is finer by this power of two, up to `max_shift`."""
    max_shift: int
    slacks: np.ndarray
    """float32."""
    drifts: np.ndarray
    """int32: how far each centre moved since the last update, rounded up."""
    group_drifts: np.ndarray
    """int32: the largest drift in each group."""
    group_roundings: np.ndarray
    """float32: the largest rounding in each group."""
    group_radii: np.ndarray
    """float32: the longest code in each group."""
    group_bits: int
    """A group has 2 ** group_bits positions. Only the last may have unused ones."""


def allocate_panels(labels: np.ndarray, group_bits: int, rows: Layout, *, is_fine: bool) -> Panels:
    n_positions = round_up(len(labels), PANEL)
    n_groups = -(-len(labels) >> group_bits)
    n_words = (rows.n_columns + 1) // 2
    is_wide = is_fine and rows.n_columns > MAX_NARROW_COLUMNS
    has_lines = is_wide and is_quicker_along_lines(len(labels), n_words)
    return Panels(
        labels.astype(np.int32),
        zeros((n_positions, rows.pitch), np.float64),
        zeros((n_positions // PANEL, n_words, PANEL), np.int32),
        zeros((round_up(len(labels), 4) * has_lines, round_up(n_words, PANEL)), np.int32),
        np.full(n_positions, PADDING_SCORE, np.int32),
        np.zeros(n_positions, np.int32),
        6 if is_fine else 0,
        np.zeros(n_positions, np.float32),
        np.zeros(n_positions, np.int32),
        np.zeros(n_groups, np.int32),
        np.zeros(n_groups, np.float32),
        np.zeros(n_groups, np.float32),
        group_bits,
    )


@inlined
def largest_of(per_group: np.ndarray) -> np.float32:
    largest = np.float32(0)
    for group in range(per_group.shape[0]):
        largest = maximum(largest, at(per_group, 0)[group])
    return largest


@kernel
def update_panels(
    queue: Queue,
    worker: int,
    centers: Layout,
    buffers: np.ndarray,
    frame: Frame,
    panels: Panels,
) -> None:
    """Take in new centres, group by group, and note how far they moved."""
    values = at(buffers, worker * buffers.shape[1])
    n_words = panels.words.shape[1]
    for group in claimed(queue, worker):
        group_drift, group_rounding, largest_half_norm = 0, 0.0, 0
        end = minimum((group + 1) << panels.group_bits, centers.n_rows)
        for position in range(group << panels.group_bits, end):
            read_row(centers, at(panels.labels, 0)[position] + 0, values)
            point = at(panels.points, position * centers.pitch)
            moved = sqrt(squared_distance(values, point, centers.n_columns)) * frame.scale
            for column in range(0, centers.pitch, 16):
                store(point, column, load(values, column, 16))
            at(panels.drifts, 0)[position] = drift = ceiling_of(moved + 1e-3) + 0 if moved else 0
            group_drift = maximum(group_drift, drift)
            if moved or at(panels.half_norms, 0)[position] == PADDING_SCORE:
                radius = sqrt(squared_distance(values, at(frame.origin, 0), centers.n_columns))
                shift = 0
                while (
                    shift < panels.max_shift and radius * frame.scale * (2 << shift) < 0.9 * RADIUS
                ):
                    shift += 1
                code = at(panels.words, (position & -PANEL) * n_words + position % PANEL)
                half_norm, slack = encode(
                    values, frame, -1.0 * (1 << shift), code, np.int64(PANEL), n_words
                )
                for word in range(n_words if panels.lines.shape[0] else 0):
                    at(panels.lines, 0)[place_in_lines(position, word, panels.lines.shape[1])] = (
                        code[word * PANEL]
                    )
                at(panels.shifts, 0)[position] = shift
                at(panels.half_norms, 0)[position] = half_norm >> 2 * shift
                at(panels.slacks, 0)[position] = (slack - FLOAT32_ERROR) / (
                    1 << shift
                ) + FLOAT32_ERROR
            largest_half_norm = maximum(largest_half_norm, at(panels.half_norms, 0)[position])
            group_rounding = maximum(
                group_rounding, minimum(frame.worst_rounding, at(panels.slacks, 0)[position])
            )
        at(panels.group_drifts, 0)[group] = group_drift
        at(panels.group_roundings, 0)[group] = group_rounding
        at(panels.group_radii, 0)[group] = sqrt(2.0 * largest_half_norm + 2)
