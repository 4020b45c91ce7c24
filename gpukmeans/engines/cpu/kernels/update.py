"""Keeping the clusters' exact sums, and dividing them into means. See `core.sums`.

If X is stored by columns, a row that moves costs a cache miss for each value. A copy by rows would
spare that, but break the bound on memory.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.core.sums import Binning
from gpukmeans.core.types import Array, Floats, Indices
from gpukmeans.engines.cpu.kernels import layout, tiles
from gpukmeans.engines.cpu.kernels.layout import LIST, Layout
from gpukmeans.engines.cpu.kernels.measure import weight_of
from gpukmeans.engines.jit import bins, simd
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, row_at, store
from gpukmeans.engines.jit.simd import DOUBLES, Vec
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

_MAX_BYTES_IN_COPIES = 2**24
"""Larger sums exist once, and workers share out the clusters in a pass of its own."""


class Sums(NamedTuple):
    cells: Array
    """float64, (n_copies, n_clusters, n_bins, width). Copy 0 holds the sums; the others hold
    what their workers changed in this pass. The width is n_features + 1, rounded up."""
    rounders: Floats
    unit: float
    exact_products: bool
    weights: Floats
    """Of the rows; empty if they have none."""
    is_per_worker: bool


class Moves(NamedTuple):
    """The rows of positive weight that changed cluster: for each block, or each worker's last."""

    sums: Sums
    rows: Array
    """uint16, (n_stored, block)."""
    sources: Array
    """int32, (n_stored, block): their old labels, or -1."""
    targets: Array
    counts: Indices
    """For every block."""
    names: Array
    """int32: the label of the centre at each of the screen's positions."""
    is_first: bool = True
    """Whether the rows have no labels or bounds yet."""


def allocate_sums(
    binning: Binning, n_clusters: int, n_features: int, weights: Floats, n_workers: int
) -> Sums:
    shape = n_clusters, binning.n_bins, round_up(n_features + 1, DOUBLES)
    is_per_worker = 8 * max(n_workers - 1, 1) * math.prod(shape) <= _MAX_BYTES_IN_COPIES
    cells = zeros((n_workers if is_per_worker else 1, *shape), np.float64)
    rounders = np.array(binning.rounders, np.float64)
    return Sums(cells, rounders, binning.unit, binning.exact_products, weights, is_per_worker)


def allocate_moves(sums: Sums, n_blocks: int, block: int, names: Array) -> Moves:
    shape = len(sums.cells) if sums.is_per_worker else n_blocks, block
    rows, (sources, targets) = np.empty(shape, np.uint16), np.empty((2, *shape), np.int32)
    return Moves(sums, rows, sources, targets, np.zeros(n_blocks, np.int64), names)


@inlined
def _move_part(part: Vec, cells: Ptr, source: int, target: int) -> None:
    """Between two offsets; a negative one is left out."""
    if target >= 0:
        store(cells, target, load(cells, target, DOUBLES) + part)
    if source >= 0:
        store(cells, source, load(cells, source, DOUBLES) - part)


@inlined
def _move_terms(terms: Vec, cells: Ptr, source: int, target: int, sums: Sums) -> None:
    """Split terms into bins, and move each part."""
    _, _, n_bins, width = sums.cells.shape
    for index in range(n_bins - 1):
        part = bins.round_to_grid(terms, at(sums.rounders, 0)[index])
        _move_part(part, at(cells, index * width), source, target)
        terms = terms - part
    _move_part(terms, at(cells, (n_bins - 1) * width), source, target)


