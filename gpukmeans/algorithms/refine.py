"""Leaving a local optimum by split and merge (Kaukoranta, Fränti and Nevalainen, 1998): merge two
clusters, and split a third with the centre that is freed."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from gpukmeans.algorithms.lloyd import Clustering, Tolerance, converge
from gpukmeans.algorithms.split_merge import apply_moves, find_merges, find_splits, pair_moves
from gpukmeans.core.arrays import module_of, to_host, to_module
from gpukmeans.core.interfaces import Assignment
from gpukmeans.core.types import Matrix

_MIN_GAIN = 2e-3
"""The share of the inertia that swaps must promise, to be worth the passes that follow them."""
_MIN_SURE_GAIN = 5e-4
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


class Swap(NamedTuple):
    """Centres were swapped, Lloyd's loop converged again, and the inertia fell."""

    before: Clustering
    after: Clustering


def refine(
    assignment: Assignment,
    best: Clustering,
    max_iter: int,
    tolerance: Tolerance,
    search: Search = QUICK,
) -> Generator[Swap, None, Clustering]:
    """Swap centres of `best`, which the assignment holds, for as long as that lowers the inertia.

    The result keeps the `n_iter` of `best`. The assignment may be left holding a dropped swap.
    """
    while best.converged and best.n_filled == len(best.centers) > 2 and best.inertia > 0:
        trials = (
            _try(assignment, start, best.inertia, max_iter, tolerance)
            for start in _propose(assignment, best.inertia, search)
        )
        better = next((found for found in trials if found is not None), None)
        if better is None:
            break
        before, best = best, better._replace(n_iter=best.n_iter)
        yield Swap(before, best)
    return best


def _propose(assignment: Assignment, inertia: float, search: Search) -> Iterator[Matrix]:
    """Centres to try, the most promising first."""
    engine, weights = assignment.engine, to_host(assignment.cluster_weights())
    merges = find_merges(assignment.centers, weights)
    inertia /= engine.inertia_scale
    if search.lasting_cost * merges.costs.min() >= inertia:  # more than any split can gain
        return
    splits = find_splits(assignment, weights)
    centers = to_module(assignment.centers, module_of(splits.axes)).copy()
    moves = pair_moves(splits, merges, search.lasting_cost)
    gains, costs = splits.gains.tolist(), merges.costs.tolist()
    sure = [move for move in moves if gains[move.split] > costs[move.freed]]
    sure_gain = sum(gains[move.split] - costs[move.freed] for move in sure)
    if len(sure) > 1 and sure_gain > _MIN_SURE_GAIN * inertia:
        yield engine.xp.asarray(apply_moves(sure, centers, weights, splits))
    least = _MIN_GAIN * inertia
    hopeful = [m for m in moves if gains[m.split] - search.lasting_cost * costs[m.freed] > least]
    for move in hopeful[: search.n_tries]:
        yield engine.xp.asarray(apply_moves([move], centers, weights, splits))


def _try(
    assignment: Assignment, centers: Matrix, to_beat: float, max_iter: int, tolerance: Tolerance
) -> Clustering | None:
    found = converge(assignment, centers, min(_TRIAL_PASSES, max_iter), tolerance)
    if found.inertia < to_beat and not found.converged:
        found = converge(assignment, found.centers, max_iter, tolerance)
    return found if found.converged and found.inertia < to_beat else None
