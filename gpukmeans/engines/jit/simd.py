"""Fixed-width vectors for Numba.

Operators work lane by lane, with a scalar on either side repeated, and never fuse or reorder.
The functions marked "also on scalars" let one formula serve both.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from gpukmeans.engines.jit import codegen
from gpukmeans.engines.jit.codegen import Builder, Int64, Value, Vector, first_type, primitive

Vec: TypeAlias = Any
"""A vector in a kernel."""

DOUBLES = 8
"""The lanes of a float64 vector that fills a cache line."""


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    is_comparison = not instruction[0].isalpha()

    def result(a: types.Type, b: types.Type) -> types.Type:
        vector = a if isinstance(a, Vector) else b
        if isinstance(vector, Vector):
            return codegen.like(vector, types.boolean) if is_comparison else vector
        return None

    def generate(context: Any, plain: ir.IRBuilder, signature: Any, values: Any) -> Value:
        builder, kinds = Builder(context, plain), signature.args
        vector = next(kind for kind in kinds if isinstance(kind, Vector))
        a, b = map(builder.coerce, values, kinds, (vector, vector))
        if is_comparison:
            return builder.compare(instruction, vector.element, a, b)
        return getattr(builder, "f" * isinstance(vector.element, types.Float) + instruction)(a, b)

    type_callable(function)(lambda _: result)
    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(generate)


for _function, _instruction in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.rshift: "ashr",
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
}.items():
    _define_operator(_function, _instruction)


# Making and converting vectors


@primitive(lambda lanes, _, dtype: Vector(dtype, lanes))
def full(builder: Builder, lanes: int, value: Value, dtype: types.Number) -> Value:
    return builder.coerce(value, builder.kinds[1], Vector(dtype, lanes))


@primitive(lambda lanes, dtype: Vector(dtype, lanes))
def lane_numbers(builder: Builder, lanes: int, dtype: types.Number) -> Value:
    return ir.Constant(builder.result, list(range(lanes)))


@primitive(lambda vector, count: Vector(vector.element, vector.lanes * count))
def tile(builder: Builder, vector: Value, count: int) -> Value:
    """`count` copies, end to end."""
    return builder.join([vector] * count)


@primitive(codegen.like)
def convert(builder: Builder, value: Value, dtype: types.Number) -> Value:
    """Like `astype`, for values in the range of a signed `dtype`. Also on scalars."""
    return builder.convert(value, codegen.element_of(builder.kinds[0]), dtype)


@primitive(lambda x, dtype: Vector(dtype, x.lanes * x.element.bitwidth // dtype.bitwidth))
def reinterpret(builder: Builder, vector: Value, dtype: types.Number) -> Value:
    """The same bits as a vector of another type."""
    return builder.bitcast(vector, builder.result)


@primitive(lambda vector, _: vector.element)
def lane(builder: Builder, vector: Value, index: Int64) -> Value:
    return builder.extract_element(vector, index)


# Arithmetic


def _extreme(symbol: str) -> Any:
    @primitive(first_type)
    def extreme(builder: Builder, a: Value, b: Value) -> Value:
        kind, other = builder.kinds
        b = builder.coerce(b, other, kind)
        return builder.select(builder.compare(symbol, codegen.element_of(kind), a, b), a, b)

    return extreme


minimum, maximum = _extreme("<"), _extreme(">")
"""In the type of the first argument. Also on scalars."""


@primitive(first_type)
def sqrt(builder: Builder, value: Value) -> Value:
    """Also on scalars."""
    return builder.call_named("llvm.sqrt", value.type, value, over=[value.type])


@primitive(first_type)
def rint(builder: Builder, value: Value) -> Value:
    return builder.call_named("llvm.rint", value.type, value, over=[value.type])


@primitive(first_type)
def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, fused where the host can."""
    return builder.call_named("llvm.fmuladd", a.type, a, b, c, over=[a.type])


@primitive(first_type)
def subtract_to_zero(builder: Builder, a: Value, b: Value) -> Value:
    """`max(a - b, 0)` for unsigned integers."""
    b = builder.coerce(b, builder.kinds[1], builder.kinds[0])
    return builder.call_named("llvm.usub.sat", a.type, a, b, over=[a.type])


@primitive(lambda mask, a, b: a)
def where(builder: Builder, mask: Value, a: Value, b: Value) -> Value:
    return builder.select(mask, a, builder.coerce(b, builder.kinds[2], builder.kinds[1]))


def _add_up(builder: Builder, x: Value, lanes: int, *, by_halves: bool) -> Value:
    add = builder.add if isinstance(x.type.element, ir.IntType) else builder.fadd
    while (half := x.type.count // 2) >= lanes:
        x = add(*(builder.split(x, half) if by_halves else builder.deal(x, 2)))
    return x


@primitive(lambda vector: vector.element)
def total(builder: Builder, vector: Value) -> Value:
    """The sum of the lanes, by halves."""
    return builder.extract_element(_add_up(builder, vector, 1, by_halves=True), codegen.I32(0))


@primitive(lambda vector, lanes: Vector(vector.element, lanes))
def folded(builder: Builder, vector: Value, lanes: int) -> Value:
    """Halves added to each other, until this many lanes are left."""
    return _add_up(builder, vector, lanes, by_halves=True)


@primitive(lambda vector, n_runs: Vector(vector.element, n_runs))
def run_totals(builder: Builder, vector: Value, n_runs: int) -> Value:
    """The sum of each of `n_runs` equal runs of lanes, by neighbours."""
    return _add_up(builder, vector, n_runs, by_halves=False)


# Masks


@primitive(types.int64)
def bits(builder: Builder, mask: Value) -> Value:
    """An integer whose bit i is lane i of a comparison's result, of up to 64 lanes."""
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), codegen.I64)


@primitive(lambda mask: Vector(types.uint16, mask.lanes // 16))
def bit_words(builder: Builder, mask: Value) -> Value:
    """`bits` of each run of 16 lanes."""
    return builder.bitcast(mask, builder.result)


@primitive(types.int64)
def count_bits(builder: Builder, value: Int64) -> Value:
    return builder.ctpop(value)


@primitive(types.int64)
def lowest_bit(builder: Builder, value: Int64) -> Value:
    """The position of the lowest set bit."""
    return builder.cttz(value, codegen.I1(0))
