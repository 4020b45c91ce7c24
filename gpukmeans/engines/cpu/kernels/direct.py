"""The tile for few centres or few columns: differences to each centre, with a row in each lane.

It needs no codes, and so nothing prepared. It is compiled for float32 and for float64, and takes
the type that holds both the rows and the centres exactly. With unit roundoff u, a distance is then
within (d + 3) u of the true one, relatively, apart from underflow.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from gpukmeans.engines.cpu.kernels.columns import SPAN, read_columns
from gpukmeans.engines.cpu.kernels.measure import (
    PLAINLY_IN_RANGE,
    exact_distance,
    measure_span,
    squared_distance,
    tie_margin,
    weighted_total,
)
from gpukmeans.engines.cpu.kernels.memory import BYTES_AHEAD, MAX_ROWS, Layout, block_span, read_row
from gpukmeans.engines.cpu.kernels.update import Moves, Sums, note_moves
from gpukmeans.engines.jit.board import Queue, claimed
from gpukmeans.engines.jit.compiler import inlined, kernel_per_float, routine
from gpukmeans.engines.jit.pointers import Ptr, at, load, local, prefetch, prefetch_address, store
from gpukmeans.engines.jit.simd import (
    Vec,
    bits,
    convert,
    folded,
    full,
    lane_numbers,
    lowest_bit,
    maximum,
    minimum,
    multiply_add,
    total,
    where,
)

START, TRY, ADD = range(3)
"""The stages of seeding: take the first seed, try candidates, and add one."""
MAX_SEEDS = 32
"""That are tried at once."""
_SEED_CELLS = 16 * MAX_SEEDS


class Lanes(NamedTuple):
    """What a kernel needs to read the rows into lanes of one type."""

    columns: np.ndarray
    """A buffer for each worker."""
    factor: float
    floor: float
    """A distance is surely the shortest if the next is above `factor` times it, plus this."""
    ceiling: float
    """A distance below this didn't overflow, and is from a row that is plainly in range."""
    alarm: np.ndarray
    """One int64, set on meeting a row that is not within `PLAINLY_IN_RANGE` of a centre."""


@cache
def margins(dtype: np.dtype, n_features: int) -> tuple[float, float, float]:
    """For `Lanes`. Both distances may be off, and so may the float64 ones that define a label."""
    limits = np.finfo(dtype)
    floor = 4 * n_features * float(limits.smallest_normal)
    ceiling = min(float(limits.max) / 4, PLAINLY_IN_RANGE**2)
    return 1 + (n_features + 8) * (float(limits.eps) + 2.0**-51), floor, ceiling


@inlined
def _distances_to(centers: np.ndarray, cluster: int, columns: Ptr, coming: int, step: int) -> Vec:
    """Each column of each centre also fetches an address, `step` bytes on from the last."""
    distances, first = full(SPAN, 0, centers.dtype), cluster * centers.shape[1]
    for column in range(centers.shape[1]):
        prefetch_address(coming + (first + column) * step)
        differences = load(columns, column * SPAN, SPAN) - at(centers, first)[column]
        distances = multiply_add(differences, differences, distances)
    return distances


