"""Keeping the clusters' exact sums, and dividing them into means. See `engines.sums`."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.core import formulas
from gpukmeans.core.sums import Binning
from gpukmeans.engines.cpu.kernels.copier import DOUBLES
from gpukmeans.engines.cpu.kernels.measure import weight_of
from gpukmeans.engines.cpu.kernels.memory import (
    LIST,
    Layout,
    block_span,
    read_row,
    read_rows,
    write_values,
)
from gpukmeans.engines.cpu.kernels.tiles import append_rows, first_bits
from gpukmeans.engines.jit.allocation import round_up, zeros
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, store
from gpukmeans.engines.jit.simd import (
    Vec,
    bits,
    convert,
    full,
    lane,
    lane_numbers,
    multiply_add,
    total,
    where,
)

_corrected_mean = inlined(formulas.corrected_mean)
product_error = inlined(formulas.product_error)
round_to_grid = inlined(formulas.round_to_grid)
_sum_error = inlined(formulas.sum_error)

_MAX_BYTES_IN_COPIES = 2**24
"""Larger sums exist once, and workers share out the clusters in a pass of its own."""


class Sums(NamedTuple):
    bins: np.ndarray
    """float64, (n_copies, n_clusters, n_bins, width). Copy 0 holds the sums; the others hold
    what their workers changed in this pass. The width is n_features + 1, rounded up."""
    rounders: np.ndarray
    unit: float
    exact_products: bool
    weights: np.ndarray
    """Of the rows; empty if they have none."""
    is_per_worker: bool


class Moves(NamedTuple):
    """The rows of positive weight that changed cluster: for each block, or each worker's last."""

    rows: np.ndarray
    """uint16, (n_slots, block)."""
    sources: np.ndarray
    """int32, (n_slots, block): their old labels, or -1."""
    targets: np.ndarray
    counts: np.ndarray
    """int64, for every block."""
    names: np.ndarray
    """int32: the label of the centre at each of the screen's positions."""


def allocate_sums(
    binning: Binning, n_clusters: int, n_features: int, weights: np.ndarray, n_workers: int
) -> Sums:
    shape = n_clusters, binning.n_bins, round_up(n_features + 1, DOUBLES)
    is_per_worker = 8 * (n_workers - 1) * math.prod(shape) <= _MAX_BYTES_IN_COPIES
    return Sums(
        zeros((n_workers if is_per_worker else 1, *shape), np.float64),
        np.array(binning.rounders, np.float64),
        binning.unit,
        binning.exact_products,
        weights,
        is_per_worker,
    )


def allocate_moves(n_blocks: int, block: int, n_slots: int, names: np.ndarray) -> Moves:
    shape: tuple[int, int] = n_slots, block
    counts = np.zeros(n_blocks, np.int64)
    sources, targets = np.empty((2, *shape), np.int32)
    return Moves(np.empty(shape, np.uint16), sources, targets, counts, names)


@inlined
def _move_limb(limb: Vec, cells: Ptr, source: int, target: int) -> None:
    """Between two offsets; a negative one is left out."""
    if target >= 0:
        store(cells, target, load(cells, target, DOUBLES) + limb)
    if source >= 0:
        store(cells, source, load(cells, source, DOUBLES) - limb)


@inlined
def _move_terms(
    terms: Vec, bins: Ptr, source: int, target: int, rounders: Ptr, n_bins: int, width: int
) -> None:
    """Split terms into limbs, and move each."""
    for index in range(n_bins - 1):
        limb = round_to_grid(terms, rounders[index])
        _move_limb(limb, at(bins, index * width), source, target)
        terms = terms - limb
    _move_limb(terms, at(bins, (n_bins - 1) * width), source, target)


@inlined
def _terms_at(point: Ptr, column: int, n_columns: int, unit: float) -> Vec:
    is_value = lane_numbers(DOUBLES, np.int64) != n_columns - column
    return where(is_value, load(point, column, DOUBLES), unit)


@routine
def move_rows(
    rows: Layout,
    block: int,
    moves: Moves,
    slot: int,
    sums: Sums,
    copy: int,
    first_cluster: int,
    end_cluster: int,
    values: Ptr,
) -> None:
    """Take a block's moved rows out of their old clusters and into their new, within a range."""
    _, n_clusters, n_bins, width = sums.bins.shape
    bins, rounders = at(sums.bins, copy * n_clusters * n_bins * width), at(sums.rounders, 0)
    start, offset = block * rows.block, slot * rows.block
    sources, targets = at(moves.sources, offset), at(moves.targets, offset)
    listed, count = at(moves.rows, offset), at(moves.counts, 0)[block]
    if end_cluster - first_cluster < n_clusters:
        kept, kept_sources = local(np.uint16, LIST), local(np.int32, LIST)
        kept_targets, n_kept = local(np.int32, LIST), np.int64(0)
        for move in range(count):
            is_leaving = (first_cluster <= sources[move]) & (sources[move] < end_cluster)
            is_entering = (first_cluster <= targets[move]) & (targets[move] < end_cluster)
            kept[n_kept] = listed[move]
            kept_sources[n_kept] = sources[move] if is_leaving else -1
            kept_targets[n_kept] = targets[move] if is_entering else -1
            n_kept += is_leaving | is_entering
        listed, sources, targets, count = kept, kept_sources, kept_targets, n_kept
    for first in range(0, count, rows.batch):
        n_read = read_rows(rows, start, listed, first, count, values)
        if n_bins <= 2 and not sums.weights.shape[0]:  # the usual case, in half the steps
            for index in range(n_read):
                move, point = first + index, at(values, index * rows.pitch)
                source, target = sources[move] * n_bins * width, targets[move] * n_bins * width
                for column in range(0, width, DOUBLES):
                    terms = _terms_at(point, column, rows.n_columns, sums.unit)
                    cells = at(bins, column)
                    if n_bins == 1:
                        _move_limb(terms, cells, source, target)
                    else:
                        _move_terms(terms, cells, source, target, rounders, np.int64(2), width)
            continue
        for index in range(n_read):
            move, point = first + index, at(values, index * rows.pitch)
            weight = full(DOUBLES, weight_of(sums.weights, start + listed[move]), np.float64)
            source, target = sources[move] * n_bins * width, targets[move] * n_bins * width
            for column in range(0, width, DOUBLES):
                terms = _terms_at(point, column, rows.n_columns, sums.unit)
                cells = at(bins, column)
                _move_terms(terms * weight, cells, source, target, rounders, n_bins, width)
                if sums.exact_products:
                    errors = product_error(terms, weight)
                    _move_terms(errors, cells, source, target, rounders, n_bins, width)


