"""Squared distances from sparse rows to dense centres, one centre for each row.

The distance has two parts: Σ(x − c)² over the row's entries, and Σc² over the other columns. The
quick way to the second is to subtract from ‖c‖², which cancels if the row is near the centre.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.core.arrays import chunks, convert, module_of, squared_norms, widened_on_gpu
from gpukmeans.core.formulas import round_to_grid
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Matrix

TOLERANCE = 1e-9
"""The most that a squared distance is off, relatively."""


class Centers(NamedTuple):
    points: Array
    norms: Array
    """Squared, in float64."""
    lengths: Array
    """float64: how many of each one's values aren't zero."""
    slacks: Array


def slack(length: Any, norm: Any) -> Any:
    """A point's share of the bound on the error of ‖x‖² + ‖c‖² − 2 x·c, added in any order.

    With unit roundoff u, a squared norm of m terms is off by at most m u ‖x‖². The product has
    no more terms than either point, and 2 |x·c| ≤ ‖x‖² + ‖c‖², so it adds as much again to each
    share. The constants cover the last few operations, and underflow.
    """
    return (length + 8) * (norm * 2.0**-52 + 2.0**-1070)


def measure_centers(points: Matrix) -> Centers:
    xp = module_of(points)
    norms, lengths = xp.empty(len(points)), xp.empty(len(points))
    for chunk in chunks(xp, *points.shape, min_rows=1):
        part = widened_on_gpu(points[chunk])
        norms[chunk] = squared_norms(part.astype(np.float64, copy=False))
        lengths[chunk] = (part != 0).sum(axis=1)
    return Centers(points, norms, lengths, slack(lengths, norms))


def estimate_distances(
    rows: SparseRows, centers: Centers, clusters: Array, tolerance: float
) -> Array:
    """The quick way. It gives NaN where it can't vouch for the relative `tolerance`."""
    xp = rows.xp
    met = convert(centers.points.take(rows.cells(clusters)), np.float64)
    is_covered = rows.row_sums((met != 0).astype(np.float64)) == centers.lengths[clusters]
    squares = rows.row_sums(xp.square(widened_on_gpu(rows.entries) - met))
    squares += xp.where(is_covered, 0.0, centers.norms[clusters] - rows.row_sums(met * met))
    return xp.where(is_covered | (squares * tolerance > centers.slacks[clusters]), squares, np.nan)


def distances_without_cancellation(rows: SparseRows, points: Array, clusters: Array) -> Array:
    """Subtract exactly, bin by bin of the centres' squares, until what is left is negligible."""
    xp = rows.xp
    involved, clusters = xp.unique(clusters, return_inverse=True)
    points = widened_on_gpu(points[involved])
    met = points.take(rows.cells(clusters)).astype(np.float64, copy=False)
    squares = rows.row_sums(xp.square(widened_on_gpu(rows.entries) - met))
    # Of hashed features, most columns are zero in every centre.
    left = points.take(xp.flatnonzero((points != 0).any(axis=0)), axis=1).astype(np.float64)
    left *= left
    met *= met
    sizes = left.sum(axis=1)
    while bool((sizes[clusters] > squares * 2.0**-45).any()):
        # On a grid this coarse, all of a centre's parts add up without rounding.
        coarse = round_to_grid(left, 4 * sizes[:, None])
        coarse_met = round_to_grid(met, rows.spread(4 * sizes[clusters]))
        squares += coarse.sum(axis=1)[clusters] - rows.row_sums(coarse_met)
        left -= coarse
        met -= coarse_met
        sizes = xp.abs(left).sum(axis=1)
    return squares


def exact_distances(
    rows: SparseRows, indices: np.ndarray, centers: SparseRows, clusters: np.ndarray
) -> np.ndarray:
    """On the host, the distances that define labels. Columns where both are zero add nothing."""
    squares = np.empty(len(indices))
    for chunk in chunks(np, len(indices), rows.mean_length + centers.mean_length):
        # SciPy merges sorted rows into sorted rows, and bincount adds in order.
        gaps = rows[indices[chunk]].astype(np.float64).matrix - centers[clusters[chunk]].matrix
        pairs = np.arange(gaps.shape[0]).repeat(np.diff(gaps.indptr))
        squares[chunk] = np.bincount(pairs, gaps.data * gaps.data, gaps.shape[0])
    return squares
