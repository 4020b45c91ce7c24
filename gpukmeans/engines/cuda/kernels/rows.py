"""Reading the rows as they are stored, and measuring from them by direct differences."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import INFINITY, count_true


class Rows(NamedTuple):
    """A matrix as kernels see it."""

    start: Any
    n_rows: Any
    n_features: Any
    strides: Any  # in values: of rows and, unless it is 1, of columns
    scales: Any = ()  # nothing, or one array: a float64 factor for each row


@triton.jit
def load_stored(rows: Rows, indices: Block, columns: Block) -> Block:
    """The only read of X. Indices and columns broadcast; columns past the end give zero."""
    steps = tl.cast(columns, tl.int64) * rows.strides[1] if len(rows.strides) == 2 else columns
    cells = rows.start + tl.cast(indices, tl.int64) * rows.strides[0] + steps
    return tl.load(cells, mask=columns < rows.n_features, other=0)


@triton.jit
def load_rows(rows: Rows, indices: Block, columns: Block) -> Block:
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
def as_rows(centers: Pointer, n_features: Scalar) -> Rows:
    """Contiguous centres."""
    return Rows(centers, n_features * 0, n_features, (n_features,), ())


@triton.jit
def load_centers(centers: Pointer, n_features: Scalar, clusters: Block, columns: Block) -> Block:
    return load_stored(as_rows(centers, n_features), clusters, columns)


@triton.jit
def sum_by_pairs(terms: Block) -> Block:
    """Each row's total. The order of a plain sum would follow the layout of the loads."""
    for _ in tl.static_range(6):
        if terms.shape[1] > 2:
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2)), 2)
    return tl.sum(terms, 1)


@triton.jit
def paired_distances(
    rows: Rows,
    indices: Block,
    centers: Pointer,
    clusters: Block,
    scale: Scalar,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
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
    indices: Block,
    centers: Rows,
    clusters: Block,
    TYPE: tl.constexpr,
    UNROLL: tl.constexpr = 2,  # 1 where it seldom runs, and so should compile quickly
) -> Block:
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
def direct_distances(rows: Rows, indices: Block, centers: Rows, clusters: Block) -> Block:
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
