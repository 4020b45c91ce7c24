"""The loops that turn stored rows of any type and strides into padded float64 rows.

They are compiled once, as a function that kernels call by its address: linked into each kernel,
they would be optimised again for each.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.engines.jit.codegen import I16, I32, I64, Builder, Value, primitive
from gpukmeans.engines.jit.compiler import generic_kernel
from gpukmeans.engines.jit.simd import DOUBLES

KINDS = [np.dtype(name) for name in ("f4", "f8", "f2", "u1", "i1", "u2", "i2")]
FLOAT32, FLOAT64, UINT8 = (KINDS.index(np.dtype(name)) for name in ("f4", "f8", "u1"))

FIELDS = "kind", "n_columns", "row_stride", "column_stride", "pitch", "rows_ahead"
SIGNATURE = ir.FunctionType(
    ir.VoidType(),
    [I64, I16.as_pointer(), I64, I64, ir.DoubleType().as_pointer(), *[I64] * len(FIELDS)],
)
"""The loader takes the address of a block, a rising list of its rows, how many to copy, how many
are listed, where to, and these `FIELDS` of a `Layout`."""

_BYTES_AHEAD = 128
_FLOAT64S = ir.VectorType(ir.DoubleType(), DOUBLES)


def _widen_float16(builder: Builder, halves: Value) -> Value:
    """By moving bits, since not every CPU converts float16."""

    def constant(value: int) -> Value:
        return builder.broadcast(I64(value), DOUBLES)

    wide = builder.convert(halves, types.uint16, types.uint64)
    size = builder.and_(wide, constant(0x7FFF))
    is_finite = builder.icmp_unsigned("<", size, constant(0x7C00))
    moved = builder.select(is_finite, builder.shl(size, constant(42)), constant(0x7FF << 52))
    signed = builder.or_(moved, builder.shl(builder.lshr(wide, constant(15)), constant(63)))
    exponent_gap = builder.broadcast(ir.DoubleType()(2.0 ** (1023 - 15)), DOUBLES)
    return builder.fmul(builder.bitcast(signed, _FLOAT64S), exponent_gap)


def transposed(builder: Builder, vectors: list[Value]) -> list[Value]:
    """Of eight vectors of eight lanes, by interleaving three times."""
    for _ in range(3):
        vectors = [
            builder.shuffle(a, [half + lane // 2 + DOUBLES * (lane % 2) for lane in range(8)], b)
            for a, b in zip(vectors[:4], vectors[4:], strict=True)
            for half in (0, 4)
        ]
    return vectors


class _Loops:
    """Emits the loops for one stored type. Each step of a loop copies eight columns."""

    def __init__(self, builder: Builder, dtype: np.dtype) -> None:
        self.builder, self.dtype, self.size = builder, dtype, I64(dtype.itemsize)
        self.stored_as = getattr(types, "uint16" if dtype == np.float16 else dtype.name)
        self.vector = ir.VectorType(builder.context.get_value_type(self.stored_as), DOUBLES)
        self.base, self.listed, self.count, self.n_listed, self.out, *fields = builder.function.args
        _, self.n_columns, self.row_stride, self.stride, self.pitch, self.rows_ahead = fields

    def emit(self) -> None:
        is_adjacent = self.builder.icmp_signed("==", self.stride, self.size)
        is_narrow = self.builder.icmp_signed("<=", self.n_columns, I64(2 * DOUBLES))
        if self.dtype.itemsize < 4:  # too rare for more loops to be worth the compiler's time
            return self._either(is_adjacent, self._copy_long, self._copy_strided)
        self._either(
            is_adjacent,
            lambda: self._either(is_narrow, self._copy_narrow, self._copy_long),
            lambda: self._either(self._is_in_squares(), self._copy_squares, self._copy_strided),
        )

    def _either(self, condition: Value, *emitters: Callable[[], None]) -> None:
        with self.builder.if_else(condition) as branches:
            for branch, emit in zip(branches, emitters, strict=True):
                with branch:
                    emit()

    def _by_eights(self, end: Value) -> Any:
        return cgutils.for_range_slice(self.builder, I64(0), end, I64(DOUBLES))

    def _locate_row(self, index: Value) -> Value:
        builder = self.builder
        row = builder.zext(builder.load(builder.gep(self.listed, [index])), I64)
        return builder.add(self.base, builder.mul(row, self.row_stride))

    def _locate_with_coming(self, index: Value) -> tuple[Value, Value]:
        """Where a row lies, and where the one to fetch meanwhile does."""
        builder = self.builder
        ahead = builder.add(index, self.rows_ahead)
        ahead = builder.select(builder.icmp_signed("<", ahead, self.n_listed), ahead, index)
        return self._locate_row(index), self._locate_row(ahead)

    def _offsets_from(self, column: Value) -> list[Value]:
        """Of eight columns, in bytes. Those past the row's end are the first again."""
        builder, offsets = self.builder, []
        for lane in range(DOUBLES):
            own = builder.add(column, I64(lane))
            own = builder.select(builder.icmp_signed("<", own, self.n_columns), own, column)
            offsets.append(builder.mul(own, self.stride))
        return offsets

    def _mask_from(self, column: Value) -> Value:
        return self.builder.first_lanes(self.builder.sub(self.n_columns, column), DOUBLES)

    def _write(self, stored: Value, index: Value, column: Value) -> None:
        builder = self.builder
        if self.dtype == np.float16:
            wide = _widen_float16(builder, stored)
        else:
            wide = builder.convert(stored, self.stored_as, types.float64)
        cell = builder.add(builder.mul(index, self.pitch), column)
        builder.store_at(builder.gep(self.out, [cell]), wide)

    def _write_masked(self, stored: Value, index: Value, column: Value) -> None:
        zeros = ir.Constant(self.vector, None)
        self._write(self.builder.select(self._mask_from(column), stored, zeros), index, column)

    def _copy_vector(self, row: Value, coming: Value, index: Value, column: Value) -> None:
        builder, vector, offset = self.builder, self.vector, self.builder.mul(column, self.size)
        builder.prefetch(builder.add(coming, offset))
        pointer = builder.pointer_to(vector, builder.add(row, offset))
        operands = pointer, I32(1), self._mask_from(column), ir.Constant(vector, None)
        over = vector, pointer.type
        stored = builder.call_named("llvm.masked.load", vector, *operands, over=over)
        self._write(stored, index, column)

    def _copy_long(self) -> None:
        with cgutils.for_range(self.builder, self.count) as loop:
            places = self._locate_with_coming(loop.index)
            with self._by_eights(self.n_columns) as (column, _):
                self._copy_vector(*places, loop.index, column)

    def _copy_narrow(self) -> None:
        columns = self._by_eights(self.n_columns)
        with columns as (column, _), cgutils.for_range(self.builder, self.count) as loop:
            self._copy_vector(*self._locate_with_coming(loop.index), loop.index, column)

    def _copy_strided(self) -> None:
        builder, stored = self.builder, ir.Constant(self.vector, None)
        with self._by_eights(self.n_columns) as (column, _):
            offsets = self._offsets_from(column)
            with cgutils.for_range(builder, self.count) as loop:
                row, coming = self._locate_with_coming(loop.index)
                for lane, offset in enumerate(offsets):
                    builder.prefetch(builder.add(coming, offset))
                    value = builder.load_as(self.vector.element, builder.add(row, offset))
                    stored = builder.insert_element(stored, value, I32(lane))
                self._write_masked(stored, loop.index, column)

    def _is_in_squares(self) -> Value:
        """Whether columns are contiguous, and the rows consecutive and a multiple of eight."""
        builder = self.builder
        last = builder.sub(self.count, I64(1))
        span = builder.sub(self._locate_row(last), self._locate_row(I64(0)))
        is_contiguous = builder.icmp_signed("==", self.row_stride, self.size)
        is_consecutive = builder.icmp_signed("==", span, builder.mul(last, self.size))
        is_in_eights = builder.icmp_signed("==", builder.and_(self.count, I64(7)), I64(0))
        return builder.and_(is_contiguous, builder.and_(is_consecutive, is_in_eights))

    def _copy_squares(self) -> None:
        """Eight rows of eight columns at a time, as a data frame's are best read."""
        builder = self.builder
        with self._by_eights(self.n_columns) as (column, _):
            offsets = self._offsets_from(column)
            with self._by_eights(self.count) as (index, _):
                places = [builder.add(self._locate_row(index), offset) for offset in offsets]
                self._fetch_a_column(places[0])
                runs = [builder.load_as(self.vector, place) for place in places]
                for row, stored in enumerate(transposed(builder, runs)):
                    self._write_masked(stored, builder.add(index, I64(row)), column)

    def _fetch_a_column(self, corner: Value) -> None:
        """Eight lines of one of a square's columns, each in turn: memory gives those sooner than
        a line of each."""
        builder = self.builder
        turn = builder.and_(builder.lshr(corner, I64(6)), I64(7))
        start = builder.add(corner, builder.mul(turn, self.stride))
        for line in range(8):
            builder.prefetch(builder.add(start, I64(_BYTES_AHEAD + 64 * line)))


@primitive(types.int64)
def _emit_loader(caller: Builder) -> Value:
    function = ir.Function(caller.module, SIGNATURE, "gpukmeans_row_loader")
    function.linkage = "internal"
    builder = Builder(caller.context, ir.IRBuilder(function.append_basic_block()))
    kind, n_columns, *_ = function.args[-len(FIELDS) :]
    builder.assume(builder.icmp_signed(">", n_columns, I64(0)))
    for index, dtype in enumerate(KINDS):
        with builder.if_then(builder.icmp_signed("==", kind, I64(index))):
            _Loops(builder, dtype).emit()
            builder.ret_void()
    builder.ret_void()
    return caller.ptrtoint(function, I64)


@cache
@generic_kernel
def find_loader() -> int:
    """Its address."""
    return _emit_loader()
