"""Choosing k from the curve of inertia, and saying whether the choice is clear.

A k's *slope* is how fast log inertia falls against log k on the way to it. Data without clusters
keeps a steady slope, whereas the slope drops once every cluster has a centre. A k's *sharpness*
is its slope over the steepest from it to any of the next three.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.split_merge import find_merges, sample_by_weight
from gpukmeans.core.arrays import to_host
from gpukmeans.core.distances import paired_distances
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Matrix

LOOK_AHEAD = 3

# These limits lie above what Gaussian and uniform samples reach, in 1 to 30 columns and from 20
# rows up. `python -m benchmarks clusters` counts how often such samples pass.
_MIN_SHARPNESS = 1.4
_MAX_CROWDING = 0.6
_MIN_EVIDENCE = 3.5
_CONVINCING_SHARPNESS = 2.8
_MIN_ROWS_PER_CLUSTER = 3
_UNMISTAKABLE_SHARPNESS = 5


class Verdict(NamedTuple):
    k: int
    is_clear: bool
    reason: str


class Curve:
    """The fits of a sweep. `ks` are those that were asked for; others only help to judge them."""

    def __init__(self, engine: Engine, ks: list[int]) -> None:
        self.engine, self.ks = engine, ks
        self.n_rows = engine.data.n_positive
        self.centers: dict[int, Matrix] = {}
        self.inertias: dict[int, float] = {}
        self.slopes: dict[int, float] = {}
        self.can_be_judged = ks[-1] - ks[0] + 1 == len(ks) >= 3

    def ks_to_sweep(self) -> list[int]:
        if not self.can_be_judged:
            return self.ks
        last = max(min(self.ks[-1] + LOOK_AHEAD, self.n_rows), self.ks[-1])
        return list(range(max(self.ks[0] - 1, 1), last + 1))

    def add(self, centers: Matrix, inertia: float) -> None:
        k, before = len(centers), next(reversed(self.inertias), None)
        self.centers[k], self.inertias[k] = centers, inertia
        if before is not None:
            self.slopes[k] = self._slope(before, k)

    def is_settled(self) -> bool:
        """Whether looking further ahead is useless, since it can only blunt a knee."""
        return self.ks[-1] + 1 in self.inertias and not any(self._is_knee(k, 0) for k in self.ks)

    def judge(self) -> Verdict:
        ks = self.ks
        if len(ks) < 3:
            return Verdict(self._deepest(), False, "it takes at least three ks to show a bend")
        if not self.can_be_judged:
            guess = max(ks, key=self._sharpness)
            guess = guess if self._sharpness(guess) >= _MIN_SHARPNESS else self._deepest()
            return Verdict(guess, False, f"ks has gaps; sweep consecutive ks around {guess}")
        knees = [k for k in ks if self._is_knee(k, 0) and self._is_knee(k, self._crowding(k))]
        # Of groups within groups, or clusters beside a far outlier, the finer are meant.
        k = max(
            reversed(knees),
            key=lambda k: min(self._sharpness(k), _UNMISTAKABLE_SHARPNESS),
            default=None,
        )
        # With few rows in each cluster, slopes are steep by chance.
        trusted = {j: slope for j, slope in self.slopes.items() if 10 * j <= self.n_rows}
        beyond = max((slope for j, slope in trusted.items() if j > ks[-1]), default=0)
        if k is not None and beyond <= self.slopes[k]:
            return Verdict(k, True, "inertia levels off there, and the clusters lie apart")
        if beyond > 1.2 * max((trusted.get(j, 0) for j in ks), default=0) or k is not None:
            reason = f"inertia still falls steeply beyond k={ks[-1]}; try larger ks"
        else:
            reason = "no bend is sharper than data without clusters can show; try other ks"
        return Verdict(k or self._deepest(), False, reason)

    def _sharpness(self, k: int) -> float:
        later = [self._slope(k, j) for j in [j for j in self.inertias if j > k][:LOOK_AHEAD]]
        return self.slopes[k] / max(*later, 1e-9) if later and k in self.slopes else 0

    def _slope(self, start: int, end: int) -> float:
        share = self.inertias[end] / self.inertias[start] if self.inertias[start] else 1
        return -math.log(max(share, 1e-300)) / math.log(end / start)

    def _is_knee(self, k: int, crowding: float) -> bool:
        sharpness, rows_per_cluster = self._sharpness(k), self.n_rows / k
        if sharpness < _MIN_SHARPNESS or crowding > _MAX_CROWDING:
            return False
        if rows_per_cluster < _MIN_ROWS_PER_CLUSTER:
            return False
        # Chance moves a slope by about one over the root of the rows in a cluster, and the luck
        # of the search by a little, however many they are.
        drop = self.slopes[k] * (1 - 1 / sharpness)
        evidence = drop * min(rows_per_cluster, 400) ** 0.5 * (1 - crowding)
        is_convincing = sharpness >= _CONVINCING_SHARPNESS + 15 / rows_per_cluster
        return is_convincing or (evidence >= _MIN_EVIDENCE and rows_per_cluster >= 10)

    def _crowding(self, k: int) -> float:
        """The density of rows halfway to the nearest other centre, over that at their own.

        A uniform box bends the curve wherever k cuts it into a grid, but is as dense between its
        centres as at them.
        """
        engine, centers = self.engine, self.centers[k]
        sample = engine.subset(sample_by_weight(engine.data, 4096))
        labels = sample.nearest(centers)
        partners = centers[engine.xp.asarray(find_merges(centers, np.ones(k)).partners)]
        # How far along the line to the partner each row lies, by the law of cosines.
        gaps = sample.squared_distances(partners, labels) - sample.squared_distances(
            centers, labels
        )
        shares = to_host(1 - gaps / (paired_distances(partners, centers)[labels] + 1e-300)) / 2
        return 2 * int(np.sum(shares > 0.35)) / max(int(np.sum(abs(shares) < 0.15)), 1)

    def _deepest(self) -> int:
        """The k farthest below the straight line between the curve's ends, against log k: the
        Kneedle method (Satopää et al., 2011)."""
        ks = np.array([k for k in self.inertias if k <= self.ks[-1]])
        inertias = np.array([self.inertias[k] for k in ks])
        if len(ks) < 3 or inertias[-1] in (0, inertias[0]):
            return min(self.ks, key=self.inertias.__getitem__)
        x = np.log(ks)
        depths = np.interp(x, x[[0, -1]], inertias[[0, -1]]) - inertias
        return int(ks[1 + depths[1:-1].argmax()])
