"""Kernels that measure rows directly, in float64."""

import numpy as np
from llvmlite import ir

from gpukmeans.core.types import Array, Floats
from gpukmeans.engines.cpu.kernels import layout, tiles
from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, MAX_ROWS, Layout, read_rows
from gpukmeans.engines.cpu.kernels.row_loader import FLOAT32, FLOAT64, transposed
from gpukmeans.engines.cpu.kernels.tiles import PANEL
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.codegen import (
    I32,
    I64,
    Builder,
    Int64,
    Value,
    Vector,
    first_type,
    primitive,
)
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at, load, local, prefetch, row_at, store
from gpukmeans.engines.jit.simd import DOUBLES
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

PLAINLY_IN_RANGE = 1e100
"""A point this near to another this small has no value beyond `interfaces.LARGEST_VALUE`."""

_FIRST_EIGHT = np.arange(8, dtype=np.int32)
_TILE_ROWS = tiles.TILE_ROWS // 2
_TILE_LANES = _TILE_ROWS * PANEL


@inlined
def squared_distance(a: Ptr, b: Ptr, n_features: int) -> float:
    """Between two padded float64 rows, added in lanes."""
    sums = simd.full(16, 0, np.float64)
    for column in range(0, n_features, 16):
        difference = load(a, column, 16) - load(b, column, 16)
        sums = simd.multiply_add(difference, difference, sums)
    return simd.total(sums)


@inlined
def exact_gap(row: Ptr, a: Ptr, to_a: float, b: Ptr, to_b: float, n_features: int) -> float:
    """Negative if the centre `a` is nearer than `b`, and zero if they tie. `to_a` and `to_b` are
    their `squared_distance`, which decides unless rounding could have changed their order."""
    if not abs(to_a - to_b) <= (n_features + 2) * 2.0**-51 * to_b + 2.0**-1000:
        return to_a - to_b  # beyond `distances.summation_slack`, and underflow
    to_a = to_b = 0.0
    for column in range(n_features):  # the distances that define a label: in order, and unfused
        from_a, from_b = row[column] - a[column], row[column] - b[column]
        to_a, to_b = to_a + from_a * from_a, to_b + from_b * from_b
    return to_a - to_b


@inlined
def weight_of(weights: Floats, row: int) -> float:
    """Empty weights stand for ones."""
    return at(weights, 0)[row] if weights.shape[0] else 1.0


@inlined
def weighted_total(terms: Ptr, weights: Floats, start: int, count: int) -> float:
    """Of `count` terms, whose weights begin at `start`."""
    sums, whole = simd.full(16, 0, np.float64), count & -16
    for row in range(0, whole, 16):
        factors = simd.full(16, 1, np.float64)
        if weights.shape[0]:
            factors = load(weights, start + row, 16)
        sums = simd.multiply_add(load(terms, row, 16), factors, sums)
    result = simd.total(sums)
    for row in range(whole, count):
        result += terms[row] * weight_of(weights, start + row)
    return result


@primitive(lambda pointer, *_: Vector(pointer.dtype, 64))
def _load_eight(builder: Builder, pointer: Value, rows: Value, step: Int64) -> Value:
    """Eight values from each of eight int32 `rows`, which are `step` long."""
    run = ir.VectorType(builder.result.element, 8)
    numbers = (builder.load_as(I32, builder.gep(rows, [I64(index)])) for index in range(8))
    starts = (builder.gep(pointer, [builder.mul(step, builder.sext(x, I64))]) for x in numbers)
    return builder.join([builder.load_as(run, start) for start in starts])


@primitive(first_type)
def _add_in_order(builder: Builder, sums: Value, runs: Value) -> Value:
    """To each of eight sums, its run of eight terms, one after another."""
    for terms in transposed(builder, builder.split(runs, 8)):
        sums = builder.fadd(sums, terms)
    return sums


@inlined
def exact_squares(row: Ptr, centers: Ptr, listed: Ptr, pitch: int, n_features: int) -> simd.Vec:
    """From a padded row to eight listed centres, the distances that define a label."""
    sums = simd.full(8, 0, np.float64)
    for column in range(0, n_features, 8):
        own = simd.tile(load(row, column, 8), 8)
        differences = own - _load_eight(at(centers, column), listed, pitch)
        sums = _add_in_order(sums, differences * differences)
    return sums