@inlined
def _plan_fetching(rows: Layout, row: int, centers: np.ndarray) -> tuple[int, int]:
    """For `_distances_to`, so that later rows arrive while it works. What it would not reach is
    fetched now."""
    size = SPAN * minimum(rows.row_stride, 8 * rows.n_columns)
    coming = rows.address + row * rows.row_stride + size + BYTES_AHEAD // 2
    step = minimum(size // centers.size, 64)
    for offset in range(64 * centers.size, size, 64):
        prefetch_address(coming + offset)
    return coming, step


@routine
def _settle(rows: Layout, row: int, points: np.ndarray, values: Ptr, alarm: Ptr) -> int:
    """One row's exact label."""
    read_row(rows, row, values)
    shortest = np.inf
    for cluster in range(points.shape[0]):
        distance = squared_distance(values, at(points, cluster * rows.pitch), rows.n_columns)
        shortest = minimum(distance, shortest)
    if not shortest < PLAINLY_IN_RANGE**2:
        alarm[0] = 1
    limit, winner, shortest = shortest + tie_margin(shortest, rows.n_columns), 0, np.inf
    for cluster in range(points.shape[0]):
        point = at(points, cluster * rows.pitch)
        if squared_distance(values, point, rows.n_columns) <= limit:
            exact = exact_distance(values, point, rows.n_columns)
            if exact < shortest:
                winner, shortest = cluster, exact
    return winner


@kernel_per_float
def label_directly(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    lanes: Lanes,
    centers: np.ndarray,
    points: np.ndarray,
    labels: np.ndarray,
    is_fresh: bool,
    moves: Moves,
    sums: Sums,
    totals: np.ndarray,
) -> None:
    """Label every row. `points` are the centres as padded float64 rows, and `labels` has room for
    whole spans.

    Unless `moves` is empty, they are recorded as by `assign.assign_rows`. Unless `totals` is
    empty, it gets each block's weighted error, to the same bits as by `measure.find_errors`.
    """
    values = at(buffers, worker * buffers.shape[1])
    columns = at(lanes.columns, worker * lanes.columns.shape[1])
    found, errors = local(np.int32, MAX_ROWS), local(np.float64, MAX_ROWS)
    for block in claimed(queue, worker):
        start, n_rows = block_span(rows, block)
        winners = found if moves.counts.shape[0] else at(labels, start)
        for row in range(0, n_rows, SPAN):
            read_columns(rows, start + row, values, columns)
            coming, step = _plan_fetching(rows, start + row, centers)
            best = second = full(SPAN, np.inf, centers.dtype)
            nearest = full(SPAN, 0, np.int32)
            for cluster in range(centers.shape[0]):
                distances = _distances_to(centers, cluster, columns, coming, step)
                nearest = where(distances < best, full(SPAN, cluster, np.int32), nearest)
                second = minimum(maximum(best, distances), second)
                best = minimum(distances, best)
            store(winners, row, nearest)
            for index in range(0, SPAN, 16):
                prefetch(at(labels, start), row + 4 * SPAN + index)
            count = minimum(n_rows - row, SPAN)
            is_decided = (best * lanes.factor + lanes.floor < second) & (best < lanes.ceiling)
            undecided = ~bits(is_decided) & ((2 << count - 1) - 1)
            while undecided:
                index = row + lowest_bit(undecided)
                undecided &= undecided - 1
                winners[index] = _settle(rows, start + index, points, values, at(lanes.alarm, 0))
            if totals.shape[0]:
                own = at(winners, row)
                measure_span(rows, start + row, count, at(points, 0), own, values, at(errors, row))
        if totals.shape[0]:
            at(totals, 0)[block] = weighted_total(errors, sums.weights, start, n_rows)
        if moves.counts.shape[0]:
            held = at(labels, start)
            note_moves(rows, block, worker, winners, held, held, is_fresh, moves, sums, values)


@kernel_per_float
def try_seeds(
    queue: Queue,
    worker: int,
    rows: Layout,
    buffers: np.ndarray,
    lanes: Lanes,
    seeds: np.ndarray,
    weights: np.ndarray,
    errors: np.ndarray,
    stage: int,
    totals: np.ndarray,
) -> None:
    """One `stage` of k-means++. `errors`, the distances to the nearest seed, has room for whole
    spans. For each seed and block, `totals` gets the gain if it is only tried, or else the
    potential that is left."""
    values = at(buffers, worker * buffers.shape[1])
    columns = at(lanes.columns, worker * lanes.columns.shape[1])
    factors, sums = local(np.float64, SPAN), local(np.float64, _SEED_CELLS)
    for block in claimed(queue, worker):
        start, n_rows = block_span(rows, block)
        for seed in range(seeds.shape[0]):
            store(sums, 16 * seed, full(16, 0, np.float64))
        store(factors, 0, full(SPAN, 1, np.float64))
        for row in range(start, start + n_rows, SPAN):
            read_columns(rows, row, values, columns)
            count = minimum(start + n_rows - row, SPAN)
            for index in range(count if weights.shape[0] else 0):
                factors[index] = at(weights, row)[index]
            for index in range(0, SPAN, 8):
                prefetch(at(errors, row), 4 * SPAN + index)
            coming, step = _plan_fetching(rows, row, seeds)
            is_row = lane_numbers(SPAN, np.int32) < count
            before = full(SPAN, np.inf, seeds.dtype)
            if stage != START:
                before = convert(load(at(errors, row), 0, SPAN), seeds.dtype)
            for seed in range(seeds.shape[0]):
                after = minimum(_distances_to(seeds, seed, columns, coming, step), before)
                found = where(is_row, before - after if stage == TRY else after, 0)
                terms = convert(found, np.float64)
                if stage != TRY:
                    store(at(errors, row), 0, terms)
                terms = folded(terms * load(factors, 0, SPAN), 16)
                store(sums, 16 * seed, load(sums, 16 * seed, 16) + terms)
        for seed in range(seeds.shape[0]):
            at(totals, seed * totals.shape[1])[block] = total(load(sums, 16 * seed, 16))
