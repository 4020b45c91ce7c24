"""Each cluster's means and commonest values, and how far they lie from those of the other rows.

All of it runs on the host, a few rows at a time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from gpukmeans.core.arrays import chunks
from gpukmeans.core.types import Array, Floats, Indices, Matrix


class Clusters(NamedTuple):
    """The cluster and the weight of each row."""

    codes: Indices
    weights: Floats
    k: int

    def members(self, span: slice = slice(None)) -> scipy.sparse.csc_array:
        return _membership(self.codes[span], self.weights[span], self.k)

    def totals(self) -> Array:
        return np.bincount(self.codes, self.weights, self.k)


class Moments(NamedTuple):
    """Weighted sums of the values that aren't missing, less an origin that spares cancellation."""

    origin: Floats
    weights: Matrix
    """For each cluster and column, as are the sums and squares."""
    sums: Matrix
    squares: Matrix


class Counts(NamedTuple):
    """How much weight each cluster has with each value of a column."""

    values: list[object]
    weights: scipy.sparse.csr_array


class Tally(NamedTuple):
    """What is known of the clusters in some rows."""

    classes: Array
    sizes: Array
    weights: Array
    moments: Moments
    """Of the columns that aren't in `counts`."""
    counts: dict[int, Counts]
    """By the column's position."""


class Profile(NamedTuple):
    """The matrices have a row for each cluster, and all columns."""

    means: Matrix
    commonest: dict[int, list[object]]
    effect_sizes: Matrix


@np.errstate(invalid="ignore", over="ignore")
def dense_moments(read: Callable[[slice], Array], clusters: Clusters) -> Moments:
    first = np.sort(read(slice(0, 32)).astype(np.float64), axis=0)  # with NaN last
    width = first.shape[1]
    medians = first[(first == first).sum(axis=0) // 2, np.arange(width)]
    origin = np.where(np.isfinite(medians), medians, 0)
    weights, sums, squares = np.zeros((3, clusters.k, width))
    for span in chunks(np, len(clusters.codes), width + 1, max(4 * clusters.k, 512)):
        members = clusters.members(span)
        offsets = read(span).astype(np.float64, order="C")
        offsets -= origin
        offsets[clusters.weights[span] == 0] = 0  # even if they are infinite
        if (is_missing := np.isnan(offsets)).any():
            offsets[is_missing] = 0
            weights += members @ ~is_missing
        else:
            weights += members @ np.ones((len(offsets), 1))
        sums += members @ offsets
        squares += members @ np.square(offsets, out=offsets)
    return Moments(origin, weights, sums, squares)


def sparse_moments(rows: scipy.sparse.csr_array, clusters: Clusters) -> Moments:
    members, rows = clusters.members().tocsr(), rows.astype(np.float64)
    members.eliminate_zeros()
    weights = np.broadcast_to(clusters.totals()[:, None], (clusters.k, rows.shape[1]))
    if np.isnan(rows.data).any():
        weights = members @ np.ones((rows.shape[0], 1)) - (members @ (rows != rows)).toarray()
        rows.data[np.isnan(rows.data)] = 0
    sums = (members @ rows).toarray()
    rows.data **= 2
    return Moments(np.zeros(rows.shape[1]), weights, sums, (members @ rows).toarray())


def count_values(values: list[object], positions: Indices, clusters: Clusters) -> Counts:
    """`positions` has the place of each row's value in `values`, or -1 if it is missing."""
    has_value = (positions >= 0) & (clusters.weights > 0)
    cells = clusters.codes[has_value], positions[has_value]
    shape = clusters.k, len(values)
    return Counts(values, scipy.sparse.csr_array((clusters.weights[has_value], cells), shape))


@np.errstate(invalid="ignore", over="ignore")
def merge(parts: Sequence[Tally]) -> Tally:
    classes, codes = np.unique(np.hstack([part.classes for part in parts]), return_inverse=True)
    # For each cluster, the rows of the parts' matrices that belong to it.
    members = _membership(codes, np.ones(len(codes), int), len(classes))
    return Tally(
        classes,
        members @ np.hstack([part.sizes for part in parts]),
        members @ np.hstack([part.weights for part in parts]),
        _merge_moments([part.moments for part in parts], members),
        {
            column: _merge_counts([part.counts[column] for part in parts], members)
            for column in parts[0].counts
        },
    )


def _merge_moments(parts: list[Moments], members: scipy.sparse.csc_array) -> Moments:
    origin, sums, squares = parts[0].origin, [], []
    for part in parts:
        shift = part.origin - origin
        sums.append(part.sums + shift * part.weights)
        squares.append(part.squares + shift * (part.sums + sums[-1]))
    weights = [part.weights for part in parts]
    return Moments(origin, *(members @ np.vstack(each) for each in (weights, sums, squares)))


def _merge_counts(parts: list[Counts], members: scipy.sparse.csc_array) -> Counts:
    places: dict[object, int] = {}
    positions = [places.setdefault(value, len(places)) for part in parts for value in part.values]
    renaming = _membership(np.array(positions, int), np.ones(len(positions)), len(places))
    weights = scipy.sparse.block_diag([part.weights for part in parts])
    return Counts(list(places), (members @ weights @ renaming.T).tocsr())


def _membership(codes: Array, weights: Array, k: int) -> scipy.sparse.csc_array:
    """The weights in a matrix of clusters × rows, whose products are the clusters' sums."""
    return scipy.sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), (k, len(codes)))


