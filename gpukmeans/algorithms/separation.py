"""Tests of a sample's clusters against data that has none."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from gpukmeans.algorithms.host_sample import HostSample, count_levels
from gpukmeans.core.types import Floats, Indices, Matrix

_PLACES = np.array([[0, -1 / 2, 1 / 2], [-1 / 4, -1 / 2, 1 / 2]])[..., None]
"""On the line between two centres: where a valley may lie, the thinner centre, and the denser."""
_WIDTHS = np.array([1 / 4, 1 / 8])[:, None, None]
"""The second look is closer, and finds the valley beside a small or narrow cluster."""
_SECOND_LOOK = 1 / 2
"""The standard errors that it must show in excess, since it gives chance another try."""
_MAX_COLUMNS = 32
_N_REFERENCES = 20
_MAX_REFERENCE_ROWS = 1000


class Valley(NamedTuple):
    """The density of rows between neighbouring centres, against that at the thinner centre."""

    evidence: float = 0
    """By how many standard errors it is lower."""
    depth: float = 0
    """By what share it is lower. Of several valleys, the greatest is left out."""
    balance: float = 1
    """The density at the thinner centre, over that at the denser."""


def find_valleys(sample: HostSample, labels: Indices) -> tuple[Valley, Valley]:
    """A test of unimodality between each centre and the nearest other: all pairs, and the best.

    Along a line, data with a single peak or plateau is nowhere thinner than at both ends, whatever
    its skew or its tails.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    means, weights = sample.means(labels), sample.weights
    squares = sample.squared_distances(means)
    # A row pulls its centre to itself, which in many dimensions would open a gap. Leave it out.
    sizes = np.bincount(labels, weights)[labels]
    squares[labels, np.arange(len(labels))] *= (sizes / np.maximum(sizes - weights, sizes / 2)) ** 2
    columns = _telling_columns(means)
    squares -= 2 * (means[:, columns] - means[0, columns]) @ _dither(sample.columns(columns)).T

    between = HostSample(means, np.ones(len(means))).squared_distances(means)
    partners = np.where(between > 0, between, np.inf).argmin(axis=1).tolist()
    pairs = {(min(a, b), max(a, b)) for a, b in enumerate(partners) if between[a, b] > 0}
    densities, variances = [], []
    for a, b in sorted(pairs):
        own = np.flatnonzero((labels == a) | (labels == b))
        places = (squares[a, own] - squares[b, own]) / (2 * between[a, b])
        # Clusters narrow towards their shared face, so count only the rows in line with it.
        slid_to_face = squares[:, own] + places * (between[a] - between[b])[:, None]
        nearest = slid_to_face.argmin(axis=0)
        counted = weights[own] * ((nearest == a) | (nearest == b))
        terms = _weigh(places) * counted
        if terms[0, 1].sum() > terms[0, 2].sum():
            terms = _weigh(-places) * counted
        densities.append(terms.sum(axis=2))
        variances.append((terms[:, :2] ** 2).sum(axis=(1, 2)))
    if not pairs:
        return Valley(), Valley()
    by_pair = np.array(densities), np.array(variances)
    gaps = np.sqrt(by_pair[0][:, :, 1]) - np.sqrt(by_pair[0][:, :, 0])
    best = [gaps.max(axis=1).argmax()]
    return _take_looks(*by_pair), _take_looks(*(part[best] for part in by_pair))


def _take_looks(densities: Floats, variances: Matrix) -> Valley:
    wide, close = (_pool(densities[:, look], variances[:, look].sum()) for look in (0, 1))
    return max(wide, Valley(close.evidence - _SECOND_LOOK, close.depth, wide.balance))


def _weigh(places: Floats) -> Floats:
    """By Epanechnikov's kernel, for each look, place and row."""
    return np.maximum(1 - ((places - _PLACES) / _WIDTHS) ** 2, 0)


