"""The tile for few centres or few columns: differences to each centre, with a row in each lane.

It needs no codes, and so nothing prepared. It is compiled for float32 and for float64, and takes
the type that holds both the rows and the centres exactly. With unit roundoff u, a distance is then
within (d + 3) u of the true one, relatively, apart from underflow.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.cpu.kernels import layout, measure
from gpukmeans.engines.cpu.kernels.columns import SPAN, read_columns
from gpukmeans.engines.cpu.kernels.layout import MAX_ROWS, Layout
from gpukmeans.engines.cpu.kernels.update import Moves, note_moves
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined, kernel_per_float, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, prefetch, row_at, store
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

MAX_SEEDS = 32
"""That are tried at once."""
_SEED_CELLS = 16 * MAX_SEEDS


class Lanes(NamedTuple):
    """What a kernel needs to read the rows into lanes of one type."""

    columns: Matrix
    """A buffer for each worker."""
    factor: float
    floor: float
    """A distance is surely the shortest if the next is above `factor` times it, plus this."""
    ceiling: float
    """A distance below this didn't overflow, and is from a row that is plainly in range."""
    alarm: Indices
    """One cell, set on meeting a row that is not within `PLAINLY_IN_RANGE` of a centre."""


@cache
def margins(dtype: np.dtype, n_features: int) -> tuple[float, float, float]:
    """For `Lanes`. Both distances may be off, and so may the float64 ones that define a label."""
    limits = np.finfo(dtype)
    floor = 4 * n_features * float(limits.smallest_normal)
    ceiling = min(float(limits.max) / 4, measure.PLAINLY_IN_RANGE**2)
    return 1 + (n_features + 8) * (float(limits.eps) + 2.0**-51), floor, ceiling


@inlined
def _squares_to(centers: Matrix, cluster: int, columns: Ptr, coming: int, step: int) -> simd.Vec:
    """Each column of each centre also fetches an address, `step` bytes on from the last."""
    squares, first = simd.full(SPAN, 0, centers.dtype), cluster * centers.shape[1]
    for column in range(centers.shape[1]):
        prefetch(coming, (first + column) * step)
        differences = load(columns, column * SPAN, SPAN) - at(centers, first)[column]
        squares = simd.multiply_add(differences, differences, squares)
    return squares


