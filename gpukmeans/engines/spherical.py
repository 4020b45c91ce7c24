"""Spherical k-means (Dhillon and Modha, 2001): any engine over unit rows, with unit centres.

For unit vectors, 1 − cosine is half the squared distance. A centre in float32 is a unit vector only
to 7 digits, so the inner engine gets it scaled again in float64, like the rows.
"""

from functools import cached_property

import numpy as np

from gpukmeans.core.arrays import chunks, convert, store
from gpukmeans.core.directions import directions_of, squared_lengths, unit_scales
from gpukmeans.core.distances import paired_distances, squared_distances_by_pairs
from gpukmeans.core.interfaces import Assignment, BatchMeans, Engine, Neighbors, Pass, Seeder
from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import Binning
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix


class SphericalEngine(Engine):
    """Wraps an engine whose rows are float64 unit vectors. Centres may come in at any length.

    The rows at the indices `empty` are zero instead, and no sum weighs them. Their cosine with
    every centre is 0, so their label is the first.
    """

    def __init__(self, inner: Engine, dtype: np.dtype, empty: Indices | None = None) -> None:
        self.inner, self.dtype, self.empty = inner, dtype, empty
        self.data, self.xp, self.inertia_scale = inner.data, inner.xp, inner.inertia_scale / 2

    @cached_property
    def pilot(self) -> PilotSample:
        return self.inner.pilot

    @cached_property
    def binning(self) -> Binning:
        return self.inner.binning

    def over(self, rows: Array | SparseRows, weights: Floats | None = None) -> Engine:
        # Rows that were read are float64 unit vectors. Centres in float32 are not quite.
        if not isinstance(rows, SparseRows) and rows.dtype == np.float32:
            rows = directions_of(rows)
        return SphericalEngine(self.inner.over(rows, weights), self.dtype)

    def assignment(self, centers: Matrix) -> Assignment:
        return SphericalAssignment(self, centers)

    def seeder(self, seeds: Indices) -> Seeder:
        return self.inner.seeder(seeds)

    def as_centers(self, points: Matrix) -> Matrix:
        directions = directions_of(points)
        directions[:, 0] += ~(directions != 0).any(axis=1)  # rows that cancel favour no direction
        return convert(directions, self.dtype, copy=False)

    def as_points(self, centers: Matrix) -> Matrix:
        return directions_of(centers)

    def nearest(self, centers: Matrix) -> Labels:
        return self.with_empty_rows(self.inner.nearest(directions_of(centers)))

    def with_empty_rows(self, labels: Labels) -> Labels:
        """Rounding alone parts their distances. Labels left with the shards are put right there."""
        if self.empty is not None and isinstance(labels, self.xp.ndarray):
            labels = labels.copy()
            labels[self.empty] = 0
        return labels

    def nearest_m(self, centers: Matrix, m: int, prices: Floats | None = None) -> Neighbors:
        found = self.inner.nearest_m(directions_of(centers), m, prices)
        if self.empty is not None:
            found.squares[self.empty], found.indices[self.empty] = 2, self.xp.arange(m)
        return found

    def potentials(self, centers: Matrix) -> Floats:
        return self.inner.potentials(directions_of(centers))

    def distances(self, centers: Matrix) -> Matrix:
        """1 − cosine."""
        xp, directions, (n_clusters, n_features) = self.xp, directions_of(centers), centers.shape
        dtype = np.promote_types(self.dtype, centers.dtype)
        result = xp.empty((self.data.n_rows, n_clusters), dtype)
        n_joined = 16 if xp is np else 1  # the host's chunks are too small to repay an engine
        for chunk in chunks(xp, len(result), (n_clusters + n_features) // n_joined + 1):
            chords = self.inner.subset(chunk).distances(directions)
            store(result[chunk], xp.multiply(chords, chords / 2, out=chords))
        if self.empty is not None:
            result[self.empty] = 1
        return result

    def inertia(self, centers: Matrix, labels: Labels) -> float:
        return self.inner.inertia(directions_of(centers), labels) / 2

    def count_changes(self, before: Labels, after: Labels) -> int:
        return self.inner.count_changes(before, after)

    def draw_by_distance(self, seeds: Matrix, uniforms: Floats) -> Indices:
        return self.inner.draw_by_distance(directions_of(seeds), uniforms)

    def batch_means(self, centers: Matrix) -> BatchMeans:
        """With the plain means of the unit rows."""
        found = self.inner.batch_means(directions_of(centers))
        return found._replace(inertia=lambda: found.inertia() / 2, label=self.label)


class SphericalAssignment(Assignment):
    engine: SphericalEngine

    def __init__(self, engine: SphericalEngine, centers: Matrix) -> None:
        self.engine, self._inner = engine, engine.inner.assignment(directions_of(centers))
        self._ahead: tuple[Matrix, Matrix] | None = None

    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        ahead = self._ahead
        found = self._inner.step(
            ahead[1] if ahead and ahead[0] is centers else directions_of(centers)
        )
        self.centers, self.labels = centers.copy(), self.engine.with_empty_rows(self._inner.labels)
        means, signals = self._onto_sphere(found.means), found.signals.copy()
        signals[2] = paired_distances(means, self.centers).sum()
        if self.engine.xp is not np:  # these launches are free while the GPU makes the pass
            self._ahead = means, directions_of(means)
        return Pass(means, signals)

    def _onto_sphere(self, means: Matrix) -> Matrix:
        """Rows that cancel each other have no mean direction: their centre stays."""
        scales = unit_scales(squared_lengths(means))[:, None]
        directions = self.engine.xp.where(scales > 0, means * scales, self._inner.centers)
        return convert(directions, self.engine.dtype, copy=False)

    def cluster_weights(self) -> Floats:
        return self._inner.cluster_weights()

    def means_if_moved(self, indices: Indices, clusters: Indices) -> Matrix:
        return self._onto_sphere(self._inner.means_if_moved(indices, clusters))

    def farthest(self, count: int) -> Indices:
        """A row counts as on its centre if only the centre's rounding parts them."""
        inner, far = self._inner, self._inner.farthest(count)
        squares = squared_distances_by_pairs(
            inner.engine.take(far), inner.centers[inner.labels[far]]
        )
        return far[squares > (8 * float(np.finfo(self.engine.dtype).eps)) ** 2]