@np.errstate(all="ignore")  # what has no mean or no spread becomes NaN
def summarize(tally: Tally) -> Profile:
    origin, weights, sums, _ = tally.moments
    shape = len(tally.classes), len(origin) + len(tally.counts)
    profile = Profile(np.full(shape, np.nan), {}, np.zeros(shape))
    rows_per_weight = tally.sizes / tally.weights

    numeric = np.delete(np.arange(shape[1]), list(tally.counts))
    # A few stray rows would swamp the means and spreads by which the other clusters are judged.
    is_large = tally.sizes > max(1, np.median(tally.sizes) / 10)
    is_large |= is_large.sum() < 2
    for judged, among in (is_large, is_large), (~is_large, np.ones_like(is_large)):
        total, first, second = (
            each.sum(axis=0, where=among[:, None]) for each in tally.moments[1:]
        )
        overall = first / total
        variances = second / total - overall**2
        for cluster in np.flatnonzero(judged):
            inside, weight = sums[cluster] / weights[cluster], weights[cluster]
            profile.means[cluster, numeric] = origin + inside
            profile.effect_sizes[cluster, numeric] = _effect_sizes(
                inside - overall, variances, weight / total, weight * rows_per_weight[cluster]
            )

    for column, counts in tally.counts.items():
        profile.commonest[column], profile.effect_sizes[:, column] = _commonest(
            counts, rows_per_weight
        )
    return profile


def _commonest(counts: Counts, rows_per_weight: Array) -> tuple[list[object], Array]:
    """Each cluster's value, and the effect size of having it, if most of the cluster does."""
    values, weights = counts
    totals = weights.sum(axis=1)
    if not totals.any():
        return [None] * len(totals), np.zeros(len(totals))
    best = weights.argmax(axis=1).ravel()
    inside = weights.max(axis=1).toarray().ravel() / totals
    overall = weights.sum(axis=0)[best] / totals.sum()
    variances, shares = overall * (1 - overall), totals / totals.sum()
    effects = _effect_sizes(inside - overall, variances, shares, totals * rows_per_weight)
    commonest = [values[i] if total else None for i, total in zip(best, totals, strict=True)]
    return commonest, np.where(inside > 0.5, effects.clip(min=0), 0)


def _effect_sizes(deviations: Array, variances: Array, shares: Array, n_rows: Array) -> Array:
    """By how many standard deviations a cluster's mean exceeds that of the other rows.

    It is moved towards zero by a standard error, so that chance seldom stands out. The cluster has
    `n_rows` rows and these `shares` of the weight, and `deviations` from the mean of all rows.
    """
    gaps = deviations / (1 - shares) / np.sqrt(variances)
    errors = 1 / np.sqrt(n_rows * (1 - shares))
    return np.where(np.isfinite(gaps), np.sign(gaps) * np.maximum(abs(gaps) - errors, 0), 0)