@routine
def _move_rows(queue: Queue, rows: Layout, block: int, moves: Moves, begin: int, end: int) -> None:
    """Make a block's moves out of and into the clusters from `begin` to `end`."""
    sums, values, start = moves.sums, own_buffer(queue), block * rows.block
    _, n_clusters, n_bins, width = sums.cells.shape
    stored, copy = (queue.worker, queue.worker) if sums.is_per_worker else (block, 0)
    sources, targets = row_at(moves.sources, stored), row_at(moves.targets, stored)
    listed, count = row_at(moves.rows, stored), at(moves.counts, 0)[block]
    if end - begin < n_clusters:
        kept, kept_sources = local(np.uint16, LIST), local(np.int32, LIST)
        kept_targets, n_kept = local(np.int32, LIST), np.int64(0)
        for move in range(count):
            is_leaving = (begin <= sources[move]) & (sources[move] < end)
            is_entering = (begin <= targets[move]) & (targets[move] < end)
            kept[n_kept] = listed[move]
            kept_sources[n_kept] = sources[move] if is_leaving else -1
            kept_targets[n_kept] = targets[move] if is_entering else -1
            n_kept += is_leaving | is_entering
        listed, sources, targets, count = kept, kept_sources, kept_targets, n_kept
    for first in range(0, count, rows.batch):
        for index in range(layout.read_rows(rows, start, listed, first, count, values)):
            move, point = first + index, at(values, index * rows.pitch)
            weight = simd.full(DOUBLES, weight_of(sums.weights, start + listed[move]), np.float64)
            source, target = sources[move] * n_bins * width, targets[move] * n_bins * width
            for column in range(0, width, DOUBLES):
                is_value = simd.lane_numbers(DOUBLES, np.int64) != rows.n_columns - column
                terms = simd.where(is_value, load(point, column, DOUBLES), sums.unit)
                cells = at(row_at(sums.cells, copy), column)
                _move_terms(terms * weight, cells, source, target, sums)
                if sums.exact_products:
                    _move_terms(bins.product_error(terms, weight), cells, source, target, sums)


@routine
def note_moves(
    queue: Queue, rows: Layout, block: int, winners: Ptr, positions: Ptr, labels: Ptr, moves: Moves
) -> None:
    """Bring a block's `positions` and `labels` up to date with its `winners`. Record the moves
    and, if each worker has sums of its own, make them."""
    (start, n_rows), names, sums = layout.block_span(rows, block), at(moves.names, 0), moves.sums
    listed, count = local(np.uint16, LIST), np.int64(0)
    for row in range(0, n_rows, 32):
        is_changed = load(winners, row, 32) != load(positions, row, 32)
        mask = (-1 if moves.is_first else simd.bits(is_changed)) & tiles.first_bits(n_rows - row)
        count = tiles.append_rows(listed, count, mask, row, 32)
    stored = queue.worker if sums.is_per_worker else block
    moved, sources = row_at(moves.rows, stored), row_at(moves.sources, stored)
    targets, n_moved = row_at(moves.targets, stored), 0
    for index in range(count):
        row = listed[index]
        moved[n_moved], sources[n_moved] = row, -1 if moves.is_first else names[positions[row]]
        positions[row] = winners[row]
        targets[n_moved] = labels[row] = names[winners[row]]
        n_moved += weight_of(sums.weights, start + row) > 0
    at(moves.counts, 0)[block] = n_moved
    if sums.is_per_worker:
        _move_rows(queue, rows, block, moves, np.int64(0), sums.cells.shape[1])


@kernel
def make_moves(
    queue: Queue, rows: Layout, moves: Moves, per_item: int, first_block: int, end_block: int
) -> None:
    """Make some blocks' moves in sums that exist once. An item is a range of clusters."""
    for item in claimed(queue):
        for block in range(first_block, end_block):
            _move_rows(queue, rows, block, moves, item * per_item, (item + 1) * per_item)


@kernel
def find_means(queue: Queue, centers: Layout, sums: Sums, means: Layout, outcomes: Array) -> None:
    """A cluster an item. `outcomes` gets whether it has weight, and its squared shift."""
    n_copies, n_clusters, n_bins, width = sums.cells.shape
    center, n_features, size = own_buffer(queue), centers.n_columns, n_bins * width
    for cluster in claimed(queue):
        cells, shifts = at(sums.cells, cluster * size), simd.full(DOUBLES, 0, np.float64)
        for copy in range(1, n_copies):
            changes = at(cells, copy * n_clusters * size)
            for cell in range(0, size, DOUBLES):
                store(cells, cell, load(cells, cell, DOUBLES) + load(changes, cell, DOUBLES))
                store(changes, cell, simd.full(DOUBLES, 0, np.float64))
        weight = bins.weight_in(cells, n_features, n_bins, width, sums.unit)
        layout.read_row(centers, cluster, center)
        for column in range(0, n_features, DOUBLES):
            mean = old = load(center, column, DOUBLES)
            if weight[0] > 0:
                mean = bins.means_in(at(cells, column), n_bins, width, weight, means.column_stride)
            layout.write_values(means, cluster, column, mean)
            is_value = simd.lane_numbers(DOUBLES, np.int64) < n_features - column
            shift = simd.where(is_value, mean - old, 0)
            shifts = simd.multiply_add(shift, shift, shifts)
        row_at(outcomes, 0)[cluster] = weight[0] > 0
        row_at(outcomes, 1)[cluster] = simd.total(shifts)
