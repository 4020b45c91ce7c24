"""The compiled passes over sparse rows.

They share one file, because the cache misses a change to a routine in another, unless
`cpu/cache.py` lists it.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.core.sparse.pairs import Centers
from gpukmeans.engines.cpu.kernels.copier import DOUBLES
from gpukmeans.engines.cpu.kernels.update import (
    corrected_quotient,
    fold_limbs,
    product_error,
    round_to_grid,
)
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import generic_kernel, inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, store
from gpukmeans.engines.jit.simd import (
    Vec,
    bits,
    convert,
    count_bits,
    full,
    lane,
    lowest_bit,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    total,
)

BLOCK = 256
"""Rows, pairs or columns that a thread takes at a time."""


class Rows(NamedTuple):
    """The arrays of `SparseRows`."""

    entries: np.ndarray
    columns: np.ndarray
    starts: np.ndarray


class Moves(NamedTuple):
    """The rows that enter or leave each cluster."""

    rows: np.ndarray
    weights: np.ndarray
    """Negative for a row that leaves."""
    starts: np.ndarray


class Sums(NamedTuple):
    bins: np.ndarray
    """(n_clusters, n_bins, width): the used columns, the weights' column, and padding."""
    used: np.ndarray
    rounders: np.ndarray
    unit: float
    exact_products: bool


@inlined
def _block(item: int, count: int) -> range:
    return range(item * BLOCK, minimum(item * BLOCK + BLOCK, count))


@inlined
def _doubles(values: Ptr, offset: int) -> Vec:
    return convert(load(values, offset, DOUBLES), np.float64)


@routine
def _compare(first: Ptr, second: Ptr, count: int) -> tuple[float, int]:
    """The squared distance between two dense points, and in how many columns they differ."""
    squares, n_different, whole = full(DOUBLES, 0, np.float64), 0, count & -DOUBLES
    for column in range(0, whole, DOUBLES):
        gaps = _doubles(first, column) - _doubles(second, column)
        squares = multiply_add(gaps, gaps, squares)
        n_different += count_bits(bits(gaps != 0))
    distance = total(squares)
    for column in range(whole, count):
        gap = np.float64(first[column]) - second[column]
        distance += gap * gap
        n_different += gap != 0
    return distance, n_different


# The centres


@generic_kernel
def compare_centers(
    queue: Queue, worker: int, points: np.ndarray, others: np.ndarray, found: np.ndarray
) -> None:
    """`_compare` each point with its counterpart, or with the only other, into `found`'s rows."""
    n_points, n_features = points.shape
    step = n_features if others.shape[0] > 1 else 0
    for index in claimed(queue, worker):
        point, other = at(points, index * n_features), at(others, index * step)
        at(found, 0)[index], at(found, n_points)[index] = _compare(point, other, n_features)


@generic_kernel
def fill_table(
    queue: Queue,
    worker: int,
    points: np.ndarray,
    clusters: np.ndarray,
    used: np.ndarray,
    table: np.ndarray,
) -> None:
    """Copy the used columns of the listed centres into the table's rows."""
    columns, cells, width = at(used, 0), at(table, 0), table.shape[1]
    for item in claimed(queue, worker):
        for index in range(clusters.shape[0]):
            cluster = at(clusters, 0)[index]
            point = at(points, cluster * points.shape[1])
            for column in _block(item, used.shape[0]):
                cells[column * width + cluster] = point[columns[column]]


# Distances to all centres


def _multiplier(lanes: int) -> Any:
    @inlined
    def add_entry(found: Vec, rows: Rows, entry: int, cells: Ptr, width: int) -> Vec:
        met = convert(load(cells, at(rows.columns, 0)[entry] * width, lanes), np.float64)
        return multiply_add(met, full(lanes, at(rows.entries, 0)[entry], np.float64), found)

    @inlined
    def multiply(rows: Rows, row: int, cells: Ptr, width: int, products: Ptr) -> None:
        entry, end = at(rows.starts, row)[0], at(rows.starts, row)[1]
        found = other = full(lanes, 0, np.float64)
        while lanes <= 16 and entry + 1 < end:  # a single short sum would wait for itself
            found = add_entry(found, rows, entry, cells, width)
            other = add_entry(other, rows, entry + 1, cells, width)
            entry += 2
        for rest in range(entry, end):
            found = add_entry(found, rows, rest, cells, width)
        store(products, 0, found + other if lanes <= 16 else found)

    return multiply


_multiply_8, _multiply_16, _multiply_32, _multiply_64 = map(_multiplier, (8, 16, 32, 64))


def table_width(n_clusters: int) -> int:
    """Whole runs of 64 centres, and then one of 8, 16, 32 or 64."""
    whole, rest = divmod(n_clusters - 1, 64)
    return 64 * whole + max(1 << rest.bit_length(), 8)


