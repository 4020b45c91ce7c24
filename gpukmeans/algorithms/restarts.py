"""A whole fit: seed, iterate, refine, and keep the best of several starts."""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple

import numpy as np

from gpukmeans.algorithms import seeding
from gpukmeans.algorithms.lloyd import Clustering, Iteration, Tolerance, lloyd
from gpukmeans.algorithms.one_column import optimal_starts, suits_one_column
from gpukmeans.algorithms.refine import Swap, refine
from gpukmeans.algorithms.regions import start_by_regions, suits_regions
from gpukmeans.algorithms.seeding import Seeding
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Matrix

Init = Literal["auto", "regions", "k-means++", "random"] | Callable[[np.random.RandomState], Matrix]
"""A seeding method's name, or a function that gives centres in the engine's module and type.
"auto" is "regions" where that suits, and otherwise "k-means++"."""


class Plan(NamedTuple):
    n_clusters: int
    init: Init
    n_init: int
    max_iter: int
    tolerance: Tolerance
    rng: np.random.RandomState
    refine: bool
    max_samples: int | None = None


class Start(NamedTuple):
    """Seeding is complete, and Lloyd's loop begins."""

    restart: int
    """From 0."""


Event = Seeding | Start | Iteration | Swap


def best_of_restarts(
    engine: Engine, plan: Plan, *, every_pass: bool = False
) -> Generator[Event, None, Clustering]:
    """Yield the fit's progress, and return the first of the starts that end lowest."""
    size = plan.max_samples or engine.data.n_positive
    is_sample = size < engine.data.n_positive
    is_free = plan.init == "auto" and not _solves_column(engine, plan)
    if is_free and suits_regions(engine, plan.n_clusters, is_sample=is_sample):
        # So many centres shift by more than the tolerance for as long as any row moves. The move
        # is about half of what a pass saves, and the new labels are the rest.
        plan = plan._replace(init="regions", tolerance=Tolerance(np.inf, plan.tolerance.gain / 2))
    if not is_sample:
        return (yield from _best_of_restarts(engine, plan, every_pass))
    found = yield from _best_of_restarts(_draw_sample(engine, size, plan.rng), plan, every_pass)
    labels, inertia = engine.label(found.centers)
    return found._replace(labels=labels, inertia=inertia)


def _solves_column(engine: Engine, plan: Plan) -> bool:
    is_wanted = plan.refine and not callable(plan.init)
    return is_wanted and suits_one_column(engine.data.n_features, plan.n_clusters)


def _draw_sample(engine: Engine, size: int, rng: np.random.RandomState) -> Engine:
    """Rows that stand for equal weights: distinct ones, unless they are drawn by weight."""
    xp, data = engine.xp, engine.data
    if data.is_weighted:
        shares = (np.arange(size) + rng.random_sample(size)) / size
        return engine.subset(data.draw(xp.asarray(shares)))
    # Unlike a `RandomState`, a `Generator` needn't shuffle all rows to choose a few.
    rows = np.random.default_rng(rng.randint(2**31 - 1)).choice(data.n_rows, size, replace=False)
    return engine.subset(xp.asarray(np.sort(rows)))


def _best_of_restarts(
    engine: Engine, plan: Plan, every_pass: bool
) -> Generator[Event, None, Clustering]:
    if _solves_column(engine, plan):
        optimum = optimal_starts(engine, plan.n_clusters)(plan.n_clusters)
        plan = plan._replace(init=lambda _: optimum, n_init=1, refine=False)
    best = None
    for restart in range(plan.n_init):
        found = yield from _fit_once(engine, plan, restart, every_pass)
        if best is None or found.inertia < best.inertia:
            best = found
    assert best is not None
    return best


def _fit_once(
    engine: Engine, plan: Plan, restart: int, every_pass: bool
) -> Generator[Event, None, Clustering]:
    centers = yield from starting_centers(engine, plan.n_clusters, plan.init, plan.rng)
    yield Start(restart)
    if plan.max_iter == 0:
        centers = engine.as_centers(centers)
        return Clustering(centers, *engine.label(centers), 0, False, plan.n_clusters)
    assignment, tolerance = engine.assignment(centers), plan.tolerance
    found = yield from lloyd(assignment, centers, plan.max_iter, tolerance, every_pass=every_pass)
    if plan.refine:
        found = yield from refine(assignment, found, plan.max_iter, tolerance)
    return found


def starting_centers(
    engine: Engine, n_clusters: int, init: Init, rng: np.random.RandomState
) -> Generator[Seeding, None, Matrix]:
    if callable(init):
        return init(rng)
    if init == "regions":
        return (yield from start_by_regions(engine, n_clusters, rng))
    if init == "random":
        return engine.take(seeding.random_rows(engine, n_clusters, rng))
    return engine.take((yield from seeding.greedy_kmeans_plusplus(engine, n_clusters, rng)))
