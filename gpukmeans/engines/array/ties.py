"""Rows whose nearest centre a screen leaves open, for NumPy or CuPy."""

import math

import numpy as np

from gpukmeans.core.arrays import ScaledRows, chunks, convert, module_of, to_host, widened_on_gpu
from gpukmeans.core.distances import exact_distances, paired_distances, summation_slack
from gpukmeans.core.formulas import round_to_grid
from gpukmeans.core.types import Array, Indices, Labels, Matrix

_MIN_TERMS_TO_SIFT = 2**17
"""The host adds up fewer before a GPU has sifted them."""


def sole_candidates(is_candidate: Array, marks: Array) -> tuple[Array, Array]:
    """The mark of each column's candidate, and the columns that have several.

    The marks count from k. Summed over a column's candidates, they stay below 2k only if there is
    just one. That gives the argmin and its certainty in a single product.
    """
    sums = marks @ is_candidate.astype(marks.dtype)
    return sums, (sums >= 2 * len(marks)).nonzero()[0]


def recheck(
    rows: Array | ScaledRows, indices: Indices, centers: Matrix, is_candidate: Array
) -> Labels:
    """The exact labels of the listed rows, each of which has a column of `is_candidate`."""
    xp, n_features, centers = module_of(indices), centers.shape[1], widened_on_gpu(centers)
    owners, clusters = xp.divmod(is_candidate.T.ravel().nonzero()[0], len(centers))
    # CuPy 14.0 has no `minimum.at` for int64.
    clusters, winners = clusters.astype(np.int32), xp.full(len(indices), len(centers), np.int32)
    if xp is not np and len(owners) * n_features >= _MIN_TERMS_TO_SIFT:
        # A GPU adds in any order much sooner than in column order, and most ties are only near.
        squares, listed = xp.empty(len(owners)), indices[owners]
        for pairs in chunks(xp, len(owners), n_features):
            squares[pairs] = paired_distances(rows[listed[pairs]], centers[clusters[pairs]])
        kept = _near_lowest(squares, owners, len(indices), summation_slack(n_features))
        owners, clusters = owners[kept], clusters[kept]
        winners[owners] = clusters
        kept = (xp.bincount(owners)[owners] > 1).nonzero()[0]
        owners, clusters = owners[kept], clusters[kept]
        winners[owners] = len(centers)
    if len(owners):
        squares = exact_distances(rows, indices[owners], centers, clusters)
        kept = _near_lowest(squares, owners, len(indices), 0)
        xp.minimum.at(winners, owners[kept], clusters[kept])
    return winners


def _near_lowest(squares: Array, owners: Array, n_owners: int, slack: float) -> Array:
    """The places of the squares that are within `slack`, relatively, of their owner's lowest."""
    xp = module_of(squares)
    lowest = xp.full(n_owners, np.inf)
    # By their bits, which order as the squares do: CuPy would round a float64 minimum to float32.
    xp.minimum.at(lowest.view(np.uint64), owners, squares.view(np.uint64))
    return (~(squares > (lowest * (1 + slack))[owners])).nonzero()[0]


def find_originals(points: Array, norms: Array) -> Array:
    """False for centres that are seen to repeat an earlier one, with which every row would tie."""
    xp = module_of(points)
    marks = to_host(norms) + 1j * to_host(points.argmax(axis=1))
    _, firsts, groups = np.unique(marks, return_index=True, return_inverse=True)
    suspects = np.flatnonzero(firsts[groups] != np.arange(len(points)))
    is_original = xp.ones(len(points), bool)
    for chunk in chunks(xp, len(suspects), points.shape[1]):
        later, earlier = xp.asarray(suspects[chunk]), xp.asarray(firsts[groups[suspects[chunk]]])
        differs = widened_on_gpu(points[later]) != widened_on_gpu(points[earlier])
        is_original[later] = differs.any(axis=1)
    return is_original


def are_scores_exact(points: list[Array | ScaledRows], largest: float, dtype: type) -> bool:
    """Whether the rows, centres and origin in `points` lie on a lattice that spares all rounding.

    If no value is above m, no partial sum of a score is above 12 m² n_features, and each is a
    multiple of the squared step.
    """
    if not 2.0**-50 < largest < 2.0**50:
        return False
    min_step = largest * math.sqrt(6 * points[0].shape[1] * float(np.finfo(dtype).eps))
    rounder = math.ldexp(1.5, math.frexp(min_step)[1] + 52)
    parts = (
        convert(array[chunk], np.float64, copy=False)
        for array in points
        for chunk in chunks(module_of(array), len(array), 2 * array.shape[1])
    )
    return all((round_to_grid(part, rounder) == part).all() for part in parts)
