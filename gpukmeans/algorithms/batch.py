"""Independent fits of many problems of one shape, whose rows follow each other in one engine.

Lloyd's loop is that of `algorithms.lloyd`, bit for bit, with a leading axis. So it may run the
problems together or one at a time, whichever is quicker. How they are seeded goes by shape alone.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from gpukmeans.algorithms import one_column
from gpukmeans.algorithms.lloyd import OUTLIER_RADII, Tolerance, converge, finish, shift_tolerance
from gpukmeans.algorithms.restarts import Plan, starting_centers
from gpukmeans.core.arrays import chunks, convert, module_of, to_host, to_module
from gpukmeans.core.batch import Batch
from gpukmeans.core.directions import sum_by_pairs
from gpukmeans.core.distances import squared_distances_by_pairs
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.pilot import median_positions, pilot_size
from gpukmeans.core.sampling import draw_in_each, spread_positions
from gpukmeans.core.types import Array, Floats, Indices

_MAX_SEEDED_TOGETHER = 2**16
"""Of rows × (features + 16). Beyond this, an engine's screens repay its calls."""


class Fits(NamedTuple):
    centers: Array
    labels: Array
    inertias: Floats
    """On the host, as is the next."""
    n_filled: Indices


def fit_batch(
    engine: Engine, n_problems: int, weights: Array | None, plan: Plan, given: Array | None
) -> Fits:
    """For each problem, the first of the starts that end lowest. `given` centres are the start."""
    rows = convert(cast(Array, engine.data.read(slice(None))), engine.dtype, copy=False)
    rows = rows.reshape(n_problems, -1, engine.data.n_features)
    batch = engine.batch_type(rows, None if weights is None else to_module(weights, engine.xp))
    starts = _seed(engine, batch, plan) if given is None else [to_module(given, engine.xp)]
    best = None
    for centers in starts:
        if batch.is_quicker(plan.n_clusters):
            found = _lloyd(batch, centers.copy(), plan.max_iter, plan.tolerance.gain)
        else:
            found = _one_at_a_time(engine, batch, centers, plan)
        if best is not None:
            kept = np.flatnonzero(best.inertias <= found.inertias)
            for new, old in zip(found, best, strict=True):
                new[kept] = old[kept]
        best = found
    assert best is not None
    return best


def _alone(engine: Engine, batch: Batch, problem: int) -> Engine:
    rows = slice(problem * batch.n_rows, (problem + 1) * batch.n_rows)
    return engine.subset(rows, None if batch.weights is None else batch.weights[problem])


def _one_at_a_time(engine: Engine, batch: Batch, starts: Array, plan: Plan) -> Fits:
    results, tol = [], plan.tolerance.gain
    for problem, centers in enumerate(starts):
        own = _alone(engine, batch, problem)
        tolerance = Tolerance(shift_tolerance(own, tol), tol)
        results.append(converge(own.assignment(centers), centers, plan.max_iter, tolerance))
    centers, labels, inertias, _, _, n_filled = zip(*results, strict=True)
    return Fits(
        batch.xp.stack(centers), batch.xp.stack(labels), *map(np.array, (inertias, n_filled))
    )


def _seed(engine: Engine, batch: Batch, plan: Plan) -> Array:
    """Of shape (n_init, n_problems, n_clusters, n_features). Problems draw their random numbers in
    turn, so it doesn't matter how many share a batch."""
    xp, k, rng = batch.xp, plan.n_clusters, plan.rng
    if plan.refine:
        return _solve_columns(engine, batch, k)[None]
    if plan.init == "random":
        rows = _random_rows(batch, plan)
    elif batch.n_rows * (batch.n_features + 16) <= _MAX_SEEDED_TOGETHER:
        uniforms = rng.random_sample((batch.n_problems, plan.n_init, k, 2 + int(math.log(k))))
        rows = xp.stack(
            [_kmeans_plusplus(batch, each) for each in xp.asarray(uniforms).swapaxes(0, 1)]
        )
    else:
        seeds = xp.empty((plan.n_init, batch.n_problems, k, batch.n_features), engine.dtype)
        for problem in range(batch.n_problems):
            own = _alone(engine, batch, problem)
            for start in seeds:
                start[problem] = finish(starting_centers(own, k, plan.init, rng))
        return seeds
    return batch.rows[xp.arange(batch.n_problems)[:, None], rows]