def _pool(densities: Matrix, variance: float) -> Valley:
    """From each pair's densities in the valley, at the thinner centre and at the denser."""
    totals = densities.sum(axis=0)
    if not totals[1:].all() or not variance:
        return Valley()
    # In these units the totals vary like Poisson counts, which Anscombe's root makes normal.
    middle, thin, dense = totals * totals[:2].sum() / variance
    # k-means puts each cut into a gap between rows, and so spares it about one, if there are any.
    spared = min(len(densities), middle)
    evidence = (2 * thin + 0.75) ** 0.5 - (2 * (middle + spared) + 0.75) ** 0.5
    # One true gap would vouch for any finer cut, so the depth is that of the other pairs.
    others = totals - densities[(densities[:, 1] - densities[:, 0]).argmax()]
    valley, center, _ = others if others[1] else totals
    return Valley(evidence, 1 - valley / center, thin / dense)


def shoulder_evidence(sample: HostSample, labels: Indices) -> float:
    """By how many standard errors two clusters split the rows better than they do reference data.

    A broad group beside a dense one shows no valley, and looks like mere skew. The reference has
    the same values in each column, and the same correlations, but through a Gaussian copula.
    """
    means, weights = sample.means(labels), sample.weights
    if len(means) != 2:
        return 0
    columns = _telling_columns(means)
    axis = (means[1] - means[0])[columns]
    axis /= np.linalg.norm(axis)
    n_rows = min(round(weights.sum() ** 2 / (weights @ weights)), _MAX_REFERENCE_ROWS)
    evenly = (np.arange(n_rows) + 0.5) / n_rows
    values = sample.columns(columns)[weights.cumsum().searchsorted(evenly * weights.sum())]
    values += _dither(values)
    if (share := _split_share(values @ axis)) <= 2 / np.pi:  # that of a Gaussian
        return 0
    order = values.argsort(axis=0, kind="stable")
    ordered, scores = np.take_along_axis(values, order, 0), ndtri(evenly)[order.argsort(axis=0)]
    _, spreads, directions = np.linalg.svd(scores, full_matrices=False)
    mixing = directions.T * spreads @ directions
    rng, shares = np.random.default_rng(0), []
    for _ in range(_N_REFERENCES):
        order = (rng.standard_normal(values.shape) @ mixing).argsort(axis=0)
        np.put_along_axis(values, order, ordered, 0)
        shares.append(_split_share(values @ axis))
    return float((share - np.mean(shares)) / (np.std(shares, ddof=1) + 1e-9))


def _split_share(positions: Floats) -> float:
    """The share of the variance that the best cut explains."""
    running = np.sort(positions - positions.mean()).cumsum()[:-1]
    n_below = np.arange(1, len(positions))
    return (running**2 / (n_below * n_below[::-1])).max(initial=0) / (positions.var() or 1)


def _telling_columns(means: Matrix) -> Indices:
    """Those in which the clusters differ most."""
    return (-np.ptp(means, axis=0)).argsort(kind="stable")[:_MAX_COLUMNS]


def _dither(values: Matrix) -> Matrix:
    """Moves that spread tied values over their step, or each rating would be a cluster."""
    rng, moves, n_levels = np.random.default_rng(0), np.zeros(values.shape), count_levels(values)
    for column in np.flatnonzero((n_levels > 1) & (2 * n_levels <= len(values))):
        levels, codes, counts = np.unique(
            values[:, column], return_inverse=True, return_counts=True
        )
        steps = np.diff(levels)
        below, above = np.append(steps[0], steps), np.append(steps, steps[-1])
        # A step that is far longer than the other is a true gap.
        below, above = np.minimum(below, 2 * above), np.minimum(above, 2 * below)
        if 2 * counts[mode := counts.argmax()] > len(values):
            # Counts that were scaled row by row keep only their zeros, a typical entry away.
            typical = np.median(abs(levels - levels[mode])[codes[codes != mode]])
            below[mode] = above[mode] = typical
        moves[:, column] = rng.uniform(-below[codes], above[codes]) / 2 * (counts > 1)[codes]
    return moves
