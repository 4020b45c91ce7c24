"""Spherical k-means: any engine over unit rows, with centres that stay on the sphere.

For unit vectors, 1 − cosine is half the squared distance. A centre in float32 is a unit vector only
to 7 digits, so the inner engine gets it scaled again in float64, like the rows.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpukmeans.engines.arrays import Array, chunks, convert, module_of, store, widened_on_gpu
from gpukmeans.engines.base import Engine, Pass, Tally
from gpukmeans.engines.distances import paired_distances
from gpukmeans.engines.sums import Magnitudes
from gpukmeans.engines.survey import Survey
from gpukmeans.engines.threads import map_parts

SHORTEST_SQUARED_LENGTH = 1e-280
"""Below this, underflow would spoil a row's direction."""


def squared_lengths(rows: Array) -> Array:
    """Of each row, in float64. Added by halves, which gives the same bits on every device."""
    xp = module_of(rows)
    lengths = xp.empty(len(rows))
    for chunk in chunks(xp, len(rows), 4 * rows.shape[1]):
        squares = convert(rows[chunk], np.float64)
        squares *= squares
        while (width := squares.shape[1]) > 1:
            half = width // 2
            folded = squares[:, :half] + squares[:, width - half :]
            if width % 2:
                folded[:, 0] += squares[:, half]
            squares = folded
        lengths[chunk] = squares[:, 0]
    return lengths


def unit_scales(squares: Array) -> Array:
    """What makes unit vectors of rows with these squared lengths; 0 for rows of no direction."""
    xp = module_of(squares)
    return 1 / xp.sqrt(xp.where(squares >= SHORTEST_SQUARED_LENGTH, squares, np.inf))


def row_scales(rows: Array) -> Array:
    """`unit_scales` of many rows."""
    scales = module_of(rows).empty(len(rows))

    def fill(part: Array, out: Array) -> None:
        out[:] = unit_scales(squared_lengths(part))

    map_parts(fill, rows, scales)
    return scales


def _directions(points: Array) -> Array:
    points = widened_on_gpu(points)
    return points * unit_scales(squared_lengths(points))[:, None]


