"""Slow and obvious k-means, against which everything is checked."""

from fractions import Fraction

import numpy as np


def squared_distances(X, centers):
    """The distance of the first promise: float64, in column order."""
    X, centers = np.asarray(X, np.float64), np.asarray(centers, np.float64)
    total = np.zeros((len(X), len(centers)))
    for column in range(X.shape[1]):
        total += (X[:, column, None] - centers[:, column]) ** 2
    return total


def nearest(X, centers):
    return squared_distances(X, centers).argmin(axis=1)


def inertia(X, centers, weights=None):
    errors = squared_distances(X, centers).min(axis=1)
    return float(np.sum(errors if weights is None else errors * weights))


def exact_means(X, labels, centers, weights=None):
    """Means in rational arithmetic. A cluster without weight keeps its centre."""
    means = centers.copy()
    weights = np.ones(len(X)) if weights is None else weights
    for cluster in np.unique(labels[weights > 0]):
        members = labels == cluster
        masses = [Fraction(weight) for weight in weights[members].tolist()]
        for column, values in enumerate(X[members].T.tolist()):
            total = sum(Fraction(value) * mass for value, mass in zip(values, masses, strict=True))
            means[cluster, column] = float(total / sum(masses))
    return means


def textbook_lloyd(X, centers, max_iter):
    """The labels and the moved centres of each iteration, for starts that empty no cluster."""
    steps = []
    for _ in range(max_iter):
        labels = nearest(X, centers)
        centers = np.stack([X[labels == cluster].mean(axis=0) for cluster in range(len(centers))])
        steps.append((labels, centers))
        if len(steps) > 1 and np.array_equal(labels, steps[-2][0]):
            break
    return steps


def mixture(n_rows, n_features, n_blobs, dtype=np.float64, spread=2.0, seed=0):
    """Overlapping Gaussian blobs."""
    rng = np.random.default_rng(seed)
    means = rng.normal(scale=spread, size=(n_blobs, n_features))
    X = means[rng.integers(n_blobs, size=n_rows)] + rng.normal(size=(n_rows, n_features))
    return np.clip(X * 16 + 128, 0, 255).astype(dtype) if dtype == np.uint8 else X.astype(dtype)
