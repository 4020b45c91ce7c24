"""Fixed-width vectors for Numba.

A vector is an LLVM vector, which LLVM spreads over as many of the host's registers as it takes.
Operators work lane by lane, with a scalar on either side repeated, and never fuse or reorder.
The functions marked "also on scalars" let one formula serve both.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vec: TypeAlias = Any
"""A vector in a kernel."""

I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))

IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))

_HAND_VECTORISED = "_ZN9gpukmeans7engines3cpu", "_ZN9gpukmeans7engines3jit"
"""As symbols start. Their loops are vectors by hand, and to unroll them would only cost the
compiler time. The sparse kernels have scalar loops, which are left to LLVM."""

primitive: Any = intrinsic(prefer_literal=True)
"""Decorates a function from Numba types to `emits(...)`."""


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def emits(result: Any, arguments: Sequence[Any], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """A primitive's signature and code. `emit(context, builder, *values)` gives its result."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if builder.function.name.startswith(_HAND_VECTORISED):
            builder.function.attributes.add("optsize")
        value = emit(context, builder, *values)
        return context.get_dummy_value() if result is types.none else value

    return result(*arguments), generate


def call(builder: Any, name: str, result: Any, *values: Any, over: Sequence[Any] = ()) -> Any:
    """Call an LLVM intrinsic that is overloaded `over` these types."""
    name += "".join(f".{_mangle(kind)}" for kind in over)
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _mangle(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangle(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def shuffle(builder: Any, vector: Any, lanes: Sequence[int], second: Any = None) -> Any:
    order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, vector if second is None else second, order)


def join(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, low, lanes, high) for low, high in pairs]
    return parts[0]


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    single = ir.Constant(ir.VectorType(value.type, 1), None)
    return shuffle(builder, builder.insert_element(single, value, I32(0)), [0] * lanes)


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, Vector) else types.unliteral(kind)


def like(kind: Any, element: Any) -> Any:
    return Vector(element, kind.lanes) if isinstance(kind, Vector) else element


def _coerce(context: Any, builder: Any, value: Any, kind: Any, target: Any) -> Any:
    if isinstance(kind, Vector):
        assert kind == target, f"{kind} meets {target}"
        return value
    value = context.cast(builder, value, kind, _element(target))
    return broadcast(builder, value, target.lanes) if isinstance(target, Vector) else value


def _compare(builder: Any, symbol: str, element: Any, a: Any, b: Any) -> Any:
    if isinstance(element, types.Float):
        return builder.fcmp_ordered(symbol, a, b)
    return (builder.icmp_signed if element.signed else builder.icmp_unsigned)(symbol, a, b)


def _define_operator(function: Any, instruction: str) -> None:
    is_comparison = not instruction[0].isalpha()

    @type_callable(function)
    def _(context: Any) -> Any:
        def result(a: Any, b: Any) -> Any:
            vector = a if isinstance(a, Vector) else b
            if isinstance(vector, Vector):
                return like(vector, types.boolean) if is_comparison else vector
            return None

        return result

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        a, b = (
            _coerce(context, builder, value, kind, vector)
            for value, kind in zip(values, signature.args, strict=True)
        )
        if is_comparison:
            return _compare(builder, instruction, vector.element, a, b)
        return getattr(builder, "f" * isinstance(vector.element, types.Float) + instruction)(a, b)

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


@primitive
def full(_: Any, lanes: Any, value: Any, dtype: Any) -> Any:
    vector = Vector(dtype.dtype, lanes.literal_value)
    return emits(
        vector,
        (lanes, value, dtype),
        lambda context, builder, _, scalar, __: _coerce(context, builder, scalar, value, vector),
    )


@primitive
def lane_numbers(_: Any, lanes: Any, dtype: Any) -> Any:
    vector = Vector(dtype.dtype, lanes.literal_value)
    numbers = list(range(vector.lanes))
    return emits(
        vector,
        (lanes, dtype),
        lambda context, *_: ir.Constant(context.get_value_type(vector), numbers),
    )


def converted(builder: Any, value: Any, source: Any, target: Any, result: Any) -> Any:
    """`value`, whose elements have the Numba type `source`, as the LLVM type `result`."""
    is_wider = target.bitwidth > source.bitwidth
    if source == target:
        return value
    if isinstance(source, types.Float):
        if isinstance(target, types.Float):
            return (builder.fpext if is_wider else builder.fptrunc)(value, result)
        return builder.fptosi(value, result)
    if isinstance(target, types.Float):
        return (builder.sitofp if source.signed else builder.uitofp)(value, result)
    widen = builder.sext if source.signed else builder.zext
    return (widen if is_wider else builder.trunc)(value, result)


