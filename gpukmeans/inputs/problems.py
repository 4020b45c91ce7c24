"""Reading a batch of problems. Their values are checked, and copied if need be, a few at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.core.arrays import center_dtype, convert, to_host
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import LARGEST_VALUE
from gpukmeans.core.messages import short_errors
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.types import Array
from gpukmeans.inputs.data import Data, is_dask
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.matrix import read_dense, unwrap
from gpukmeans.inputs.sparse import is_sparse
from gpukmeans.inputs.values import bad_value_error, check_centers, check_range
from gpukmeans.inputs.weights import read_weights


@contextmanager
def naming(problem: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In problem {problem}: {error}") from None


class Problems(NamedTuple):
    """The first axis of each array counts the problems. Only the rows may be on a GPU."""

    rows: Array
    weights: Array | None
    starts: Array | None

    def weights_of(self, problem: int) -> Array | None:
        return None if self.weights is None else self.weights[problem]

    def checked_rows(self, part: slice) -> Array:
        """Those of some problems, in one matrix."""
        stack = self.rows[part]
        with beside(stack):
            rows = read_dense(stack.reshape(-1, stack.shape[2]), "X")
            sizes = abs(convert(rows, np.float64, copy=False)).reshape(len(stack), -1)
            largest = to_host(sizes.max(axis=1))
        for index in np.flatnonzero(~(largest <= LARGEST_VALUE) | (largest < 1 / LARGEST_VALUE)):
            with naming(part.start + index):
                if not largest[index] <= LARGEST_VALUE:
                    raise bad_value_error(Data(read_dense(stack[index], "X"), None, None))
                check_range(ValueRange(0, largest[index]), is_training=True)
        return rows

    def checked_starts(self, part: slice) -> Array | None:
        if self.starts is None:
            return None
        given = read_dense(self.starts[part].reshape(-1, self.rows.shape[2]), "init")
        with np.errstate(over="ignore"):
            starts = given.astype(center_dtype(self.rows.dtype)).reshape(self.starts[part].shape)
        for index in np.flatnonzero(~(abs(starts).max(axis=(1, 2)) <= np.float64(LARGEST_VALUE))):
            with naming(part.start + index):
                check_centers(starts[index], None, "init", is_cosine=False)
        return starts

    def scaled_weights(self, part: slice, n_needed: int) -> tuple[Array | None, Array | float]:
        """Each problem's, over the power of two that brings them below 2; and those powers."""
        if self.weights is None:
            return None, 1.0
        weights = read_dense(self.weights[part], "sample_weight").astype(np.float64, order="C")
        largest, counts = weights.max(axis=1), np.count_nonzero(weights, axis=1)
        is_valid = (weights.min(axis=1) >= 0) & (largest < np.inf) & (counts >= n_needed)
        for index in np.flatnonzero(~is_valid):
            with naming(part.start + index):
                read_weights(weights[index], weights.shape[1])
                raise ValueError(
                    f"init='random' needs n_clusters={n_needed} rows of positive sample_weight, "
                    f"but there are {counts[index]}."
                )
        scales = np.ldexp(0.5, np.frexp(largest)[1])
        return weights / scales[:, None], scales


def read_problems(X: Any, sample_weight: Any, init: Any, n_clusters: int) -> Problems:
    if is_dask(X):
        raise TypeError("X must be in memory. Give a Dask array's blocks one at a time.")
    if is_sparse(X):
        raise TypeError("X must be dense. Call toarray(), or fit sparse problems one at a time.")
    rows = _as_array(X, "X")
    if rows.ndim != 3 or not rows.size:
        raise ValueError(
            "Expected X to be a 3D array with values, of shape (n_problems, n_samples, "
            f"n_features), got shape {rows.shape}."
        )
    weights = starts = None
    if sample_weight is not None:
        weights = _for_each_problem(sample_weight, "sample_weight", rows.shape[:2])
    if not (init is None or np.isscalar(init) or callable(init)):
        starts = _for_each_problem(init, "init", (len(rows), n_clusters, rows.shape[2]))
    return Problems(rows, weights, starts)


def _as_array(value: Any, name: str) -> Array:
    if (array := as_gpu_array(value := unwrap(value, name))) is not None:
        return array
    if np.ma.is_masked(value):
        return value.astype(center_dtype(value.dtype)).filled(np.nan)
    with short_errors():
        return np.asarray(value)


def _for_each_problem(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = to_host(_as_array(value, name))
    if array.shape not in (shape, shape[1:]):
        raise ValueError(f"{name}.shape == {array.shape}, expected {shape} or {shape[1:]}.")
    return np.broadcast_to(array, shape)
