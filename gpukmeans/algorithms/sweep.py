"""Fits for rising k, each of which ends no higher than the one before."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Clustering, Tolerance, converge, finish
from gpukmeans.algorithms.multistart import gather_coreset, multistart
from gpukmeans.algorithms.one_column import optimal_starts, suits_one_column
from gpukmeans.algorithms.refine import THOROUGH, refine
from gpukmeans.algorithms.restarts import Plan, best_of_restarts
from gpukmeans.algorithms.split_merge import find_splits
from gpukmeans.core.arrays import to_host
from gpukmeans.core.distances import squared_distances_by_pairs
from gpukmeans.core.interfaces import Assignment, Engine
from gpukmeans.core.types import Floats, Matrix

_EFFORTS = ((7000, 512, 72), (3000, 320, 32), (0, 160, 24))
"""From how many rows on, the multistart's points and runs, so that its cost follows the fits'."""
_NEGLIGIBLE_GAIN = 2e-5
"""A pass that moves the centres by this share of the inertia changes no curve visibly."""
_MAX_LOOSENING = 300


class Fit(NamedTuple):
    """A clustering, and how to get it again: by Lloyd's loop from `start`, with this `tol`."""

    found: Clustering
    start: Matrix
    tol: float
    sizes: Floats
    """The clusters' weights, on the host and in the user's units."""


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
    if plan.refine and suits_one_column(engine.data.n_features, ks[-1]):
        yield from _sweep_one_column(engine, ks, plan)
        return
    n_positive = len(engine.data.sample(_EFFORTS[0][0]))
    n_points, n_runs = next(effort for least, *effort in _EFFORTS if n_positive >= least)
    coreset = gather_coreset(engine, n_points, plan.rng)
    proposed = list(islice(multistart(coreset, n_runs, plan.rng), ks[-1]))
    total_weight, tolerance = float(coreset.weights.sum()) * engine.inertia_scale, plan.tolerance
    fitter, best = _Fitter(engine, plan), None
    for k in ks:
        if best is not None and not is_tolerance_fixed and tolerance.shift:
            negligible = _NEGLIGIBLE_GAIN * len(best.start) * best.found.inertia / total_weight
            factor = min(max(negligible / tolerance.shift, 1), _MAX_LOOSENING)
            fitter.tolerance = Tolerance(*(factor * limit for limit in tolerance))
        start = proposed[:k][-1]
        if best is None or len(start) > len(best.start):
            fit = fitter.fit(engine.as_centers(engine.xp.asarray(start)))
            best = fit if best is None or fit.found.inertia <= best.found.inertia else best
        while len(best.start) < k:
            best = fitter.grow(best.found, min(k, 2 * len(best.start)))
        if starts is not None:
            fitter.assignment = None
            other = finish(best_of_restarts(engine, starts(k)))
            if other.inertia < best.found.inertia:
                best = fitter.fit(other.centers)
        yield best


def _sweep_one_column(engine: Engine, ks: list[int], plan: Plan) -> Iterator[Fit]:
    starts, fitter, best = optimal_starts(engine, ks[-1]), _Fitter(engine, plan), None
    for k in ks:
        fit = fitter.fit(starts(k))
        # Only a summary, or the rounding of centres, can make it end higher.
        best = fit if best is None or fit.found.inertia <= best.found.inertia else best
        while len(best.start) < k:
            best = fitter.grow(best.found, min(k, 2 * len(best.start)))
        yield best


class _Fitter:
    """Keeps the assignment of its last fit, whose bounds make another pass cheap."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.engine, self.plan, self.tolerance = engine, plan, plan.tolerance
        self.assignment: Assignment | None = None

    def _start(self, centers: Matrix) -> Assignment:
        self.assignment = None  # freed first
        self.assignment = self.engine.assignment(centers)
        return self.assignment

    def _carry_on(self, centers: Matrix) -> Assignment:
        if self.assignment is None or len(self.assignment.centers) != len(centers):
            return self._start(centers)
        return self.assignment

    def fit(self, centers: Matrix) -> Fit:
        assignment = self._start(centers)
        found = converge(assignment, centers, self.plan.max_iter, self.tolerance)
        sizes = to_host(assignment.cluster_weights()) * self.engine.data.weight_scale
        return Fit(found, centers, self.tolerance.gain, sizes)

    def grow(self, smaller: Clustering, n_clusters: int) -> Fit:
        """A fit with up to twice as many clusters, and no more inertia."""
        centers, count = smaller.centers, n_clusters - len(smaller.centers)
        fit = self.fit(_add_centers(self._carry_on(centers), centers, count))
        if fit.found.inertia > smaller.inertia:
            # Repeated centres stay empty, so Lloyd's loop gives them the farthest rows.
            fit = self.fit(self.engine.xp.concatenate([centers, centers[:count]]))
        if not self.plan.refine:
            return fit
        limits = self.plan.max_iter, self.tolerance
        refined = finish(refine(self._carry_on(fit.start), fit.found, *limits, THOROUGH))
        return fit if refined is fit.found else self.fit(refined.centers)


def _add_centers(assignment: Assignment, centers: Matrix, count: int) -> Matrix:
    """Split the clusters that gain most, or take far rows, which a sample would miss."""
    engine, xp = assignment.engine, assignment.engine.xp
    assignment.step(centers)
    splits = find_splits(assignment, to_host(assignment.cluster_weights()))
    far = assignment.farthest(count)
    rows = engine.take(far)
    own = centers[assignment.labels[far]]
    far_gains = squared_distances_by_pairs(rows, own)
    if (weights := engine.data.weights_of(far)) is not None:
        far_gains *= weights
    best = (-np.concatenate([splits.gains, to_host(far_gains)])).argsort(kind="stable")[:count]
    split, taken = best[best < len(centers)], best[best >= len(centers)] - len(centers)
    halves = splits.halves(centers, split)
    grown = xp.concatenate([centers, halves[1], rows[xp.asarray(taken)]])
    grown[xp.asarray(split)] = halves[0]
    return grown
