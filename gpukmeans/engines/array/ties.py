"""Rows whose nearest centre a screen leaves open, for NumPy or CuPy."""

import math

import numpy as np

from gpukmeans.core.arrays import ScaledRows, chunks, convert, module_of, to_host, widened_on_gpu
from gpukmeans.core.distances import exact_distances, paired_distances, summation_slack
from gpukmeans.core.formulas import round_to_grid
from gpukmeans.core.types import Array, Labels, Matrix

_MIN_TERMS_TO_SIFT = 2**17
"""The host adds up fewer before a GPU has sifted them."""


def sole_candidates(is_candidate: Array, marks: Array) -> tuple[Array, Array]:
    """The mark of each column's candidate, and the columns that have several.

    The marks count from k. Summed over a column's candidates, they stay below 2k only if there is
    just one. That gives the argmin and its certainty in a single product.
    """
    sums = marks @ is_candidate.astype(marks.dtype)
    return sums, (sums >= 2 * len(marks)).nonzero()[0]


class Undecided:
    """Rechecks the rows of many chunks at once, since that takes as many calls as for one."""

    def __init__(self, rows: Array | ScaledRows, centers: Matrix, labels: Labels) -> None:
        self.rows, self.centers, self.labels = rows, centers, labels
        self.xp = xp = module_of(labels)
        self._max_cells = min(2**14 if xp is np else 2**19, len(labels) * len(centers))
        self._n_rows = self._n_cells = 0

    def add(self, start: int, listed: Array, is_candidate: Array) -> None:
        """Take on the listed rows of the chunk at `start`, each a column of `is_candidate`."""
        xp, cells = self.xp, is_candidate.T[listed].ravel().nonzero()[0]
        if self._n_cells + len(cells) > self._max_cells:
            self.recheck()
        if not self._n_rows:
            room = max(self._max_cells, len(cells))
            self._indices, self._cells = xp.empty(room // 2, np.int64), xp.empty(room, np.int64)
        n_rows, n_cells = self._n_rows, self._n_cells
        self._n_rows, self._n_cells = n_rows + len(listed), n_cells + len(cells)
        xp.add(listed, start, out=self._indices[n_rows : self._n_rows])
        xp.add(cells, n_rows * len(self.centers), out=self._cells[n_cells : self._n_cells])

    def recheck(self) -> None:
        """Write the exact labels of the rows that were added."""
        if not self._n_rows:
            return
        xp, n_features = self.xp, self.centers.shape[1]
        indices, centers = self._indices[: self._n_rows], widened_on_gpu(self.centers)
        owners, clusters = xp.divmod(self._cells[: self._n_cells], len(centers))
        self._n_rows = self._n_cells = 0
        # CuPy 14.0 has no `minimum.at` for int64.
        clusters, winners = clusters.astype(np.int32), xp.full(len(indices), len(centers), np.int32)
        if xp is not np and len(owners) * n_features >= _MIN_TERMS_TO_SIFT:
            # A GPU adds in any order much sooner than in column order, and most ties are only near.
            squares, listed = xp.empty(len(owners)), indices[owners]
            for pairs in chunks(xp, len(owners), n_features):
                squares[pairs] = paired_distances(
                    self.rows[listed[pairs]], centers[clusters[pairs]]
                )
            kept = _near_lowest(squares, owners, len(indices), summation_slack(n_features))
            owners, clusters = owners[kept], clusters[kept]
            winners[owners] = clusters
            kept = (xp.bincount(owners)[owners] > 1).nonzero()[0]
            owners, clusters = owners[kept], clusters[kept]
            winners[owners] = len(centers)
        if len(owners):
            squares = exact_distances(self.rows, indices[owners], centers, clusters)
            kept = _near_lowest(squares, owners, len(indices), 0)
            xp.minimum.at(winners, owners[kept], clusters[kept])
        self.labels[indices] = winners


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
