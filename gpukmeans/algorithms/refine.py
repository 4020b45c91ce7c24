"""Leaving a local optimum: merge two clusters, and split a third with the centre that is freed."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Run, Tolerance, finish, lloyd
from gpukmeans.algorithms.moves import Merges, Splits, find_merges, find_splits
from gpukmeans.engines.arrays import Array, convert, module_of, to_host, to_module, widened_on_gpu
from gpukmeans.engines.base import Engine
from gpukmeans.engines.threads import copied

_LEAST_GAIN = 2e-3
"""The share of the inertia that swaps must promise, to be worth the passes that follow them."""
_LEAST_SURE_GAIN = 5e-4
"""The same for several swaps that each gain before any row changes cluster."""
_TRIAL_PASSES = 6
"""Swaps are dropped unless the inertia has fallen after this many passes."""


class Search(NamedTuple):
    """How far to trust swaps that gain only if rows change cluster."""

    lasting_cost: float
    """The share of a merger's cost that is taken to be left once its rows have spread."""
    n_tries: int


QUICK = Search(lasting_cost=0.5, n_tries=2)
THOROUGH = Search(lasting_cost=0.25, n_tries=4)


class Clustering(NamedTuple):
    centers: Array
    labels: Array
    inertia: float
    n_iter: int
    converged: bool
    n_filled: int


class Swap(NamedTuple):
    """Centres were swapped, Lloyd's loop converged again, and the inertia fell."""

    before: Clustering
    after: Clustering


class _Move(NamedTuple):
    split: int
    freed: int
    partner: int


def record(engine: Engine, run: Run) -> Clustering:
    """The outcome of the engine's last run, in arrays that later passes leave alone."""
    inertia = engine.inertia(run.centers, engine.labels)
    labels = copied(engine.labels)
    return Clustering(run.centers, labels, inertia, run.n_iter, run.converged, run.n_filled)


def refine(
    engine: Engine, best: Clustering, max_iter: int, tolerance: Tolerance, search: Search = QUICK
) -> Generator[Swap, None, Clustering]:
    """Swap centres of `best`, which the engine holds, for as long as that lowers the inertia.

    The result keeps the `n_iter` of `best`. The engine may be left holding a dropped swap.
    """
    while best.converged and best.n_filled == len(best.centers) > 2 and best.inertia > 0:
        trials = (
            _try(engine, start, best.inertia, max_iter, tolerance)
            for start in _propose(engine, best.inertia, search)
        )
        better = next((found for found in trials if found is not None), None)
        if better is None:
            break
        before, best = best, better._replace(n_iter=best.n_iter)
        yield Swap(before, best)
    return best


def _propose(engine: Engine, inertia: float, search: Search) -> Iterator[Array]:
    """Centres to try, the most promising first."""
    weights = to_host(engine.cluster_weights())
    merges = find_merges(engine.centers, weights)
    inertia /= engine.weight_scale
    if search.lasting_cost * merges.costs.min() >= inertia:  # more than any split can gain
        return
    splits = find_splits(engine, weights)
    centers = to_module(engine.centers, module_of(splits.axes)).copy()
    moves = pair_moves(splits, merges, search.lasting_cost)
    gains, costs = splits.gains.tolist(), merges.costs.tolist()
    sure = [move for move in moves if gains[move.split] > costs[move.freed]]
    sure_gain = sum(gains[move.split] - costs[move.freed] for move in sure)
    if len(sure) > 1 and sure_gain > _LEAST_SURE_GAIN * inertia:
        yield engine.xp.asarray(_apply(sure, centers, weights, splits))
    least = _LEAST_GAIN * inertia
    hopeful = [m for m in moves if gains[m.split] - search.lasting_cost * costs[m.freed] > least]
    for move in hopeful[: search.n_tries]:
        yield engine.xp.asarray(_apply([move], centers, weights, splits))


def pair_moves(splits: Splits, merges: Merges, lasting_cost: float) -> list[_Move]:
    """Match the best splits with the cheapest mergers, touching no cluster twice."""
    moves: list[_Move] = []
    touched: set[int] = set()
    cheapest = deque(merges.costs.argsort(kind="stable").tolist())
    partners = merges.partners.tolist()
    for split in (-splits.gains).argsort(kind="stable").tolist():
        if split in touched:
            continue
        while cheapest and not touched.isdisjoint((cheapest[0], partners[cheapest[0]])):
            cheapest.popleft()
        options = (_Move(split, freed, partners[freed]) for freed in cheapest)
        move = next((m for m in options if len(set(m) - touched) == 3), None)
        if move is None or splits.gains[split] <= lasting_cost * merges.costs[move.freed]:
            break
        moves.append(move)
        touched.update(move)
    return moves


def _apply(moves: list[_Move], centers: Array, weights: np.ndarray, splits: Splits) -> Array:
    xp = module_of(centers)
    split, *pairs = np.array(moves).T
    # A merger costs the same from either side, and rounding mustn't choose the centre that goes.
    partner, freed = np.sort(pairs, axis=0)
    shares = xp.asarray(weights[freed] / (weights[freed] + weights[partner]))[:, None]
    halves = splits.halves(centers, split)
    split, freed, partner = xp.asarray(split), xp.asarray(freed), xp.asarray(partner)
    swapped = centers.copy()
    kept, absorbed = widened_on_gpu(centers[partner]), widened_on_gpu(centers[freed])
    swapped[partner] = convert(kept * (1 - shares) + absorbed * shares, centers.dtype)
    swapped[split], swapped[freed] = halves[0], halves[1]
    return swapped


def _try(
    engine: Engine, centers: Array, to_beat: float, max_iter: int, tolerance: Tolerance
) -> Clustering | None:
    run = finish(lloyd(engine, centers, min(_TRIAL_PASSES, max_iter), tolerance))
    found = record(engine, run)
    if found.inertia < to_beat and not run.converged:
        found = record(engine, finish(lloyd(engine, run.centers, max_iter, tolerance)))
    return found if found.converged and found.inertia < to_beat else None