def _solve_columns(engine: Engine, batch: Batch, k: int) -> Array:
    if batch.n_rows > one_column.max_exact_values(k):
        alone = (_alone(engine, batch, problem) for problem in range(batch.n_problems))
        return batch.xp.stack([one_column.optimal_starts(own, k)(k) for own in alone])
    values, centers = to_host(batch.rows)[..., 0], np.empty((batch.n_problems, k, 1), engine.dtype)
    weights = None if batch.weights is None else to_host(batch.weights)
    step = one_column.MAX_CELLS // (k * batch.n_rows)
    for part in (slice(start, start + step) for start in range(0, len(values), step)):
        own = None if weights is None else weights[part]
        centers[part, :, 0] = one_column.optimal_centers(engine, values[part], own, k)(k)
    return batch.xp.asarray(centers)


def _random_rows(batch: Batch, plan: Plan) -> Array:
    """Distinct rows by weight: the first in a race of exponential clocks."""
    weights = None if batch.weights is None else to_host(batch.weights)
    chosen = np.empty((batch.n_problems * plan.n_init, plan.n_clusters), np.int64)
    for part in chunks(np, len(chosen), batch.n_rows, min_rows=1):
        problems = np.arange(part.start, part.stop) // plan.n_init
        speeds = 1 / plan.rng.standard_exponential((len(problems), batch.n_rows))
        if weights is not None:
            speeds *= weights[problems]
        chosen[part] = np.sort(speeds.argpartition(-plan.n_clusters)[:, -plan.n_clusters :])
    return batch.xp.asarray(chosen).reshape(batch.n_problems, plan.n_init, -1).swapaxes(0, 1)


def _kmeans_plusplus(batch: Batch, uniforms: Array) -> Array:
    """The rows that greedy k-means++ chooses, from (n_problems, n_clusters, n_trials) numbers."""
    xp, problems = batch.xp, batch.xp.arange(batch.n_problems)

    def potentials_from(rows: Indices) -> Array:
        squares = batch.nearest(problems, batch.rows[problems, rows][:, None])[1]
        return batch.weighted(problems, squares)

    weights = batch.weighted(problems, xp.ones(batch.rows.shape[:2]))
    seeds = [draw_in_each(weights, uniforms[:, 0, :1])[:, 0]]
    potentials = potentials_from(seeds[0])
    for count in range(1, uniforms.shape[1]):
        drawn = draw_in_each(potentials, uniforms[:, count]).T
        drawn = xp.where(drawn < batch.n_rows, drawn, seeds[0])  # once every row is on a seed
        options = xp.stack([xp.minimum(potentials_from(rows), potentials) for rows in drawn])
        best = sum_by_pairs(options).argmin(axis=0)
        seeds.append(drawn[best, problems])
        potentials = options[best, problems]
    return xp.stack(seeds, axis=1)


