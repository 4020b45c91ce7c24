"""K-means with limits on the clusters' sizes (Bradley, Bennett and Demiriz, 2000): Lloyd's loop,
in which the assignment is a minimum-cost flow.

The flow sees only the rows that may change cluster, and a few options for each. Distances have the
same bits on every engine and the flow is found on the host, so the result has too.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Clustering, finish
from gpukmeans.algorithms.restarts import Plan, best_of_restarts
from gpukmeans.algorithms.transport import cheapest_choices
from gpukmeans.core import sums
from gpukmeans.core.arrays import chunks, to_host
from gpukmeans.core.distances import squared_distances_by_pairs
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix

_N_OPTIONS = 3
_PATIENCE, _LONG_PATIENCE = 2, 10
"""Passes in a row that must gain nothing, since the flow is not quite exact."""
_MAX_REGRET = 0.01
"""Of the inertia. Beyond this the prices are still far off, which takes the long patience."""


class Limits(NamedTuple):
    """Of each cluster's size."""

    low: int
    high: int


def best_within_limits(engine: Engine, plan: Plan, limits: Limits) -> Clustering:
    """The best of the plan's starts. Seeds get a free fit first, whose passes are much quicker."""

    def fit_once() -> Clustering:
        if callable(plan.init):
            centers = plan.init(plan.rng)
        else:
            centers = finish(best_of_restarts(engine, plan._replace(n_init=1))).centers
        return _iterate(engine, centers, limits, plan.max_iter, plan.tolerance.gain)

    return min((fit_once() for _ in range(plan.n_init)), key=lambda found: found.inertia)


def _iterate(
    engine: Engine, centers: Matrix, limits: Limits, max_iter: int, tol: float
) -> Clustering:
    """Give the best pass, once passes save at most the share `tol` of its inertia."""
    assignment = _LimitedAssignment(engine, centers, limits)
    lowest, n_iter, n_idle, converged = assignment.step(centers), 1, 0, False
    best, labels = centers, assignment.labels.copy()
    while not converged and n_iter < max_iter:
        centers, n_iter = assignment.means(centers), n_iter + 1
        inertia = assignment.step(centers)
        n_idle = n_idle + 1 if inertia >= lowest * (1 - tol) else 0
        is_settled = assignment.regret <= _MAX_REGRET * inertia
        converged = n_idle >= (_PATIENCE if is_settled else _LONG_PATIENCE)
        if inertia < lowest:
            best, labels, lowest = centers, assignment.labels.copy(), inertia
    n_filled = int(np.count_nonzero(np.bincount(labels)))
    return Clustering(best, labels, lowest, n_iter, converged, n_filled)