@routine
def _multiply(rows: Rows, row: int, table: np.ndarray, products: Ptr) -> None:
    """Write a row's products with all centres."""
    width = table.shape[1]
    for first in range(0, width, 64):
        cells, part = at(table, first), at(products, first)
        if width - first >= 64:
            _multiply_64(rows, row, cells, width, part)
        elif width - first == 32:
            _multiply_32(rows, row, cells, width, part)
        elif width - first == 16:
            _multiply_16(rows, row, cells, width, part)
        else:
            _multiply_8(rows, row, cells, width, part)


@generic_kernel
def estimate_squares(
    queue: Queue,
    worker: int,
    rows: Rows,
    table: np.ndarray,
    buffers: np.ndarray,
    indices: np.ndarray,
    row_norms: np.ndarray,
    row_slacks: np.ndarray,
    centers: Centers,
    tolerance: float,
    squares: np.ndarray,
) -> None:
    """Fill `squares`, shaped (n_clusters, len(indices)), with NaN where it is in doubt."""
    products = at(buffers, worker * buffers.shape[1])
    norms, slacks = at(centers.norms, 0), at(centers.slacks, 0)
    n_clusters, count = squares.shape
    for item in claimed(queue, worker):
        for index in _block(item, count):
            row = at(indices, 0)[index]
            _multiply(rows, row, table, products)
            norm, row_slack = at(row_norms, 0)[row], at(row_slacks, 0)[row]
            for cluster in range(n_clusters):
                square = norm + (norms[cluster] - 2 * products[cluster])
                is_sure = square * tolerance > row_slack + slacks[cluster]
                at(squares, cluster * count)[index] = square if is_sure else np.nan