class SphericalEngine(Engine):
    """Wraps an engine whose rows are float64 unit vectors. Centres may come in at any length.

    The rows at the indices `empty` are zero instead, and no sum weighs them. Their cosine with
    every centre is 0, so their label is the first.
    """

    def __init__(self, inner: Engine, dtype: np.dtype, empty: Array | None = None) -> None:
        self.inner, self.dtype, self.empty = inner, dtype, empty
        self.xp, self.is_remote = inner.xp, inner.is_remote
        self.n_rows, self.n_features = inner.n_rows, inner.n_features
        self.weight_scale = inner.weight_scale / 2
        self.passes_per_look = inner.passes_per_look

    @property
    def is_weighted(self) -> bool:
        return self.inner.is_weighted

    @cached_property
    def n_present(self) -> int:
        return self.inner.n_present

    @property
    def magnitudes(self) -> Magnitudes:
        return self.inner.magnitudes

    @cached_property
    def survey(self) -> Survey:
        return self.inner.survey

    def take(self, indices: Array) -> Array:
        return convert(self.inner.take(indices), self.dtype, copy=False)

    def offsets(self, members: Array, origins: Array) -> tuple[Array, Callable[[Array], Array]]:
        return self.inner.offsets(members, origins)

    def sample(self, size: int) -> Array:
        return self.inner.sample(size)

    def weights_of(self, indices: Array) -> Array | None:
        return self.inner.weights_of(indices)

    def draw_by_weight(self, shares: Array, skipped: Array | None = None) -> Array:
        return self.inner.draw_by_weight(shares, skipped)

    def draw_by_error(self, seeds: Array, shares: Array) -> Array:
        return self.inner.draw_by_error(_directions(seeds), shares)

    def over(self, rows: Array, weights: Array | None) -> Engine:
        return SphericalEngine(self.inner.over(_directions(rows), weights), self.dtype)

    def subset(self, rows: Array | slice, *, is_weighted: bool = False) -> Engine:
        return SphericalEngine(self.inner.subset(rows, is_weighted=is_weighted), self.dtype)

    def reweighted(self, weights: Array) -> Engine:
        return SphericalEngine(self.inner.reweighted(weights), self.dtype)

    def narrowed(self) -> tuple[Engine, Array | None]:
        inner, columns = self.inner.narrowed()
        return SphericalEngine(inner, self.dtype, self.empty), columns

    def tally(self, centers: Array) -> Tally:
        """With the plain means of the unit rows."""
        return self.inner.tally(_directions(centers))

    def as_centers(self, points: Array) -> Array:
        directions = _directions(points)
        directions[:, 0] += ~(directions != 0).any(axis=1)  # rows that cancel favour no direction
        return convert(directions, self.dtype, copy=False)

    def nearest(self, centers: Array) -> Array:
        return self.nearest_direction(_directions(centers))

    def nearest_direction(self, directions: Array) -> Array:
        return self._label_empty_rows(self.inner.nearest(directions))

    def _label_empty_rows(self, labels: Array) -> Array:
        """Rounding alone parts their distances. Labels left with the shards are put right there."""
        if self.empty is not None and isinstance(labels, self.xp.ndarray):
            labels = labels.copy()
            labels[self.empty] = 0
        return labels

    def errors(self, centers: Array, labels: Array) -> Array:
        return self.inner.errors(_directions(centers), labels)

    def distances(self, centers: Array) -> Array:
        """1 − cosine."""
        directions = _directions(centers)
        dtype = np.promote_types(self.dtype, centers.dtype)
        result = self.xp.empty((self.n_rows, len(centers)), dtype)
        n_joined = 16 if self.xp is np else 1  # the host's chunks are too small to repay an engine
        for chunk in chunks(self.xp, self.n_rows, (len(centers) + self.n_features) // n_joined + 1):
            chords = self.inner.subset(chunk).distances(directions)
            store(result[chunk], self.xp.multiply(chords, chords / 2, out=chords))
        if self.empty is not None:
            result[self.empty] = 1
        return result

    def inertia(self, centers: Array, labels: Array) -> float:
        return self.inner.inertia(_directions(centers), labels) / 2

    def errors_within(self, center: Array, limit: float) -> tuple[float, int]:
        return self.inner.errors_within(center, limit)

    def count_changes(self, before: Array, after: Array) -> int:
        return self.inner.count_changes(before, after)

    def forget_labels(self) -> None:
        self.inner.forget_labels()

    def reassign(self, centers: Array, halted: Array | None = None) -> Pass:
        xp = self.xp
        found = self.inner.reassign(_directions(centers), halted)
        self.centers = centers.copy() if halted is None else xp.where(halted, self.centers, centers)
        self.labels = self._label_empty_rows(self.inner.labels)
        means, signals = self._onto_sphere(found.means), found.signals.copy()
        signals[2] = paired_distances(means, self.centers).sum()
        return Pass(means, signals)

    def _onto_sphere(self, means: Array) -> Array:
        """Rows that cancel each other have no mean direction: their centre stays."""
        scales = unit_scales(squared_lengths(means))[:, None]
        directions = self.xp.where(scales > 0, means * scales, self.inner.centers)
        return convert(directions, self.dtype, copy=False)

    def sums(self) -> Array:
        return self.inner.sums()

    def cluster_weights(self) -> Array:
        return self.inner.cluster_weights()

    def means_if_moved(self, indices: Array, clusters: Array) -> Array:
        return self._onto_sphere(self.inner.means_if_moved(indices, clusters))

    def farthest(self, count: int) -> Array:
        """A row counts as on its centre if only the centre's rounding parts them."""
        far = self.inner.farthest(count)
        errors = paired_distances(self.inner.take(far), self.inner.centers[self.inner.labels[far]])
        return far[errors > (8 * float(np.finfo(self.dtype).eps)) ** 2]

    def start_seeding(self, seed: Array) -> None:
        self.inner.start_seeding(_directions(seed))

    def draw(self, uniforms: Array) -> Array:
        return self.inner.draw(uniforms)

    def gains(self, candidates: Array) -> Array:
        self._candidates = _directions(candidates)
        return self.inner.gains(self._candidates)

    def add_seed(self, candidates: Array, choice: Array) -> None:
        self.inner.add_seed(self._candidates, choice)
