"""The compiled passes over sparse rows."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.core.sparse.pairs import Centers
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.jit import bins, simd
from gpukmeans.engines.jit.compiler import generic_kernel, inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, row_at, store
from gpukmeans.engines.jit.simd import DOUBLES, Vec
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

HAS_SCALAR_LOOPS = True
"""See `codegen.primitive`."""

BLOCK = 256
"""Rows, pairs or columns that a thread takes at a time."""


class Rows(NamedTuple):
    """The arrays of `SparseRows`."""

    entries: Array
    columns: Array
    starts: Array


class Sizes(NamedTuple):
    """Of each row. See `pairs.slack`."""

    norms: Floats
    slacks: Floats


class Moves(NamedTuple):
    """The rows that enter or leave each cluster."""

    rows: Indices
    weights: Floats
    """Negative for a row that leaves."""
    starts: Indices


class Sums(NamedTuple):
    cells: Array
    """(n_clusters, n_bins, width): the used columns, the weights' column, and padding."""
    used: Indices
    rounders: Floats
    unit: float
    exact_products: bool


@inlined
def _block(item: int, count: int) -> range:
    return range(item * BLOCK, simd.minimum(item * BLOCK + BLOCK, count))


@inlined
def _doubles(values: Ptr, offset: int) -> Vec:
    return simd.convert(load(values, offset, DOUBLES), np.float64)


@routine
def _compare(first: Ptr, second: Ptr, count: int) -> tuple[float, int]:
    """The squared distance between two dense points, and in how many columns they differ."""
    squares, n_different, whole = simd.full(DOUBLES, 0, np.float64), 0, count & -DOUBLES
    for column in range(0, whole, DOUBLES):
        gaps = _doubles(first, column) - _doubles(second, column)
        squares = simd.multiply_add(gaps, gaps, squares)
        n_different += simd.count_bits(simd.bits(gaps != 0))
    distance = simd.total(squares)
    for column in range(whole, count):
        gap = np.float64(first[column]) - second[column]
        distance += gap * gap
        n_different += gap != 0
    return distance, n_different


# The centres


@generic_kernel
def compare_centers(queue: Queue, points: Matrix, others: Matrix, found: Array) -> None:
    """`_compare` each point with its counterpart, or with the only other, into `found`'s rows."""
    n_points, n_features = points.shape
    step = n_features if others.shape[0] > 1 else 0
    for index in claimed(queue):
        point, other = at(points, index * n_features), at(others, index * step)
        at(found, 0)[index], at(found, n_points)[index] = _compare(point, other, n_features)


@generic_kernel
def fill_table(queue: Queue, points: Matrix, clusters: Array, used: Indices, table: Matrix) -> None:
    """Copy the used columns of the listed centres into the table's rows."""
    columns, cells, width = at(used, 0), at(table, 0), table.shape[1]
    for item in claimed(queue):
        for index in range(clusters.shape[0]):
            cluster = at(clusters, 0)[index]
            point = row_at(points, cluster)
            for column in _block(item, used.shape[0]):
                cells[column * width + cluster] = point[columns[column]]


# Distances to all centres


def _multiplier(lanes: int) -> Any:
    @inlined
    def add_entry(found: Vec, rows: Rows, entry: int, cells: Ptr, width: int) -> Vec:
        met = simd.convert(load(cells, at(rows.columns, 0)[entry] * width, lanes), np.float64)
        value = simd.full(lanes, at(rows.entries, 0)[entry], np.float64)
        return simd.multiply_add(met, value, found)

    @inlined
    def multiply(rows: Rows, row: int, cells: Ptr, width: int, products: Ptr) -> None:
        entry, end = at(rows.starts, row)[0], at(rows.starts, row)[1]
        found = other = simd.full(lanes, 0, np.float64)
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
def _multiply(rows: Rows, row: int, table: Matrix, products: Ptr) -> None:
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
    rows: Rows,
    table: Matrix,
    indices: Indices,
    sizes: Sizes,
    centers: Centers,
    tolerance: float,
    squares: Array,
) -> None:
    """Fill `squares`, shaped (n_clusters, len(indices)). NaN marks what may be too far off."""
    products = own_buffer(queue)
    norms, slacks = at(centers.norms, 0), at(centers.slacks, 0)
    n_clusters, count = squares.shape
    for item in claimed(queue):
        for index in _block(item, count):
            row = at(indices, 0)[index]
            _multiply(rows, row, table, products)
            norm, row_slack = at(sizes.norms, 0)[row], at(sizes.slacks, 0)[row]
            for cluster in range(n_clusters):
                square = norm + (norms[cluster] - 2 * products[cluster])
                is_sure = square * tolerance > row_slack + slacks[cluster]
                at(squares, cluster * count)[index] = square if is_sure else np.nan


