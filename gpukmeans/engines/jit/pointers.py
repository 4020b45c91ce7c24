"""Raw pointers for Numba, and moving vectors through them."""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

from gpukmeans.engines.jit.simd import I8, I32, I64, Vector, call, emits, like, primitive

Ptr: TypeAlias = Any
"""A pointer in a kernel. Indexing it checks nothing."""


@primitive
def at(_: Any, memory: Any, offset: Any) -> Any:
    """A pointer to an element of a contiguous array, counted flat, or past another pointer."""

    def emit(context: Any, builder: Any, base: Any, index: Any) -> Any:
        if isinstance(memory, types.Array):
            base = context.make_array(memory)(context, builder, base).data
        return builder.gep(base, [index])

    return emits(types.CPointer(memory.dtype), (memory, types.int64), emit)


@primitive
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)
    return emits(
        result,
        (types.int64, dtype),
        lambda context, builder, x, _: builder.inttoptr(x, context.get_value_type(result)),
    )


@primitive
def local(_: Any, dtype: Any, size: Any) -> Any:
    """A pointer to `size` values on the stack, which last until the calling function returns."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(context.get_data_type(dtype.dtype), size.literal_value)
        memory.align = 64
        return memory

    return emits(types.CPointer(dtype.dtype), (dtype, size), emit)


@primitive
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Any:
    vector = Vector(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, base: Any, index: Any, _: Any) -> Any:
        target = context.get_value_type(vector).as_pointer()
        return builder.load(builder.bitcast(builder.gep(base, [index]), target), align=1)

    return emits(vector, (pointer, types.int64, lanes), emit)


@primitive
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    assert vector.element == pointer.dtype, f"{vector} stored to {pointer}"

    def emit(context: Any, builder: Any, base: Any, index: Any, value: Any) -> None:
        address = builder.bitcast(builder.gep(base, [index]), value.type.as_pointer())
        builder.store(value, address, align=1)

    return emits(types.none, (pointer, types.int64, vector), emit)


@primitive
def gather(_: Any, pointer: Any, indices: Any) -> Any:
    """`pointer[index]` for each lane. Also on scalars."""
    result = like(indices, pointer.dtype)

    def emit(context: Any, builder: Any, base: Any, index: Any) -> Any:
        if not isinstance(indices, Vector):
            return builder.load(builder.gep(base, [index]))
        values = ir.Constant(context.get_value_type(result), None)
        for lane in map(I32, range(indices.lanes)):
            value = builder.load(builder.gep(base, [builder.extract_element(index, lane)]))
            values = builder.insert_element(values, value, lane)
        return values

    return emits(result, (pointer, indices), emit)


def emit_prefetch(builder: Any, address: Any) -> None:
    hints = I32(0), I32(2), I32(1)  # for reading, with some reuse, as data
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch", ir.VoidType(), pointer, *hints, over=[pointer.type])


@primitive
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Start to bring a line into the cache. It needn't be a valid address."""

    def emit(context: Any, builder: Any, base: Any, index: Any) -> None:
        emit_prefetch(builder, builder.ptrtoint(builder.gep(base, [index]), I64))

    return emits(types.none, (pointer, types.int64), emit)


@primitive
def prefetch_address(_: Any, address: Any) -> Any:
    return emits(types.none, (types.int64,), lambda _, builder, x: emit_prefetch(builder, x))


@primitive
def address_of(_: Any, pointer: Any) -> Any:
    return emits(types.int64, (pointer,), lambda _, builder, x: builder.ptrtoint(x, I64))


@primitive
def type_of(_: Any, pointer: Any) -> Any:
    """The type of the elements."""
    result = types.NumberClass(pointer.dtype)
    return emits(result, (pointer,), lambda context, *_: context.get_dummy_value())