class _LimitedAssignment:
    """Labels on the host that always keep to the limits, and their clusters' sums."""

    regret: float
    """What the rows would have saved by following the prices, as the last step began."""

    def __init__(self, engine: Engine, centers: Matrix, limits: Limits) -> None:
        self.engine, self.limits, n_clusters = engine, limits, len(centers)
        self.labels = _forced_within(limits, to_host(engine.nearest(centers)), n_clusters)
        self._prices = np.zeros(n_clusters + 1)
        self._sums = engine.xp.zeros((engine.binning.n_bins, n_clusters, centers.shape[1] + 1))
        self._summed: Labels | None = None
        self._lots = np.random.default_rng(0)

    def step(self, centers: Matrix) -> float:
        """Relabel, and give the inertia."""
        squares, unsettled = self._find_unsettled(centers)
        # A block takes up to 32 MB and 32 bytes for each row of the data. Rows are dealt to the
        # blocks, so that each has its share of every cluster.
        block_size = (2**25 + 32 * len(squares)) / (1000 + 8 * centers.shape[1])
        n_blocks, self.regret = int(len(unsettled) / max(block_size, 256)) + 1, 0.0
        for block in range(n_blocks):
            rows = unsettled[block::n_blocks]
            squares[rows] = self._relabel(rows, centers)
        return float(squares.sum()) * self.engine.inertia_scale

    def _find_unsettled(self, centers: Matrix) -> tuple[Floats, Indices]:
        """The rows that would rather be elsewhere, and those that would least mind making room.
        Before them, squared distances that hold for the other rows."""
        squares, indices = _nearest_m(self.engine, centers, 2, self._prices)
        margins = squares[:, -1] - squares[:, 0]
        squares = squares[:, 0].copy()
        margins += self._prices[indices[:, -1]]
        margins -= self._prices[indices[:, 0]]
        is_displaced = indices[:, 0] != self.labels
        margins[is_displaced] = -np.inf
        rank = min(2 * int(is_displaced.sum()) + 1000, len(margins) - 1)
        return squares, np.flatnonzero(margins <= np.partition(margins, rank)[rank])

    def _relabel(self, rows: Indices, centers: Matrix) -> Floats:
        """Some rows, while the others stay. Gives their squared distances."""
        own, n_clusters = self.labels[rows], len(centers)
        costs, options = self._list_options(rows, centers)
        keys = costs + self._prices[options]
        own_keys = keys[np.arange(len(rows)), (options == own[:, None]).argmax(axis=1)]
        self.regret += float((own_keys - keys[:, 0]).sum()) * self.engine.inertia_scale
        others = np.bincount(self.labels, None, n_clusters) - np.bincount(own, None, n_clusters)
        lows, highs = ((limit - others).clip(0, len(rows)) for limit in self.limits)
        taken = np.arange(len(rows)), cheapest_choices(costs, options, lows, highs, self._prices)
        self.labels[rows] = options[taken]
        return costs[taken]

    def _list_options(self, rows: Indices, centers: Matrix) -> tuple[Array, Array]:
        """Each row's best centres at the present prices; its nearest, without which the prices
        would swing ever wider; its own, so that the limits can always be kept; and one by lot,
        or a crowd of like rows would all be offered the same few."""
        part = self.engine.subset(self.engine.xp.asarray(rows))
        costs, best = _nearest_m(part, centers, _N_OPTIONS, self._prices)
        squares, nearest = _nearest_m(part, centers, _N_OPTIONS, np.zeros_like(self._prices))
        squares[(nearest[:, :, None] == best[:, None]).any(axis=2)] = np.inf
        costs, options = np.column_stack([costs, squares]), np.column_stack([best, nearest])
        for clusters in self.labels[rows], self._lots.integers(len(centers), size=len(rows)):
            is_new, added = (options != clusters[:, None]).all(axis=1), np.full(len(rows), np.inf)
            added[is_new] = self._measure(rows[is_new], centers, clusters[is_new])
            costs, options = np.column_stack([costs, added]), np.column_stack([options, clusters])
        return costs, options

    def _measure(self, rows: Indices, centers: Matrix, clusters: Indices) -> Floats:
        """The squared distances of some rows to a centre each."""
        xp, points, squares = self.engine.xp, self.engine.as_points(centers), np.empty(len(rows))
        for chunk in chunks(xp, len(rows), 4 * centers.shape[1]):
            taken = self.engine.data.take(xp.asarray(rows[chunk]))
            paired = points[xp.asarray(clusters[chunk])]
            squares[chunk] = to_host(squared_distances_by_pairs(taken, paired))
        return squares

    def means(self, centers: Matrix) -> Matrix:
        """Only rows that changed cluster since the last call touch the sums."""
        xp, binning, before = self.engine.xp, self.engine.binning, self._summed
        changed = np.flatnonzero(self.labels != (-1 if before is None else before))
        for chunk in chunks(xp, len(changed), 2 * binning.n_bins * self._sums.shape[2]):
            rows = changed[chunk]
            terms = sums.split_rows(binning, self.engine.data.take(xp.asarray(rows)), None)
            sources = None if before is None else xp.asarray(before[rows])
            sums.scatter_add(self._sums, terms, xp.asarray(self.labels[rows]), sources)
        self._summed = self.labels.copy()
        return self.engine.as_centers(sums.cluster_means(binning, self._sums, centers)[0])


def _nearest_m(engine: Engine, centers: Matrix, m: int, prices: Floats) -> tuple[Array, Array]:
    found = engine.nearest_m(centers, min(m, len(centers)), engine.xp.asarray(prices[:-1]))
    return to_host(found.squares), to_host(found.indices)


def _forced_within(limits: Limits, labels: Labels, n_clusters: int) -> Labels:
    """Labels that keep to the limits, with few changed and no regard for distance."""
    sizes = np.bincount(labels, minlength=n_clusters)
    wanted = sizes.clip(*limits)
    missing = len(labels) - wanted.sum()
    room = limits.high - wanted if missing > 0 else wanted - limits.low
    wanted += np.sign(missing) * np.diff(np.minimum(room.cumsum(), abs(missing)), prepend=0)
    order = np.argsort(labels, kind="stable")
    is_surplus = np.arange(len(labels)) >= np.repeat(sizes.cumsum() - sizes + wanted, sizes)
    labels = labels.copy()
    labels[np.sort(order[is_surplus])] = np.repeat(np.arange(n_clusters), (wanted - sizes).clip(0))
    return labels
