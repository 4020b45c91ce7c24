"""Some of the rows, on the host, so that what they show is the same on every device."""

from typing import NamedTuple, Self, cast

import numpy as np

from gpukmeans.core import distances
from gpukmeans.core.arrays import squared_norms, to_host
from gpukmeans.core.interfaces import Dataset
from gpukmeans.core.sampling import spread_shares
from gpukmeans.core.sparse.between import distances_from
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Floats, Indices, Matrix

MAX_DENSE_VALUES = 2**22


def count_levels(values: Matrix) -> Indices:
    """The number of distinct values in each column."""
    return 1 + np.count_nonzero(np.diff(np.sort(values, axis=0), axis=0), axis=0)


class HostSample(NamedTuple):
    rows: Matrix | SparseRows
    """In float64. Under cosine they are unit vectors."""
    weights: Floats

    @classmethod
    def draw(cls, data: Dataset, size: int) -> Self:
        """All rows of positive weight, or up to `size` by weight: the same ones every time."""
        if not data.is_sparse:
            size = min(size, max(MAX_DENSE_VALUES // data.n_features, 256))
        if data.n_positive <= size:
            chosen = data.sample(size)
            given = data.weights_of(chosen)
            weights = np.ones(len(chosen)) if given is None else to_host(given)
        else:
            drawn = to_host(data.draw(data.xp.asarray(spread_shares(size))))
            drawn, counts = np.unique(drawn, return_counts=True)
            chosen = data.xp.asarray(drawn)
            weights = counts.astype(np.float64) if data.is_weighted else np.ones(len(drawn))
        return cls.take(data, chosen, weights)

    @classmethod
    def take(cls, data: Dataset, chosen: Indices, weights: Floats) -> Self:
        if data.is_sparse and len(chosen) * data.n_features > MAX_DENSE_VALUES // 32:
            return cls(cast(SparseRows, data.read(chosen)).to(np).astype(np.float64), weights)
        return cls(np.ascontiguousarray(to_host(data.take(chosen)), np.float64), weights)

    def only(self, is_kept: Array) -> "HostSample":
        kept = np.flatnonzero(is_kept)
        return HostSample(self.rows[kept], self.weights[kept])

    def without_copies(self) -> "HostSample":
        """Ratings that repeat by chance are evidence, but copies of measurements are not."""
        if isinstance(rows := self.rows, SparseRows):
            return self
        n_levels = np.sort(count_levels(rows[:, :8]))
        if len(n_levels) < 2 or not 20 <= n_levels[-2] < len(rows):
            return self
        keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
        _, firsts, codes = np.unique(keys, return_index=True, return_inverse=True)
        is_stacked = np.gcd.reduce(np.bincount(codes)) > 1
        if len(firsts) == len(rows) or (len(firsts) > 2 * n_levels[-2] and not is_stacked):
            return self
        return HostSample(rows[firsts], np.bincount(codes, self.weights).astype(np.float64))

    def columns(self, chosen: Indices) -> Matrix:
        rows = self.rows
        return rows.matrix[:, chosen].toarray() if isinstance(rows, SparseRows) else rows[:, chosen]

    def squared_distances(self, centers: Matrix) -> Matrix:
        """Of shape (n_clusters, n_rows)."""
        centers = centers.astype(np.float64, copy=False)
        if isinstance(rows := self.rows, SparseRows):
            squares = rows.squared_norms() - 2 * (rows.matrix @ centers.T).T
            return np.maximum(squares + squared_norms(centers)[:, None], 0)
        if distances.is_direct_quicker(rows, centers):
            return distances.direct_distances(rows, centers)
        origin = rows[len(rows) // 2]
        left = distances.shift_centers(centers, origin, np.float64)
        shifted = distances.shift_rows(rows, origin, np.float64)
        return distances.distance_matrix(rows, shifted, centers, left, 1e-7)

    def nearest(self, centers: Matrix) -> Indices:
        return self.squared_distances(centers).argmin(axis=0)

    def members(self, labels: Indices) -> Matrix:
        """For each cluster that has any rows: their weights, and zero for the other rows."""
        return (labels == np.unique(labels)[:, None]) * self.weights

    def means(self, labels: Indices) -> Matrix:
        members = self.members(labels)
        rows = self.rows.matrix if isinstance(self.rows, SparseRows) else self.rows
        return members / members.sum(axis=1, keepdims=True) @ rows

    def mean_squares(self, *, is_centered: bool) -> Floats:
        """Of each column, about its mean or about zero."""
        shares = self.weights / self.weights.sum()
        if isinstance(rows := self.rows, SparseRows):
            return shares @ rows.matrix.power(2) - is_centered * (shares @ rows.matrix) ** 2
        if is_centered:
            rows = rows - rows[0]  # first, so that a constant column becomes exactly zero
            rows -= shares @ rows
        return np.einsum("i,ij,ij->j", shares, rows, rows)

    def silhouettes(self, all_centers: list[Matrix], *, is_cosine: bool) -> Floats:
        """The mean silhouette for each set of centres, all from one matrix of distances."""
        if isinstance(rows := self.rows, SparseRows):
            between = distances_from(rows, is_cosine=is_cosine)(rows)
        else:
            between = self.squared_distances(rows)
            between = between if is_cosine else np.sqrt(between, out=between)
        return np.array([self._silhouette(between, self.nearest(own)) for own in all_centers])

    def _silhouette(self, between: Matrix, labels: Indices) -> float:
        members = self.members(labels)
        if len(members) < 2:
            return np.nan
        totals, sizes = members @ between, members.sum(axis=1)
        own = members.argmax(axis=0), np.arange(len(labels))
        others = sizes[own[0]] - self.weights
        within = totals[own] / np.where(others > 0, others, 1)
        totals[own] = np.inf
        nearest = (totals / sizes[:, None]).min(axis=0)
        scores = (nearest - within) / np.maximum(np.maximum(nearest, within), 1e-300)
        return float(np.average(scores * (others > 0), weights=self.weights))