@inlined
def _measure_by_eights(
    points: Ptr, size: int, step: int, rows: Layout, count: int, centers: Ptr, labels: Ptr, out: Ptr
) -> None:
    """Short rows of values of this `size`, `step` apart. Reads up to 7 past each row's end."""
    for row in range(0, count, 8):
        sums = simd.full(64, 0, np.float64)
        for column in range(0, rows.n_columns, 8):
            for line in range(0, 64, 64 // size):
                prefetch(points, row * step + 8 * column + line + layout.BYTES_AHEAD // size)
            stored = _load_eight(at(points, row * step + column), at(_FIRST_EIGHT, 0), step)
            own = _load_eight(at(centers, column), at(labels, row), rows.pitch)
            is_value = simd.tile(simd.lane_numbers(8, np.int64) < rows.n_columns - column, 8)
            differences = simd.where(is_value, simd.convert(stored, np.float64) - own, 0)
            sums = simd.multiply_add(differences, differences, sums)
        store(out, row, simd.run_totals(sums, 8))


@routine
def measure_rows(
    rows: Layout, start: int, listed: Ptr, n: int, centers: Ptr, labels: Ptr, values: Ptr, out: Ptr
) -> None:
    """From each of `n` rows `start + listed[i]` to the padded centre `labels[i]`, the squared
    distance. The order of addition depends on the width alone.

    `labels` and `out` must go on to a multiple of 8.
    """
    for first in range(0, n, rows.batch):
        count, own = read_rows(rows, start, listed, first, n, values), at(labels, first)
        if rows.n_columns <= layout.MAX_COLUMNS_IN_LANES:
            _measure_by_eights(values, 8, rows.pitch, rows, count, centers, own, at(out, first))
            continue
        for index in range(count):
            point, center = at(values, index * rows.pitch), at(centers, own[index] * rows.pitch)
            out[first + index] = squared_distance(point, center, rows.n_columns)


@routine
def measure_block(
    rows: Layout, block: int, weights: Floats, centers: Ptr, labels: Ptr, values: Ptr, out: Ptr
) -> float:
    """`measure_rows` for a whole block, to the same bits, and the block's potential.

    Short rows are read where they lie, as far as later rows cover what is read past their ends.
    """
    start, n_rows = layout.block_span(rows, block)
    address, n_done = rows.address + start * rows.row_stride, np.int64(0)
    if rows.is_plain and rows.n_columns <= layout.MAX_COLUMNS_IN_LANES:
        n_covered = simd.maximum(simd.minimum(rows.n_rows - start - 7, n_rows), 0) & -8
        if rows.kind == FLOAT32 and rows.column_stride == 4:
            n_done, singles = n_covered, as_pointer(address, np.float32)
            _measure_by_eights(singles, 4, rows.row_stride // 4, rows, n_done, centers, labels, out)
        elif rows.kind == FLOAT64 and rows.column_stride == 8:
            n_done, doubles = n_covered, as_pointer(address, np.float64)
            _measure_by_eights(doubles, 8, rows.row_stride // 8, rows, n_done, centers, labels, out)
    padded, n_left = local(np.int32, MAX_ROWS), n_rows - n_done
    for index in range((n_left + 7) & -8):
        padded[index] = labels[simd.minimum(n_done + index, n_rows - 1)]
    measure_rows(
        rows, start, at(IN_ORDER, n_done), n_left, centers, padded, values, at(out, n_done)
    )
    return weighted_total(out, weights, start, n_rows)


@kernel
def find_squares(
    queue: Queue,
    rows: Layout,
    weights: Floats,
    centers: Array,
    labels: Array,
    squares: Floats,
    potentials: Floats,
) -> None:
    """Each row's squared distance to its padded centre, unless `squares` is empty, and each block's
    potential."""
    values, found = own_buffer(queue), local(np.float64, MAX_ROWS)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        at(potentials, 0)[block] = measure_block(
            rows, block, weights, at(centers, 0), at(labels, start), values, found
        )
        for row in range(n_rows if squares.shape[0] else 0):
            at(squares, start)[row] = found[row]


@kernel
def find_distances(queue: Queue, rows: Layout, panels: Array, result: Layout) -> None:
    """To all centres, by direct differences. `panels` is float64, (n_panels, n_features, 16)."""
    values, roots = own_buffer(queue), local(np.float64, _TILE_LANES)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        for first in range(0, n_rows, rows.batch):
            count = read_rows(rows, start, at(IN_ORDER, 0), first, n_rows, values)
            for panel in range(panels.shape[0]):
                for tile in range(0, count, _TILE_ROWS):
                    points, centers = at(values, tile * rows.pitch), row_at(panels, panel)
                    sums = simd.full(_TILE_LANES, 0, np.float64)
                    for column in range(rows.n_columns):
                        own = tiles.per_run(at(points, column), rows.pitch, _TILE_ROWS)
                        gaps = own - simd.tile(load(centers, column * PANEL, PANEL), _TILE_ROWS)
                        sums = simd.multiply_add(gaps, gaps, sums)
                    store(roots, 0, simd.sqrt(sums))
                    for index in range(simd.minimum(count - tile, _TILE_ROWS)):
                        row, found = start + first + tile + index, load(roots, index * PANEL, PANEL)
                        layout.write_values(result, row, panel * PANEL, found)


@kernel
def find_value_range(queue: Queue, rows: Layout, extremes: Array) -> None:
    """Update the worker's lanes of the smallest magnitude's bits less one, and the largest's.

    As unsigned integers, a zero less one is above all else, and so is NaN above infinity.
    """
    values, found = own_buffer(queue), row_at(extremes, queue.worker)
    smallest, largest = load(found, 0, DOUBLES), load(found, DOUBLES, DOUBLES)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        for first in range(0, n_rows, rows.batch):
            count = read_rows(rows, start, at(IN_ORDER, 0), first, n_rows, values)
            for index in range(0, count * rows.pitch, DOUBLES):
                sizes = simd.reinterpret(load(values, index, DOUBLES), np.uint64) & (2**63 - 1)
                smallest, largest = simd.minimum(smallest, sizes - 1), simd.maximum(largest, sizes)
    store(found, 0, smallest)
    store(found, DOUBLES, largest)
