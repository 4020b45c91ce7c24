"""Starting centres. Random numbers are drawn on the host, in scikit-learn's order."""

import math
from collections.abc import Generator

import numpy as np

from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Floats, Indices, Matrix


class Seeding:
    """One more seed has been chosen."""


def greedy_kmeans_plusplus(
    engine: Engine, n_clusters: int, rng: np.random.RandomState, n_trials: int | None = None
) -> Generator[Seeding, None, Indices]:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007). Yields progress, and returns rows.

    Each seed is the best of `n_trials` rows drawn by weight × squared distance to the nearest
    seed.
    """
    xp = engine.xp
    if n_trials is None:
        n_trials = 2 + int(math.log(n_clusters))
    seeds = xp.empty(n_clusters, np.int64)
    seeds[:1] = engine.data.draw(xp.asarray(rng.random_sample(1)))
    if n_clusters == 1:
        return seeds
    seeder = engine.seeder(seeds[:1])
    uniforms = rng.random_sample((n_clusters - 1, n_trials))
    for count in range(1, n_clusters):
        yield Seeding()
        seeder.choose_next(seeds, count, uniforms)
    return seeds


def oversample(engine: Engine, counts: list[int], rng: np.random.RandomState) -> Indices:
    """The rising indices of rows drawn in rounds: by weight, and then by potential."""
    xp = engine.xp
    chosen = np.empty(0, np.int64)
    for count in counts:
        shares = xp.asarray((np.arange(count) + rng.random_sample(count)) / count)
        if len(chosen):
            drawn = to_host(engine.draw_by_distance(engine.take(xp.asarray(chosen)), shares))
        else:
            drawn = to_host(engine.data.draw(shares))
        chosen = np.union1d(chosen, drawn[drawn < engine.data.n_rows])
    return xp.asarray(chosen)


def gather_around(engine: Engine, indices: Indices) -> tuple[Matrix, Floats]:
    """A coreset: the mean and the weight of the rows that are nearest to each of these."""
    assignment = engine.assignment(points := engine.take(indices))
    return assignment.step(points).means, assignment.cluster_weights()


def random_rows(engine: Engine, n_clusters: int, rng: np.random.RandomState) -> Indices:
    """The indices of distinct rows, drawn by weight."""
    if engine.data.n_positive < n_clusters:
        raise ValueError(
            f"init='random' needs n_clusters={n_clusters} rows of positive sample_weight, "
            f"but there are {engine.data.n_positive}."
        )
    # As `RandomState.choice` draws, but with no chance for each row in memory.
    xp = engine.xp
    chosen: dict[int, None] = {}
    while n_missing := n_clusters - len(chosen):
        skipped = xp.asarray(np.sort(list(chosen))) if chosen else None
        drawn = engine.data.draw(xp.asarray(rng.random_sample(n_missing)), skipped)
        chosen |= dict.fromkeys(to_host(drawn).tolist())
    return xp.asarray(np.array(list(chosen)))
