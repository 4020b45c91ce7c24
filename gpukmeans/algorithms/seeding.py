"""Starting centres. Random numbers are drawn on the host, in scikit-learn's order."""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from gpukmeans.engines.arrays import Array, to_host
from gpukmeans.engines.base import Engine


class Seeding(NamedTuple):
    """How many seeds are chosen so far."""

    n_seeds: int


def greedy_kmeans_plusplus(
    engine: Engine, n_clusters: int, rng: np.random.RandomState, n_trials: int | None = None
) -> Generator[Seeding, None, Array]:
    """Choose rows as seeds, yielding progress, and return their indices.

    Each seed is the best of `n_trials` rows drawn by weight × squared distance to the nearest
    seed. The host never waits for the engine.
    """
    xp = engine.xp
    if n_trials is None:
        n_trials = 2 + int(math.log(n_clusters))
    seeds = xp.empty(n_clusters, np.int64)
    seeds[:] = engine.draw_by_weight(xp.full(1, rng.random_sample()))
    if n_clusters > 1:
        engine.start_seeding(engine.take(seeds[:1]))
    uniforms = xp.asarray(rng.random_sample((n_clusters - 1, n_trials)))
    for count in range(1, n_clusters):
        yield Seeding(count)
        drawn = engine.draw(uniforms[count - 1])
        # Once every row lies on a seed, the first is repeated.
        drawn = xp.where(drawn < engine.n_rows, drawn, seeds[0])
        candidates = engine.take(drawn)
        choice = engine.gains(candidates).argmax()
        engine.add_seed(candidates, choice)
        seeds[count] = drawn.take(choice)
    return seeds


def random_rows(engine: Engine, n_clusters: int, rng: np.random.RandomState) -> Array:
    """The indices of distinct rows, drawn by weight."""
    if engine.n_present < n_clusters:
        raise ValueError(
            f"init='random' needs n_clusters={n_clusters} rows of positive sample_weight, "
            f"but there are {engine.n_present}."
        )
    # As `RandomState.choice` draws, but with no chance for each row in memory.
    xp = engine.xp
    chosen: dict[int, None] = {}
    while n_missing := n_clusters - len(chosen):
        skipped = xp.asarray(np.sort(list(chosen))) if chosen else None
        drawn = engine.draw_by_weight(xp.asarray(rng.random_sample(n_missing)), skipped)
        chosen |= dict.fromkeys(to_host(drawn).tolist())
    return xp.asarray(np.array(list(chosen)))
