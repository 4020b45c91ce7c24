"""Single passes that keep no state: the value range, fetching rows, and distances."""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import span
from gpukmeans.engines.cuda.kernels.rows import Rows, direct_distances, load_rows, paired_distances

DISTANCE_TILE = tl.constexpr(64)


@triton.jit
def scan_value_range(
    rows: Rows,
    extremes: Pointer,  # (n_programs, 2): bits of the smallest non-zero and of the largest
    infinity: Scalar,  # its bits
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compares bit patterns, in which NaN is above infinity: `tl.maximum` would drop it."""
    program = tl.program_id(0)
    largest = tl.zeros((ROWS, COLUMNS), infinity.dtype)
    smallest = largest + infinity
    for tile in range(program, tl.cdiv(rows.n_rows, ROWS), tl.num_programs(0)):
        indices, _ = span(tile * ROWS, rows.n_rows, ROWS)
        for start in range(0, rows.n_features, COLUMNS):
            values = load_rows(rows, indices[:, None], start + tl.arange(0, COLUMNS)[None, :])
            bits = values.to(infinity.dtype, bitcast=True) & (infinity | (infinity - 1))
            largest = tl.maximum(largest, bits)
            smallest = tl.minimum(smallest, tl.where(bits > 0, bits, infinity))
    tl.store(extremes + 2 * program, tl.min(smallest))
    tl.store(extremes + 2 * program + 1, tl.max(largest))


@triton.jit
def copy_rows(
    indices: Pointer,  # (n_programs,)
    taken: Pointer,  # (n_programs, n_features)
    rows: Rows,
    COLUMNS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    # Out-of-range indices wrap around, as in CuPy.
    index = (tl.load(indices + place) % rows.n_rows + rows.n_rows) % rows.n_rows
    for start in range(0, rows.n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = load_rows(rows, index, columns)
        tl.store(taken + place * rows.n_features + columns, values, mask=columns < rows.n_features)


@triton.jit
def measure_own_centers(
    rows: Rows,
    centers: Pointer,
    labels: Pointer,  # (n_rows,)
    squared_distances: Pointer,  # (n_rows,)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    clusters = tl.load(labels + indices)
    squares = paired_distances(rows, indices, centers, clusters, None, tl.float64, COLUMNS)
    tl.store(squared_distances + indices, squares, mask=is_row)


@triton.jit
def measure_distances(
    rows: Rows,
    centers: Rows,  # stored by columns, so that neighbouring threads read neighbouring values
    distances: Pointer,  # (n_rows, n_clusters)
) -> None:
    """By differences, since a product can't give a small distance to four digits."""
    n_clusters = centers.n_rows
    n_across = tl.cdiv(n_clusters, DISTANCE_TILE)
    down, across = tl.program_id(0) // n_across, tl.program_id(0) % n_across
    indices, is_row = span(down * DISTANCE_TILE, rows.n_rows, DISTANCE_TILE)
    clusters, is_cluster = span(across * DISTANCE_TILE, n_clusters, DISTANCE_TILE)
    # Unclamped, so that the compiler sees neighbouring addresses.
    columns = across * DISTANCE_TILE + tl.arange(0, DISTANCE_TILE)
    tl.store(
        distances + indices[:, None].to(tl.int64) * n_clusters + columns[None, :],
        direct_distances(rows, indices[:, None], centers, clusters[None, :]),
        mask=is_row[:, None] & is_cluster[None, :],
    )
