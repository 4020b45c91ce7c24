"""The loops that turn stored rows of any type and strides into padded float64 rows.

They are compiled once, as a function that kernels call by its address: linked into each kernel,
they would be optimised again for each.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.engines.cpu.jit import generic_kernel
from gpukmeans.engines.cpu.simd import (
    I16,
    I32,
    I64,
    broadcast,
    call,
    converted,
    emit_prefetch,
    emits,
    join,
    primitive,
    shuffle,
)

DOUBLES = 8
"""Lanes of a float64 vector."""

KINDS = [np.dtype(name) for name in ("f4", "f8", "f2", "u1", "i1", "u2", "i2")]
FLOAT32, FLOAT64, _, UINT8 = range(4)
_STORED_AS = [getattr(types, "uint16" if kind == np.float16 else kind.name) for kind in KINDS]
_BYTES_AHEAD = 256
_FLOAT64S = ir.VectorType(ir.DoubleType(), DOUBLES)
_LANES = ir.Constant(ir.VectorType(I64, DOUBLES), list(range(DOUBLES)))


class Shape(NamedTuple):
    """The fields of a `memory.Matrix` that the copier takes."""

    kind: Any
    n_columns: Any
    row_stride: Any
    column_stride: Any
    pitch: Any
    lead: Any


COPIER = ir.FunctionType(
    ir.VoidType(),
    [I64, I16.as_pointer(), I64, I64, ir.DoubleType().as_pointer(), *[I64] * len(Shape._fields)],
)
"""Takes the address of a block, a list of its rows, how many to copy, how many are listed, where
to, and a `Shape`."""


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANES, broadcast(builder, count, DOUBLES))


def _widen_float16(builder: Any, halves: Any) -> Any:
    """By moving bits, since not every CPU converts float16."""
    wide = builder.zext(halves, _LANES.type)

    def constant(value: int) -> Any:
        return broadcast(builder, I64(value), DOUBLES)

    size = builder.and_(wide, constant(0x7FFF))
    is_finite = builder.icmp_unsigned("<", size, constant(0x7C00))
    moved = builder.select(is_finite, builder.shl(size, constant(42)), constant(0x7FF << 52))
    signed = builder.or_(moved, builder.shl(builder.lshr(wide, constant(15)), constant(63)))
    exponent_gap = broadcast(builder, ir.DoubleType()(2.0 ** (1023 - 15)), DOUBLES)
    return builder.fmul(builder.bitcast(signed, _FLOAT64S), exponent_gap)


def _read_adjacent(builder: Any, vector: Any, address: Any, stride: Any, mask: Any) -> Any:
    pointer = builder.inttoptr(address, vector.as_pointer())
    operands = pointer, I32(1), mask, ir.Constant(vector, None)
    return call(builder, "llvm.masked.load", vector, *operands, over=[vector, pointer.type])


def _read_strided(builder: Any, vector: Any, address: Any, stride: Any, mask: Any) -> Any:
    """Lanes past the row's end read the first value again, and are then cleared."""
    offsets = builder.mul(_LANES, broadcast(builder, stride, DOUBLES))
    offsets = builder.select(mask, offsets, ir.Constant(_LANES.type, None))
    stored = nothing = ir.Constant(vector, None)
    for index in map(I32, range(DOUBLES)):
        place = builder.add(address, builder.extract_element(offsets, index))
        value = builder.load(builder.inttoptr(place, vector.element.as_pointer()), align=1)
        stored = builder.insert_element(stored, value, index)
    return builder.select(mask, stored, nothing)


