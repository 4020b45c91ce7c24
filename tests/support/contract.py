"""An engine beside the plain arrays that say what it must find."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from gpukmeans.core.directions import directions_of
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalEngine
from tests.support import reference

SHAPES = [
    pytest.param(1, 1, 1, id="one-value"),
    pytest.param(300, 1, 3, id="one-column"),
    pytest.param(1100, 3, 33, id="pixels"),
    pytest.param(700, 2, 300, id="narrow-many-centres"),
    pytest.param(257, 15, 1, id="one-centre"),
    pytest.param(600, 17, 10, id="past-one-tile-of-columns"),
    pytest.param(500, 70, 130, id="wide-several-groups"),
    pytest.param(40, 33, 40, id="every-row-a-centre"),
    pytest.param(90, 1536, 5, id="very-wide"),
    pytest.param(270, 203, 3, id="wide-few-centres"),
]
"""Rows, features and clusters."""


def rows_for(backend, n_rows, n_features, dtype=np.float64):
    """Overlapping blobs. Sparse ones keep about six values a row, and every 23rd row none."""
    X = reference.mixture(n_rows, n_features, 7, dtype)
    if backend.is_sparse:
        X[np.random.default_rng(2).random(X.shape) * n_features > 6] = 0
        X[22::23] = 0
    return X


def weights_for(n_rows, decades=6):
    """Every fifth is zero, and so are all in the second quarter, which is a shard."""
    weights = 10.0 ** np.random.default_rng(1).uniform(-decades, decades, n_rows)
    weights[1::5] = weights[n_rows // 4 : n_rows // 2] = 0
    return weights


class Expected(NamedTuple):
    """Of one pass."""

    centers: np.ndarray
    labels: np.ndarray
    means: np.ndarray
    n_changed: int
    n_filled: int
    shift: float


class Case:
    """Centres go in on the host. A spherical engine is judged over the unit rows."""

    def __init__(self, backend, X, weights=None, engine=None):
        self.backend, self.put = backend, backend.put
        self.engine = engine or backend.engine(X, weights)
        self.rows, self._given_weights = self.as_points(X), weights
        self.weights = np.ones(len(X)) if weights is None else weights

    def as_points(self, vectors):
        return directions_of(vectors) if self.backend.is_spherical else vectors

    def as_centers(self, points):
        return self.as_points(points).astype(self.engine.dtype)

    def squares(self, centers):
        return reference.squared_distances(self.rows, self.as_points(centers))

    def nearest(self, centers):
        labels = self.squares(centers).argmin(axis=1)
        return labels * self.rows.any(axis=1) if self.backend.is_spherical else labels

    def inertia(self, centers):
        total = self.weights @ self.squares(centers).min(axis=1)
        return pytest.approx(total / 2 if self.backend.is_spherical else total, rel=1e-9, abs=0)

    def plain_means(self, centers):
        """By a new array engine, since all engines must give the same bits."""
        points = self.as_points(centers)
        return ArrayEngine(self.rows, self._given_weights).assignment(points).step(points).means

    def exact_means(self, labels, centers):
        means = reference.exact_means(self.rows, labels, self.as_points(centers), self.weights)
        return self._kept_on_the_sphere(means, centers)

    def _kept_on_the_sphere(self, means, centers):
        if not self.backend.is_spherical:
            return means
        is_cancelled = ~means.any(axis=1)
        return self.as_centers(np.where(is_cancelled[:, None], centers, means))

    def expect(self, centers, old_labels=-1):
        labels, has_weight = self.nearest(centers), self.weights > 0
        means = self._kept_on_the_sphere(self.plain_means(centers), centers)
        n_changed = np.count_nonzero((labels != old_labels) & has_weight)
        shift = ((means.astype(float) - centers) ** 2).sum()
        return Expected(centers, labels, means, n_changed, len(set(labels[has_weight])), shift)

    def read(self, labels):
        """On the host. Those that lie in other processes can only be indexed."""
        is_remote = self.engine.data.is_remote
        labels = labels[np.arange(len(self.rows))] if is_remote else to_host(labels)
        assert labels.dtype == np.int32
        return labels

    def check_pass(self, assignment, found, expected):
        assert_array_equal(self.read(assignment.labels), expected.labels)
        assert_array_equal(to_host(assignment.centers), expected.centers)
        assert_array_equal(to_host(found.means), expected.means, strict=True)
        n_changed, n_filled, shift = to_host(found.signals)
        assert (n_changed, n_filled) == (expected.n_changed, expected.n_filled)
        assert shift == pytest.approx(expected.shift, rel=1e-9, abs=0)

    def check_passes(self, starts, n_passes=1):
        """One assignment goes from each start in turn, and on from its own means. Returns it."""
        assignment, labels = self.engine.assignment(self.put(starts[0])), -1
        for centers in starts:
            placed = self.put(centers)
            for _ in range(n_passes):
                found, expected = assignment.step(placed), self.expect(centers, labels)
                self.check_pass(assignment, found, expected)
                assert found.n_passes == 1
                placed, centers, labels = found.means, expected.means, expected.labels
        return assignment

    def check_nearest(self, centers):
        labels = self.engine.nearest(self.put(centers))
        assert_array_equal(self.read(labels), self.nearest(centers))
        return labels

    def check_measurements(self, centers):
        engine, placed, squares = self.engine, self.put(centers), self.squares(centers)
        labels = self.check_nearest(centers)
        if engine.data.is_remote:  # which brings back no array with a value for each row
            assert engine.inertia(placed, labels) == self.inertia(centers)
            return
        if isinstance(engine, LocalEngine):
            found = to_host(engine.squared_distances(placed, labels))
            assert_allclose(found, squares.min(axis=1), 1e-9 if self.backend.is_sparse else 1e-12)
        potentials = to_host(engine.potentials(placed)) * engine.data.weight_scale
        assert_allclose(potentials, self.weights * squares.min(axis=1), rtol=2.0**-16)
        distances = to_host(engine.distances(placed))
        assert distances.dtype == np.promote_types(engine.dtype, centers.dtype)
        expected = squares / 2 if self.backend.is_spherical else np.sqrt(squares)
        assert_allclose(distances, expected, rtol=1e-4 if distances.itemsize == 4 else 1e-9)


def check_draw(drawn, shares, uniforms):
    """Each row has a share, and its stretch of their running total holds its number."""
    drawn, ends = to_host(drawn), np.cumsum(shares) / np.sum(shares)
    assert (drawn.dtype, drawn.shape) == (np.int64, uniforms.shape)
    assert np.all(shares[drawn] > 0)
    assert np.all(np.r_[0, ends][drawn] - 1e-9 <= uniforms)
    assert np.all(uniforms <= ends[drawn] + 1e-9)


def uniforms_for(count, seed=0):
    """With both ends of their range."""
    return np.r_[0, 1 - 2**-53, np.random.default_rng(seed).random(count - 2)]