@generic_kernel
def screen_rows(
    queue: Queue,
    worker: int,
    rows: Rows,
    table: np.ndarray,
    buffers: np.ndarray,
    row_norms: np.ndarray,
    row_slacks: np.ndarray,
    floors: np.ndarray,
    slacks: np.ndarray,
    rounding: float,
    losses: np.ndarray,
    leads: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Label the rows, with -1 where two centres may tie.

    `floors` are the centres' squared norms less their slacks, padded with infinity. A row's lead
    is how much nearer its centre is, at least, than any other. It shrinks by the cluster's loss,
    and the row is skipped while some is left.
    """
    scores, width = at(buffers, worker * buffers.shape[1]), table.shape[1]
    lowest = local(np.float64, 16)
    row_leads, row_labels = at(leads, 0), at(labels, 0)
    for item in claimed(queue, worker):
        for row in _block(item, labels.shape[0]):
            row_leads[row] = row_leads[row] * (1 - 2.0**-50) - at(losses, 0)[row_labels[row]]
            if row_leads[row] > 0:
                continue
            _multiply(rows, row, table, scores)
            firsts = seconds = full(DOUBLES, np.inf, np.float64)
            for cluster in range(0, width, DOUBLES):
                found = load(at(floors, 0), cluster, DOUBLES) - load(scores, cluster, DOUBLES) * 2
                store(scores, cluster, found)
                seconds = minimum(seconds, maximum(firsts, found))
                firsts = minimum(firsts, found)
            store(lowest, 0, firsts)
            store(lowest, DOUBLES, seconds)
            first = second = np.inf
            for index in range(DOUBLES):
                second = minimum(second, lowest[DOUBLES + index])
                second = minimum(second, maximum(first, lowest[index]))
                first = minimum(first, lowest[index])
            label = lowest_bit(bits(firsts == first))
            while scores[label] != first:
                label += DOUBLES
            norm, row_slack = at(row_norms, 0)[row], at(row_slacks, 0)[row]
            upper = sqrt(norm + first + row_slack + 2 * at(slacks, 0)[label])
            lower = sqrt(maximum(norm + second - row_slack, 0.0))
            row_leads[row] = lower * (1 - rounding) - upper * (1 + rounding)
            row_labels[row] = label if row_leads[row] > 0 else -1


# Distances to one centre


@generic_kernel
def estimate_distances(
    queue: Queue,
    worker: int,
    rows: Rows,
    indices: np.ndarray,
    centers: Centers,
    clusters: np.ndarray,
    tolerance: float,
    errors: np.ndarray,
) -> None:
    """`pairs.estimate_distances`."""
    entries, columns = at(rows.entries, 0), at(rows.columns, 0)
    for item in claimed(queue, worker):
        for pair in _block(item, indices.shape[0]):
            starts, cluster = at(rows.starts, at(indices, 0)[pair]), at(clusters, 0)[pair]
            point = at(centers.points, cluster * centers.points.shape[1])
            error, covered, n_covered = 0.0, 0.0, 0
            for entry in range(starts[0], starts[1]):
                met = np.float64(point[columns[entry]])
                error += (entries[entry] - met) * (entries[entry] - met)
                covered += met * met
                n_covered += met != 0
            if n_covered != at(centers.lengths, 0)[cluster]:
                error += at(centers.norms, 0)[cluster] - covered
                error = error if error * tolerance > at(centers.slacks, 0)[cluster] else np.nan
            at(errors, 0)[pair] = error


@generic_kernel
def exact_distances(
    queue: Queue,
    worker: int,
    rows: Rows,
    indices: np.ndarray,
    centers: Rows,
    clusters: np.ndarray,
    errors: np.ndarray,
) -> None:
    """`pairs.exact_distances`, by merging the two lists of columns."""
    row_entries, row_columns = at(rows.entries, 0), at(rows.columns, 0)
    center_entries, center_columns = at(centers.entries, 0), at(centers.columns, 0)
    for item in claimed(queue, worker):
        for pair in _block(item, indices.shape[0]):
            starts = at(rows.starts, at(indices, 0)[pair])
            center_starts = at(centers.starts, at(clusters, 0)[pair])
            i, row_end, j, center_end = starts[0], starts[1], center_starts[0], center_starts[1]
            error = 0.0
            while i < row_end and j < center_end:
                # Products with 0 or 1 are exact, and spare a branch that can't be predicted.
                in_row = row_columns[i] <= center_columns[j]
                in_center = center_columns[j] <= row_columns[i]
                gap = np.float64(row_entries[i]) * in_row - center_entries[j] * in_center
                error += gap * gap
                i, j = i + in_row, j + in_center
            for entry in range(i, row_end):
                error += np.float64(row_entries[entry]) * np.float64(row_entries[entry])
            for entry in range(j, center_end):
                error += center_entries[entry] * center_entries[entry]
            at(errors, 0)[pair] = error


# Sums and means


@inlined
def _add_term(term: float, cell: Ptr, rounders: Ptr, n_bins: int, width: int) -> None:
    for index in range(n_bins - 1):
        limb = round_to_grid(term, rounders[index])
        cell[index * width] += limb
        term -= limb
    cell[(n_bins - 1) * width] += term


@inlined
def _add_product(value: float, weight: float, cell: Ptr, sums: Sums) -> None:
    """Rounding is symmetric, so a negative weight takes back just what the positive one added."""
    _, n_bins, width = sums.bins.shape
    _add_term(value * weight, cell, at(sums.rounders, 0), n_bins, width)
    if sums.exact_products:
        _add_term(product_error(value, weight), cell, at(sums.rounders, 0), n_bins, width)


@generic_kernel
def update_clusters(
    queue: Queue,
    worker: int,
    rows: Rows,
    moves: Moves,
    sums: Sums,
    clusters: np.ndarray,
    centers: np.ndarray,
    means: np.ndarray,
    outcomes: np.ndarray,
) -> None:
    """Make each listed cluster's moves, and find its mean as `sums.cluster_means` does.

    `outcomes` gets whether it has weight, and its squared shift.
    """
    entries, columns, used = at(rows.entries, 0), at(rows.columns, 0), at(sums.used, 0)
    n_clusters, n_bins, width = sums.bins.shape
    n_used, n_features = sums.used.shape[0], centers.shape[1]
    values = local(np.float64, DOUBLES)
    for item in claimed(queue, worker):
        cluster = at(clusters, 0)[item]
        bins = at(sums.bins, cluster * n_bins * width)
        for move in range(at(moves.starts, cluster)[0], at(moves.starts, cluster)[1]):
            starts, share = at(rows.starts, at(moves.rows, 0)[move]), at(moves.weights, 0)[move]
            for entry in range(starts[0], starts[1]):
                _add_product(np.float64(entries[entry]), share, at(bins, columns[entry]), sums)
            _add_product(sums.unit, share, at(bins, n_used), sums)

        folded, error = fold_limbs(at(bins, n_used), n_bins, width)
        weight = full(DOUBLES, lane(folded, 0) / sums.unit, np.float64)
        weight_error, is_filled = lane(error, 0) / sums.unit, lane(folded, 0) > 0
        center, mean = at(centers, cluster * n_features), at(means, cluster * n_features)
        if not is_filled:
            for column in range(n_features):
                mean[column] = center[column]
        elif n_used < n_features and not at(outcomes, 0)[cluster]:
            for column in range(n_features):
                mean[column] = 0
        for first in range(0, n_used * is_filled, DOUBLES):
            folded, error = fold_limbs(at(bins, first), n_bins, width)
            if means.itemsize == 8:
                found = corrected_quotient(folded, error, weight, weight_error)
            else:
                found = folded / weight
            store(values, 0, found)
            for index in range(minimum(n_used - first, DOUBLES)):
                mean[used[first + index]] = values[index]
        at(outcomes, 0)[cluster] = is_filled
        at(outcomes, n_clusters)[cluster] = _compare(mean, center, n_features)[0]
