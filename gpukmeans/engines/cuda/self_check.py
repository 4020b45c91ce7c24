"""A small job on the card, whose results must be the array engine's."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import Array, ArrayModule, to_host
from gpukmeans.engines.base import Engine
from gpukmeans.engines.cuda import KernelError
from gpukmeans.engines.cuda.engine import CudaEngine

_N_ROWS = 300


class Case(NamedTuple):
    dtype: np.dtype
    n_features: int
    n_clusters: int
    is_weighted: bool
    is_training: bool

    def shrunk(self) -> "Case":
        """A small case that takes the same kernels, so that checking adds no compiling."""
        n_features = self.n_features if self.n_features <= 128 else 144 + self.n_features % 16
        return self._replace(n_features=n_features, n_clusters=6 if self.n_clusters <= 32 else 130)


def check(case: Case, xp: ArrayModule) -> None:
    """Raise `KernelError` unless the current card's results are right."""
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
    _compare("magnitudes", tested.magnitudes, trusted.magnitudes)
    _compare("labels", tested.nearest(xp.asarray(centers)), trusted.nearest(centers))
    if not case.is_training:
        return
    _compare("gains", _try_seeding(tested), _try_seeding(trusted), tolerance=0.05)
    for _ in range(2):  # the second pass uses bounds
        found, expected = tested.reassign(xp.asarray(centers)), trusted.reassign(centers)
        _compare("labels", tested.labels, trusted.labels)
        _compare("means", found.means, expected.means)
        _compare("signals", found.signals, expected.signals, tolerance=1e-9)
        centers = expected.means
    errors = [engine.errors(engine.centers, engine.labels) for engine in (tested, trusted)]
    _compare("errors", errors[0], errors[1], tolerance=1e-12)


def _try_seeding(engine: Engine) -> Array:
    """The gains of a second round, which depend on every pass of the first."""
    xp = engine.xp
    engine.start_seeding(engine.take(xp.asarray(np.array([0]))))
    for uniforms in [0.5, 0.6], [0.2, 0.9]:
        candidates = engine.take(engine.draw(xp.asarray(np.array(uniforms))))
        gains = engine.gains(candidates)
        engine.add_seed(candidates, xp.asarray(np.array(1)))
    return gains


def _compare(what: str, found: Array, expected: Array, tolerance: float = 0) -> None:
    if not np.allclose(to_host(found), to_host(expected), rtol=tolerance, atol=0):
        raise KernelError(f"its {what} differ from the array engine's in a self-check")
