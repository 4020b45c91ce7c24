"""A small job on the card, whose results must be the array engine's."""

from typing import NamedTuple

import numpy as np

from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import ArrayModule, to_host
from gpukmeans.engines.base import Engine
from gpukmeans.engines.cuda import KernelError
from gpukmeans.engines.cuda.engine import CudaEngine

_N_ROWS = 300


class Case(NamedTuple):
    dtype: np.dtype
    n_features: int
    n_clusters: int
    is_training: bool


def case_like(dtype: np.dtype, n_features: int, n_clusters: int, is_training: bool) -> Case:
    """A small case that takes the same kernels as a job, so that it adds no compiling."""
    n_features = n_features if n_features <= 128 else 144 + n_features % 16
    return Case(dtype, n_features, 6 if n_clusters <= 32 else 130, is_training)


def check(case: Case, xp: ArrayModule) -> None:
    """Raise `KernelError` unless the current card's results are right."""
    rng = np.random.default_rng(0)
    # Few distinct values give ties, and with the outlier they reach every tier.
    values = rng.integers(4, size=(_N_ROWS, case.n_features))
    rows = (values if case.dtype.kind in "iu" else values * 0.3).astype(case.dtype)
    if case.dtype.kind not in "iu":
        rows[-1] = 6e4 if case.dtype.itemsize > 2 else 100
    tested, trusted = CudaEngine(xp.asarray(rows)), ArrayEngine(rows)
    centers = trusted.take(np.arange(case.n_clusters))
    _compare("magnitudes", tested.magnitudes, trusted.magnitudes)
    _compare("labels", to_host(tested.nearest(xp.asarray(centers))), trusted.nearest(centers))
    if case.is_training:
        for _ in range(2):  # the second pass uses bounds
            found, expected = tested.reassign(xp.asarray(centers)), trusted.reassign(centers)
            _compare("labels", to_host(tested.labels), trusted.labels)
            _compare("means", to_host(found.means), expected.means)
            _compare("counts", to_host(found.signals)[:2], expected.signals[:2])
            centers = expected.means
        _compare("errors", _errors(tested), _errors(trusted), tolerance=1e-12)


def _errors(engine: Engine) -> np.ndarray:
    return to_host(engine.errors(engine.centers, engine.labels))


def _compare(what: str, found: object, expected: object, tolerance: float = 0) -> None:
    if not np.allclose(np.asarray(found), np.asarray(expected), rtol=tolerance, atol=0):
        raise KernelError(f"its {what} differ from the array engine's in a self-check")
