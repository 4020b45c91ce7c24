"""Fits for rising k, each of which ends no higher than the one before."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from gpukmeans.algorithms.lloyd import finish, lloyd
from gpukmeans.algorithms.moves import find_splits
from gpukmeans.algorithms.refine import THOROUGH, Clustering, record, refine
from gpukmeans.algorithms.rehearsal import rehearse, summarize
from gpukmeans.algorithms.restarts import Plan, best_of_restarts
from gpukmeans.engines.arrays import Array, to_host
from gpukmeans.engines.base import Engine
from gpukmeans.engines.distances import paired_distances

_EFFORTS = ((7000, 512, 72), (3000, 320, 32), (0, 160, 24))
"""From how many rows on, the rehearsal's points and runs: its cost keeps in step with the fits'."""
_NEGLIGIBLE_GAIN = 2e-5
"""A pass that moves the centres by this share of the inertia changes no curve visibly."""
_MOST_LOOSENING = 300


def sweep(
    engine: Engine,
    ks: list[int],
    plan: Plan,
    *,
    is_tolerance_fixed: bool = False,
    starts: Callable[[int], Plan] | None = None,
) -> Iterator[Clustering]:
    """Yield a fit for each of the rising `ks`, whatever `plan.n_clusters` is.

    If `starts` is given, the plan that it makes for each k is tried as well.
    """
    n_present = len(engine.sample(_EFFORTS[0][0]))
    n_points, n_runs = next(effort for least, *effort in _EFFORTS if n_present >= least)
    summary = summarize(engine, n_points, plan.rng)
    rehearsals = rehearse(summary, n_runs, plan.rng)
    # All at once, since BLAS's threads spin after each, and would slow a compiled engine's.
    rehearsed = list(islice(rehearsals, ks[-1]))
    total_weight, tolerance = float(summary.weights.sum()) * engine.weight_scale, plan.tolerance
    found = None
    for k in ks:
        if found is not None and not is_tolerance_fixed:
            negligible = _NEGLIGIBLE_GAIN * len(found.centers) * found.inertia / total_weight
            shift = min(max(negligible, tolerance.shift), _MOST_LOOSENING * tolerance.shift)
            plan = plan._replace(tolerance=tolerance._replace(shift=shift))
        start = rehearsed[:k][-1]
        if found is None or len(start) > len(found.centers):
            fit = _fit_from(engine, engine.xp.asarray(start.astype(engine.dtype)), plan)
            found = fit if found is None or fit.inertia <= found.inertia else found
        while len(found.centers) < k:
            found = _grow(engine, found, min(k, 2 * len(found.centers)), plan)
        if starts is not None:
            found = min(found, finish(best_of_restarts(engine, starts(k))), key=lambda f: f.inertia)
        yield found


def _fit_from(engine: Engine, centers: Array, plan: Plan) -> Clustering:
    engine.forget_labels()
    return record(engine, finish(lloyd(engine, centers, plan.max_iter, plan.tolerance)))


def _grow(engine: Engine, smaller: Clustering, n_clusters: int, plan: Plan) -> Clustering:
    """A fit with up to twice as many clusters, and no more inertia."""
    count = n_clusters - len(smaller.centers)
    found = _fit_from(engine, _add_centers(engine, smaller.centers, count), plan)
    if found.inertia > smaller.inertia:
        # Repeated centres stay empty, so Lloyd's loop gives them the farthest rows.
        repeated = engine.xp.concatenate([smaller.centers, smaller.centers[:count]])
        found = _fit_from(engine, repeated, plan)
    if not plan.refine:
        return found
    return finish(refine(engine, found, plan.max_iter, plan.tolerance, THOROUGH))


def _add_centers(engine: Engine, centers: Array, count: int) -> Array:
    """Split the clusters that gain most, or take far rows, which a sample would miss."""
    xp = engine.xp
    engine.reassign(centers)
    splits = find_splits(engine, to_host(engine.cluster_weights()))
    far = engine.farthest(count)
    rows = engine.take(far)
    far_gains = paired_distances(rows, centers[engine.labels[far]])
    if engine.is_weighted:
        far_gains *= engine.weights_of(far)
    best = (-np.concatenate([splits.gains, to_host(far_gains)])).argsort(kind="stable")[:count]
    split, taken = best[best < len(centers)], best[best >= len(centers)] - len(centers)
    halves = splits.halves(centers, split)
    grown = xp.concatenate([centers, halves[1], rows[xp.asarray(taken)]])
    grown[xp.asarray(split)] = halves[0]
    return grown
