"""Arrays for vector kernels."""

import math
from collections.abc import Callable
from ctypes import addressof, c_char
from functools import partial
from typing import Any

import numpy as np


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _aligned(make: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= 256:
        return make(shape, dtype)
    memory = make(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -addressof(c_char.from_buffer(memory.data)) % 64)


zeros, empty = partial(_aligned, np.zeros), partial(_aligned, np.empty)
"""Like NumPy's, starting on a cache line unless the array is too small for that to matter."""