@primitive
def convert(_: Any, value: Any, dtype: Any) -> Any:
    """Like `astype`, for values in the range of a signed `dtype`. Also on scalars."""
    result = like(value, dtype.dtype)
    return emits(
        result,
        (value, dtype),
        lambda context, builder, x, _: converted(
            builder, x, _element(value), dtype.dtype, context.get_value_type(result)
        ),
    )


@primitive
def view(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as a vector of another type."""
    result = Vector(dtype.dtype, vector.lanes * vector.element.bitwidth // dtype.dtype.bitwidth)
    return emits(
        result,
        (vector, dtype),
        lambda context, builder, x, _: builder.bitcast(x, context.get_value_type(result)),
    )


@primitive
def lane(_: Any, vector: Any, index: Any) -> Any:
    return emits(
        vector.element,
        (vector, types.int64),
        lambda _, builder, x, i: builder.extract_element(x, i),
    )


# Arithmetic


def _extreme(symbol: str) -> Any:
    @primitive
    def extreme(_: Any, a: Any, b: Any) -> Any:
        a = types.unliteral(a)

        def emit(context: Any, builder: Any, x: Any, y: Any) -> Any:
            y = _coerce(context, builder, y, b, a)
            return builder.select(_compare(builder, symbol, _element(a), x, y), x, y)

        return emits(a, (a, b), emit)

    return extreme


minimum, maximum = _extreme("<"), _extreme(">")
"""In the type of the first argument. Also on scalars."""


def _rounding_or_root(name: str) -> Any:
    @primitive
    def function(_: Any, value: Any) -> Any:
        return emits(
            value, (value,), lambda _, builder, x: call(builder, name, x.type, x, over=[x.type])
        )

    return function


sqrt, rint = _rounding_or_root("llvm.sqrt"), _rounding_or_root("llvm.rint")
"""Also on scalars."""


@primitive
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the host can."""
    return emits(
        a,
        (a, b, c),
        lambda _, builder, *xs: call(builder, "llvm.fmuladd", xs[0].type, *xs, over=[xs[0].type]),
    )


@primitive
def subtract_to_zero(_: Any, a: Any, b: Any) -> Any:
    """`max(a - b, 0)` for unsigned integers."""

    def emit(context: Any, builder: Any, x: Any, y: Any) -> Any:
        y = _coerce(context, builder, y, b, a)
        return call(builder, "llvm.usub.sat", x.type, x, y, over=[x.type])

    return emits(a, (a, b), emit)


@primitive
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, chosen: Any, x: Any, y: Any) -> Any:
        return builder.select(chosen, x, _coerce(context, builder, y, b, a))

    return emits(a, (mask, a, b), emit)


def _fold(builder: Any, x: Any, lanes: int) -> Any:
    add = builder.add if isinstance(x.type.element, ir.IntType) else builder.fadd
    while (half := x.type.count // 2) >= lanes:
        x = add(shuffle(builder, x, range(half)), shuffle(builder, x, range(half, 2 * half)))
    return x


@primitive
def folded(_: Any, vector: Any, lanes: Any) -> Any:
    """Halves added to each other, until this many lanes are left."""
    result = Vector(vector.element, lanes.literal_value)
    return emits(result, (vector, lanes), lambda _, builder, x, __: _fold(builder, x, result.lanes))


@primitive
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, by halves."""
    return emits(
        vector.element,
        (vector,),
        lambda _, builder, x: builder.extract_element(_fold(builder, x, 1), I32(0)),
    )


# Masks


@primitive
def bits(_: Any, mask: Any) -> Any:
    """An integer whose bit i is lane i of a comparison's result, of up to 64 lanes."""
    return emits(
        types.int64,
        (mask,),
        lambda _, builder, x: builder.zext(builder.bitcast(x, ir.IntType(mask.lanes)), I64),
    )


@primitive
def bit_words(_: Any, mask: Any) -> Any:
    """`bits` of each run of 16 lanes, as a vector of uint16."""
    result = Vector(types.uint16, mask.lanes // 16)
    return emits(
        result, (mask,), lambda _, builder, x: builder.bitcast(x, ir.VectorType(I16, result.lanes))
    )


@primitive
def count_bits(_: Any, value: Any) -> Any:
    return emits(types.int64, (types.int64,), lambda _, builder, x: builder.ctpop(x))


@primitive
def lowest_bit(_: Any, value: Any) -> Any:
    """The position of the lowest set bit."""
    return emits(types.int64, (types.int64,), lambda _, builder, x: builder.cttz(x, I1(0)))