def _lloyd(batch: Batch, centers: Array, max_iter: int, tol: float) -> Fits:
    """Move `centers` in place. A problem leaves the loop once it has stopped."""
    xp, (n_problems, n_clusters, n_features) = batch.xp, centers.shape
    problems = everyone = xp.arange(n_problems)
    held, min_shifts = xp.full((n_problems, batch.n_rows), -1, np.int32), _tolerances(batch, tol)
    for _ in range(max_iter):
        before = centers[problems]
        labels, squares = batch.nearest(problems, before)
        means, weights = batch.means(problems, labels, before)
        weights = to_host(weights)
        is_refilled = _refill(batch, problems, labels, squares, weights == 0, before, means)
        is_changed = batch.where_positive(problems, labels != held, False)
        has_changed = to_host(xp.any(is_changed, axis=1))
        moves = (each.reshape(-1, n_features) for each in (before, means))
        shifts = to_host(squared_distances_by_pairs(*moves)).reshape(-1, n_clusters).sum(axis=1)
        if len(slow := np.flatnonzero(~is_refilled & (shifts > 0) & (shifts <= min_shifts))):
            worth_all = batch.inertias(problems[slow], squares[slow]) / weights[slow].mean(axis=1)
            min_shifts[slow] = np.minimum(min_shifts[slow], tol * worth_all)
        centers[problems] = means
        if not len(going := np.flatnonzero(is_refilled | (has_changed & (shifts > min_shifts)))):
            break
        problems, held, min_shifts = problems[going], labels[going], min_shifts[going]
    labels, squares = batch.nearest(everyone, centers)
    is_filled = xp.zeros((n_problems, n_clusters + 1), bool)
    is_filled[everyone[:, None], batch.where_positive(everyone, labels, n_clusters)] = True
    n_filled = to_host(is_filled)[:, :-1].sum(axis=1)
    return Fits(centers, labels, batch.inertias(everyone, squares), n_filled)


def _refill(
    batch: Batch,
    problems: Indices,
    labels: Array,
    squares: Array,
    is_empty: Array,
    centers: Array,
    means: Array,
) -> Array:
    """Set the `means` as if each empty cluster had taken a far row, and say where any did."""
    is_refilled = np.asarray(is_empty.any(axis=1))
    if len(needy := np.flatnonzero(is_refilled)):
        squares = to_host(batch.where_positive(problems[needy], squares[needy], 0))
        farthest, moved = (-squares).argsort(axis=1, kind="stable"), to_host(labels[needy])
        owners, clusters = is_empty[needy].nonzero()
        rows = farthest[owners, is_empty[needy].cumsum(axis=1)[owners, clusters] - 1]
        is_far = squares[owners, rows] > 0
        moved[owners[is_far], rows[is_far]] = clusters[is_far]
        means[needy] = batch.means(problems[needy], batch.xp.asarray(moved), centers[needy])[0]
        is_refilled[needy] = squares.any(axis=1)
    return is_refilled


def _tolerances(batch: Batch, tol: float) -> Floats:
    """`shift_tolerance` of each problem."""
    if tol == 0:
        return np.zeros(batch.n_problems)
    values, order = batch.rows.reshape(-1, batch.n_features), None
    counts, variances = np.full(batch.n_problems, batch.n_rows), np.empty(batch.n_problems)
    if batch.weights is not None and (is_left_out := to_host(batch.weights) == 0).any():
        values, order = to_host(values), is_left_out.argsort(axis=1, kind="stable")
        counts -= is_left_out.sum(axis=1)
    for count in np.unique(counts).tolist():
        alike = np.flatnonzero(counts == count)[:, None]
        ranks = spread_positions(count, pilot_size(count, batch.n_features))
        places = alike * batch.n_rows + (ranks if order is None else order[alike, ranks])
        rows = to_host(values.take(module_of(values).asarray(places), axis=0))
        few = np.sort(rows.take(median_positions(len(ranks)), axis=1), axis=1)
        offsets = np.subtract(rows, few[:, few.shape[1] // 2, None], dtype=np.float64)
        squares = np.einsum("pij,pij->pi", offsets, offsets)
        radii = np.sqrt(np.sort(squares)[:, int(0.9 * (len(ranks) - 1)), None])
        is_inlier = squares <= (OUTLIER_RADII * radii) ** 2
        shares = is_inlier / is_inlier.sum(axis=1, keepdims=True)
        drifts = np.square(shares[:, None] @ offsets).sum(axis=(1, 2))
        variances[alike[:, 0]] = (shares * squares).sum(axis=1) - drifts
    return tol * np.maximum(variances, 0) / batch.n_features