@routine
def note_moves(
    rows: Layout,
    block: int,
    worker: int,
    winners: Ptr,
    positions: Ptr,
    labels: Ptr,
    is_fresh: bool,
    moves: Moves,
    sums: Sums,
    values: Ptr,
) -> None:
    """Bring a block's `positions` and `labels` up to date with its `winners`. Record the moves
    and, if `sums` allows, make them."""
    (start, n_rows), names = block_span(rows, block), at(moves.names, 0)
    listed, count = local(np.uint16, LIST), np.int64(0)
    for row in range(0, n_rows, 32):
        mask = -1 if is_fresh else bits(load(winners, row, 32) != load(positions, row, 32))
        count = append_rows(listed, count, mask & first_bits(n_rows - row), row, 32)
    slot = worker if sums.is_per_worker else block
    moved, sources = at(moves.rows, slot * rows.block), at(moves.sources, slot * rows.block)
    targets, n_moved = at(moves.targets, slot * rows.block), 0
    for index in range(count):
        row = listed[index]
        moved[n_moved], sources[n_moved] = row, -1 if is_fresh else names[positions[row]]
        positions[row] = winners[row]
        targets[n_moved] = labels[row] = names[winners[row]]
        n_moved += weight_of(sums.weights, start + row) > 0
    at(moves.counts, 0)[block] = n_moved
    if sums.is_per_worker:
        move_rows(rows, block, moves, slot, sums, worker, np.int64(0), sums.bins.shape[1], values)


@kernel
def make_moves(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    moves: Moves,
    sums: Sums,
    clusters_per_item: int,
    first_block: int,
    end_block: int,
) -> None:
    """Make some blocks' moves in sums that exist once. An item is a range of clusters."""
    values = at(buffers, worker * buffers.shape[1])
    for item in claimed(queue, worker):
        first = item * clusters_per_item
        for block in range(first_block, end_block):
            end = first + clusters_per_item
            move_rows(rows, block, moves, block, sums, np.int64(0), first, end, values)


@inlined
def fold_limbs(bins: Ptr, n_bins: int, width: int) -> tuple[Vec, Vec]:
    folded, error = load(bins, 0, DOUBLES), full(DOUBLES, 0, np.float64)
    for index in range(1, n_bins):
        limb = load(bins, index * width, DOUBLES)
        error = error + _sum_error(folded, limb)
        folded = folded + limb
    return folded, error


@inlined
def corrected_quotient(folded: Vec, error: Vec, weight: Vec, weight_error: float) -> Vec:
    """A float64 mean, from the folded limbs of its values and of its weight."""
    mean = folded / weight
    return _corrected_mean(mean, product_error(mean, weight), folded, error, weight, weight_error)


@kernel
def find_means(
    queue: Queue,
    worker: int,
    centers: Layout,
    buffers: np.ndarray,
    sums: Sums,
    means: Layout,
    outcomes: np.ndarray,
) -> None:
    """`sums.cluster_means`, a cluster an item. `outcomes` gets whether it has weight, and its
    squared shift."""
    center = at(buffers, worker * buffers.shape[1])
    n_copies, n_clusters, n_bins, width = sums.bins.shape
    n_features, size = centers.n_columns, n_bins * width
    for cluster in claimed(queue, worker):
        bins = at(sums.bins, cluster * size)
        for copy in range(1, n_copies):
            changes = at(bins, copy * n_clusters * size)
            for cell in range(0, size, DOUBLES):
                store(bins, cell, load(bins, cell, DOUBLES) + load(changes, cell, DOUBLES))
                store(changes, cell, full(DOUBLES, 0, np.float64))
        folded, error = fold_limbs(at(bins, n_features & -DOUBLES), n_bins, width)
        weight = full(DOUBLES, lane(folded, n_features % DOUBLES) / sums.unit, np.float64)
        weight_error = lane(error, n_features % DOUBLES) / sums.unit
        is_filled = lane(weight, 0) > 0
        read_row(centers, cluster, center)
        shifts = full(DOUBLES, 0, np.float64)
        for column in range(0, n_features, DOUBLES):
            mean = old = load(center, column, DOUBLES)
            if is_filled:
                folded, error = fold_limbs(at(bins, column), n_bins, width)
                if means.column_stride == 4:
                    mean = convert(convert(folded / weight, np.float32), np.float64)
                else:
                    mean = corrected_quotient(folded, error, weight, weight_error)
            write_values(means, cluster, column, mean)
            shift = where(lane_numbers(DOUBLES, np.int64) < n_features - column, mean - old, 0)
            shifts = multiply_add(shift, shift, shifts)
        at(outcomes, 0)[cluster] = is_filled
        at(outcomes, n_clusters)[cluster] = total(shifts)
