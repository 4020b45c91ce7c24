"""A small job on the GPU, whose results must be the array engine's."""

from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, ArrayModule
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.cuda import KernelError
from gpukmeans.engines.cuda.engine import CudaEngine

_N_ROWS = 300
_SIZES = (16, 6), (32, 32), (128, 64)  # up to how many clusters, how many are checked


class Case(NamedTuple):
    dtype: np.dtype
    n_features: int
    n_clusters: int
    is_weighted: bool
    is_training: bool
    calls_nearest: bool = True

    def shrunk(self) -> "Case":
        """A small case that takes the same kernels, so that checking adds no compiling."""
        n_features = self.n_features if self.n_features <= 128 else 144 + self.n_features % 16
        n_clusters = next((k for most, k in _SIZES if self.n_clusters <= most), 130)
        return self._replace(n_features=n_features, n_clusters=n_clusters)


def check(case: Case, xp: ArrayModule) -> None:
    """Raise `KernelError` unless the current GPU's results are right."""
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 100, (_N_ROWS, case.n_features))
    values[1] = values[0]  # twin centres, which only exact distances can tell apart
    if case.dtype.itemsize > 2:
        values[-1] = 1e9  # an outlier, which no screen can place
    rows = values.astype(case.dtype)
    weights = rng.random(_N_ROWS) if case.is_weighted else None
    tested = CudaEngine(xp.asarray(rows), None if weights is None else xp.asarray(weights))
    trusted = ArrayEngine(rows.astype(tested.dtype), weights)
    centers = trusted.take(np.arange(case.n_clusters))
    _compare("value ranges", np.array(tested.value_range), np.array(trusted.value_range))
    if case.calls_nearest:
        _compare("labels", tested.nearest(xp.asarray(centers)), trusted.nearest(centers))
    if not case.is_training:
        return
    _check_seeding(tested, trusted)
    assignment, reference = tested.assignment(xp.asarray(centers)), trusted.assignment(centers)
    for _ in range(2):  # the second pass uses bounds, and a graph
        found, expected = assignment.step(xp.asarray(centers)), reference.step(centers)
        _compare("labels", assignment.labels, reference.labels)
        _compare("means", found.means, expected.means)
        _compare("signals", found.signals, expected.signals, tolerance=1e-9)
        centers = expected.means
    squares = tested.squared_distances(assignment.centers, assignment.labels)
    expected_squares = trusted.squared_distances(reference.centers, reference.labels)
    _compare("distances", squares, expected_squares, tolerance=1e-12)


def _check_seeding(tested: Engine, trusted: Engine) -> None:
    uniforms = np.array([[0.5, 0.6], [0.2, 0.9], [0.7, 0.1]])

    def choose_seeds(engine: Engine) -> Array:
        seeds = engine.xp.zeros(1 + len(uniforms), np.int64)
        seeder = engine.seeder(seeds[:1])
        for count in range(1, len(seeds)):
            seeder.choose_next(seeds, count, uniforms)
        return seeds

    _compare("seeds", choose_seeds(tested), choose_seeds(trusted))


def _compare(what: str, found: Array, expected: Array, tolerance: float = 0) -> None:
    if not np.allclose(to_host(found), to_host(expected), rtol=tolerance, atol=0):
        raise KernelError(f"its {what} differ from the array engine's in a self-check")