@inlined
def _plan_fetching(rows: Layout, row: int, centers: Matrix) -> tuple[int, int]:
    """For `_squares_to`, so that later rows arrive while it works. What it would not reach is
    fetched now."""
    size = SPAN * simd.minimum(rows.row_stride, 8 * rows.n_columns)
    coming = rows.address + row * rows.row_stride + size + layout.BYTES_AHEAD // 2
    for offset in range(64 * centers.size, size, 64):
        prefetch(coming, offset)
    return coming, simd.minimum(size // centers.size, 64)


@routine
def _recheck(rows: Layout, row: int, points: Matrix, values: Ptr, alarm: Ptr) -> int:
    """One row's exact label."""
    layout.read_row(rows, row, values)
    winner, point = 0, at(points, 0)
    shortest = measure.squared_distance(values, point, rows.n_columns)
    for cluster in range(1, points.shape[0]):
        other = row_at(points, cluster)
        square = measure.squared_distance(values, other, rows.n_columns)
        if measure.exact_gap(values, other, square, point, shortest, rows.n_columns) < 0:
            winner, point, shortest = cluster, other, square
    if not shortest < measure.PLAINLY_IN_RANGE**2:
        alarm[0] = 1
    return winner


@kernel_per_float
def label_directly(
    queue: Queue,
    rows: Layout,
    lanes: Lanes,
    centers: Matrix,
    points: Matrix,
    labels: Labels,
    moves: Moves,
    weights: Floats,
    potentials: Floats,
) -> None:
    """Label every row. `points` are the centres as padded float64 rows, and `labels` has room for
    whole spans. `moves` and the blocks' `potentials` are filled in, unless they are empty."""
    values, columns = own_buffer(queue), row_at(lanes.columns, queue.worker)
    found, own_squares = local(np.int32, MAX_ROWS), local(np.float64, MAX_ROWS)
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        held = at(labels, start)
        winners = found if moves.counts.shape[0] else held
        for row in range(0, n_rows, SPAN):
            read_columns(rows, start + row, values, columns)
            coming, step = _plan_fetching(rows, start + row, centers)
            best = second = simd.full(SPAN, np.inf, centers.dtype)
            nearest = simd.full(SPAN, 0, np.int32)
            for cluster in range(centers.shape[0]):
                squares = _squares_to(centers, cluster, columns, coming, step)
                nearest = simd.where(squares < best, simd.full(SPAN, cluster, np.int32), nearest)
                second = simd.minimum(simd.maximum(best, squares), second)
                best = simd.minimum(squares, best)
            store(winners, row, nearest)
            for index in range(0, SPAN, 16):
                prefetch(held, row + 4 * SPAN + index)
            is_decided = (best * lanes.factor + lanes.floor < second) & (best < lanes.ceiling)
            undecided = ~simd.bits(is_decided) & ((2 << simd.minimum(n_rows - row, SPAN) - 1) - 1)
            while undecided:
                index = row + simd.lowest_bit(undecided)
                undecided &= undecided - 1
                winners[index] = _recheck(rows, start + index, points, values, at(lanes.alarm, 0))
        if moves.counts.shape[0]:
            note_moves(queue, rows, block, winners, held, held, moves)
        if potentials.shape[0]:  # while the block is in the cache
            at(potentials, 0)[block] = measure.measure_block(
                rows, block, weights, at(points, 0), held, values, own_squares
            )


@kernel_per_float
def try_seeds(
    queue: Queue,
    rows: Layout,
    lanes: Lanes,
    seeds: Matrix,
    weights: Floats,
    squares: Floats,
    gains: Array,
    trials: Floats,
    potentials: Floats,
) -> None:
    """What each seed would gain in each block, given the `squares` to the nearest seed so far.

    Unless they are empty, `trials` and `potentials` get the squares and the blocks' totals that the
    last seed would leave. Squares are padded with zeros to whole spans.
    """
    values, columns = own_buffer(queue), row_at(lanes.columns, queue.worker)
    factors, sums = local(np.float64, SPAN), local(np.float64, _SEED_CELLS)
    store(factors, 0, simd.full(SPAN, 1, np.float64))
    for block in claimed(queue):
        start, n_rows = layout.block_span(rows, block)
        for seed in range(seeds.shape[0]):
            store(sums, 16 * seed, simd.full(16, 0, np.float64))
        for row in range(start, start + n_rows, SPAN):
            read_columns(rows, row, values, columns)
            count = simd.minimum(start + n_rows - row, SPAN)
            for index in range(count if weights.shape[0] else 0):
                factors[index] = at(weights, row)[index]
            for index in range(0, SPAN, 8):
                prefetch(at(squares, row), 4 * SPAN + index)
            coming, step = _plan_fetching(rows, row, seeds)
            before = simd.convert(load(squares, row, SPAN), seeds.dtype)
            for seed in range(seeds.shape[0]):
                found = _squares_to(seeds, seed, columns, coming, step)
                after = simd.where(found < before, found, before)  # lanes past the end may be NaN
                if trials.shape[0]:
                    store(trials, row, simd.convert(after, np.float64))
                saved = simd.convert(before - after, np.float64) * load(factors, 0, SPAN)
                store(sums, 16 * seed, load(sums, 16 * seed, 16) + simd.folded(saved, 16))
        for seed in range(seeds.shape[0]):
            row_at(gains, seed)[block] = simd.total(load(sums, 16 * seed, 16))
        if trials.shape[0]:
            total = measure.weighted_total(at(trials, start), weights, start, n_rows)
            at(potentials, 0)[block] = total
