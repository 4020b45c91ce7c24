"""A start for many clusters: find too many in each of a few regions, and merge them down to k.

Only engines measure rows, so the start has the same bits on all of them. Its calls grow as √k.
"""

import math
from collections.abc import Generator, Iterator
from itertools import repeat

import numpy as np

from gpukmeans.algorithms.lloyd import Tolerance, converge, finish
from gpukmeans.algorithms.seeding import Seeding, greedy_kmeans_plusplus
from gpukmeans.algorithms.split_merge import sample_by_weight, squared_gaps
from gpukmeans.core.arrays import gather_to_host, to_host, widened_on_gpu
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.sampling import spread_positions
from gpukmeans.core.types import Floats, Indices, Matrix

MIN_CLUSTERS = 512
"""With fewer, seeding is the smaller part of a fit, and k-means++ may end lower."""
_MIN_CLUSTERS_IN_SAMPLE = 128
"""Who trains on a sample has asked for speed."""
_SURPLUS = 4
"""How many times too many clusters the regions find."""
_FAR_SURPLUS = 3
"""How many of those go to the regions by potential. The others go by weight."""
_ROWS_PER_CLUSTER = 128
"""Of more rows, the regions see only a sample."""
_MAX_VALUES_IN_REGION = 2**22
"""A region's rows are copied, so this bounds the memory."""
_MAX_ROUNDS = 10
"""Three are enough, unless heavy tails draw the same few rows again and again."""
_MAX_GUESTS = 4
"""That one point absorbs in a round. In many dimensions, a few points are the nearest of most."""
_MAX_MERGED_SHARE = 0.2
"""Of the points, in one round. More would reach past the cheap mergers."""


def suits_regions(engine: Engine, n_clusters: int, *, is_sample: bool = False) -> bool:
    """Sparse rows don't, since the surplus of dense centres would dwarf them."""
    least = _MIN_CLUSTERS_IN_SAMPLE if is_sample else MIN_CLUSTERS
    return n_clusters >= least and not engine.data.is_sparse


