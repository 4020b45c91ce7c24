"""The centres as the kernels need them: in groups of nearby ones, as panels of codes."""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.types import Array, Indices
from gpukmeans.engines.cpu.kernels import bounds, dot_tile
from gpukmeans.engines.cpu.kernels.bounds import FLOAT32_ERROR, PADDING_SCORE
from gpukmeans.engines.cpu.kernels.codes import Quantizer, encode
from gpukmeans.engines.cpu.kernels.layout import MAX_NARROW_COLUMNS, Layout, read_row
from gpukmeans.engines.cpu.kernels.measure import squared_distance
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.compiler import inlined, kernel
from gpukmeans.engines.jit.pointers import at, load, row_at, store
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer


class Panels(NamedTuple):
    """Centres by *position*: group after group, each a whole number of panels."""

    labels: Array
    """int32: the centre at each position."""
    points: Array
    """float64 padded rows."""
    words: Array
    """int32, (n_panels, n_words, 16): the codes, negated."""
    dot_words: Array
    """int32: the same words for the dot-product tile; empty unless that is quicker."""
    half_norms: Array
    """int32."""
    shifts: Array
    """int32: each code's grid is finer by this power of two, up to `max_shift`."""
    max_shift: int
    slacks: Array
    """float32."""
    drifts: Array
    """int32: how far each centre moved since the last update, rounded up."""
    group_drifts: Array
    """int32: the largest drift in each group."""
    group_roundings: Array
    """float32: the largest rounding in each group."""
    group_radii: Array
    """float32: the longest code in each group."""
    group_bits: int
    """A group has 2 ** group_bits positions. Only the last may have unused ones."""


def allocate_panels(
    labels: Indices, group_bits: int, rows: Layout, *, is_fine: bool, padded_to: int = PANEL
) -> Panels:
    n_positions, n_groups = round_up(len(labels), padded_to), -(-len(labels) >> group_bits)
    n_words = (rows.n_columns + 1) // 2
    is_wide = is_fine and rows.n_columns > MAX_NARROW_COLUMNS
    is_by_dots = is_wide and dot_tile.is_quicker(len(labels), n_words)
    return Panels(
        labels.astype(np.int32),
        zeros((n_positions, rows.pitch), np.float64),
        zeros((n_positions // PANEL, n_words, PANEL), np.int32),
        zeros((round_up(len(labels), 4) * is_by_dots, round_up(n_words, PANEL)), np.int32),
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
def largest_of(per_group: Array) -> np.float32:
    largest = np.float32(0)
    for group in range(per_group.shape[0]):
        largest = simd.maximum(largest, at(per_group, 0)[group])
    return largest


@kernel
def update_panels(queue: Queue, centers: Layout, quantizer: Quantizer, panels: Panels) -> None:
    """Take in new centres, group by group, and note how far they moved."""
    values, origin, scale = own_buffer(queue), at(quantizer.origin, 0), quantizer.scale
    half_norms, slacks = at(panels.half_norms, 0), at(panels.slacks, 0)
    n_words, (n_dotted, length) = panels.words.shape[1], panels.dot_words.shape
    for group in claimed(queue):
        group_drift, largest_slack, largest_half_norm = 0, 0.0, 0
        end = simd.minimum((group + 1) << panels.group_bits, centers.n_rows)
        for position in range(group << panels.group_bits, end):
            read_row(centers, at(panels.labels, 0)[position] + 0, values)
            point = row_at(panels.points, position)
            moved = simd.sqrt(squared_distance(values, point, centers.n_columns)) * scale
            for column in range(0, centers.pitch, 16):
                store(point, column, load(values, column, 16))
            drift = bounds.ceiling(moved + 1e-3) + 0 if moved else 0
            at(panels.drifts, 0)[position], group_drift = drift, simd.maximum(group_drift, drift)
            if moved or half_norms[position] == PADDING_SCORE:
                radius = simd.sqrt(squared_distance(values, origin, centers.n_columns)) * scale
                shift = 0
                while shift < panels.max_shift and radius * (2 << shift) < 0.9 * bounds.RADIUS:
                    shift += 1
                code = at(row_at(panels.words, position // PANEL), position % PANEL)
                factor = -1.0 * (1 << shift)
                half_norm, slack = encode(values, quantizer, factor, code, np.int64(PANEL), n_words)
                for word in range(n_words if n_dotted else 0):
                    place = dot_tile.place_of(position, word, length)
                    at(panels.dot_words, 0)[place] = code[word * PANEL]
                at(panels.shifts, 0)[position], half_norms[position] = shift, half_norm >> 2 * shift
                slacks[position] = (slack - FLOAT32_ERROR) / (1 << shift) + FLOAT32_ERROR
            largest_half_norm = simd.maximum(largest_half_norm, half_norms[position])
            largest_slack = simd.maximum(largest_slack, slacks[position])
        at(panels.group_drifts, 0)[group] = group_drift
        at(panels.group_roundings, 0)[group] = simd.minimum(quantizer.worst_rounding, largest_slack)
        at(panels.group_radii, 0)[group] = simd.sqrt(2.0 * largest_half_norm + 2)
