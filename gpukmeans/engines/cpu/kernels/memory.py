"""Reading the user's rows as they lie, whatever their type and strides, and writing results.

The type is a run-time value, so each kernel is compiled once for all inputs.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.core.arrays import ScaledRows
from gpukmeans.engines.cpu.kernels.copier import COPIER, DOUBLES, FLOAT32, KINDS, Shape, find_copier
from gpukmeans.engines.jit.allocation import round_up
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at, load, prefetch_address, store
from gpukmeans.engines.jit.simd import I32, I64, Vector, broadcast, call, emits, minimum, primitive

MAX_ROWS = 2048
"""In a block."""
LIST = MAX_ROWS + 32
"""Room for a list of a block's rows, with what `append_rows` and the last tile write past it."""

MAX_NARROW_COLUMNS = 32
"""Rows up to this long are always coded 16 at a time, one in each lane."""
MAX_COLUMNS_IN_LANES = 64
"""And these are, if there are very few centres."""

BYTES_AHEAD = 4096
"""How far ahead consecutive rows are fetched."""

IN_ORDER = np.arange(LIST, dtype=np.uint16)
"""The list of all rows of a block."""


class _Fields(NamedTuple):
    address: int
    kind: int
    n_rows: int
    n_columns: int
    row_stride: int
    column_stride: int
    pitch: int
    """The length of a row as float64: a multiple of 16, with at least one zero at the end."""
    block: int
    """Rows that a thread takes at a time: a power of two whose codes fit the second-level cache."""
    batch: int
    """Rows that are read at a time, and fit the first-level cache."""
    lead: int
    """How many rows ahead of the one being read are being fetched."""
    scales: int
    """The address of a float64 factor for each row, or 0."""
    is_plain: int
    """Whether the rows are unscaled, rise in memory, and have adjacent rows or columns."""
    copier: int
    """The address of the function that reads the rows."""


class Layout(_Fields):
    """Where a two-dimensional array lies. Kernels see the numbers alone."""

    owner: object
    """Keeps the memory alive."""


def locate(array: np.ndarray | ScaledRows, *, min_batch: int = 1) -> Layout:
    stored, scales = array, 0
    if isinstance(array, ScaledRows):
        stored, scales = array.stored, array.scales.ctypes.data
    assert isinstance(stored, np.ndarray)
    n_rows, n_columns = stored.shape
    pitch = round_up(n_columns + 1, 16)
    block = 1 << min(max(min(2**18 // pitch, n_rows // 16), 256), MAX_ROWS).bit_length() - 1
    is_by_columns = stored.strides[0] == stored.itemsize  # then a cache line holds 16 rows
    is_by_sixteen = n_columns <= MAX_COLUMNS_IN_LANES or (is_by_columns and pitch <= 2**12)
    batch = 16 if is_by_sixteen else max(1024 // pitch, min_batch)
    place = stored.ctypes.data, KINDS.index(stored.dtype)
    row_stride, column_stride = stored.strides
    is_rising = row_stride > 0 == row_stride % stored.itemsize
    is_plain = int(is_rising and not scales and stored.itemsize in stored.strides)
    lead = max(-(-1024 // pitch), batch if is_by_columns else 0)
    reading = pitch, block, batch, lead, scales, is_plain, find_copier()
    matrix = Layout(*place, n_rows, n_columns, row_stride, column_stride, *reading)
    matrix.owner = array
    return matrix


@primitive
def _copy_rows(
    _: Any, matrix: Any, base: Any, listed: Any, count: Any, n_listed: Any, out: Any
) -> Any:
    def emit(context: Any, builder: Any, packed: Any, *values: Any) -> None:
        rows = Layout(*cgutils.unpack_tuple(builder, packed))
        shape = (getattr(rows, name) for name in Shape._fields)
        builder.call(builder.inttoptr(rows.copier, COPIER.as_pointer()), [*values, *shape])

    return emits(types.none, (matrix, types.int64, listed, types.int64, types.int64, out), emit)


@inlined
def block_span(rows: Layout, block: int) -> tuple[int, int]:
    """A block's first row and number of rows."""
    return block * rows.block, minimum(rows.n_rows - block * rows.block, rows.block)


@routine
def read_rows(rows: Layout, start: int, listed: Ptr, first: int, count: int, out: Ptr) -> int:
    """Copy a batch of the rows `start + listed[first:count]` to `out`, and give their number.

    They lie `pitch` apart, and padding stays zero. Later rows of the list are fetched meanwhile.
    """
    base, end = rows.address + start * rows.row_stride, minimum(first + rows.batch, count)
    if first == 0:
        for index in range(1, minimum(count, rows.lead)):
            for column in range(0, rows.n_columns, DOUBLES):
                prefetch_address(
                    base + listed[index] * rows.row_stride + column * rows.column_stride
                )
    _copy_rows(rows, base, at(listed, first), end - first, count - first, out)
    if rows.scales:
        for index in range(end - first):
            scale = as_pointer(rows.scales, np.float64)[start + listed[first + index]]
            row = at(out, index * rows.pitch)
            for column in range(0, rows.n_columns, DOUBLES):
                store(row, column, load(row, column, DOUBLES) * scale)
    return end - first


@inlined
def read_row(rows: Layout, row: int, out: Ptr) -> None:
    read_rows(rows, row, at(IN_ORDER, 0), np.int64(0), np.int64(1), out)


@primitive
def write_values(_: Any, matrix: Any, row: Any, column: Any, values: Any) -> Any:
    """Store float64 lanes in a C-contiguous float32 or float64 matrix, up to the row's end."""
    assert isinstance(values, Vector)

    def emit(context: Any, builder: Any, packed: Any, row: Any, column: Any, wide: Any) -> None:
        fields = Layout(*cgutils.unpack_tuple(builder, packed))
        start = builder.add(fields.address, builder.mul(row, fields.row_stride))
        lanes = ir.Constant(ir.VectorType(I64, values.lanes), list(range(values.lanes)))
        room = broadcast(builder, builder.sub(fields.n_columns, column), values.lanes)
        mask = builder.icmp_signed("<", lanes, room)

        def write(vector: Any) -> None:
            base = builder.inttoptr(start, vector.type.element.as_pointer())
            pointer = builder.bitcast(builder.gep(base, [column]), vector.type.as_pointer())
            operands = vector, pointer, I32(1), mask
            over = [vector.type, pointer.type]
            call(builder, "llvm.masked.store", ir.VoidType(), *operands, over=over)

        is_float32 = builder.icmp_signed("==", fields.kind, I64(FLOAT32))
        with builder.if_else(is_float32) as (narrow, full):
            with narrow:
                write(builder.fptrunc(wide, ir.VectorType(ir.FloatType(), values.lanes)))
            with full:
                write(wide)

    return emits(types.none, (matrix, types.int64, types.int64, values), emit)
