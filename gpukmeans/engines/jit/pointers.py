"""Raw pointers for Numba, and moving vectors through them."""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.engines.jit.codegen import I32, I64, Builder, Int64, Value, Vector, like, primitive

Ptr: TypeAlias = Any
"""A pointer in a kernel. Indexing it checks nothing."""


def _start_of(builder: Builder, memory: Value) -> Value:
    """Of the first argument, which is a pointer or a contiguous array."""
    if isinstance(builder.kinds[0], types.Array):
        return builder.context.make_array(builder.kinds[0])(builder.context, builder, memory).data
    return memory


@primitive(lambda memory, _: types.CPointer(memory.dtype))
def at(builder: Builder, memory: Value, offset: Int64) -> Value:
    """A pointer to an element of a contiguous array, counted flat, or past another pointer."""
    return builder.gep(_start_of(builder, memory), [offset])


@primitive(lambda array, _: types.CPointer(array.dtype))
def row_at(builder: Builder, array: Value, index: Int64) -> Value:
    """A pointer to the start of `array[index]`, in a contiguous array."""
    fields = builder.context.make_array(builder.kinds[0])(builder.context, builder, array)
    for length in cgutils.unpack_tuple(builder, fields.shape)[1:]:
        index = builder.mul(index, length)
    return builder.gep(fields.data, [index])


@primitive(lambda _, dtype: types.CPointer(dtype))
def as_pointer(builder: Builder, address: Int64, dtype: types.Number) -> Value:
    return builder.inttoptr(address, builder.result)


@primitive(types.int64)
def address_of(builder: Builder, pointer: Value) -> Value:
    return builder.ptrtoint(pointer, I64)


@primitive(lambda dtype, _: types.CPointer(dtype))
def local(builder: Builder, dtype: types.Number, size: int) -> Value:
    """A pointer to `size` values on the stack, which last until the calling function returns."""
    with builder.goto_entry_block():
        memory = builder.alloca(builder.context.get_data_type(dtype), size)
    memory.align = 64
    return memory


@primitive(lambda memory, _, lanes: Vector(memory.dtype, lanes))
def load(builder: Builder, memory: Value, offset: Int64, lanes: int) -> Value:
    """Like `store` and `gather`, it takes what `at` takes."""
    return builder.load_as(builder.result, builder.gep(_start_of(builder, memory), [offset]))


@primitive(types.none)
def store(builder: Builder, memory: Value, offset: Int64, vector: Value) -> None:
    assert builder.kinds[0].dtype == builder.kinds[2].element, builder.kinds
    builder.store_at(builder.gep(_start_of(builder, memory), [offset]), vector)


@primitive(types.none)
def store_first(builder: Builder, pointer: Value, offset: Int64, x: Value, count: Int64) -> None:
    """`store` for the lanes below `count`."""
    place = builder.pointer_to(x.type, builder.gep(pointer, [offset]))
    operands = x, place, I32(1), builder.first_lanes(count, x.type.count)
    builder.call_named("llvm.masked.store", ir.VoidType(), *operands, over=[x.type, place.type])


@primitive(lambda memory, indices: like(indices, memory.dtype))
def gather(builder: Builder, memory: Value, indices: Value) -> Value:
    """`memory[index]` for each lane."""
    start, values = _start_of(builder, memory), ir.Constant(builder.result, None)
    for lane in map(I32, range(indices.type.count)):
        value = builder.load(builder.gep(start, [builder.extract_element(indices, lane)]))
        values = builder.insert_element(values, value, lane)
    return values


@primitive(types.none)
def prefetch(builder: Builder, start: Value, offset: Int64) -> None:
    """Start to cache what lies past a pointer, or past an address in bytes. It needn't exist."""
    is_address = start.type == I64
    builder.prefetch(builder.add(start, offset) if is_address else builder.gep(start, [offset]))


@primitive(lambda pointer: types.NumberClass(pointer.dtype))
def type_of(builder: Builder, pointer: Value) -> None:
    """The type of the elements."""
