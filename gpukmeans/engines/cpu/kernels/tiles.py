"""The register tile: 16-bit dot products of a few listed points with a panel of 16 points.

A *word* is two int16 coordinates of one point. A *panel* holds 16 points word by word, so that a
vector load gives the same word of each. A tile's result is one long vector with a run of 16 lanes
for each listed point. Per word it takes one load for the panel and a broadcast and a
multiply-add for each point: 64 operations for 4 bytes of the point.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

from gpukmeans.engines.jit.compiler import inlined
from gpukmeans.engines.jit.pointers import Ptr, at, load, store
from gpukmeans.engines.jit.simd import (
    I16,
    I32,
    I64,
    IS_ARM,
    Vector,
    broadcast,
    call,
    count_bits,
    emits,
    join,
    minimum,
    primitive,
    shuffle,
)

PANEL = 16
"""Points in a panel."""

_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
WORDS_PER_REGISTER = 16 if "+avx512bw" in _FEATURES else 8 if "+avx2" in _FEATURES else 4

TILE_ROWS = 8 if WORDS_PER_REGISTER == 16 else 4
"""Listed points in a tile: enough accumulators to hide latency, few enough for the registers."""
TILE_LANES = TILE_ROWS * PANEL


def _add_dots(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums` plus each word's two products. LLVM fuses the steps where the host can."""
    if WORDS_PER_REGISTER > 4:
        name = "avx512.pmaddw.d.512" if WORDS_PER_REGISTER == 16 else "avx2.pmadd.wd"
        halves = (builder.bitcast(x, ir.VectorType(I16, 2 * a.type.count)) for x in (a, b))
        return builder.add(sums, call(builder, f"llvm.x86.{name}", a.type, *halves))
    for shift in 0, 16:
        shifted = (builder.lshr(x, ir.Constant(a.type, [shift] * 4)) for x in (a, b))
        halves = (builder.trunc(x, ir.VectorType(I16, 4)) for x in shifted)
        if IS_ARM:  # left to itself, LLVM would multiply in 32 bits
            products = call(builder, "llvm.aarch64.neon.smull", a.type, *halves, over=[a.type])
        else:
            products = builder.mul(*(builder.sext(x, a.type) for x in halves))
        sums = builder.add(sums, products)
    return sums


def _split(builder: Any, vector: Any, lanes: int) -> list[Any]:
    starts = range(0, vector.type.count, lanes)
    return [shuffle(builder, vector, range(start, start + lanes)) for start in starts]


@primitive
def add_products(
    _: Any, initial: Any, words: Any, starts: Any, step: Any, panel: Any, n_words: Any
) -> Any:
    """`initial` plus the tile. Word w of listed point i is `words[starts[i] + w * step]`."""
    assert initial.lanes == PANEL * len(starts)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        first_sums, base, offsets, stride, panel_base, count = values
        points = [builder.gep(base, [offset]) for offset in cgutils.unpack_tuple(builder, offsets)]
        sums = [
            cgutils.alloca_once_value(builder, part)
            for part in _split(builder, first_sums, WORDS_PER_REGISTER)
        ]
        panel_words = builder.bitcast(panel_base, ir.VectorType(I32, PANEL).as_pointer())
        builder.assume(builder.icmp_signed(">", count, I64(0)))
        with cgutils.for_range(builder, count) as loop:
            column = builder.load(builder.gep(panel_words, [loop.index]), align=4)
            parts = _split(builder, column, WORDS_PER_REGISTER)
            offset = builder.mul(loop.index, stride)
            slots = iter(sums)
            for point in points:
                word = builder.load(builder.gep(point, [offset]))
                repeated = broadcast(builder, word, WORDS_PER_REGISTER)
                for part in parts:
                    slot = next(slots)
                    builder.store(_add_dots(builder, builder.load(slot), part, repeated), slot)
        return join(builder, [builder.load(slot) for slot in sums])

    return emits(initial, (initial, words, starts, types.int64, panel, types.int64), emit)


@primitive
def pick(_: Any, table: Any, listed: Any, count: Any) -> Any:
    """The tuple of `table[listed[i]]` for i below `count`, where `listed` holds uint16."""
    result = types.UniTuple(table.dtype, count.literal_value)

    def emit(context: Any, builder: Any, base: Any, indices: Any, _: Any) -> Any:
        values = []
        for index in range(result.count):
            row = builder.zext(builder.load(builder.gep(indices, [I64(index)])), I64)
            values.append(builder.load(builder.gep(base, [row])))
        return context.make_tuple(builder, result, values)

    return emits(result, (table, listed, count), emit)


@primitive
def per_run(_: Any, pointer: Any, step: Any, count: Any) -> Any:
    """A run of 16 copies of each of `count` values that lie `step` apart."""

    def emit(context: Any, builder: Any, base: Any, stride: Any, _: Any) -> Any:
        offsets = (builder.mul(stride, I64(index)) for index in range(count.literal_value))
        values = (builder.load(builder.gep(base, [offset])) for offset in offsets)
        return join(builder, [broadcast(builder, value, PANEL) for value in values])

    result = Vector(pointer.dtype, PANEL * count.literal_value)
    return emits(result, (pointer, types.int64, count), emit)


