"""Bends in the curve of inertia.

A k's *slope* is how fast log inertia falls against log k on the way to it. Data without clusters
keeps a steady slope, whereas the slope drops once every cluster has a centre. A k's *sharpness*
is its slope over the steepest from it to any of the next three. Since that depends only on the
fits nearby, it is the same in any range of ks. Clusters of a few stray rows don't count.
"""

import math

import numpy as np

from gpukmeans.algorithms.sweep import Fit
from gpukmeans.core.arrays import to_host
from gpukmeans.core.types import Array, Matrix

LOOK_AHEAD = 3
MIN_SHARPNESS = 1.15
UNMISTAKABLE_SHARPNESS = 5
STRAY_SHARE = 1 / 500
_FEW_ROWS = 5
ENOUGH_ROWS = 10
"""In a cluster, for a slope or a valley to be trusted."""


class Curve:
    """The fits of a sweep. `ks` are those that were asked for; others only help to judge them."""

    def __init__(self, ks: list[int], n_rows: int) -> None:
        self.ks, self.n_rows = ks, n_rows
        self.has_gaps = ks[-1] - ks[0] >= len(ks)
        self.centers: dict[int, Matrix] = {}
        self.inertias: dict[int, float] = {}
        self.is_real: dict[int, Array] = {}
        """For each cluster, whether it holds more than stray rows."""
        self.n_real: dict[int, int] = {}
        self._before: dict[int, int] = {}
        self._shares: dict[int, Array] = {}

    def ks_to_sweep(self) -> list[int]:
        if self.has_gaps:
            return self.ks
        last = max(min(self.ks[-1] + LOOK_AHEAD, self.n_rows), self.ks[-1])
        return list(range(max(self.ks[0] - 1, 1), last + 1))

    def add(self, fit: Fit) -> None:
        k = len(fit.start)
        self._before[k] = next(reversed(self.inertias), k)
        self.centers[k], self.inertias[k] = to_host(fit.found.centers), fit.found.inertia
        self._shares[k] = fit.sizes / fit.sizes.sum()
        self.is_real[k] = self.is_sizeable(k, _FEW_ROWS)
        self.n_real[k] = int(np.count_nonzero(self.is_real[k]))

    def is_sizeable(self, k: int, least_rows: int) -> Array:
        """Stray rows are too few for a sample to show, and far fewer than in the other clusters."""
        return self._shares[k] >= min(max(least_rows / self.n_rows, STRAY_SHARE), 1 / (5 * k))

    def is_settled(self) -> bool:
        """Whether looking further ahead is useless, since it can only blunt a bend."""
        last = next(reversed(self.inertias))
        if last <= self.ks[-1] or not self.adds_cluster(last):
            return False
        return all(self.sharpness(k) < MIN_SHARPNESS for k in self.ks)

    def adds_cluster(self, k: int) -> bool:
        return self.n_real[k] > self.n_real[self._before[k]]

    def sharpness(self, k: int) -> float:
        later = [j for j in self.inertias if j > k][:LOOK_AHEAD]
        if not later or not self.adds_cluster(k):
            return 0
        # Walk back from the last fit, without what the steps that set rows aside gained. The last
        # step counts in any case, since a true split would have gained no more.
        inertias, counts = [self.inertias[later[-1]]], [0]
        for j in reversed([k, *later]):
            if j == later[-1] or self.adds_cluster(j):
                inertias.append(inertias[-1] + (self.inertias[self._before[j]] - self.inertias[j]))
                counts.append(counts[-1] - (j - self._before[j]))
        *ahead, here, _ = zip(np.array(counts) - counts[-2] + self.n_real[k], inertias, strict=True)
        slope = _slope((self.n_real[self._before[k]], inertias[-1]), here)
        sharpness = slope / max(*(_slope(here, point) for point in ahead), 1e-9)
        # With few rows in each cluster, slopes are steep by chance.
        least_rows = 3 if sharpness >= UNMISTAKABLE_SHARPNESS / 2 else _FEW_ROWS
        return min(sharpness, UNMISTAKABLE_SHARPNESS) if self.n_rows >= least_rows * k else 0

    def slope(self, k: int) -> float:
        """Zero where there are too few rows to trust it."""
        if not self.adds_cluster(k) or self.n_rows < ENOUGH_ROWS * k:
            return 0
        return _slope(*((self.n_real[j], self.inertias[j]) for j in (self._before[k], k)))


def _slope(start: tuple[int, float], end: tuple[int, float]) -> float:
    """Between two points of the curve, each a number of clusters and its inertia."""
    share = end[1] / start[1] if start[1] else 1
    return -math.log(max(share, 1e-300)) / math.log(end[0] / start[0])