@generic_kernel
def screen_rows(
    queue: Queue,
    rows: Rows,
    table: Matrix,
    sizes: Sizes,
    floors: Floats,
    slacks: Floats,
    rounding: float,
    losses: Floats,
    gaps: Floats,
    labels: Labels,
) -> None:
    """Label the rows, with -1 where two centres may tie.

    `floors` are the centres' squared norms less their slacks, padded with infinity. A row's gap is
    its lower less its upper bound (Hamerly, 2010). It shrinks by the cluster's loss, and the row is
    skipped while some is left.
    """
    scores, width = own_buffer(queue), table.shape[1]
    lowest = local(np.float64, 16)
    row_gaps, row_labels = at(gaps, 0), at(labels, 0)
    for item in claimed(queue):
        for row in _block(item, labels.shape[0]):
            row_gaps[row] = row_gaps[row] * (1 - 2.0**-50) - at(losses, 0)[row_labels[row]]
            if row_gaps[row] > 0:
                continue
            _multiply(rows, row, table, scores)
            firsts = seconds = simd.full(DOUBLES, np.inf, np.float64)
            for cluster in range(0, width, DOUBLES):
                found = load(floors, cluster, DOUBLES) - load(scores, cluster, DOUBLES) * 2
                store(scores, cluster, found)
                seconds = simd.minimum(seconds, simd.maximum(firsts, found))
                firsts = simd.minimum(firsts, found)
            store(lowest, 0, firsts)
            store(lowest, DOUBLES, seconds)
            first = second = np.inf
            for index in range(DOUBLES):
                second = simd.minimum(second, lowest[DOUBLES + index])
                second = simd.minimum(second, simd.maximum(first, lowest[index]))
                first = simd.minimum(first, lowest[index])
            label = simd.lowest_bit(simd.bits(firsts == first))
            while scores[label] != first:
                label += DOUBLES
            norm, row_slack = at(sizes.norms, 0)[row], at(sizes.slacks, 0)[row]
            upper = simd.sqrt(norm + first + row_slack + 2 * at(slacks, 0)[label])
            lower = simd.sqrt(simd.maximum(norm + second - row_slack, 0.0))
            row_gaps[row] = lower * (1 - rounding) - upper * (1 + rounding)
            row_labels[row] = label if row_gaps[row] > 0 else -1


# Distances to one centre


@generic_kernel
def estimate_distances(
    queue: Queue,
    rows: Rows,
    indices: Indices,
    centers: Centers,
    clusters: Array,
    tolerance: float,
    squares: Array,
) -> None:
    """`pairs.estimate_distances`."""
    entries, columns = at(rows.entries, 0), at(rows.columns, 0)
    for item in claimed(queue):
        for pair in _block(item, indices.shape[0]):
            starts, cluster = at(rows.starts, at(indices, 0)[pair]), at(clusters, 0)[pair]
            point = row_at(centers.points, cluster)
            square, covered, n_covered = 0.0, 0.0, 0
            for entry in range(starts[0], starts[1]):
                met = np.float64(point[columns[entry]])
                square += (entries[entry] - met) * (entries[entry] - met)
                covered += met * met
                n_covered += met != 0
            if n_covered != at(centers.lengths, 0)[cluster]:
                square += at(centers.norms, 0)[cluster] - covered
                square = square if square * tolerance > at(centers.slacks, 0)[cluster] else np.nan
            at(squares, 0)[pair] = square


