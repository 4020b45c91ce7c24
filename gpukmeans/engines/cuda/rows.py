"""Reading the rows as they are stored, and measuring from them by direct differences."""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from gpukmeans.core.arrays import ScaledRows, center_dtype, module_of
from gpukmeans.core.types import Floats
from gpukmeans.engines.cuda.launcher import ALIGNMENT, Launch, Multiple, describe_card
from gpukmeans.engines.cuda.lists import count_true

MAX_NARROW_FEATURES = 8
"""Up to here, direct differences cost no more than a matrix product's argmin."""

INFINITY = tl.constexpr(float("inf"))


class Rows(NamedTuple):
    """A matrix as kernels see it."""

    start: Any
    n_rows: Any
    n_features: Any
    strides: Any
    """In values: of rows and, unless it is 1, of columns."""
    scales: Any = ()
    """Nothing, or one array: a float64 factor for each row."""


def _narrowest(stride: int) -> np.signedinteger:
    """A 64-bit product of two 32-bit factors is one instruction."""
    return np.int32(stride) if abs(stride) < 2**31 else np.int64(stride)


def describe_rows(array: Any) -> Rows:
    if isinstance(array, ScaledRows):
        scales = module_of(array).ascontiguousarray(array.scales)
        return describe_rows(array.stored)._replace(scales=(scales,))
    n_rows, n_features = array.shape
    row_stride, column_stride = (_narrowest(stride // array.itemsize) for stride in array.strides)
    if column_stride != 1:
        return Rows(array, n_rows, n_features, (row_stride, column_stride))
    vector = ALIGNMENT // array.itemsize
    if array.data.ptr % ALIGNMENT or row_stride % vector or n_features % vector:
        return Rows(array, n_rows, n_features, (row_stride,))
    return Rows(array, n_rows, Multiple(n_features, vector), (Multiple(row_stride, vector),))


def is_aligned(rows: Rows) -> bool:
    """Whether rows load as vectors. Otherwise each value takes registers for its own address."""
    return isinstance(rows.n_features, Multiple)


class Source:
    """The rows and their card, with what every launch over them needs."""

    def __init__(self, array: Any, weights: Floats | None) -> None:
        self.array, self.weights, self.xp = array, weights, module_of(array)
        self.n_rows, self.n_features = array.shape
        self.dtype = center_dtype(array.dtype)
        self.rows = describe_rows(array)
        self.card = describe_card(self.rows.start.device.id)
        self.is_narrow = self.n_features <= MAX_NARROW_FEATURES

    def tile(self, n_values: int) -> dict[str, Any]:
        """The shape of a tile of `n_values` for kernels that walk along rows."""
        columns = 4 if self.is_narrow else 32
        return {"ROWS": n_values // columns, "COLUMNS": columns}

    def bind(self, kernel: Any, n_programs: int, *arguments: Any, **options: Any) -> Launch:
        return Launch(kernel, self.card, n_programs, *arguments, **options)

    def resident_programs(self, n_tiles: int, per_processor: int) -> int:
        """How many programs to start for a kernel whose programs each loop over tiles."""
        return min(n_tiles, per_processor * self.card.n_processors)


def n_blocks(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit
def load_stored(rows: Rows, indices: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The only read of X. Indices and columns broadcast; columns past the end give zero."""
    steps = tl.cast(columns, tl.int64) * rows.strides[1] if len(rows.strides) == 2 else columns
    cells = rows.start + tl.cast(indices, tl.int64) * rows.strides[0] + steps
    return tl.load(cells, mask=columns < rows.n_features, other=0)


@triton.jit
def load_rows(rows: Rows, indices: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`load_stored`, scaled if the rows are, in the type of the centres."""
    values = load_stored(rows, indices, columns)
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    elif values.dtype != tl.float64:
        values = values.to(tl.float32)
    if len(rows.scales) == 1:
        values = values.to(tl.float64) * tl.load(rows.scales[0] + indices)
    return values


@triton.jit
def as_rows(centers: tl.tensor, n_features: tl.tensor) -> Rows:
    """Contiguous centres."""
    return Rows(centers, n_features * 0, n_features, (n_features,), ())


@triton.jit
def load_centers(
    centers: tl.tensor, n_features: tl.tensor, clusters: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return load_stored(as_rows(centers, n_features), clusters, columns)


@triton.jit
def sum_by_pairs(terms: tl.tensor) -> tl.tensor:
    """Each row's total. The order of a plain sum would follow the layout of the loads."""
    for _ in tl.static_range(6):
        if terms.shape[1] > 2:
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2)), 2)
    return tl.sum(terms, 1)


@triton.jit
def paired_distances(
    rows: Rows,
    indices: tl.tensor,
    centers: tl.tensor,
    clusters: tl.tensor,
    scale: tl.tensor,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The squared distance from each row to its centre, after scaling unless `scale` is None."""
    total = tl.zeros((indices.shape[0], COLUMNS), TYPE)
    for start in range(0, rows.n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        gaps = load_rows(rows, indices[:, None], columns).to(TYPE)
        gaps -= load_centers(centers, rows.n_features, clusters[:, None], columns).to(TYPE)
        if scale is not None:
            gaps *= scale.to(TYPE)
        total = tl.fma(gaps, gaps, total)
    return sum_by_pairs(total)


@triton.jit
def ordered_distances(
    rows: Rows,
    indices: tl.tensor,
    centers: Rows,
    clusters: tl.tensor,
    TYPE: tl.constexpr,
    UNROLL: tl.constexpr = 2,  # 1 where it seldom runs, and so should compile quickly
) -> tl.tensor:
    """Squared distances added in column order. In float64, those that define a label.

    `indices` and `clusters` broadcast against each other.
    """
    total = tl.zeros((indices + clusters).shape, TYPE)
    for column in tl.range(0, rows.n_features, loop_unroll_factor=UNROLL):
        values = load_rows(rows, indices, column).to(TYPE)
        gaps = values - load_stored(centers, clusters, column).to(TYPE)
        if tl.float64 == TYPE:
            total += gaps * gaps
        else:
            total = tl.fma(gaps, gaps, total)
    return total


@triton.jit
def direct_distances(
    rows: Rows, indices: tl.tensor, centers: Rows, clusters: tl.tensor
) -> tl.tensor:
    """Roots of `ordered_distances`, in the centres' type and to its promised accuracy."""
    squares = ordered_distances(rows, indices, centers, clusters, centers.start.dtype.element_ty)
    distances = tl.sqrt(squares)
    if squares.dtype == tl.float32:
        # Squares may have left float32's range, and 2048 roundings use up the tolerance.
        n_unsafe = count_true((squares < 2.0**-100) | (squares == INFINITY))
        if (n_unsafe > 0) | (rows.n_features > 2048):
            exact = ordered_distances(rows, indices, centers, clusters, tl.float64, 1)
            distances = tl.sqrt(exact).to(tl.float32)
    return distances
