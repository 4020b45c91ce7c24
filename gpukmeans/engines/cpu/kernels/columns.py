"""Reading consecutive rows column by column, so that each lane of a vector is a row."""

import numpy as np
from llvmlite import ir
from numba import types

from gpukmeans.engines.cpu.kernels.layout import IN_ORDER, Layout, read_rows
from gpukmeans.engines.cpu.kernels.row_loader import FLOAT32, FLOAT64, UINT8
from gpukmeans.engines.cpu.kernels.tiles import PANEL, TILE_ROWS
from gpukmeans.engines.jit import pointers, simd
from gpukmeans.engines.jit.codegen import I64, Builder, Int64, Value, primitive
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at, load, prefetch, store

SPAN = 8 * TILE_ROWS
"""The rows of a column: as float32, four registers on x86."""


@inlined
def is_read_in_place(rows: Layout) -> bool:
    """Whether `read_columns` does without a detour through padded rows."""
    return rows.is_plain != 0 and rows.kind in (FLOAT32, FLOAT64, UINT8)


@primitive(types.none)
def _copy_four_columns(
    builder: Builder, address: Int64, stride: Int64, stored: types.Number, out: Value
) -> None:
    """Of 16 rows that start `stride` bytes apart."""
    four = ir.VectorType(builder.context.get_value_type(stored), 4)
    starts = (builder.add(address, builder.mul(stride, I64(row))) for row in range(PANEL))
    rows = builder.join([builder.load_as(four, start) for start in starts])
    for column, values in enumerate(builder.deal(rows, 4)):
        place = builder.gep(out, [I64(column * SPAN)])
        builder.store_at(place, builder.convert(values, stored, builder.kinds[-1].dtype))


@inlined
def _copy_sixteen(
    address: int, strides: tuple[int, int], size: int, stored: type, n_columns: int, out: Ptr
) -> None:
    """Of 16 rows of the type `stored`. One of the strides is its `size`."""
    if strides[1] == size:
        for column in range(0, n_columns, 4):
            _copy_four_columns(address + column * size, strides[0], stored, at(out, column * SPAN))
    else:
        for column in range(n_columns):
            start = address + column * strides[1]
            prefetch(start, 2 * SPAN * size)
            values = load(as_pointer(start, stored), 0, PANEL)
            store(out, column * SPAN, simd.convert(values, pointers.type_of(out)))


@routine
def read_columns(rows: Layout, start: int, padded: Ptr, out: Ptr) -> None:
    """Put column c of the `SPAN` rows from `start` on at `out[c * SPAN]`.

    `out` needs room for a multiple of 4 columns. Lanes past the last row hold anything. `padded`
    is a buffer for `read_rows`, whose batch must be 16.
    """
    count = simd.minimum(rows.n_rows - start, SPAN)
    for row in range(0, count, PANEL):
        kind, address = rows.kind, rows.address + (start + row) * rows.row_stride
        strides = rows.row_stride, rows.column_stride
        # Reading by fours runs up to three values past a row's end, which later rows must cover.
        if not (is_read_in_place(rows) and start + row + PANEL + 3 <= rows.n_rows):
            read_rows(rows, start, at(IN_ORDER, 0), row, count, padded)
            kind, address, strides = FLOAT64, pointers.address_of(padded), (8 * rows.pitch, 8)
        if kind == FLOAT32:
            _copy_sixteen(address, strides, 4, np.float32, rows.n_columns, at(out, row))
        elif kind == FLOAT64:
            _copy_sixteen(address, strides, 8, np.float64, rows.n_columns, at(out, row))
        else:
            _copy_sixteen(address, strides, 1, np.uint8, rows.n_columns, at(out, row))