def _emit_copier(context: Any, function: Any) -> None:
    """A loop for each stored type, with adjacent and with strided columns."""
    builder = ir.IRBuilder(function.append_basic_block())
    base, listed, count, n_listed, out, *shape = function.args
    rows = Shape(*shape)
    builder.assume(builder.icmp_signed(">", rows.n_columns, I64(0)))

    def locate_row(index: Any) -> Any:
        row = builder.zext(builder.load(builder.gep(listed, [index])), I64)
        return builder.add(base, builder.mul(row, rows.row_stride))

    def prepare(index: Any) -> tuple[Any, Any, Any]:
        """Where a row lies, where the one to fetch meanwhile does, and where it goes."""
        ahead = builder.add(index, rows.lead)
        ahead = builder.select(builder.icmp_signed("<", ahead, n_listed), ahead, index)
        target = builder.gep(out, [builder.mul(index, rows.pitch)])
        return locate_row(index), locate_row(ahead), target

    def copy_vector(kind: int, read: Any, places: Any, column: Any) -> None:
        address, coming, target = places
        vector = ir.VectorType(context.get_value_type(_STORED_AS[kind]), DOUBLES)
        offset = builder.mul(column, rows.column_stride)
        for lane in range(DOUBLES if read is _read_strided else 1):
            place = builder.add(offset, builder.mul(I64(lane), rows.column_stride))
            emit_prefetch(builder, builder.add(coming, place))
        mask = _first_lanes(builder, builder.sub(rows.n_columns, column))
        stored = read(builder, vector, builder.add(address, offset), rows.column_stride, mask)
        write(kind, stored, target, column)

    def write(kind: int, stored: Any, target: Any, column: Any) -> None:
        if KINDS[kind] == np.float16:
            wide = _widen_float16(builder, stored)
        else:
            wide = converted(builder, stored, _STORED_AS[kind], types.float64, _FLOAT64S)
        place = builder.bitcast(builder.gep(target, [column]), _FLOAT64S.as_pointer())
        builder.store(wide, place, align=8)

    def each_column() -> Any:
        return cgutils.for_range_slice(builder, I64(0), rows.n_columns, I64(DOUBLES))

    def copy_by_rows(kind: int, read: Any) -> None:
        with cgutils.for_range(builder, count) as loop:
            places = prepare(loop.index)
            with each_column() as (column, _):
                copy_vector(kind, read, places, column)

    def copy_by_columns(kind: int, read: Any) -> None:
        with each_column() as (column, _), cgutils.for_range(builder, count) as loop:
            copy_vector(kind, read, prepare(loop.index), column)

    def copy_adjacent(kind: int) -> None:
        if KINDS[kind].itemsize < 4:  # too rare to be worth the compiler's time
            return copy_by_rows(kind, _read_adjacent)
        is_narrow = builder.icmp_signed("<=", rows.n_columns, I64(2 * DOUBLES))
        with builder.if_else(is_narrow) as (narrow, wide):
            with narrow:
                copy_by_columns(kind, _read_adjacent)
            with wide:
                copy_by_rows(kind, _read_adjacent)

    def copy_by_squares(kind: int) -> None:
        """Eight consecutive rows of eight columns at a time, where each column is contiguous."""
        vector = ir.VectorType(context.get_value_type(_STORED_AS[kind]), DOUBLES)
        with each_column() as (column, _):
            n_left = builder.sub(rows.n_columns, column)
            with cgutils.for_range_slice(builder, I64(0), count, I64(DOUBLES)) as (index, _):
                corner = builder.add(locate_row(index), builder.mul(column, rows.column_stride))
                runs = []
                for lane in map(I64, range(DOUBLES)):
                    is_column = builder.icmp_signed("<", lane, n_left)
                    offset = builder.select(
                        is_column, builder.mul(lane, rows.column_stride), I64(0)
                    )
                    address = builder.add(corner, offset)
                    emit_prefetch(builder, builder.add(address, I64(_BYTES_AHEAD)))
                    runs.append(
                        builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)
                    )
                square, mask = join(builder, runs), _first_lanes(builder, n_left)
                for row in range(DOUBLES):
                    stored = shuffle(builder, square, range(row, DOUBLES**2, DOUBLES))
                    target = builder.gep(
                        out, [builder.mul(builder.add(index, I64(row)), rows.pitch)]
                    )
                    write(
                        kind,
                        builder.select(mask, stored, ir.Constant(vector, None)),
                        target,
                        column,
                    )

    def copy_strided(kind: int) -> None:
        if KINDS[kind].itemsize < 4:
            return copy_by_columns(kind, _read_strided)
        # Lists rise, so their ends show whether they are consecutive.
        last = builder.sub(count, I64(1))
        span = builder.sub(locate_row(last), locate_row(I64(0)))
        size = I64(KINDS[kind].itemsize)
        is_contiguous = builder.icmp_signed("==", rows.row_stride, size)
        is_consecutive = builder.icmp_signed("==", span, builder.mul(last, size))
        is_in_eights = builder.icmp_signed("==", builder.and_(count, I64(DOUBLES - 1)), I64(0))
        is_square = builder.and_(is_contiguous, builder.and_(is_consecutive, is_in_eights))
        with builder.if_else(is_square) as (consecutive, scattered):
            with consecutive:
                copy_by_squares(kind)
            with scattered:
                copy_by_columns(kind, _read_strided)

    done = builder.append_basic_block()
    switch = builder.switch(rows.kind, done)
    for kind, dtype in enumerate(KINDS):
        switch.add_case(I64(kind), case := builder.append_basic_block())
        builder.position_at_end(case)
        is_adjacent = builder.icmp_signed("==", rows.column_stride, I64(dtype.itemsize))
        with builder.if_else(is_adjacent) as (adjacent, strided):
            with adjacent:
                copy_adjacent(kind)
            with strided:
                copy_strided(kind)
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()


@primitive
def _new_copier(_: Any) -> Any:
    def emit(context: Any, builder: Any) -> Any:
        function = ir.Function(builder.module, COPIER, "gpukmeans_copier")
        function.linkage = "internal"
        _emit_copier(context, function)
        return builder.ptrtoint(function, I64)

    return emits(types.int64, (), emit)


@cache
@generic_kernel
def find_copier() -> int:
    """Its address."""
    return _new_copier()
