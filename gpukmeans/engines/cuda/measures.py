"""Single passes that keep no state: magnitudes, fetching rows, errors and distances."""

import numpy as np
import triton
import triton.language as tl

from gpukmeans.core.arrays import to_host
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.types import Array
from gpukmeans.engines.cuda.launcher import Later, Launch
from gpukmeans.engines.cuda.lists import span
from gpukmeans.engines.cuda.rows import (
    Rows,
    Source,
    direct_distances,
    load_rows,
    n_blocks,
    paired_distances,
)

_DISTANCE_TILE = tl.constexpr(64)


@triton.jit
def scan_value_range(
    rows: Rows,
    extremes: tl.tensor,  # (n_programs, 2): bits of the smallest non-zero and of the largest
    infinity: tl.tensor,  # its bits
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


def find_value_range(source: Source) -> ValueRange:
    tile = source.tile(2048)
    n_programs = source.resident_programs(n_blocks(source.n_rows, tile["ROWS"]), 8)
    infinity = source.dtype.type(np.inf).view(f"i{source.dtype.itemsize}")
    extremes = source.xp.empty((n_programs, 2), infinity.dtype)
    source.bind(scan_value_range, n_programs, source.rows, extremes, infinity, **tile)()
    smallest, largest = to_host(extremes).T
    return ValueRange(*np.array([smallest.min(), largest.max()]).view(source.dtype).tolist())


@triton.jit
def copy_rows(
    indices: tl.tensor,  # (n_programs,)
    taken: tl.tensor,  # (n_programs, n_features)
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


def bind_copy(source: Source, count: int) -> Launch:
    """Takes the indices of `count` rows, and the array to copy them to."""
    arguments = Later(np.int64), Later(source.dtype), source.rows
    return source.bind(copy_rows, count, *arguments, COLUMNS=128)


@triton.jit
def measure_errors(
    rows: Rows,
    centers: tl.tensor,
    labels: tl.tensor,  # (n_rows,)
    errors: tl.tensor,  # (n_rows,)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    indices, is_row = span(tl.program_id(0) * ROWS, rows.n_rows, ROWS)
    clusters = tl.load(labels + indices)
    squares = paired_distances(rows, indices, centers, clusters, None, tl.float64, COLUMNS)
    tl.store(errors + indices, squares, mask=is_row)


def find_errors(source: Source, centers: Array, labels: Array) -> Array:
    tile, errors = source.tile(1024), source.xp.empty(source.n_rows, np.float64)
    n_programs = n_blocks(source.n_rows, tile["ROWS"])
    source.bind(measure_errors, n_programs, source.rows, centers, labels, errors, **tile)()
    return errors


@triton.jit
def measure_distances(
    rows: Rows,
    centers: Rows,  # stored by columns, so that neighbouring threads read neighbouring values
    distances: tl.tensor,  # (n_rows, n_clusters)
) -> None:
    n_clusters = centers.n_rows
    n_across = tl.cdiv(n_clusters, _DISTANCE_TILE)
    down, across = tl.program_id(0) // n_across, tl.program_id(0) % n_across
    indices, is_row = span(down * _DISTANCE_TILE, rows.n_rows, _DISTANCE_TILE)
    clusters, is_cluster = span(across * _DISTANCE_TILE, n_clusters, _DISTANCE_TILE)
    # Unclamped, so that the compiler sees neighbouring addresses.
    columns = across * _DISTANCE_TILE + tl.arange(0, _DISTANCE_TILE)
    tl.store(
        distances + indices[:, None].to(tl.int64) * n_clusters + columns[None, :],
        direct_distances(rows, indices[:, None], centers, clusters[None, :]),
        mask=is_row[:, None] & is_cluster[None, :],
    )


def find_distances(source: Source, centers: Array) -> Array:
    n_clusters, size = len(centers), _DISTANCE_TILE.value
    distances = source.xp.empty((source.n_rows, n_clusters), centers.dtype)
    n_programs = n_blocks(source.n_rows, size) * n_blocks(n_clusters, size)
    by_columns = source.xp.ascontiguousarray(centers.T)
    given = Rows(by_columns, n_clusters, source.n_features, (1, n_clusters))
    source.bind(measure_distances, n_programs, source.rows, given, distances, n_warps=8)()
    return distances
