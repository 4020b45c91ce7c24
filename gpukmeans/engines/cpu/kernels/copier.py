"""The loops that turn stored rows of any type and strides into padded float64 rows.

They are compiled once, as a function that kernels call by its address: linked into each kernel,
they would be optimised again for each.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.engines.jit.compiler import generic_kernel
from gpukmeans.engines.jit.pointers import emit_prefetch
from gpukmeans.engines.jit.simd import (
    I16,
    I32,
    I64,
    broadcast,
    call,
    converted,
    emits,
    primitive,
    shuffle,
)

DOUBLES = 8
"""Lanes of a float64 vector."""

KINDS = [np.dtype(name) for name in ("f4", "f8", "f2", "u1", "i1", "u2", "i2")]
FLOAT32, FLOAT64, UINT8 = (KINDS.index(np.dtype(name)) for name in ("f4", "f8", "u1"))
_STORED_AS = [getattr(types, "uint16" if kind == np.float16 else kind.name) for kind in KINDS]
_BYTES_AHEAD = 128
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


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Of eight vectors of eight lanes, by interleaving three times."""
    for _ in range(3):
        vectors = [
            shuffle(builder, a, [half + lane // 2 + DOUBLES * (lane % 2) for lane in range(8)], b)
            for a, b in zip(vectors[:4], vectors[4:], strict=True)
            for half in (0, 4)
        ]
    return vectors


class _Loops:
    """Emits the copier's loops for one stored type."""

    def __init__(self, context: Any, builder: Any, kind: int) -> None:
        self.builder, self.kind, self.size = builder, kind, KINDS[kind].itemsize
        self.vector = ir.VectorType(context.get_value_type(_STORED_AS[kind]), DOUBLES)
        self.base, self.listed, self.count, self.n_listed, self.out, *shape = builder.function.args
        self.rows = Shape(*shape)

    def emit(self) -> None:
        builder, rows = self.builder, self.rows
        is_adjacent = builder.icmp_signed("==", rows.column_stride, I64(self.size))
        is_narrow = builder.icmp_signed("<=", rows.n_columns, I64(2 * DOUBLES))
        by_rows = partial(self._copy_by_rows, _read_adjacent)
        by_columns = partial(self._copy_by_columns, _read_adjacent)
        scattered = partial(self._copy_by_columns, _read_strided)
        if self.size < 4:  # too rare to be worth the compiler's time
            return self._either(is_adjacent, by_rows, scattered)
        self._either(
            is_adjacent,
            lambda: self._either(is_narrow, by_columns, by_rows),
            lambda: self._either(self._is_in_squares(), self._copy_by_squares, scattered),
        )

    def _either(self, condition: Any, *emitters: Callable[[], None]) -> None:
        with self.builder.if_else(condition) as branches:
            for branch, emit in zip(branches, emitters, strict=True):
                with branch:
                    emit()

    def _locate_row(self, index: Any) -> Any:
        builder = self.builder
        row = builder.zext(builder.load(builder.gep(self.listed, [index])), I64)
        return builder.add(self.base, builder.mul(row, self.rows.row_stride))

    def _locate_with_coming(self, index: Any) -> tuple[Any, Any]:
        """Where a row lies, and where the one to fetch meanwhile does."""
        builder = self.builder
        ahead = builder.add(index, self.rows.lead)
        ahead = builder.select(builder.icmp_signed("<", ahead, self.n_listed), ahead, index)
        return self._locate_row(index), self._locate_row(ahead)

    def _widen(self, stored: Any) -> Any:
        if KINDS[self.kind] == np.float16:
            return _widen_float16(self.builder, stored)
        return converted(self.builder, stored, _STORED_AS[self.kind], types.float64, _FLOAT64S)

    def _write(self, wide: Any, index: Any, column: Any) -> None:
        builder = self.builder
        place = builder.gep(self.out, [builder.add(builder.mul(index, self.rows.pitch), column)])
        builder.store(wide, builder.bitcast(place, _FLOAT64S.as_pointer()), align=8)

    def _copy_vector(self, read: Any, index: Any, places: tuple[Any, Any], column: Any) -> None:
        builder, stride, (address, coming) = self.builder, self.rows.column_stride, places
        offset = builder.mul(column, stride)
        for lane in range(DOUBLES if read is _read_strided else 1):
            place = builder.add(offset, builder.mul(I64(lane), stride))
            emit_prefetch(builder, builder.add(coming, place))
        mask = _first_lanes(builder, builder.sub(self.rows.n_columns, column))
        stored = read(builder, self.vector, builder.add(address, offset), stride, mask)
        self._write(self._widen(stored), index, column)

    def _by_eights(self, end: Any) -> Any:
        return cgutils.for_range_slice(self.builder, I64(0), end, I64(DOUBLES))

    def _copy_by_rows(self, read: Any) -> None:
        with cgutils.for_range(self.builder, self.count) as loop:
            places = self._locate_with_coming(loop.index)
            with self._by_eights(self.rows.n_columns) as (column, _):
                self._copy_vector(read, loop.index, places, column)

    def _copy_by_columns(self, read: Any) -> None:
        with (
            self._by_eights(self.rows.n_columns) as (column, _),
            cgutils.for_range(self.builder, self.count) as loop,
        ):
            self._copy_vector(read, loop.index, self._locate_with_coming(loop.index), column)

    def _is_in_squares(self) -> Any:
        """Whether columns are contiguous, and the rows consecutive and a multiple of eight."""
        builder, size = self.builder, I64(self.size)
        last = builder.sub(self.count, I64(1))
        span = builder.sub(self._locate_row(last), self._locate_row(I64(0)))  # lists rise
        is_contiguous = builder.icmp_signed("==", self.rows.row_stride, size)
        is_consecutive = builder.icmp_signed("==", span, builder.mul(last, size))
        is_in_eights = builder.icmp_signed("==", builder.and_(self.count, I64(7)), I64(0))
        return builder.and_(is_contiguous, builder.and_(is_consecutive, is_in_eights))

    def _copy_by_squares(self) -> None:
        builder, stride = self.builder, self.rows.column_stride
        with (
            self._by_eights(self.rows.n_columns) as (column, _),
            self._by_eights(self.count) as (index, _),
        ):
            n_left = builder.sub(self.rows.n_columns, column)
            corner = builder.add(self._locate_row(index), builder.mul(column, stride))
            self._fetch_a_run(corner)
            runs = []
            for lane in map(I64, range(DOUBLES)):
                is_column = builder.icmp_signed("<", lane, n_left)
                address = builder.add(
                    corner, builder.select(is_column, builder.mul(lane, stride), I64(0))
                )
                pointer = builder.inttoptr(address, self.vector.as_pointer())
                runs.append(self._widen(builder.load(pointer, align=1)))
            mask = _first_lanes(builder, n_left)
            for row, wide in enumerate(_transposed(builder, runs)):
                kept = builder.select(mask, wide, ir.Constant(_FLOAT64S, None))
                self._write(kept, builder.add(index, I64(row)), column)

    def _fetch_a_run(self, corner: Any) -> None:
        """Eight lines of one of a square's columns, each in turn: memory gives those sooner than
        a line of each."""
        builder = self.builder
        turn = builder.and_(builder.lshr(corner, I64(6)), I64(7))
        start = builder.add(corner, builder.mul(turn, self.rows.column_stride))
        for line in range(8):
            emit_prefetch(builder, builder.add(start, I64(_BYTES_AHEAD + 64 * line)))


def _emit_copier(context: Any, function: Any) -> None:
    builder = ir.IRBuilder(function.append_basic_block())
    rows = Shape(*function.args[-len(Shape._fields) :])
    builder.assume(builder.icmp_signed(">", rows.n_columns, I64(0)))
    done = builder.append_basic_block()
    switch = builder.switch(rows.kind, done)
    for kind in range(len(KINDS)):
        switch.add_case(I64(kind), case := builder.append_basic_block())
        builder.position_at_end(case)
        _Loops(context, builder, kind).emit()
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
