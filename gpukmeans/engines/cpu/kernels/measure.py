"""Kernels that measure rows directly, in float64."""

import numpy as np

from gpukmeans.engines.cpu.kernels.copier import DOUBLES, FLOAT32, FLOAT64
from gpukmeans.engines.cpu.kernels.memory import (
    BYTES_AHEAD,
    IN_ORDER,
    MAX_COLUMNS_IN_LANES,
    MAX_ROWS,
    Layout,
    block_span,
    read_rows,
    write_values,
)
from gpukmeans.engines.cpu.kernels.tiles import (
    PANEL,
    TILE_ROWS,
    in_every_run,
    load_runs,
    per_run,
    run_totals,
)
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at, load, local, prefetch, store
from gpukmeans.engines.jit.simd import (
    Vec,
    bits,
    convert,
    count_bits,
    full,
    lane_numbers,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    total,
    view,
    where,
)

PLAINLY_IN_RANGE = 1e100
"""A point this near to another this small has no value beyond `base.LARGEST_VALUE`."""

FIRST_CENTER = np.zeros(MAX_ROWS, np.int32)
"""A block's labels, where there is only one centre."""

FIRST_EIGHT = np.arange(8, dtype=np.int32)
_DIRECT_ROWS = TILE_ROWS // 2
_DIRECT_LANES = _DIRECT_ROWS * PANEL


@inlined
def squared_distance(a: Ptr, b: Ptr, n_features: int) -> float:
    """Between two padded float64 rows, added in lanes."""
    sums = full(16, 0, np.float64)
    for column in range(0, n_features, 16):
        difference = load(a, column, 16) - load(b, column, 16)
        sums = multiply_add(difference, difference, sums)
    return total(sums)


@inlined
def _eight_distances(a: Ptr, a_rows: Ptr, b: Ptr, b_rows: Ptr, pitch: int, n_features: int) -> Vec:
    """`squared_distance` for eight pairs of listed rows, for little more than for two."""
    sums = full(64, 0, np.float64)
    for column in range(0, n_features, 8):
        first = load_runs(at(a, column), a_rows, pitch, 8)
        differences = first - load_runs(at(b, column), b_rows, pitch, 8)
        sums = multiply_add(differences, differences, sums)
    return run_totals(sums, 8)


@inlined
def squared_distances_to_eight(row: Ptr, others: Ptr, pitch: int, n_features: int) -> Vec:
    """To consecutive rows."""
    return _eight_distances(row, at(FIRST_CENTER, 0), others, at(FIRST_EIGHT, 0), pitch, n_features)


@inlined
def tie_margin(distance: float, n_features: int) -> float:
    """By how much two distances that were added in lanes must differ to order as the exact ones
    do: `distances.summation_slack`, and underflow."""
    return (n_features + 2) * 2.0**-51 * distance + 2.0**-1000


@inlined
def exact_distance(a: Ptr, b: Ptr, n_features: int) -> float:
    """The squared distance that defines a label: in column order, unfused."""
    distance = 0.0
    for column in range(n_features):
        difference = a[column] - b[column]
        distance += difference * difference
    return distance


@kernel
def find_value_range(
    queue: Queue, worker: int, rows: Layout, buffers: np.ndarray, extremes: np.ndarray
) -> None:
    """Update the worker's lanes of the smallest magnitude's bits less one, and the largest's.

    As unsigned integers, a zero less one is above all else, and so is NaN above infinity.
    """
    values = at(buffers, worker * buffers.shape[1])
    found = at(extremes, worker * 2 * DOUBLES)
    smallest, largest = load(found, 0, DOUBLES), load(found, DOUBLES, DOUBLES)
    for block in claimed(queue, worker):
        block_start, n_rows = block_span(rows, block)
        for first in range(0, n_rows, rows.batch):
            count = read_rows(rows, block_start, at(IN_ORDER, 0), first, n_rows, values)
            for index in range(0, count * rows.pitch, DOUBLES):
                sizes = view(load(values, index, DOUBLES), np.uint64) & (2**63 - 1)
                smallest, largest = minimum(smallest, sizes - 1), maximum(largest, sizes)
    store(found, 0, smallest)
    store(found, DOUBLES, largest)


@inlined
def weighted_total(terms: Ptr, weights: np.ndarray, start: int, count: int) -> float:
    """Of `count` terms, whose weights begin at `start`. Empty weights stand for ones."""
    sums, whole = full(16, 0, np.float64), count & -16
    for row in range(0, whole, 16):
        factors = full(16, 1, np.float64)
        if weights.shape[0]:
            factors = load(at(weights, start), row, 16)
        sums = multiply_add(load(terms, row, 16), factors, sums)
    result = total(sums)
    for row in range(whole, count):
        result += terms[row] * weight_of(weights, start + row)
    return result


@inlined
def weight_of(weights: np.ndarray, row: int) -> float:
    return at(weights, 0)[row] if weights.shape[0] else 1.0


@routine
def measure_rows(
    rows: Layout,
    start: int,
    listed: Ptr,
    count: int,
    centers: Ptr,
    labels: Ptr,
    values: Ptr,
    found: Ptr,
) -> None:
    """From each row `start + listed[i]` to the padded centre `labels[i]`, the squared distance.

    `found` needs room for a multiple of 8. The order of addition depends on the width alone.
    """
    last_labels = local(np.int32, 8)
    for first in range(0, count, rows.batch):
        n_read = read_rows(rows, start, listed, first, count, values)
        if rows.n_columns > MAX_COLUMNS_IN_LANES:
            for index in range(n_read):
                center = at(centers, labels[first + index] * rows.pitch)
                point = at(values, index * rows.pitch)
                found[first + index] = squared_distance(point, center, rows.n_columns)
            continue
        for index in range(0, n_read, 8):
            points, own = at(values, index * rows.pitch), at(labels, first + index)
            if n_read - index < 8:
                for run in range(8):
                    last_labels[run] = own[minimum(run, n_read - index - 1)]
                own = last_labels
            errors = _eight_distances(
                points, at(FIRST_EIGHT, 0), centers, own, rows.pitch, rows.n_columns
            )
            store(found, first + index, errors)


