"""A whole fit: seed, iterate, and keep the best of several starts."""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Iteration, lloyd
from gpukmeans.algorithms.seeding import Seeding, greedy_kmeans_plusplus, random_rows
from gpukmeans.engines.arrays import Array
from gpukmeans.engines.base import Engine

Init = Literal["k-means++", "random"] | Callable[[np.random.RandomState], Array]
"""A seeding method's name, or a function that gives centres in the engine's module and type."""


class Plan(NamedTuple):
    n_clusters: int
    init: Init
    n_init: int
    max_iter: int
    tolerance: float
    """On the centres' total squared shift."""
    rng: np.random.RandomState


class Start(NamedTuple):
    """Seeding is complete, and Lloyd's loop begins."""

    restart: int
    """From 0."""


class Clustering(NamedTuple):
    centers: Array
    labels: Array
    inertia: float
    n_iter: int
    converged: bool
    n_filled: int


Event = Seeding | Start | Iteration


def best_of_restarts(
    engine: Engine, plan: Plan, *, every_pass: bool = False
) -> Generator[Event, None, Clustering]:
    """Yield the fit's progress, and return the first of the starts that end lowest."""
    best = None
    for restart in range(plan.n_init):
        centers = yield from _starting_centers(engine, plan)
        yield Start(restart)
        engine.forget_labels()
        run = yield from lloyd(
            engine, centers, plan.max_iter, plan.tolerance, every_pass=every_pass
        )
        inertia = engine.inertia(run.centers, engine.labels)
        if best is None or inertia < best.inertia:
            labels = engine.labels.copy()
            best = Clustering(run.centers, labels, inertia, run.n_iter, run.converged, run.n_filled)
    assert best is not None
    return best


def _starting_centers(engine: Engine, plan: Plan) -> Generator[Seeding, None, Array]:
    if callable(plan.init):
        return plan.init(plan.rng)
    if plan.init == "random":
        return engine.take(random_rows(engine, plan.n_clusters, plan.rng))
    return engine.take((yield from greedy_kmeans_plusplus(engine, plan.n_clusters, plan.rng)))
