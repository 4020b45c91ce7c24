"""The register tile: 16-bit dot products of a few listed points with a panel of 16 points.

A *word* is two int16 coordinates of one point. A *panel* holds 16 points word by word, so that a
vector load gives the same word of each. A tile's result is one long vector with a *run* of 16 lanes
for each listed point. Per word it takes one load for the panel and a broadcast and a
multiply-add for each point: 64 operations for 4 bytes of the point.
"""

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from gpukmeans.engines.jit import codegen, simd
from gpukmeans.engines.jit.codegen import I16, I32, I64, Builder, Int64, Value, Vector, primitive
from gpukmeans.engines.jit.compiler import inlined
from gpukmeans.engines.jit.pointers import Ptr, load, store

PANEL = 16
"""Points in a panel."""

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_HAS_AVX512, _HAS_AVX2 = (name in _FEATURES.split(",") for name in ("+avx512bw", "+avx2"))
WORDS_PER_REGISTER = 16 if _HAS_AVX512 else 8 if _HAS_AVX2 else 4

TILE_ROWS = 8 if _HAS_AVX512 else 4
"""Listed points in a tile: enough accumulators to hide latency, few enough for the registers."""
TILE_LANES = TILE_ROWS * PANEL
LONGEST_RUN = 2 * PANEL if _HAS_AVX512 else PANEL
"""For which the registers suffice."""


