"""Exact labels for a few rows among many centres, on the host.

An engine prepares the centres, and lets many rows repay that. Here the centres are the bulk of the
data, so they are read in place, only for their norms and for a product with the rows. The norms
also show that their values are sound. Nothing is kept between calls, since users may edit them.
"""

import numpy as np

from gpukmeans.core import distances
from gpukmeans.core.arrays import chunks
from gpukmeans.core.directions import directions_of
from gpukmeans.core.types import Array, Indices, Labels, Matrix
from gpukmeans.engines.array.engine import MAX_FLOAT32_TERMS

_SMALLEST_SQUARE, _LARGEST_SQUARE = 2.0**-60, 2.0**100
"""Between these squared norms, float32 neither loses a direction nor overflows in a score."""
_MAX_SCORES = 2**22
_MAX_ROWS_BOUND_BY_MEMORY = 8
_MAX_TERMS_TO_RECHECK = {4: 2**14, 8: 2**20}
"""By the bytes of a score. Beyond this, a screen in float64 is quicker, and then an engine."""


def are_few(shape: tuple[int, int], n_clusters: int) -> bool:
    """Whether `nearest` takes these rows. For more, a compiled engine would be quicker."""
    n_rows, n_features = shape
    is_quicker = n_rows <= min(n_clusters - 1, 100 + 2 * n_features, 512)
    return is_quicker and n_rows * n_clusters <= _MAX_SCORES and n_features <= MAX_FLOAT32_TERMS


def nearest(rows: Array, centers: Matrix, *, is_cosine: bool) -> Labels | None:
    """None where an engine must look: for extreme or bad values, and for ties among very many."""
    screened = _screen(rows, centers, is_cosine)
    if screened is None:
        return None
    labels, undecided, is_candidate = screened
    if not len(undecided):
        return labels
    n_terms = np.count_nonzero(is_candidate) * (rows.shape[1] + 16)
    if n_terms <= _MAX_TERMS_TO_RECHECK[centers.itemsize]:
        labels[undecided] = _recheck(rows[undecided], centers, is_candidate, is_cosine)
        return labels
    if centers.dtype == np.float64:
        return None
    shortlist = np.flatnonzero(is_candidate.any(axis=0))
    widened = centers.take(shortlist, axis=0).astype(np.float64)
    if (places := nearest(rows[undecided], widened, is_cosine=is_cosine)) is None:
        return None
    labels[undecided] = shortlist[places]
    return labels


@np.errstate(all="ignore")
def _screen(rows: Array, centers: Matrix, is_cosine: bool) -> tuple[Labels, Indices, Array] | None:
    """The likely labels, the rows for which others may win, and a mask of their candidates."""
    (n_rows, n_features), rows = rows.shape, rows.astype(centers.dtype, copy=False)
    norms = np.vecdot(rows, rows)
    center_norms, scores = _norms_and_products(rows * -2, centers)
    if not (_are_in_range(norms, is_cosine) and _are_in_range(center_norms, is_cosine)):
        return None
    if is_cosine:
        # Over ‖x‖, a score is then that of the two unit vectors less 1. It is off by under 3γ, the
        # rate is 5γ, and either of two scores may be off.
        scores *= 1 / np.sqrt(center_norms)
        rate = distances.product_error_rate(n_features, scores.dtype)
        factor, allowances = 1.0, 2 * rate * np.sqrt(norms)
    else:
        scores += center_norms
        factor, allowances = distances.screen_margins(norms, n_features)
    each, labels = np.arange(n_rows), scores.argmin(axis=1)
    lowest = scores[each, labels]
    limits = lowest * factor + allowances
    scores[each, labels] = np.inf
    undecided = (scores[each, scores.argmin(axis=1)] <= limits).nonzero()[0]
    scores[each, labels] = lowest
    return labels.astype(np.int32), undecided, scores[undecided] <= limits[undecided, None]


def _norms_and_products(factors: Matrix, centers: Matrix) -> tuple[Array, Matrix]:
    """With long rows, BLAS gains more from the centres on the left than a transpose costs."""
    (n_rows, n_features), dtype = factors.shape, centers.dtype
    if n_rows <= _MAX_ROWS_BOUND_BY_MEMORY and n_features > 32:
        # A block is still in the cache when the product reads it, and too small to wake threads.
        width = n_features * min(n_rows, 4)
    elif 1 < n_rows < n_features / 2 and dtype == np.float32:
        # A block's products are still in the cache when they are transposed.
        width = 2 * n_rows
    else:
        return _squared_norms(centers), factors @ centers.T
    norms, products = np.empty(len(centers), dtype), np.empty((n_rows, len(centers)), dtype)
    columns = factors.T.copy()
    for block in chunks(np, len(centers), width):
        norms[block] = _squared_norms(centers[block])
        products[:, block] = (centers[block] @ columns).T
    return norms, products


def _squared_norms(points: Matrix) -> Array:
    if points[0].nbytes >= 128:
        return np.vecdot(points, points)
    return np.square(points) @ np.ones(points.shape[1], points.dtype)  # not a call for each row


def _are_in_range(norms: Array, is_cosine: bool) -> bool:
    return norms.max() < _LARGEST_SQUARE and (not is_cosine or norms.min() > _SMALLEST_SQUARE)


def _recheck(rows: Array, centers: Matrix, is_candidate: Array, is_cosine: bool) -> Indices:
    """The nearest of each row's candidates, by the distance that defines a label."""
    owners, clusters = np.divmod(is_candidate.ravel().nonzero()[0], len(centers))
    points = np.concatenate([rows.astype(np.float64), centers[clusters]])
    if is_cosine:
        points = directions_of(points)
    squares = distances.squared_norms_in_order(points[owners] - points[len(rows) :])
    firsts = owners.searchsorted(np.arange(len(rows)))
    return clusters[np.lexsort((squares, owners))[firsts]]
