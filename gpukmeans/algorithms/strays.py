"""Rows that lie far from the rest, and are too few for a sample to show."""

from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.host_sample import MAX_DENSE_VALUES, HostSample
from gpukmeans.algorithms.knee import ENOUGH_ROWS, STRAY_SHARE, Curve
from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine

_GAP = 4
"""In squared distance, so twice as far."""


class Strays(NamedTuple):
    rows: list[int]
    """The farthest first."""
    is_complete: bool = False
    """Whether a gap parts these from all other rows."""
    group_k: int | None = None
    """If they are a cluster in their own right, the k that gives them one."""


def find_strays(engine: Engine, curve: Curve, k: int, *, has_clusters: bool) -> Strays:
    """Those with a cluster of their own at k, or twice as far from a centre as all the others."""
    centers, is_real, n_real = curve.centers[k], curve.is_real[k], curve.n_real[k]
    if not has_clusters:  # a cluster may have had too few rows to pass the test
        is_real, n_real = curve.is_sizeable(k, ENOUGH_ROWS), 1
    assignment = engine.assignment(real := engine.xp.asarray(centers[is_real]))
    assignment.step(real)
    count = min(int(STRAY_SHARE * curve.n_rows), MAX_DENSE_VALUES // engine.data.n_features)
    far = assignment.farthest(max(count, min(ENOUGH_ROWS, curve.n_rows // 5)) + 1)
    if not len(far):
        return Strays([])
    sample = HostSample.take(engine.data, far, np.ones(len(far)))
    squares = sample.squared_distances(centers)
    from_real = squares[is_real].min(axis=0)
    gaps = np.flatnonzero(from_real[:-1] > _GAP * from_real[1:])
    is_beyond = np.arange(len(far)) <= gaps.max(initial=-1)
    rows = to_host(far)[is_beyond | ~curve.is_real[k][squares.argmin(axis=0)]].tolist()
    if len(rows) > is_beyond.sum():
        return Strays(rows)
    fits = (j for j in curve.ks if curve.n_real[j] == n_real < j)
    group = sample.only(is_beyond)
    return Strays(rows, True, next((j for j in fits if _is_group(group, curve, j)), None))


def _is_group(far: HostSample, curve: Curve, k: int) -> bool:
    """Whether the rows lie close around the centres that the other rows leave them.

    Even Cauchy's tail leaves a gap behind its m farthest rows only once in 2ᵐ draws.
    """
    is_real = curve.is_real[k]
    if len(far.weights) < ENOUGH_ROWS * np.count_nonzero(~is_real):
        return False
    squares = far.squared_distances(curve.centers[k])
    return bool((_GAP * squares[~is_real].min(axis=0) < squares[is_real].min(axis=0)).all())
