"""Data whose clusters are known."""

import numpy as np

HARD_SCALES = [
    (np.float32, 0.01, 74),
    (np.float32, 1e19, 0),
    (np.float32, 1e-25, 0),
    (np.float64, 10, 1.7e12),
    (np.float64, 1e139, 0),
    (np.float64, 1e-135, 0),
    (np.uint8, 60, 40),
]
"""Types, factors and offsets to put `grid_blobs` in."""


def grid_blobs(n_blobs, n_each=60, spread=0.1, dtype=np.float64, seed=0):
    """Gaussian blobs about a unit apart on a jittered grid. Returns the rows and their classes."""
    rng = np.random.default_rng(seed)
    side = int(np.ceil(np.sqrt(n_blobs)))
    means = np.stack(np.divmod(np.arange(n_blobs), side), axis=1)
    means = means + rng.uniform(-0.1, 0.1, means.shape)
    classes = rng.permutation(np.repeat(np.arange(n_blobs), n_each))
    return (means[classes] + rng.normal(scale=spread, size=(len(classes), 2))).astype(
        dtype
    ), classes


def class_means(X, classes):
    return np.stack([X[classes == name].mean(axis=0, dtype=float) for name in np.unique(classes)])


def stuck_start(X, classes):
    """Centres that Lloyd's loop can't mend: two in the first blob, and one for the last two."""
    means = class_means(X, classes)
    offset = X[classes == 0].std(axis=0, dtype=float) / 2
    return np.vstack([means[0] - offset, means[0] + offset, means[1:-2], means[-2:].mean(axis=0)])


def documents(n_rows, n_features, n_words, dtype=np.float64, n_topics=4, seed=0):
    """Dense unit rows of a few words, mostly their topic's own. Every 23rd row is empty."""
    rng = np.random.default_rng(seed)
    X = np.zeros((n_rows, n_features))
    topics = rng.integers(n_topics, size=(n_rows, 1)) * (rng.random((n_rows, n_words)) < 0.9)
    ranks = (n_features ** rng.random((n_rows, n_words))).astype(int)
    columns = (ranks + topics * (n_features // n_topics)) % n_features
    X[np.arange(n_rows)[:, None], columns] = rng.random(columns.shape) + 0.5
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    X[22::23] = 0
    return X.astype(dtype)