@generic_kernel
def exact_distances(
    queue: Queue, rows: Rows, indices: Indices, centers: Rows, clusters: Array, squares: Array
) -> None:
    """`pairs.exact_distances`, by merging the two lists of columns."""
    row_entries, row_columns = at(rows.entries, 0), at(rows.columns, 0)
    center_entries, center_columns = at(centers.entries, 0), at(centers.columns, 0)
    for item in claimed(queue):
        for pair in _block(item, indices.shape[0]):
            starts = at(rows.starts, at(indices, 0)[pair])
            center_starts = at(centers.starts, at(clusters, 0)[pair])
            i, row_end, j, center_end = starts[0], starts[1], center_starts[0], center_starts[1]
            square = 0.0
            while i < row_end and j < center_end:
                # Products with 0 or 1 are exact, and spare a branch that can't be predicted.
                in_row = row_columns[i] <= center_columns[j]
                in_center = center_columns[j] <= row_columns[i]
                gap = np.float64(row_entries[i]) * in_row - center_entries[j] * in_center
                square += gap * gap
                i, j = i + in_row, j + in_center
            for entry in range(i, row_end):
                square += np.float64(row_entries[entry]) * np.float64(row_entries[entry])
            for entry in range(j, center_end):
                square += center_entries[entry] * center_entries[entry]
            at(squares, 0)[pair] = square


# Sums and means


@inlined
def _add_term(term: float, cell: Ptr, rounders: Ptr, n_bins: int, width: int) -> None:
    for index in range(n_bins - 1):
        part = bins.round_to_grid(term, rounders[index])
        cell[index * width] += part
        term -= part
    cell[(n_bins - 1) * width] += term


@inlined
def _add_product(value: float, weight: float, cell: Ptr, sums: Sums) -> None:
    """Rounding is symmetric, so a negative weight takes back just what the positive one added."""
    _, n_bins, width = sums.cells.shape
    _add_term(value * weight, cell, at(sums.rounders, 0), n_bins, width)
    if sums.exact_products:
        _add_term(bins.product_error(value, weight), cell, at(sums.rounders, 0), n_bins, width)


@generic_kernel
def update_clusters(
    queue: Queue,
    rows: Rows,
    moves: Moves,
    sums: Sums,
    clusters: Array,
    centers: Matrix,
    means: Matrix,
    outcomes: Array,
) -> None:
    """Make each listed cluster's moves, and find its mean as `sums.cluster_means` does.

    `outcomes` gets whether it has weight, and its squared shift.
    """
    entries, columns, used = at(rows.entries, 0), at(rows.columns, 0), at(sums.used, 0)
    n_clusters, n_bins, width = sums.cells.shape
    n_used, n_features = sums.used.shape[0], centers.shape[1]
    values = local(np.float64, DOUBLES)
    for item in claimed(queue):
        cluster = at(clusters, 0)[item]
        cells = row_at(sums.cells, cluster)
        for move in range(at(moves.starts, cluster)[0], at(moves.starts, cluster)[1]):
            starts, share = at(rows.starts, at(moves.rows, 0)[move]), at(moves.weights, 0)[move]
            for entry in range(starts[0], starts[1]):
                _add_product(np.float64(entries[entry]), share, at(cells, columns[entry]), sums)
            _add_product(sums.unit, share, at(cells, n_used), sums)

        weight = bins.weight_in(cells, n_used, n_bins, width, sums.unit)
        is_filled = weight[0] > 0
        center, mean = row_at(centers, cluster), row_at(means, cluster)
        if not is_filled:
            for column in range(n_features):
                mean[column] = center[column]
        elif n_used < n_features and not at(outcomes, 0)[cluster]:
            for column in range(n_features):
                mean[column] = 0
        for first in range(0, n_used * is_filled, DOUBLES):
            found = bins.means_in(at(cells, first), n_bins, width, weight, means.itemsize)
            store(values, 0, found)
            for index in range(simd.minimum(n_used - first, DOUBLES)):
                mean[used[first + index]] = values[index]
        at(outcomes, 0)[cluster] = is_filled
        at(outcomes, n_clusters)[cluster] = _compare(mean, center, n_features)[0]
