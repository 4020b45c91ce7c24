"""The best centres for one column, whose clusters are segments of the sorted values."""

from collections.abc import Callable

import numpy as np

from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.sampling import spread_shares
from gpukmeans.core.segments import TINY
from gpukmeans.core.types import Array, Floats, Indices, Matrix

MAX_CELLS = 2**23
"""Values × clusters, which the dynamic programme keeps."""
_MAX_VALUES = 2**14
_MAX_CLUSTERS = 2**10
_MAX_ROWS_TO_SORT = 2**21
_SAMPLE_SIZE, _N_FAR_ROWS = 2**17, 2**13
"""What stands for more rows than that."""


def suits_one_column(n_features: int, n_clusters: int) -> bool:
    return n_features == 1 and n_clusters <= _MAX_CLUSTERS


def max_exact_values(n_clusters: int) -> int:
    return min(_MAX_VALUES, MAX_CELLS // n_clusters)


def optimal_centers(
    engine: Engine, values: Array, weights: Array | None, max_clusters: int
) -> Callable[[int], Array]:
    """Solve each row of `values`, on the host. The result gives their rising centres for any k."""
    values, weights = _sorted(values, weights)
    starts, problems = engine.last_segments(values, weights, max_clusters), np.arange(len(values))

    def centers_for(n_clusters: int) -> Array:
        firsts = np.full((len(values), n_clusters + 1), values.shape[1])
        for layer in reversed(range(n_clusters)):
            firsts[:, layer] = starts[problems, layer, firsts[:, layer + 1]]
        cuts = (firsts[:, :-1] + problems[:, None] * values.shape[1]).ravel()
        return _merge(values.ravel(), weights.ravel(), cuts)[0].reshape(len(values), -1)

    return centers_for


def optimal_starts(engine: Engine, max_clusters: int) -> Callable[[int], Matrix]:
    """For any k: the optimum, or if the distinct values are many, that of a summary."""
    data, xp = engine.data, engine.xp

    def solve(rows: Indices, weights: Floats | None) -> Callable[[int], Matrix]:
        values = to_host(data.take(rows))[:, 0]
        if len(values) > max_exact_values(max_clusters):
            values, weights = _summarize(values, weights, max_clusters)
        stacked = None if weights is None else weights[None]
        centers_for = optimal_centers(engine, values[None], stacked, max_clusters)
        return lambda k: engine.as_centers(xp.asarray(centers_for(k).reshape(k, 1)))

    def weights_of(rows: Indices) -> Floats | None:
        return None if (weights := data.weights_of(rows)) is None else to_host(weights)

    if data.n_positive <= _MAX_ROWS_TO_SORT:
        return solve(rows := data.sample(data.n_positive), weights_of(rows))
    sample = data.draw(xp.asarray(np.sort(spread_shares(_SAMPLE_SIZE))))
    # A sample misses rare far rows. They join it, and stand for themselves alone.
    assignment = engine.assignment(centers := solve(sample, None)(max_clusters))
    assignment.step(centers)
    far = assignment.farthest(_N_FAR_ROWS)
    share = data.total_weight() / data.weight_scale / len(sample)
    drawn, own = to_host(sample), weights_of(far)
    rest = drawn[~np.isin(drawn, to_host(far))]
    weights = np.append(np.ones(len(far)) if own is None else own, np.full(len(rest), share))
    return solve(xp.concatenate([far, xp.asarray(rest)]), weights)


def _sorted(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """Each row, in float64. Values without weight come last, as copies of the largest other."""
    if weights is None:
        return np.sort(values).astype(np.float64, order="C"), np.ones(values.shape)
    values = np.where(weights > 0, values, np.inf)
    order = values.argsort(kind="stable")
    values, weights = (np.take_along_axis(each, order, 1) for each in (values, weights))
    largest = values.max(axis=1, keepdims=True, initial=-np.inf, where=weights > 0)
    return np.minimum(values, largest, dtype=np.float64, order="C"), np.ascontiguousarray(weights)


def _summarize(values: Array, weights: Array | None, n_clusters: int) -> tuple[Floats, Floats]:
    """The distinct values, or else runs of values that end at quantiles and at the widest gaps."""
    if weights is None:
        values = np.sort(values).astype(np.float64, copy=False)
    else:
        order = values.argsort()
        values, weights = values.take(order).astype(np.float64, copy=False), weights.take(order)
    gaps, limit = np.diff(values), max_exact_values(n_clusters)
    if np.count_nonzero(gaps) < limit:
        return _merge(values, weights, np.append(0, np.flatnonzero(gaps) + 1))
    count = min(max(64 * n_clusters, 1024), limit // 2)
    widest = np.flatnonzero(gaps > np.partition(gaps, -count)[-count]) + 1
    return _merge(values, weights, np.union1d(np.arange(count) * len(values) // count, widest))


def _merge(values: Floats, weights: Floats | None, cuts: Indices) -> tuple[Floats, Floats]:
    """The mean and the weight of each run from a cut to the next. An empty one is its value."""
    sizes = np.diff(cuts, append=len(values))
    offsets = values[cuts].repeat(sizes)
    np.subtract(values, offsets, out=offsets)
    if weights is not None:
        offsets *= weights
    totals = sizes.astype(np.float64) if weights is None else np.add.reduceat(weights, cuts)
    return values[cuts] + np.add.reduceat(offsets, cuts) / (totals + TINY), totals
