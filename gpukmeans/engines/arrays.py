"""The array-module abstraction: what differs between NumPy and CuPy."""

import mmap
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A `numpy.ndarray` or a `cupy.ndarray`."""

ArrayModule: TypeAlias = Any
"""`numpy` or `cupy`."""


def is_on_gpu(array: object) -> bool:
    """Whether `array` is a CuPy array, or sparse rows made of them. Never imports CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(getattr(array, "entries", array), cupy.ndarray)


class ScaledRows:
    """Stored rows times a float64 factor each. Indexing by rows gives the float64 products."""

    dtype = np.dtype(np.float64)

    def __init__(self, stored: Array, scales: Array) -> None:
        self.stored, self.scales = stored, scales
        self.shape, self.size = stored.shape, stored.size

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, rows: Any) -> Array:
        values = self.stored[rows].astype(np.float64)
        values *= self.scales[rows][:, None]
        return values


def module_of(array: Array) -> ArrayModule:
    if type(array) is np.ndarray:
        return np
    stored = array.stored if type(array) is ScaledRows else array
    return sys.modules["cupy"] if is_on_gpu(stored) else np


def is_mapped(array: object) -> bool:
    """Whether the array's memory is a file's, as with `numpy.memmap`."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def to_host(array: Array) -> np.ndarray:
    if type(array) is np.ndarray:
        return array
    return array.get() if is_on_gpu(array) else np.asarray(array)


def to_module(array: Array, xp: ArrayModule) -> Array:
    """`array` on the host, or on the current GPU. Copies only if it lies elsewhere."""
    return to_host(array) if xp is np else xp.asarray(array)


def center_dtype(dtype: np.dtype) -> np.dtype:
    """The type of the centres of rows of type `dtype`."""
    return np.dtype(np.float32 if dtype.itemsize <= 2 or dtype == np.float32 else np.float64)


def chunks(xp: ArrayModule, n_rows: int, width: int) -> Iterator[slice]:
    """Split rows so that temporaries of `width` values a row stay small.

    The host's chunks fit its caches; a GPU's are large enough to hide a kernel launch.
    """
    step = max((2**18 if xp is np else 2**23) // width, 32)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def squared_norms(rows: Array) -> Array:
    """The sum of squares of each row, added in any order."""
    if is_on_gpu(rows):
        return (rows * rows).sum(axis=1)
    return np.einsum("ij,ij->i", rows, rows)
