"""What engines over rows in this process share: the default passes, written over `xp`."""

from abc import abstractmethod
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import ClassVar, NamedTuple, cast

import numpy as np

from gpukmeans.core import sums
from gpukmeans.core.arrays import ScaledRows, chunks, count_true, to_host
from gpukmeans.core.dataset import LocalDataset, Rows
from gpukmeans.core.distances import exact_distances, summation_slack
from gpukmeans.core.interfaces import LARGEST_VALUE, Assignment, BadValueError, Engine
from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.sampling import draw_weighted, smallest_weight
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import Binning, ValueRange, plan_bins
from gpukmeans.core.threads import Result, map_chunks, map_on_threads, parts_of
from gpukmeans.core.totals import add_up, exact_total, truncated
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.euclidean import EuclideanEngine
from gpukmeans.engines.seeder import StepwiseSeeder

_NUDGE = 1 + np.pi * 2.0**-19
"""Without it, whole numbers would lie right where their leading bits change."""


class SharedStats(NamedTuple):
    """What the shards of one set of rows share, so that their sums add up exactly."""

    weight_scale: float
    value_range: ValueRange
    binning: Binning
    pilot: PilotSample
    """Without its rows."""


class LocalEngine(EuclideanEngine):
    """Over a `LocalDataset`. Only `value_range` and `nearest` may meet unchecked values."""

    name: ClassVar[str]
    dataset_type: ClassVar[type[LocalDataset]] = LocalDataset
    data: LocalDataset

    def __init__(
        self, rows: Rows, weights: Floats | None = None, shared: SharedStats | None = None
    ) -> None:
        data = self.data = self.dataset_type(rows, weights, shared.weight_scale if shared else None)
        self.xp, self.dtype, self.inertia_scale = data.xp, data.dtype, data.weight_scale
        self.rows, self.weights = cast(Array | ScaledRows, rows), data.weights
        self.n_rows, self.n_features = rows.shape
        if shared:
            self.value_range, self.binning = shared.value_range, shared.binning
            self.pilot = shared.pilot._replace(origin=self.xp.asarray(shared.pilot.origin))

    @abstractmethod
    def _scan_values(self) -> ValueRange:
        """The largest is NaN or infinity if any value is."""

    @cached_property
    def value_range(self) -> ValueRange:
        found = self._scan_values()
        if not found.largest <= LARGEST_VALUE:
            raise BadValueError
        return found

    def check_values(self) -> None:
        """It takes a pass, so `nearest` may call it only once a value looks out of range."""
        _ = self.value_range

    @cached_property
    def binning(self) -> Binning:
        smallest = None if self.weights is None else smallest_weight(self.weights)
        return plan_bins(self.n_rows, self.rows.dtype, self.value_range, smallest)

    @abstractmethod
    def assignment(self, centers: Matrix) -> "LocalAssignment": ...

    def seeder(self, seeds: Indices) -> StepwiseSeeder:
        return self.seeder_at(self.take(seeds))

    @abstractmethod
    def seeder_at(self, seeds: Matrix) -> StepwiseSeeder:
        """From seeds that may be rows of other shards."""

    def over(self, rows: Array | SparseRows, weights: Floats | None = None) -> Engine:
        return type(self)(rows, weights)

    @abstractmethod
    def squared_distances(self, centers: Matrix, labels: Labels) -> Floats:
        """From each row to its centre, added in any order."""

    def exact_distances(self, indices: Indices, centers: Matrix, clusters: Array) -> Floats:
        """For the given pairs of a row and a centre, the squared distance that defines a label."""
        return exact_distances(self.rows, indices, centers, clusters)

    @property
    def tie_margin(self) -> float:
        """A factor by which two `squared_distances` must differ to order as the exact ones do."""
        return 1 + summation_slack(self.n_features)

    def map_rows(self, function: Callable[[slice], Result], n_clusters: int) -> list[Result]:
        """Call `function` for chunks of all rows that suit array work with so many centres."""
        return map_chunks(function, self.xp, self.n_rows, self._width(n_clusters))

    def _width(self, n_clusters: int) -> int:
        """How many temporary values such work takes for a row."""
        return max(n_clusters, self.n_features) + 4

    def labels_for_seeds(self, seeds: Matrix) -> Labels:
        """`nearest`, without a pass for the first seed."""
        return self.nearest(seeds) if len(seeds) > 1 else self.xp.zeros(self.n_rows, np.int32)

    def nearest_squares(self, seeds: Matrix) -> Floats:
        return self.squared_distances(seeds, self.labels_for_seeds(seeds))

    def total_potential(self, centers: Matrix, labels: Labels) -> float:
        return float(add_up(self.data.weighted(self.squared_distances(centers, labels))))

    def exact_potential(self, centers: Matrix, labels: Labels, stop: int | None = None) -> Fraction:
        total = Fraction()
        for chunk in chunks(self.xp, self.n_rows if stop is None else stop, 4):
            rows = self.xp.arange(chunk.start, chunk.stop)
            terms = self.exact_distances(rows, centers, labels[chunk])
            if self.weights is not None:
                terms *= self.weights[chunk]
            total += exact_total(terms)
        return total

    def count_changes(self, before: Labels, after: Labels) -> int:
        def count(part: slice) -> int:
            is_changed = before[part] != after[part]
            if self.weights is not None:
                is_changed &= self.weights[part] > 0
            return count_true(is_changed)

        return sum(map_on_threads(count, parts_of(before)))

    def draw_by_distance(self, seeds: Matrix, uniforms: Floats) -> Indices:
        return draw_weighted(self.potentials(seeds), uniforms)

    def potentials(self, centers: Matrix) -> Floats:
        """Rows are measured again where an engine's rounding could change their leading bits."""

        def cut(squares: Floats, margin: float = 1.0) -> Floats:
            return truncated(squares * (_NUDGE * margin), 17)

        labels = self.nearest(centers)
        squares = self.squared_distances(centers, labels)
        rough = cut(squares, 1 / self.tie_margin)
        unsure = self.xp.flatnonzero(rough != cut(squares, self.tie_margin))
        if len(unsure):
            rough[unsure] = cut(self.exact_distances(unsure, centers, labels[unsure]))
        return self.data.weighted(rough)


