"""Each row's few nearest centres in order, for NumPy or CuPy."""

import numpy as np

from gpukmeans.core.arrays import module_of
from gpukmeans.core.types import Array, Floats, Indices, Matrix


def list_candidates(
    scores: Matrix, errors: Matrix, m: int, prices: Floats | None
) -> tuple[Indices, Indices]:
    """The pairs of a row and a centre that may be among the row's first `m`, in rising order.

    The scores, shaped (n_clusters, n_rows), are within `errors` of the squared distances less some
    amount for each row.
    """
    xp = module_of(scores)
    lower, upper = (scores - errors).T, xp.ascontiguousarray((scores + errors).T)
    if prices is not None:
        blur = abs(prices) * 2.0**-50  # for the rounding of these sums
        lower, upper = lower + (prices - blur), upper + (prices + blur)
    limits = xp.partition(upper, m - 1, axis=1)[:, m - 1 : m]
    return xp.divmod(xp.flatnonzero(lower <= limits), len(scores))


def rank(owners: Indices, keys: Floats) -> Indices:
    """The order of pairs by row, and then by key. It is stable, so ties go to the first centre."""
    xp = module_of(owners)
    return xp.lexsort(xp.stack([keys, owners.astype(np.float64)]))


def first_of_each(owners: Indices, keys: Floats, n_rows: int, m: int) -> Array:
    """The places of each row's `m` pairs with the lowest keys, shaped (n_rows, m)."""
    xp = module_of(owners)
    starts = xp.searchsorted(owners, xp.arange(n_rows))
    return rank(owners, keys)[starts[:, None] + xp.arange(m)]


def find_near_ties(owners: Indices, squares: Floats, margin: float) -> Indices:
    """The places of the pairs that are within the factor `margin` of another of their row."""
    xp, order = module_of(owners), rank(owners, squares)
    nearer, farther = order[:-1], order[1:]
    is_close = (owners[:-1] == owners[1:]) & (squares[farther] <= squares[nearer] * margin)
    return xp.unique(xp.concatenate([nearer[is_close], farther[is_close]]))
