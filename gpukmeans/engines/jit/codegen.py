"""How *primitives* are defined: the operations of kernels that are written as LLVM code."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

Value: TypeAlias = ir.Value
Int64: TypeAlias = Annotated[Value, types.int64]
"""An argument that is cast to int64."""

I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))

IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))


class Vector(types.Type):
    """An LLVM vector, which LLVM spreads over as many of the host's registers as it takes."""

    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def element_of(kind: types.Type) -> types.Type:
    return kind.element if isinstance(kind, Vector) else types.unliteral(kind)


def like(kind: types.Type, element: types.Type) -> types.Type:
    """`element`, in as many lanes as `kind` has, if it has any."""
    return Vector(element, kind.lanes) if isinstance(kind, Vector) else element


def first_type(first: types.Type, *_: object) -> types.Type:
    return types.unliteral(first)


class Builder:
    """LLVM's instruction builder, extended for vectors, with the Numba types of one call."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any = None) -> None:
        self.context, self._builder = context, builder
        if signature:
            self.kinds, self.result = signature.args, context.get_value_type(signature.return_type)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def call_named(self, name: str, result: ir.Type, *values: Value, over: Sequence = ()) -> Value:
        """Call a function, or an LLVM intrinsic that is overloaded `over` these types."""
        name += "".join(f".{_mangle(kind)}" for kind in over)
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), values)

    def pointer_to(self, kind: ir.Type, place: Value) -> Value:
        """From an address, or from a pointer to another type."""
        return (self.inttoptr if place.type == I64 else self.bitcast)(place, kind.as_pointer())

    def load_as(self, kind: ir.Type, place: Value) -> Value:
        return self.load(self.pointer_to(kind, place), align=1)

    def store_at(self, place: Value, value: Value) -> None:
        self.store(value, self.pointer_to(value.type, place), align=1)

    def prefetch(self, place: Value) -> None:
        pointer = self.pointer_to(I8, place)
        hints = I32(0), I32(2), I32(1)  # for reading, with some reuse, as data
        self.call_named("llvm.prefetch", ir.VoidType(), pointer, *hints, over=[pointer.type])

    def shuffle(self, vector: Value, lanes: Sequence[int], second: Value = None) -> Value:
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.shuffle_vector(vector, vector if second is None else second, order)

    def split(self, vector: Value, lanes: int) -> list[Value]:
        starts = range(0, vector.type.count, lanes)
        return [self.shuffle(vector, range(start, start + lanes)) for start in starts]

    def deal(self, vector: Value, n_parts: int) -> list[Value]:
        """Lane i goes to part i mod `n_parts`."""
        count = vector.type.count
        return [self.shuffle(vector, range(part, count, n_parts)) for part in range(n_parts)]

    def join(self, parts: list[Value]) -> Value:
        while len(parts) > 1:
            lanes = range(2 * parts[0].type.count)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(low, lanes, high) for low, high in pairs]
        return parts[0]

    def broadcast(self, value: Value, lanes: int) -> Value:
        single = ir.Constant(ir.VectorType(value.type, 1), None)
        return self.shuffle(self.insert_element(single, value, I32(0)), [0] * lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the lanes below `count`."""
        numbers = ir.Constant(ir.VectorType(I64, lanes), list(range(lanes)))
        return self.icmp_signed("<", numbers, self.broadcast(count, lanes))

    def coerce(self, value: Value, kind: types.Type, target: types.Type) -> Value:
        """A scalar is cast and repeated. A vector must have the right type already."""
        if isinstance(kind, Vector):
            assert kind == target, f"{kind} meets {target}"
            return value
        value = self.context.cast(self._builder, value, kind, element_of(target))
        return self.broadcast(value, target.lanes) if isinstance(target, Vector) else value

    def compare(self, symbol: str, element: types.Type, a: Value, b: Value) -> Value:
        if isinstance(element, types.Float):
            return self.fcmp_ordered(symbol, a, b)
        return (self.icmp_signed if element.signed else self.icmp_unsigned)(symbol, a, b)

    def convert(self, value: Value, source: types.Type, target: types.Type) -> Value:
        """From one type of element to another."""
        if source == target:
            return value
        result, is_wider = self.context.get_value_type(target), target.bitwidth > source.bitwidth
        if isinstance(value.type, ir.VectorType):
            result = ir.VectorType(result, value.type.count)
        if isinstance(source, types.Float):
            if isinstance(target, types.Float):
                return (self.fpext if is_wider else self.fptrunc)(value, result)
            return self.fptosi(value, result)
        if isinstance(target, types.Float):
            return (self.sitofp if source.signed else self.uitofp)(value, result)
        widen = self.sext if source.signed else self.zext
        return (widen if is_wider else self.trunc)(value, result)


def _mangle(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangle(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def primitive(result: types.Type | Callable[..., types.Type]) -> Callable[..., Any]:
    """Decorates `emit(builder, *arguments)`, which writes the code of each call.

    An argument that is annotated as `int` or `types.Number` is known while compiling, and comes as
    that. `result` is a Numba type, or a function of those constants and the other arguments' types.

    Loops around primitives are vectors by hand, and to unroll them would only cost the compiler
    time. A module of kernels whose loops are better left to LLVM sets `HAS_SCALAR_LOOPS`.
    """

    def decorate(emit: Callable[..., Value]) -> Any:
        hints = [each.annotation for each in inspect.signature(emit).parameters.values()][1:]

        def with_constants(kinds: Sequence[types.Type], others: Sequence[Any]) -> list[Any]:
            return [
                kind.literal_value if hint is int else kind.dtype if hint is types.Number else other
                for hint, kind, other in zip(hints, kinds, others, strict=True)
            ]

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Value:
            if not context.fndesc.lookup_globals().get("HAS_SCALAR_LOOPS"):
                builder.function.attributes.add("optsize")
            arguments = with_constants(signature.args, values)
            value = emit(Builder(context, builder, signature), *arguments)
            return context.get_dummy_value() if value is None else value

        @wraps(emit)
        def define(_: Any, *kinds: types.Type) -> tuple[Any, Any]:
            pairs = zip(hints, kinds, strict=True)
            kinds = tuple(types.int64 if hint is Int64 else kind for hint, kind in pairs)
            if isinstance(result, types.Type):
                return result(*kinds), generate
            return result(*with_constants(kinds, kinds))(*kinds), generate

        return intrinsic(prefer_literal=True)(define)

    return decorate