@inlined
def _measure_in_place(
    points: Ptr, size: int, rows: Layout, count: int, centers: Ptr, labels: Ptr, found: Ptr
) -> None:
    """`_eight_distances` on stored values of this `size`. Reads up to 7 past each row's end."""
    step = rows.row_stride // size
    for row in range(0, count, 8):
        sums = full(64, 0, np.float64)
        for column in range(0, rows.n_columns, 8):
            for line in range(0, 64, 64 // size):
                prefetch(points, row * step + 8 * column + line + BYTES_AHEAD // size)
            stored = load_runs(at(points, row * step + column), at(FIRST_EIGHT, 0), step, 8)
            differences = convert(stored, np.float64) - load_runs(
                at(centers, column), at(labels, row), rows.pitch, 8
            )
            is_value = lane_numbers(8, np.int64) < rows.n_columns - column
            differences = where(in_every_run(is_value, 8), differences, 0)
            sums = multiply_add(differences, differences, sums)
        store(found, row, run_totals(sums, 8))


@routine
def measure_span(
    rows: Layout, start: int, count: int, centers: Ptr, labels: Ptr, values: Ptr, found: Ptr
) -> None:
    """`measure_rows` for consecutive rows, to the same bits. Short ones are read where they lie."""
    n_done, address = np.int64(0), rows.address + start * rows.row_stride
    if rows.is_plain and rows.n_columns <= MAX_COLUMNS_IN_LANES:
        n_covered = maximum(minimum(rows.n_rows - start - 7, count), 0) & -8
        if rows.kind == FLOAT32 and rows.column_stride == 4:
            n_done = n_covered
            _measure_in_place(
                as_pointer(address, np.float32), 4, rows, n_done, centers, labels, found
            )
        elif rows.kind == FLOAT64 and rows.column_stride == 8:
            n_done = n_covered
            _measure_in_place(
                as_pointer(address, np.float64), 8, rows, n_done, centers, labels, found
            )
    if n_done < count:
        listed, own, rest = at(IN_ORDER, n_done), at(labels, n_done), at(found, n_done)
        measure_rows(rows, start, listed, count - n_done, centers, own, values, rest)


@kernel
def find_errors(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    labels: np.ndarray,
    limit: float,
    errors: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Each row's squared distance to its centre. `centers` are padded float64 rows.

    Empty `labels` stand for zeros, and empty `errors` are not wanted. A block's column of `totals`
    gets the weighted sum and, unless `limit` is negative, the sum and count of the errors within it
    that have any weight.
    """
    values, found = at(buffers, worker * buffers.shape[1]), local(np.float64, MAX_ROWS)
    for block in claimed(queue, worker):
        start, n_rows = block_span(rows, block)
        own = at(labels, start) if labels.shape[0] else at(FIRST_CENTER, 0)
        measure_span(rows, start, n_rows, at(centers, 0), own, values, found)
        for row in range(n_rows if errors.shape[0] else 0):
            at(errors, start)[row] = found[row]
        block_totals, n_blocks = at(totals, block), totals.shape[1]
        block_totals[0] = weighted_total(found, weights, start, n_rows)
        if limit < 0:
            continue
        for row in range(n_rows if weights.shape[0] else 0):
            found[row] = found[row] if at(weights, start)[row] > 0 else np.nan
        inlier_sums, n_inliers = full(DOUBLES, 0, np.float64), 0
        for row in range(0, n_rows, DOUBLES):
            error = load(found, row, DOUBLES)
            is_inlier = (error <= limit) & (lane_numbers(DOUBLES, np.int64) < n_rows - row)
            inlier_sums = inlier_sums + where(is_inlier, error, 0)
            n_inliers += count_bits(bits(is_inlier))
        block_totals[n_blocks], block_totals[2 * n_blocks] = total(inlier_sums), n_inliers


@kernel
def find_distances(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    panels: np.ndarray,
    result: Layout,
) -> None:
    """Distances by direct differences. `panels` is float64, (n_panels, n_features, 16)."""
    roots = local(np.float64, _DIRECT_LANES)
    values = at(buffers, worker * buffers.shape[1])
    for block in claimed(queue, worker):
        block_start, n_rows = block_span(rows, block)
        for first in range(0, n_rows, rows.batch):
            count = read_rows(rows, block_start, at(IN_ORDER, 0), first, n_rows, values)
            start = block_start + first
            for panel in range(panels.shape[0]):
                centers = at(panels, panel * rows.n_columns * PANEL)
                for tile in range(0, count, _DIRECT_ROWS):
                    sums = full(_DIRECT_LANES, 0, np.float64)
                    for column in range(rows.n_columns):
                        points = at(values, tile * rows.pitch + column)
                        difference = per_run(points, rows.pitch, _DIRECT_ROWS) - in_every_run(
                            load(centers, column * PANEL, PANEL), _DIRECT_ROWS
                        )
                        sums = multiply_add(difference, difference, sums)
                    store(roots, 0, sqrt(sums))
                    for index in range(minimum(count - tile, _DIRECT_ROWS)):
                        distances = load(roots, index * PANEL, PANEL)
                        write_values(result, start + tile + index, panel * PANEL, distances)
