"""Good centres from a sample, for mini-batches to start from.

Batches only ever move a centre a little, so they keep the local optimum of their start.
"""

import numpy as np

from gpukmeans.algorithms.lloyd import Tolerance, converge, finish
from gpukmeans.algorithms.narrowing import narrowed
from gpukmeans.algorithms.refine import refine
from gpukmeans.algorithms.seeding import greedy_kmeans_plusplus
from gpukmeans.core.arrays import convert, to_host, widened_on_gpu
from gpukmeans.core.directions import squared_lengths, sum_by_pairs
from gpukmeans.core.interfaces import Assignment, Engine
from gpukmeans.core.totals import SMALLEST_TOTAL
from gpukmeans.core.types import Matrix

ROUGHLY = Tolerance(np.inf, gain=1e-3)
WIDE = 4096
"""Beyond this many columns, passes over the centres are most of the work."""
_MIN_GAIN = 5e-3
"""Smaller gains on a sample seldom hold for all rows."""
_SHRUNK_PASSES = 3
_SHRINKAGE = 1.5
"""Above James and Stein's 1, since a cluster's inertia on the rows that it chose is too low."""


def coreset(engine: Engine, n_clusters: int, rng: np.random.RandomState) -> Engine:
    """All rows, if they are few. Or a sensitivity sample (Bachem, Lucic and Krause, 2018), which
    meets rare far clusters too: half is drawn by weight, and half by potential from seeds."""
    xp, half = engine.xp, rows_to_polish(engine.data.n_rows, n_clusters) // 2
    if engine.data.n_rows <= 4 * half:
        return engine
    common = engine.data.draw(xp.asarray(rng.random_sample(half)))
    first = engine.subset(common[: max(4 * n_clusters, 256)])
    seeds = first.take(finish(greedy_kmeans_plusplus(first, n_clusters, rng, n_trials=1)))
    mean_inertia = engine.label(seeds)[1] / engine.data.total_weight()
    if mean_inertia < SMALLEST_TOTAL:  # no row may have any potential
        return engine
    far = engine.draw_by_distance(
        seeds, xp.asarray((np.arange(half) + rng.random_sample(half)) / half)
    )
    sample = engine.subset(xp.concatenate([common, far]))
    inertias = to_host(sample.potentials(seeds)) * sample.inertia_scale
    # Rounded, so that the clusters' sums need few bins.
    weights = np.exp2(np.round(4 - 4 * np.log2(1 + inertias / mean_inertia)) / 4)
    return sample.subset(slice(None), xp.asarray(weights))


def rows_to_polish(n_rows: int, n_clusters: int) -> int:
    """More, where they cost little beside a pass over all rows."""
    return max(2048, 32 * n_clusters, min(256 * n_clusters, n_rows // 32))


def polish(sample: Engine, seeds: Matrix, max_iter: int) -> Matrix:
    """Iterate and refine from seeds that are rows of the sample."""
    sample, columns = narrowed(sample)
    centers = seeds
    if columns is not None:
        centers = sample.xp.zeros((len(seeds), sample.data.n_features), seeds.dtype)
        centers[:, :-1] = seeds.take(columns, axis=1)
    assignment = sample.assignment(centers)
    found = converge(assignment, _balance(assignment, centers), max_iter, ROUGHLY)
    centers = found.centers
    if seeds.shape[1] <= WIDE:
        for before, after in refine(assignment, found, max_iter, ROUGHLY):
            centers = after.centers
            if after.inertia > (1 - _MIN_GAIN) * before.inertia:
                break
    if columns is None:
        return centers
    wide = sample.xp.zeros(seeds.shape, seeds.dtype)
    wide[:, columns] = centers[:, :-1]
    return wide


def _balance(assignment: Assignment, centers: Matrix) -> Matrix:
    """Lloyd's first passes, with each centre shrunk towards the mean by James and Stein's rule.

    In many dimensions, the mean of a few rows is far from all other rows, and wins none. A few
    centres would take everything.
    """
    sample = assignment.engine
    xp, n_clusters, n_rows = sample.xp, len(centers), sample.data.n_positive
    if not 1 < n_clusters < n_rows:
        return centers
    means = assignment.step(centers).means
    weights = to_host(assignment.cluster_weights())
    total = weights.sum()
    origin = sum_by_pairs((widened_on_gpu(means) * xp.asarray(weights / total)[:, None]).T)
    sizes = np.full(n_clusters, 2.0)  # half of the inertia about a seed is the seed's own noise
    for _ in range(_SHRUNK_PASSES):
        inertia = sample.inertia(centers, assignment.labels) / sample.inertia_scale / total
        noises = inertia * n_rows / (n_rows - n_clusters) / sizes
        offsets = widened_on_gpu(centers) - origin
        squares = np.maximum(
            to_host(squared_lengths(offsets)), np.finfo(np.float64).smallest_normal
        )
        shares = np.minimum(_SHRINKAGE * noises, 0.95 * squares) / squares
        if shares.max() < 0.1:
            break
        offsets *= xp.asarray(-shares[:, None])
        offsets += widened_on_gpu(centers)
        centers = assignment.step(convert(offsets, centers.dtype, copy=False)).means.copy()
        sizes = np.maximum(to_host(assignment.cluster_weights()) * n_rows / total, 1)
    return centers
