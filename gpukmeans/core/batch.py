"""Passes over many small problems of one shape at once, with the bits that an engine gives each."""

from functools import cached_property

import numpy as np

from gpukmeans.core import sums
from gpukmeans.core.arrays import chunks, convert, module_of, to_host
from gpukmeans.core.distances import (
    score_limits,
    screen_margins,
    squared_norms_in_order,
    summation_slack,
)
from gpukmeans.core.sampling import smallest_weight
from gpukmeans.core.sums import Binning, ValueRange
from gpukmeans.core.totals import SUM_SLACK, add_up, exact_total, sure_bits
from gpukmeans.core.types import Array, Floats, Indices


class Batch:
    """Rows of shape (n_problems, n_rows, n_features), in the centres' type, and their weights.

    Each problem's largest weight is in [1, 2). A pass takes the numbers of some `problems`, and its
    other arrays have an entry for each of those.
    """

    def __init__(self, rows: Array, weights: Array | None) -> None:
        self.rows, self.weights, self.xp = rows, weights, module_of(rows)
        self.n_problems, self.n_rows, self.n_features = rows.shape

    def is_quicker(self, n_clusters: int) -> bool:
        """Than an engine for each problem. On a GPU, it is until one problem fills a chunk."""
        size = self.n_rows * (n_clusters + 4 * self.n_features)
        return size <= (2**13 if self.xp is np else 2**23)

    def weighted(self, problems: Indices, values: Array) -> Array:
        return values if self.weights is None else values * self.weights[problems]

    def where_positive(self, problems: Indices, values: Array, other: int) -> Array:
        """`values`, but `other` for the rows without weight."""
        if self.weights is None:
            return values
        return self.xp.where(self.weights[problems] > 0, values, other)

    @cached_property
    def _bins(self) -> tuple[Binning, Floats]:
        """Bins enough for any problem, and the powers of two that scale them to each one's own."""
        sizes = abs(convert(self.rows, np.float64, copy=False)).reshape(self.n_problems, -1)
        largest = to_host(sizes.max(axis=1))
        sizes += sizes == 0
        values = ValueRange(min(float(sizes.min()), 1.0), float(largest.max()))
        weight = None if self.weights is None else smallest_weight(self.weights)
        binning = sums.plan_bins(self.n_rows, self.rows.dtype, values, weight)
        units = np.ldexp(0.5, np.frexp(np.maximum(largest, 1))[1])
        return binning, self.xp.asarray(units / binning.unit)

    def nearest(self, problems: Indices, centers: Array) -> tuple[Array, Array]:
        """Each row's exact label, and the squared distance that defines it."""
        xp, shape = self.xp, (len(problems), self.n_rows)
        labels, squares = xp.zeros(shape, np.int32), xp.empty(shape)
        width = self.n_rows * (centers.shape[1] + 2 * self.n_features)
        for part in chunks(xp, len(problems), width, min_rows=1):
            rows = convert(self.rows[problems[part]], np.float64, copy=False)
            own = points = convert(centers[part], np.float64, copy=False)
            if centers.shape[1] > 1:
                labels[part] = _label(rows, points)
                own = points[xp.arange(len(rows))[:, None], labels[part]]
            squares[part] = squared_norms_in_order(rows - own)
        return labels, squares

    def means(self, problems: Indices, labels: Array, centers: Array) -> tuple[Array, Array]:
        """Of each cluster, and its weight. One without weight keeps its centre."""
        xp, (binning, scales) = self.xp, self._bins
        _, n_clusters, n_features = centers.shape
        means, totals = xp.empty(centers.shape, centers.dtype), xp.empty(centers.shape[:2])
        width = self.n_rows * binning.n_bins * (n_features + 1)
        for part in chunks(xp, len(problems), 2 * width, min_rows=1):
            own = problems[part]
            scale = scales[own][:, None, None]
            rows = convert(self.rows[own], np.float64, copy=False) / scale
            weights = None if self.weights is None else self.weights[own].ravel()
            terms = sums.split_rows(binning, rows.reshape(-1, n_features), weights)
            cells = xp.zeros((binning.n_bins, len(own), n_clusters, n_features + 1))
            flat = cells.reshape(binning.n_bins, -1, n_features + 1)
            clusters = labels[part] + xp.arange(len(own))[:, None] * n_clusters
            sums.scatter_add(flat, terms, clusters.ravel())
            cells[..., :-1] *= scale
            found = sums.cluster_means(binning, flat, centers[part].reshape(-1, n_features))[0]
            means[part] = found.reshape(-1, n_clusters, n_features)
            totals[part] = sums.weights_in(binning, flat).reshape(-1, n_clusters)
        return means, totals

    def inertias(self, problems: Indices, squares: Array) -> Floats:
        """On the host, rounded as `Engine.inertia` is."""
        terms = self.weighted(problems, squares)
        n_bits = sure_bits(summation_slack(self.n_features) + SUM_SLACK)

        def rounded(totals: Floats) -> Floats:
            mantissas, exponents = np.frexp(totals)
            return np.ldexp(np.rint(np.ldexp(mantissas, n_bits)), exponents - n_bits)

        totals = add_up(terms)
        errors = totals * (2 * SUM_SLACK)
        unsure = np.flatnonzero(rounded(totals - errors) != rounded(totals + errors))
        totals[unsure] = [exact_total(each) for each in to_host(terms[self.xp.asarray(unsure)])]
        return rounded(totals)


def _label(rows: Array, centers: Array) -> Array:
    """Screen by a float64 product about each problem's first centre, and recheck the ties."""
    xp, (_, n_rows, n_features) = module_of(rows), rows.shape
    shifted, points = rows - centers[:, :1], centers - centers[:, :1]
    scores = (-2 * points) @ shifted.transpose(0, 2, 1)
    scores += (points * points).sum(axis=2)[:, :, None]
    scores = scores.transpose(1, 0, 2)
    margins = screen_margins((shifted * shifted).sum(axis=2), n_features)
    is_candidate = scores <= score_limits(scores, *margins)
    labels = is_candidate.argmax(axis=0)
    tied = xp.flatnonzero(is_candidate.sum(axis=0) > 1)
    for part in chunks(xp, len(tied), centers[0].size, min_rows=1):
        problems, places = xp.divmod(tied[part], n_rows)
        squares = squared_norms_in_order(rows[problems, places][:, None] - centers[problems])
        labels[problems, places] = squares.argmin(axis=1)
    return labels