class BinnedAssignment(Assignment):
    """Keeps the clusters' sums in bins, where rows can enter and leave in any order."""

    binning: Binning

    @abstractmethod
    def sums(self) -> Array:
        """A copy, laid out as `core.sums` describes."""

    def cluster_weights(self) -> Floats:
        return sums.weights_in(self.binning, self.sums())

    def means_if_moved(self, indices: Indices, clusters: Indices) -> Matrix:
        data, totals = self.engine.data, self.sums()
        terms = sums.split_rows(self.binning, data.take(indices), data.weights_of(indices))
        sums.scatter_add(totals, terms, clusters, self.labels[indices])
        return sums.cluster_means(self.binning, totals, self.centers)[0]


class LocalAssignment(BinnedAssignment):
    engine: LocalEngine

    def __init__(self, engine: LocalEngine) -> None:
        self.engine, self.binning = engine, engine.binning

    def farthest(self, count: int) -> Indices:
        engine, xp = self.engine, self.engine.xp
        squares = engine.squared_distances(self.centers, self.labels)

        def list_far(values: Floats) -> Indices:
            rank = max(len(values) - count, 0)
            cutoff = xp.partition(values, rank)[rank] / engine.tie_margin
            return xp.flatnonzero((values >= cutoff) & (values > 0))

        def list_far_in(part: slice) -> Indices:
            if engine.weights is not None:
                squares[part] *= engine.weights[part] > 0
            return list_far(squares[part]) + part.start

        shortlist = xp.concatenate(map_on_threads(list_far_in, parts_of(squares)))
        if len(shortlist):
            shortlist = shortlist[list_far(squares[shortlist])]
        exact = engine.exact_distances(shortlist, self.centers, self.labels[shortlist])
        order = np.argsort(-to_host(exact), kind="stable")[:count]
        return shortlist[xp.asarray(order)]
