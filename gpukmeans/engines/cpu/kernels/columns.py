"""Reading consecutive rows column by column, so that each lane of a vector is a row."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpukmeans.engines.cpu.kernels.copier import FLOAT32, FLOAT64, UINT8
from gpukmeans.engines.cpu.kernels.memory import IN_ORDER, Layout, read_rows
from gpukmeans.engines.cpu.kernels.tiles import PANEL, TILE_ROWS
from gpukmeans.engines.jit.compiler import inlined, routine
from gpukmeans.engines.jit.pointers import (
    Ptr,
    address_of,
    as_pointer,
    at,
    load,
    prefetch_address,
    store,
    type_of,
)
from gpukmeans.engines.jit.simd import (
    I64,
    Vector,
    convert,
    converted,
    emits,
    join,
    minimum,
    primitive,
    shuffle,
)

SPAN = 8 * TILE_ROWS
"""The rows of a column: as float32, four registers on x86."""


@inlined
def is_read_in_place(rows: Layout) -> bool:
    """Whether `read_columns` does without a detour through padded rows."""
    return rows.is_plain != 0 and rows.kind in (FLOAT32, FLOAT64, UINT8)


@primitive
def _copy_four_columns(_: Any, address: Any, stride: Any, stored: Any, columns: Any) -> Any:
    """Of 16 rows that start `stride` bytes apart."""

    def emit(context: Any, builder: Any, base: Any, step: Any, _: Any, out: Any) -> None:
        four = ir.VectorType(context.get_value_type(stored.dtype), 4).as_pointer()
        starts = (builder.add(base, builder.mul(step, I64(row))) for row in range(PANEL))
        square = join(builder, [builder.load(builder.inttoptr(x, four), align=1) for x in starts])
        vector = context.get_value_type(Vector(columns.dtype, PANEL))
        for column in range(4):
            values = shuffle(builder, square, range(column, 4 * PANEL, 4))
            target = builder.bitcast(builder.gep(out, [I64(column * SPAN)]), vector.as_pointer())
            wide = converted(builder, values, stored.dtype, columns.dtype, vector)
            builder.store(wide, target, align=1)

    return emits(types.none, (types.int64, types.int64, stored, columns), emit)


@inlined
def _copy_sixteen(
    address: int, row_stride: int, column_stride: int, size: int, stored: Any, n: int, out: Ptr
) -> None:
    """`n` columns of 16 rows of the type `stored`. One of the strides is its `size`."""
    if column_stride == size:
        for column in range(0, n, 4):
            _copy_four_columns(address + column * size, row_stride, stored, at(out, column * SPAN))
    else:
        for column in range(n):
            start = address + column * column_stride
            prefetch_address(start + 2 * SPAN * size)
            values = load(as_pointer(start, stored), 0, PANEL)
            store(out, column * SPAN, convert(values, type_of(out)))


@routine
def read_columns(rows: Layout, start: int, padded: Ptr, out: Ptr) -> None:
    """Put column c of the `SPAN` rows from `start` on at `out[c * SPAN]`.

    `out` needs room for a multiple of 4 columns. Lanes past the last row hold anything. `padded`
    is a buffer for `read_rows`, whose batch must be 16.
    """
    n_left, n_columns = rows.n_rows - start, rows.n_columns
    for row in range(0, minimum(n_left, SPAN), PANEL):
        kind, address = rows.kind, rows.address + (start + row) * rows.row_stride
        steps = rows.row_stride, rows.column_stride
        # Reading by fours runs up to three values past a row's end, which later rows must cover.
        if not (is_read_in_place(rows) and row + PANEL + 3 <= n_left):
            read_rows(rows, start, at(IN_ORDER, 0), row, minimum(n_left, SPAN), padded)
            kind, address, steps = FLOAT64, address_of(padded), (8 * rows.pitch, 8)
        if kind == FLOAT32:
            _copy_sixteen(address, steps[0], steps[1], 4, np.float32, n_columns, at(out, row))
        elif kind == FLOAT64:
            _copy_sixteen(address, steps[0], steps[1], 8, np.float64, n_columns, at(out, row))
        else:
            _copy_sixteen(address, steps[0], steps[1], 1, np.uint8, n_columns, at(out, row))
