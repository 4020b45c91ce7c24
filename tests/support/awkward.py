"""Seeded problems that aim at the engines' error bounds and at their skipping."""

from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    X: np.ndarray
    centers: np.ndarray
    weights: np.ndarray | None


def _blobs(rng, n, d, k):
    means = rng.normal(scale=3, size=(k, d))
    return means[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def _uneven_columns(rng, n, d, k):
    return _blobs(rng, n, d, k) * 10.0 ** rng.uniform(-6, 6, d)


def _offset(rng, n, d, k):
    return _blobs(rng, n, d, k) + 10.0 ** rng.uniform(2, 6) * rng.normal(size=d)


def _far_apart(rng, n, d, k):
    return _blobs(rng, n, d, k) + 10.0 ** rng.uniform(2, 6) * rng.integers(2, size=(n, 1))


def _heavy_tails(rng, n, d, k):
    return rng.normal(size=(n, d)) * np.exp(3 * rng.normal(size=(n, 1)))


def _sentinels(rng, n, d, k):
    X = _blobs(rng, n, d, k)
    X[rng.integers(n, size=3), rng.integers(d, size=3)] = rng.choice([-9999, 1e8, 1e15], 3)
    return X


def _lattice(rng, n, d, k):
    return rng.integers(3, size=(n, d)).astype(float)


KINDS = [_blobs, _uneven_columns, _offset, _far_apart, _heavy_tails, _sentinels, _lattice]


def make_problem(seed, max_rows=1200, max_clusters=300):
    """A quarter of the rows lie within a few units in the last place of a tie."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(max_rows // 8, max_rows))
    d = int(rng.choice([1, 2, 3, 8, 15, 17, 32, 33, 64, 130]))
    k = min(int(np.exp(rng.uniform(0.7, np.log(max_clusters)))), n // 2)
    dtype = (np.float32, np.float64)[rng.integers(2)]
    scale = rng.choice([1, 1, 1e-20, 1e15] if dtype == np.float32 else [1, 1, 1e-100, 1e100])
    X = (KINDS[seed % len(KINDS)](rng, n, d, k) * scale).astype(dtype)
    centers = X[rng.choice(n, k, replace=False)]
    if seed % 3 == 0:
        centers[-1] = centers[0]
    gaps = ((centers[:, None].astype(float) - centers) ** 2).sum(axis=2)
    neighbours = np.where(gaps > 0, gaps, np.inf).argmin(axis=1)
    chosen = rng.integers(k, size=n // 4)
    ties = centers[chosen] / 2 + centers[neighbours[chosen]] / 2
    X[: n // 4] = ties + np.spacing(ties) * rng.integers(-2, 3, ties.shape) * (ties != 0)
    weights = None
    if rng.random() < 0.5:
        weights = 10.0 ** rng.uniform(-6, 6, n) * (rng.random(n) > 0.1)
    return Problem(X, centers, weights)


def make_drift(seed, n_features, n_clusters, n_rows=600):
    """Rows, and centres that creep over them along a line, where the triangle inequality is tight.

    The steps grow from far below a screen's resolution to far above it.
    """
    rng = np.random.default_rng(seed)
    direction = rng.normal(size=n_features)
    places = rng.permutation(n_clusters).astype(float)
    borders = rng.integers(n_clusters - 1, size=n_rows) + 0.5
    X = np.outer(borders + 10.0 ** rng.uniform(-5, -0.5, n_rows), direction)
    return X, [np.outer(places + step, direction) for step in np.geomspace(1e-5, 0.3, 24)]


def make_huddle(seed, n_features, n_clusters, n_rows):
    """Noise, with centres near its middle, and rows moved close to the border of the first two."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    centers = 0.05 * rng.normal(size=(n_clusters, n_features))
    normal = (centers[0] - centers[1]) / np.linalg.norm(centers[0] - centers[1])
    heights = rng.normal(size=n_rows) * 10.0 ** rng.uniform(-7, -1, n_rows)
    return X + np.outer(heights - (X - centers[:2].mean(axis=0)) @ normal, normal), centers