def _add_dots(builder: Builder, sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus each word's two products. LLVM fuses the steps where the host can."""
    if WORDS_PER_REGISTER > 4:
        name = "avx512.pmaddw.d.512" if _HAS_AVX512 else "avx2.pmadd.wd"
        halves = (builder.bitcast(x, ir.VectorType(I16, 2 * a.type.count)) for x in (a, b))
        return builder.add(sums, builder.call_named(f"llvm.x86.{name}", a.type, *halves))
    for shift in 0, 16:
        shifted = (builder.lshr(x, ir.Constant(a.type, [shift] * 4)) for x in (a, b))
        halves = (builder.trunc(x, ir.VectorType(I16, 4)) for x in shifted)
        if codegen.IS_ARM:  # left to itself, LLVM would multiply in 32 bits
            products = builder.call_named("llvm.aarch64.neon.smull", a.type, *halves, over=[a.type])
        else:
            products = builder.mul(*(builder.sext(x, a.type) for x in halves))
        sums = builder.add(sums, products)
    return sums


@primitive(codegen.first_type)
def add_products(
    builder: Builder, sums: Value, words: Value, starts: Value, step: Int64, panel: Value, n: Int64
) -> Value:
    """`sums` plus the tile of `n` words. Word w of point i is `words[starts[i] + w * step]`.

    Runs that are longer than a panel go on into the next, which lies `n` words on.
    """
    points = [builder.gep(words, [start]) for start in cgutils.unpack_tuple(builder, starts)]
    n_panels = sums.type.count // (PANEL * len(points))
    cells = [cgutils.alloca_once_value(builder, x) for x in builder.split(sums, WORDS_PER_REGISTER)]
    columns = builder.pointer_to(ir.VectorType(I32, PANEL), panel)
    builder.assume(builder.icmp_signed(">", n, I64(0)))
    with cgutils.for_range(builder, n) as loop:
        places = (builder.add(loop.index, builder.mul(n, I64(i))) for i in range(n_panels))
        column = builder.join([builder.load(builder.gep(columns, [x]), align=4) for x in places])
        parts, remaining = builder.split(column, WORDS_PER_REGISTER), iter(cells)
        for point in points:
            word = builder.load(builder.gep(point, [builder.mul(loop.index, step)]))
            repeated = builder.broadcast(word, WORDS_PER_REGISTER)
            for part, cell in zip(parts, remaining, strict=False):
                builder.store(_add_dots(builder, builder.load(cell), part, repeated), cell)
    return builder.join([builder.load(cell) for cell in cells])


@primitive(codegen.first_type)
def add_word_products(builder: Builder, sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus, in each lane, the two products of a word of `a` and a word of `b`."""
    parts = zip(*(builder.split(x, WORDS_PER_REGISTER) for x in (sums, a, b)), strict=True)
    return builder.join([_add_dots(builder, *operands) for operands in parts])


@primitive(lambda table, _: types.UniTuple(table.dtype, TILE_ROWS))
def pick(builder: Builder, table: Value, listed: Value) -> Value:
    """The tuple of `table[row]` for the first `TILE_ROWS` rows of a list."""
    rows = (builder.load(builder.gep(listed, [I64(index)])) for index in range(TILE_ROWS))
    values = [builder.load(builder.gep(table, [builder.zext(row, I64)])) for row in rows]
    return cgutils.pack_array(builder, values)


@primitive(lambda values: Vector(values.dtype, PANEL * len(values)))
def as_runs(builder: Builder, values: Value) -> Value:
    """A run of 16 copies of each value in a tuple."""
    scalars = cgutils.unpack_tuple(builder, values)
    return builder.join([builder.broadcast(value, PANEL) for value in scalars])


@primitive(lambda pointer, _, count: Vector(pointer.dtype, PANEL * count))
def per_run(builder: Builder, pointer: Value, step: Int64, count: int) -> Value:
    """A run of 16 copies of each of `count` values that lie `step` apart."""
    places = (builder.gep(pointer, [builder.mul(step, I64(index))]) for index in range(count))
    return builder.join([builder.broadcast(builder.load(place), PANEL) for place in places])


@primitive(types.none)
def store_as_panel(builder: Builder, panel: Value, points: Value, n_words: Int64) -> None:
    """Store up to `n_words` words of each of 16 points that lie end to end in a vector."""
    length = points.type.count // PANEL
    for word in range(length):
        with builder.if_then(builder.icmp_signed(">", n_words, I64(word))):
            column = builder.shuffle(points, range(word, points.type.count, length))
            builder.store_at(builder.gep(panel, [I64(word * PANEL)]), column)


@primitive(types.none)
def store_runs(builder: Builder, pointer: Value, step: Int64, tile: Value) -> None:
    """Store a tile's runs `step` apart."""
    for index, run in enumerate(builder.split(tile, tile.type.count // TILE_ROWS)):
        builder.store_at(builder.gep(pointer, [builder.mul(step, I64(index))]), run)


def _best_two(builder: Builder, first: Value, second: Value, lanes: int, is_across: bool) -> Value:
    def extreme(symbol: str, a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed(symbol, a, b), a, b)

    while (half := first.type.count // 2) >= lanes:
        best, next_best = (
            builder.split(x, half) if is_across else builder.deal(x, 2) for x in (first, second)
        )
        first = extreme("<", *best)
        second = extreme("<", extreme(">", *best), extreme("<", *next_best))
    return cgutils.pack_array(builder, [first, second])


@primitive(lambda _, __, n_runs: types.UniTuple(Vector(types.int32, n_runs), 2))
def best_two_of_each_run(builder: Builder, firsts: Value, seconds: Value, n_runs: int) -> Value:
    """Reduce the lanes' lowest and second lowest scores to those of each of `n_runs` equal runs."""
    return _best_two(builder, firsts, seconds, n_runs, is_across=False)


@primitive(types.UniTuple(Vector(types.int32, PANEL), 2))
def best_two_across_runs(builder: Builder, firsts: Value, seconds: Value) -> Value:
    """Or to those of each of the 16 places in a run."""
    return _best_two(builder, firsts, seconds, PANEL, is_across=True)


_SET_BITS = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint16
)
"""For each byte, the positions of its set bits first."""


@inlined
def first_bits(count: int) -> int:
    """A mask of up to 32 lanes, of which the first `count` are set."""
    return (1 << simd.minimum(count, 32)) - 1


@inlined
def append_rows(listed: Ptr, count: int, mask: int, first_row: int, n_bits: int) -> int:
    """List `first_row + i` for each set bit i, without branching. Writes 8 past the new count."""
    for shift in range(0, n_bits, 8):
        byte = mask >> shift & 255
        store(listed, count, load(_SET_BITS, 8 * byte, 8) + (first_row + shift))
        count += simd.count_bits(byte)
    return count
