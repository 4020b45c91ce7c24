"""Reading the user's rows as they lie, whatever their type and strides, and writing results.

The type is a run-time value, so each kernel is compiled once for all inputs.
"""

from typing import NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from gpukmeans.core.arrays import ScaledRows
from gpukmeans.core.types import Array
from gpukmeans.engines.cpu.kernels import row_loader
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.allocation import round_up
from gpukmeans.engines.jit.codegen import Builder, Int64, Value, primitive
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at, load, store, store_first
from gpukmeans.engines.jit.simd import DOUBLES, Vec

MAX_ROWS = 2048
"""In a block."""
MAX_BATCH = 16
LIST = MAX_ROWS + 32
"""Room for a list of a block's rows, with what `append_rows` and the last tile write past it."""
IN_ORDER = np.arange(LIST, dtype=np.uint16)
"""The list of all rows of a block."""

MAX_NARROW_COLUMNS = 32
"""Rows up to this long are always coded 16 at a time, one in each lane."""
MAX_COLUMNS_IN_LANES = 64
"""And these are, if there are very few centres."""

BYTES_AHEAD = 4096
"""How far ahead consecutive rows are fetched."""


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
    rows_ahead: int
    """How far ahead of the row being read another is being fetched."""
    scales: int
    """The address of a float64 factor for each row, or 0."""
    is_plain: int
    """Whether the rows are unscaled, rise in memory, and have adjacent rows or columns."""
    loader: int
    """The address of the row loader."""


class Layout(_Fields):
    """Where a two-dimensional array lies. Kernels see the numbers alone."""

    owner: object
    """Keeps the memory alive."""


def locate(array: Array | ScaledRows) -> Layout:
    stored, scales = array, 0
    if isinstance(array, ScaledRows):
        stored, scales = array.stored, array.scales.ctypes.data
    assert isinstance(stored, np.ndarray)
    (n_rows, n_columns), (row_stride, column_stride) = stored.shape, stored.strides
    pitch = round_up(n_columns + 1, 16)
    block = 1 << min(max(min(2**18 // pitch, n_rows // 16), 256), MAX_ROWS).bit_length() - 1
    is_by_columns = row_stride == stored.itemsize  # then a cache line holds 16 rows
    is_by_sixteen = n_columns <= MAX_COLUMNS_IN_LANES or (is_by_columns and pitch <= 2**12)
    batch = MAX_BATCH if is_by_sixteen else max(1024 // pitch, 1)
    rows_ahead = max(-(-1024 // pitch), batch if is_by_columns else 0)
    is_rising = row_stride > 0 == row_stride % stored.itemsize
    is_plain = int(is_rising and not scales and stored.itemsize in stored.strides)
    place = stored.ctypes.data, row_loader.KINDS.index(stored.dtype)
    reading = pitch, block, batch, rows_ahead, scales, is_plain, row_loader.find_loader()
    layout = Layout(*place, n_rows, n_columns, row_stride, column_stride, *reading)
    layout.owner = array
    return layout


@inlined
def block_span(rows: Layout, block: int) -> tuple[int, int]:
    """A block's first row and number of rows."""
    return block * rows.block, simd.minimum(rows.n_rows - block * rows.block, rows.block)


@primitive(types.none)
def _call_loader(
    builder: Builder, rows: Value, base: Int64, listed: Value, count: Int64, n: Int64, out: Value
) -> None:
    layout = Layout(*cgutils.unpack_tuple(builder, rows))
    fields = (getattr(layout, name) for name in row_loader.FIELDS)
    loader = builder.pointer_to(row_loader.SIGNATURE, layout.loader)
    builder.call(loader, [base, listed, count, n, out, *fields])


@routine
def read_rows(rows: Layout, start: int, listed: Ptr, first: int, count: int, out: Ptr) -> int:
    """Copy a batch of the rows `start + listed[first:count]` to `out`, and give their number.

    They lie `pitch` apart, and padding stays zero. Later rows of the list are fetched meanwhile.
    """
    base, n_read = rows.address + start * rows.row_stride, simd.minimum(count - first, rows.batch)
    _call_loader(rows, base, at(listed, first), n_read, count - first, out)
    if rows.scales:
        for index in range(n_read):
            scale = as_pointer(rows.scales, np.float64)[start + listed[first + index]]
            row = at(out, index * rows.pitch)
            for column in range(0, rows.n_columns, DOUBLES):
                store(row, column, load(row, column, DOUBLES) * scale)
    return n_read


@inlined
def read_row(rows: Layout, row: int, out: Ptr) -> None:
    read_rows(rows, row, at(IN_ORDER, 0), np.int64(0), np.int64(1), out)


@inlined
def write_values(matrix: Layout, row: int, column: int, values: Vec) -> None:
    """Store float64 lanes in a C-contiguous float32 or float64 matrix, up to the row's end."""
    address, room = matrix.address + row * matrix.row_stride, matrix.n_columns - column
    if matrix.kind == row_loader.FLOAT32:
        store_first(as_pointer(address, np.float32), column, simd.convert(values, np.float32), room)
    else:
        store_first(as_pointer(address, np.float64), column, values, room)