def start_by_regions(
    engine: Engine, n_clusters: int, rng: np.random.RandomState
) -> Generator[Seeding, None, Matrix]:
    """Yield progress, and return centres. The rows are dense."""
    is_sampled = engine.data.n_positive > _ROWS_PER_CLUSTER * n_clusters
    all_means, all_weights = [], []
    for part, count, thinning in _regions(engine, n_clusters, is_sampled, rng):
        means, weights = _find_clusters(part, count, rng)
        del part  # before the next is read
        all_means.append(means)
        all_weights.append(weights * thinning)
        yield from repeat(Seeding(), count // _SURPLUS)
    points, weights = engine.xp.concatenate(all_means), np.concatenate(all_weights)
    del all_means
    if is_sampled:
        # The last mergers wait for the weights of all rows, since a sample overrates far ones.
        centers = _merge_down(engine, points, weights, n_clusters + n_clusters // 4, rng)
        points, weights = _with_far_rows(engine, centers)
    return _merge_down(engine, points, weights, n_clusters, rng)


def _regions(
    engine: Engine, n_clusters: int, is_sampled: bool, rng: np.random.RandomState
) -> Iterator[tuple[Engine, int, float]]:
    """For each region: an engine over some of its rows, how many clusters to find in them, and the
    factor by which they were thinned to bound the memory."""
    data, size = engine.data, _ROWS_PER_CLUSTER * n_clusters
    capitals = _find_capitals(engine, math.ceil(math.sqrt(n_clusters) / 1.5), rng)
    common = to_host(sample_by_weight(data, size) if is_sampled else data.sample(size))
    far = _draw_far_rows(engine, capitals, _FAR_SURPLUS * n_clusters, rng)
    labels = engine.nearest(capitals)
    common_regions, far_regions = gather_to_host(labels, common), gather_to_host(labels, far)
    # A lone outlier may take every draw, but counts once.
    clusters_per_row = (_SURPLUS * n_clusters - len(far)) / len(common)
    for region in np.union1d(common_regions, far_regions):
        own, own_far = common[common_regions == region], far[far_regions == region]
        count = len(own_far) + math.ceil(clusters_per_row * len(own))
        room = max(_MAX_VALUES_IN_REGION // data.n_features, 4 * count)
        kept = own[spread_positions(len(own), room)]
        rows = engine.xp.asarray(np.sort(np.concatenate([kept, np.setdiff1d(own_far, kept)])))
        weights = None if is_sampled else data.weights_of(rows)
        yield engine.subset(rows, weights), count, max(len(own) / room, 1)


def _find_capitals(engine: Engine, n_regions: int, rng: np.random.RandomState) -> Matrix:
    """A region is the rows that are nearest to one of these."""
    size = min(256 * n_regions, max(_MAX_VALUES_IN_REGION // engine.data.n_features, 4 * n_regions))
    sample = engine.subset(sample_by_weight(engine.data, size))
    seeds = sample.take(finish(greedy_kmeans_plusplus(sample, n_regions, rng)))
    return converge(sample.assignment(seeds), seeds, 5, Tolerance(0)).centers


def _draw_far_rows(
    engine: Engine, centers: Matrix, count: int, rng: np.random.RandomState
) -> Indices:
    """The distinct ones of so many rows drawn by potential, on the host."""
    shares = engine.xp.asarray((np.arange(count) + rng.random_sample(count)) / count)
    drawn = np.unique(to_host(engine.draw_by_distance(centers, shares)))
    return drawn[drawn < engine.data.n_rows]


def _find_clusters(part: Engine, count: int, rng: np.random.RandomState) -> tuple[Matrix, Floats]:
    """The means and weights of about `count` clusters, whose seeds double in each round."""
    xp, batch = part.xp, math.ceil(count / 8)
    chosen = np.unique(to_host(part.data.draw(xp.asarray(rng.random_sample(batch)))))
    for _ in range(_MAX_ROUNDS):
        if 4 * len(chosen) > 3 * count:
            break
        size = min(max(len(chosen), batch), count - len(chosen))
        drawn = _draw_far_rows(part, part.take(xp.asarray(chosen)), size, rng)
        if len(drawn) == 0:
            break
        chosen = np.union1d(chosen, drawn)
    seeds = part.take(xp.asarray(chosen))
    assignment = part.assignment(seeds)
    means = assignment.step(assignment.step(seeds).means.copy()).means
    weights = to_host(assignment.cluster_weights()) * part.data.weight_scale
    filled = np.flatnonzero(weights)
    return means[xp.asarray(filled)], weights[filled]


def _with_far_rows(engine: Engine, centers: Matrix) -> tuple[Matrix, Floats]:
    """The rows farthest from these centres, which a sample may have missed, and the centres that
    have other rows; with their weights."""
    assignment = engine.assignment(centers)
    assignment.step(centers)
    far, totals = assignment.farthest(len(centers)), to_host(assignment.cluster_weights())
    given = engine.data.weights_of(far)
    far_weights = np.ones(len(far)) if given is None else to_host(given)
    clusters = gather_to_host(assignment.labels, to_host(far))
    rest = totals - np.bincount(clusters, far_weights, len(centers))
    kept = np.flatnonzero(rest > 1e-12 * totals)  # above what rounding leaves
    points = engine.xp.concatenate([centers[engine.xp.asarray(kept)], engine.take(far)])
    return points, np.concatenate([rest[kept], far_weights])


def _merge_down(
    engine: Engine, points: Matrix, weights: Floats, n_clusters: int, rng: np.random.RandomState
) -> Matrix:
    """Ward's method (1963), many mergers at a time. Each round, a random half of the points find
    their nearest in the other half, which an engine does quickly and exactly."""
    xp = engine.xp
    while (excess := len(points) - n_clusters) > 0:
        guests, hosts = np.array_split(rng.permutation(len(points)), 2)
        nearest = engine.over(points[xp.asarray(guests)]).nearest(points[xp.asarray(hosts)])
        hosts = hosts[to_host(nearest)]
        costs = squared_gaps(points, guests, hosts) / (1 / weights[guests] + 1 / weights[hosts])
        # Half of the cheap pairs lie on one side, so a round mustn't try to finish the job.
        count = min(int(_MAX_MERGED_SHARE * len(points)), excess // 3 + n_clusters // 500) + 1
        waiting = costs.argsort(kind="stable")[: min(count, excess)]
        is_left = np.ones(len(points), bool)
        for _ in range(_MAX_GUESTS):
            firsts = np.unique(hosts[waiting], return_index=True)[1]
            if len(firsts):
                pairs, waiting = waiting[firsts], np.delete(waiting, firsts)
                _absorb(engine, points, weights, guests[pairs], hosts[pairs])
                is_left[guests[pairs]] = False
        points, weights = points[xp.asarray(np.flatnonzero(is_left))], weights[is_left]
    # Too few are repeated. Those stay empty, so Lloyd's loop gives them the farthest rows.
    return points[xp.asarray(np.arange(n_clusters) % len(points))]


def _absorb(
    engine: Engine, points: Matrix, weights: Floats, guests: Indices, hosts: Indices
) -> None:
    """In place, make each of the distinct hosts the mean of itself and its guest."""
    xp = engine.xp
    weights[hosts] += weights[guests]
    shares = xp.asarray(weights[guests] / weights[hosts])[:, None]
    kept, absorbed = (widened_on_gpu(points[xp.asarray(side)]) for side in (hosts, guests))
    points[xp.asarray(hosts)] = engine.as_centers(kept * (1 - shares) + absorbed * shares)
