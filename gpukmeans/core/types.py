"""Array types. CuPy ships none, so its arrays and its module are typed as NumPy's."""

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Matrix: TypeAlias = np.ndarray[tuple[int, int], np.dtype[np.floating[Any]]]
"""Centres, dense rows or distances, in float32 or float64."""
Floats: TypeAlias = np.ndarray[tuple[int], np.dtype[np.float64]]
Indices: TypeAlias = np.ndarray[tuple[int], np.dtype[np.int64]]
Labels: TypeAlias = np.ndarray[tuple[int], np.dtype[np.int32]]
"""A sharded engine's stay with its shards: they are found when they are read, and can only be
copied, indexed and handed back."""


class ArrayModule(ModuleType):
    """`numpy` or `cupy`, as mypy sees it: the functions that make arrays have NumPy's types."""

    def __init__(self) -> None:
        self.arange, self.asarray, self.flatnonzero = np.arange, np.asarray, np.flatnonzero
        self.empty, self.full, self.ones, self.zeros = np.empty, np.full, np.ones, np.zeros
