"""`core.segments`, a problem at a time, with the same roundings and the same order of search."""

from gpukmeans.core.types import Array, Indices, Matrix
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined, kernel
from gpukmeans.engines.jit.pointers import Ptr, at, row_at
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

HAS_SCALAR_LOOPS = True


@inlined
def _sum_outwards(values: Ptr, weights: Ptr, middle: int, places: range, out: Ptr) -> None:
    weight = moment = squares = 0.0
    for place in places:
        offset = values[place] - values[middle]
        weight += weights[place]
        moment += weights[place] * offset
        squares += weights[place] * offset * offset
        out[3 * place], out[3 * place + 1], out[3 * place + 2] = weight, moment, squares


@inlined
def _inertia(table: Ptr, levels: Ptr, n_values: int, first: int, last: int, tiny: float) -> float:
    level = levels[first ^ last] * n_values
    left, right = at(table, 3 * (level + first)), at(table, 3 * (level + last))
    moment = left[1] + right[1]
    return (left[2] + right[2]) - moment * (moment / (left[0] + right[0] + tiny))


@kernel
def fill_starts(
    queue: Queue, values: Matrix, weights: Matrix, lengths: Indices, tiny: float, starts: Array
) -> None:
    """A worker's buffer holds two layers' inertias, and then the table."""
    n_values, levels = values.shape[1], at(lengths, 0)
    before = own_buffer(queue)
    after, table = at(before, n_values + 1), at(before, 2 * n_values + 2)
    for problem in claimed(queue):
        own_values, own_weights = row_at(values, problem), row_at(weights, problem)
        for level in range(1, levels[n_values - 1] + 1):
            half, out = 1 << (level - 1), at(table, 3 * level * n_values)
            for middle in range(half, n_values, 2 * half):
                left = range(middle - 1, middle - half - 1, -1)
                right = range(middle, simd.minimum(middle + half, n_values))
                _sum_outwards(own_values, own_weights, middle, left, out)
                _sum_outwards(own_values, own_weights, middle, right, out)
        for last in range(n_values):
            before[last + 1] = _inertia(table, levels, n_values, 0, last, tiny)
        for layer in range(1, starts.shape[1]):
            fewer = at(row_at(starts, problem), (layer - 1) * (n_values + 1))
            own = at(fewer, n_values + 1)
            own[n_values], stride = n_values - 1, lengths.shape[0]
            while stride:
                for end in range(stride, n_values + 1, 2 * stride):
                    high = simd.minimum(end - 1, own[simd.minimum(end + stride, n_values)])
                    low = simd.minimum(high, simd.maximum(own[end - stride], fewer[end]))
                    least = before[low] + _inertia(table, levels, n_values, low, end - 1, tiny)
                    for first in range(low + 1, high + 1):
                        last_inertia = _inertia(table, levels, n_values, first, end - 1, tiny)
                        if before[first] + last_inertia < least:
                            low, least = first, before[first] + last_inertia
                    own[end], after[end] = low, least
                stride >>= 1
            before, after = after, before
