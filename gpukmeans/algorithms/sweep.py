"""Fits for rising k, each of which ends no higher than the one before."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd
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


class Fit(NamedTuple):
    """A clustering, and how to get it again: by Lloyd's loop from `start`, with this `tol`."""

    found: Clustering
    start: Array
    tol: float


def sweep(
    engine: Engine,
    ks: list[int],
    plan: Plan,
    *,
    is_tolerance_fixed: bool = False,
    starts: Callable[[int], Plan] | None = None,
) -> Iterator[Fit]:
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
    best = None
    for k in ks:
        if best is not None and not is_tolerance_fixed and tolerance.shift:
            negligible = _NEGLIGIBLE_GAIN * len(best.start) * best.found.inertia / total_weight
            factor = min(max(negligible / tolerance.shift, 1), _MOST_LOOSENING)
            plan = plan._replace(tolerance=Tolerance(*(factor * limit for limit in tolerance)))
        start = rehearsed[:k][-1]
        if best is None or len(start) > len(best.start):
            fit = _fit_from(engine, engine.as_centers(engine.xp.asarray(start)), plan)
            best = fit if best is None or fit.found.inertia <= best.found.inertia else best
        while len(best.start) < k:
            best = _grow(engine, best.found, min(k, 2 * len(best.start)), plan)
        if starts is not None:
            other = finish(best_of_restarts(engine, starts(k)))
            if other.inertia < best.found.inertia:
                best = _fit_from(engine, other.centers, plan)
        yield best


def _fit_from(engine: Engine, centers: Array, plan: Plan) -> Fit:
    engine.forget_labels()
    run = finish(lloyd(engine, centers, plan.max_iter, plan.tolerance))
    return Fit(record(engine, run), centers, plan.tolerance.gain)


def _grow(engine: Engine, smaller: Clustering, n_clusters: int, plan: Plan) -> Fit:
    """A fit with up to twice as many clusters, and no more inertia."""
    count = n_clusters - len(smaller.centers)
    fit = _fit_from(engine, _add_centers(engine, smaller.centers, count), plan)
    if fit.found.inertia > smaller.inertia:
        # Repeated centres stay empty, so Lloyd's loop gives them the farthest rows.
        repeated = engine.xp.concatenate([smaller.centers, smaller.centers[:count]])
        fit = _fit_from(engine, repeated, plan)
    if not plan.refine:
        return fit
    refined = finish(refine(engine, fit.found, plan.max_iter, plan.tolerance, THOROUGH))
    return fit if refined is fit.found else _fit_from(engine, refined.centers, plan)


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