@primitive
def as_runs(_: Any, values: Any) -> Any:
    """A run of 16 copies of each value in a tuple."""

    def emit(context: Any, builder: Any, packed: Any) -> Any:
        scalars = cgutils.unpack_tuple(builder, packed)
        return join(builder, [broadcast(builder, value, PANEL) for value in scalars])

    return emits(Vector(values.dtype, PANEL * len(values)), (values,), emit)


@primitive
def in_every_run(_: Any, vector: Any, count: Any) -> Any:
    """`count` copies of a vector, end to end."""
    return emits(
        Vector(vector.element, vector.lanes * count.literal_value),
        (vector, count),
        lambda _, builder, run, __: join(builder, [run] * count.literal_value),
    )


@primitive
def store_as_panel(_: Any, panel: Any, points: Any, n_words: Any) -> Any:
    """Store up to `n_words` words of each of 16 points that lie end to end in a vector."""
    length = points.lanes // PANEL

    def emit(context: Any, builder: Any, base: Any, words: Any, count: Any) -> None:
        columns = builder.bitcast(base, ir.VectorType(I32, PANEL).as_pointer())
        for word in range(length):
            with builder.if_then(builder.icmp_signed(">", count, I64(word))):
                column = shuffle(builder, words, range(word, points.lanes, length))
                builder.store(column, builder.gep(columns, [I64(word)]), align=4)

    return emits(types.none, (panel, points, types.int64), emit)


@primitive
def add_word_products(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums` plus, in each lane, the two products of a word of `a` and a word of `b`."""

    def emit(context: Any, builder: Any, *vectors: Any) -> Any:
        parts = zip(*(_split(builder, x, WORDS_PER_REGISTER) for x in vectors), strict=True)
        return join(builder, [_add_dots(builder, *operands) for operands in parts])

    return emits(sums, (sums, a, b), emit)


@primitive
def load_runs(_: Any, pointer: Any, indices: Any, step: Any, lanes: Any) -> Any:
    """Eight runs of `lanes` values, which start at `step` times each of eight int32 `indices`."""

    def emit(context: Any, builder: Any, base: Any, listed: Any, stride: Any, _: Any) -> Any:
        run = context.get_value_type(Vector(pointer.dtype, lanes.literal_value)).as_pointer()
        numbers = (builder.load(builder.gep(listed, [I64(index)])) for index in range(8))
        starts = (builder.gep(base, [builder.mul(stride, builder.sext(x, I64))]) for x in numbers)
        return join(builder, [builder.load(builder.bitcast(x, run), align=1) for x in starts])

    return emits(
        Vector(pointer.dtype, 8 * lanes.literal_value), (pointer, indices, types.int64, lanes), emit
    )


@primitive
def run_totals(_: Any, vector: Any, n_runs: Any) -> Any:
    """The sum of each of `n_runs` equal runs."""
    result = Vector(vector.element, n_runs.literal_value)

    def emit(context: Any, builder: Any, x: Any, _: Any) -> Any:
        add = builder.fadd if isinstance(vector.element, types.Float) else builder.add
        while (count := x.type.count) > result.lanes:
            x = add(*(shuffle(builder, x, range(start, count, 2)) for start in (0, 1)))
        return x

    return emits(result, (vector, n_runs), emit)


def _best_two(is_within_runs: bool, run: int = PANEL) -> Any:
    @primitive
    def best_two(_: Any, firsts: Any, seconds: Any) -> Any:
        lanes = firsts.lanes // run if is_within_runs else run
        result = types.UniTuple(Vector(types.int32, lanes), 2)

        def emit(context: Any, builder: Any, first: Any, second: Any) -> Any:
            def extreme(symbol: str, a: Any, b: Any) -> Any:
                return builder.select(builder.icmp_signed(symbol, a, b), a, b)

            while (count := first.type.count) > lanes:
                sides = (range(0, count, 2), range(1, count, 2))
                if not is_within_runs:
                    sides = (range(count // 2), range(count // 2, count))
                best = [shuffle(builder, first, side) for side in sides]
                next_best = [shuffle(builder, second, side) for side in sides]
                first = extreme("<", *best)
                second = extreme("<", extreme(">", *best), extreme("<", *next_best))
            return context.make_tuple(builder, result, [first, second])

        return emits(result, (firsts, seconds), emit)

    return best_two


best_two_in_each_run, best_two_across_runs = _best_two(True), _best_two(False)
"""Reduce the lanes' lowest and second lowest int32 to those of each run, or of each position."""
best_two_in_each_four = _best_two(True, 4)


_SET_BITS = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint16
)
"""For each byte, the positions of its set bits first."""


@inlined
def first_bits(count: int) -> int:
    """A mask of up to 32 lanes, of which the first `count` are set."""
    return (1 << minimum(count, 32)) - 1


@inlined
def append_rows(listed: Ptr, count: int, mask: int, first_row: int, n_bits: int) -> int:
    """List `first_row + i` for each set bit i, without branching. Writes 8 past the new count."""
    for shift in range(0, n_bits, 8):
        byte = mask >> shift & 255
        store(listed, count, load(at(_SET_BITS, 0), 8 * byte, 8) + (first_row + shift))
        count += count_bits(byte)
    return count
