"""Judging a result by float64 distances, on NumPy or CuPy, with none of gpukmeans's arithmetic."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_matrix, issparse

from benchmarks.workloads import Rows
from gpukmeans.core.arrays import module_of

Array = np.ndarray


def judge(X: Rows, centers: Array, labels: Array, weights: Array | None = None) -> dict[str, float]:
    """The inertia of the labels, and the share of rows that have a strictly nearer centre."""
    xp = module_of(X)
    centers, labels = xp.asarray(centers).astype(np.float64), xp.asarray(labels).astype(np.int64)
    if issparse(X):
        return _judge_sparse(X.astype(np.float64), centers, labels)
    inertia, n_wrong = 0.0, 0
    for block, rows, scores, slack in _screen(X, centers):
        own = labels[block]
        errors = xp.square(rows - centers[own]).sum(axis=1)
        inertia += float((errors if weights is None else errors * weights[block]).sum())
        at_own = xp.arange(len(rows)), own
        own_scores = scores[at_own]
        scores[at_own] = np.inf
        lead = scores.min(axis=1) - own_scores
        n_wrong += int((lead < -slack).sum())
        # Written so that NaN counts as undecided, and then as wrong.
        undecided = ~(xp.abs(lead) > slack)
        n_wrong += _count_wrong_directly(rows[undecided], centers, own[undecided])
    return {"inertia": inertia, "wrong": n_wrong / len(X)}


def _judge_sparse(X: csr_matrix, centers: Array, labels: Array) -> dict[str, float]:
    """By products alone, so a label is wrong if another centre is nearer by more than rounding."""
    scores = np.square(centers).sum(axis=1) - 2 * (X @ centers.T)
    own = scores[np.arange(len(scores)), labels]
    return {
        "inertia": float(own.sum() + np.square(X.data).sum()),
        "wrong": float(np.mean(own > scores.min(axis=1) + 1e-10)),
    }


def potential(X: Array, centers: Array) -> float:
    """The sum of the squared distances from the rows to their nearest centres."""
    xp = module_of(X)
    centers = xp.asarray(centers).astype(np.float64)
    return sum(
        float(xp.square(rows - centers[scores.argmin(axis=1)]).sum())
        for _, rows, scores, _ in _screen(X, centers)
    )


def _screen(X: Array, centers: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
    """Blocks of rows with their squared distances, less a constant a row, and a bound on error."""
    xp = module_of(X)
    origin = centers.mean(axis=0)
    shifted = centers - origin
    norms = xp.square(shifted).sum(axis=1)
    rounding = 16 * (X.shape[1] + 4) * np.finfo(np.float64).eps
    step = max(256, (2**18 if xp is np else 2**27) // max(centers.shape))
    for start in range(0, len(X), step):
        block = slice(start, start + step)
        rows = X[block].astype(np.float64)
        near = rows - origin
        scores = near @ (-2 * shifted.T)
        scores += norms
        yield block, rows, scores, rounding * (xp.square(near).sum(axis=1) + norms.max())


def _count_wrong_directly(rows: Array, centers: Array, labels: Array) -> int:
    if len(rows) == 0:
        return 0
    xp = module_of(rows)
    distances = xp.zeros((len(rows), len(centers)))
    for column in range(rows.shape[1]):
        distances += xp.square(rows[:, column, None] - centers[:, column])
    return int((~(distances[xp.arange(len(rows)), labels] <= distances.min(axis=1))).sum())
