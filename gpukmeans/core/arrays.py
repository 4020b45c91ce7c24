"""The array-module abstraction: what differs between NumPy and CuPy."""

import mmap
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from gpukmeans.core.types import Array, ArrayModule, Indices

Same = TypeVar("Same", bound=Array)


def is_on_gpu(array: object) -> bool:
    """Whether `array` is a CuPy array, or sparse rows made of them. Never imports CuPy."""
    cupy = sys.modules.get("cupy")  # which another thread may still be importing
    return cupy is not None and isinstance(
        getattr(array, "entries", array), getattr(cupy, "ndarray", ())
    )


class ScaledRows:
    """Stored rows times a float64 factor each. Indexing gives the float64 products."""

    dtype = np.dtype(np.float64)

    def __init__(self, stored: Array, scales: Array) -> None:
        self.stored, self.scales = stored, scales
        self.shape, self.size = stored.shape, stored.size

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, key: Any) -> Array:
        values = convert(self.stored[key], np.float64)
        values *= self.scales[key[0] if type(key) is tuple else key][:, None]
        return values


def stored(rows: Array | ScaledRows) -> Array:
    return rows.stored if isinstance(rows, ScaledRows) else rows


def module_of(array: Any) -> ArrayModule:
    is_on_host = type(array) is np.ndarray or not is_on_gpu(stored(array))
    return cast(ArrayModule, np if is_on_host else sys.modules["cupy"])


def is_mapped(array: object) -> bool:
    """Whether the array's memory is a file's, as with `numpy.memmap`."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def to_host(array: Same) -> Same:
    if type(array) is np.ndarray:
        return array
    if not is_on_gpu(array):
        return cast(Same, np.asarray(array))
    source: Any = array
    with source.device:  # or the copy would be queued on another GPU's stream
        return source.get()


def to_module(array: Same, xp: ModuleType) -> Same:
    """`array` on the host, or on the current GPU. Copies only if it lies elsewhere."""
    if xp is np:
        return to_host(array)
    source: Any = array
    if not is_on_gpu(array) or source.device.id == xp.cuda.runtime.getDevice():
        return xp.asarray(array)
    # Between GPUs, CuPy copies only contiguous arrays, and on the target's stream alone.
    with source.device:
        source = array if array.flags.c_contiguous or array.flags.f_contiguous else array.copy()
        xp.cuda.get_current_stream().synchronize()
    copy = xp.asarray(source)
    xp.cuda.get_current_stream().synchronize()  # before the source can be freed or changed
    return copy


def gather_to_host(array: Array, indices: Indices) -> Array:
    """Copying a small array whole takes no longer than a kernel to index it, and compiles none."""
    if is_on_gpu(array) and array.nbytes > 2**19:
        return to_host(array[module_of(array).asarray(indices)])
    return (to_host(array) if is_on_gpu(array) else array)[indices]


def convert(
    array: Array, dtype: DTypeLike, order: Literal["C", "K"] = "K", copy: bool = True
) -> Array:
    """`array.astype`, with the host's bits on a GPU too, where the result may be in C order.

    CuPy's kernels take subnormal float32 for zero as they convert, compare or compute, though
    not as they copy. So float32 meets float64 only here, in `widened_on_gpu` and in `store`.
    """
    if type(array) is np.ndarray or not is_on_gpu(array):
        return array.astype(dtype, order=order, copy=copy)
    if array.dtype == np.float64 and dtype == np.float32:
        return store(module_of(array).empty_like(array, dtype, order), array)
    source = widened_on_gpu(array) if dtype == np.float64 else array
    return source.astype(dtype, order=order, copy=copy and source is array)


def widened_on_gpu(array: Array) -> Array:
    """An operand for float64 arithmetic: the array itself, unless CuPy would lose values of it."""
    if type(array) is np.ndarray or not is_on_gpu(array):
        return array
    if array.dtype.kind == "V":  # bfloat16, which is the upper half of a float32
        array = array.astype(np.float32)
    if array.dtype != np.float32:
        return array
    return _fused(module_of(array), _widened)(array, array.view(np.int32))


def store(target: Array, values: Array) -> Array:
    """Assign float64 values, rounded as on the host, and return the target."""
    target[...] = values
    if type(target) is not np.ndarray and is_on_gpu(target) and target.dtype == np.float32:
        _fused(module_of(target), _restore_subnormals)(values, target.view(np.int32))
    return target


@lru_cache(2)
def _fused(cupy: ArrayModule, steps: Callable[..., Array]) -> Callable[..., Array]:
    """One launch and one pass over memory, for all the steps."""
    return cupy.fuse(kernel_name=steps.__name__.strip("_"))(partial(steps, cupy))


def _widened(xp: ArrayModule, values: Array, bits: Array) -> Array:
    wide, units = values.astype(np.float64), bits & 0x7FFFFFFF
    return xp.where(units < 2**23, xp.copysign(units.astype(np.float64) * 2.0**-149, wide), wide)


def _restore_subnormals(xp: ArrayModule, values: Array, bits: Array) -> None:
    units = xp.rint(xp.abs(values) * 2.0**149)
    bits |= xp.where(units <= 2**23, units, 0.0).astype(np.int32)


def multiplies_in_full(xp: ArrayModule) -> bool:
    """Whether float32 products keep all the bits of their factors just now.

    cuBLAS rounds them to TF32 or less if CuPy, the user or the driver tells it to. It does so only
    for shapes that suit the tensor cores, as this one does.
    """
    if xp is np:
        return True
    factor = xp.full((256, 256), 1 + 2.0**-15, np.float32)
    return float((factor @ factor)[0, 0]) > 256


def center_dtype(dtype: np.dtype) -> np.dtype:
    """The type of the centres of rows of type `dtype`."""
    is_narrow = dtype.itemsize <= 2 or dtype.type is np.float32  # in either byte order
    return np.dtype(np.float32 if is_narrow else np.float64)


def chunks(xp: ModuleType, n_rows: int, width: int, min_rows: int = 32) -> Iterator[slice]:
    """Split rows so that temporaries of `width` values a row stay small.

    The host's chunks fit its caches; a GPU's are large enough to hide a kernel launch.
    """
    step = max((2**18 if xp is np else 2**23) // width, min_rows)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def count_true(flags: Array) -> int:
    """CuPy sums floats with a ready-made kernel, but compiles for seconds to count anything."""
    if is_on_gpu(flags):
        return int(flags.astype(np.float32 if flags.size <= 2**24 else np.float64).sum())
    return int(np.count_nonzero(flags))


def squared_norms(rows: Array) -> Array:
    """The sum of squares of each row, added in any order."""
    if is_on_gpu(rows):
        return (rows * rows).sum(axis=1)
    return np.einsum("ij,ij->i", rows, rows)
