"""Where the arithmetic of `strict_cupy` departs from NumPy's, as a card's does."""

import numpy as np

_PRODUCTS = {"__matmul__", "__rmatmul__", "matmul", "dot"}
_COPIES = {"array", "asarray", "ascontiguousarray", "asfortranarray", "astype", "copy", "take"}
_COPIES |= {"where", "concatenate", "stack", "repeat", "reshape", "ravel", "squeeze", "sort"}
_COPIES |= {"transpose", "swapaxes", "broadcast_to"}
_BLIND = {"view", "tobytes", "empty", "empty_like", "__format__"}


def _is_single(value):
    """Whether it has float32's exponents."""
    is_array = isinstance(value, np.ndarray | np.generic)
    return is_array and (value.dtype == np.float32 or value.dtype.name == "bfloat16")


def _flushed(value):
    if type(value) in (list, tuple):
        return type(value)(map(_flushed, value))
    if not _is_single(value):
        return value
    sizes = np.abs(value)
    is_subnormal = (sizes < np.float32(2.0**-126)) & (sizes > 0)
    return value * (~is_subnormal).astype(value.dtype) if is_subnormal.any() else value


def _as_tf32(value):
    return ((value.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)


def _has_float64(args):
    arrays = [part for arg in args for part in (arg if type(arg) in (list, tuple) else [arg])]
    return any(isinstance(array, np.ndarray) and array.dtype == np.float64 for array in arrays)


class Arithmetic:
    """CuPy's kernels take subnormal float32 for zero, unless they only copy it. cuBLAS keeps it."""

    uses_tf32 = False

    def apply(self, name, function, args, kwargs):
        with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
            if name in _PRODUCTS and np.result_type(*args[:2]) == np.float32:
                return function(*(map(_as_tf32, args) if self.uses_tf32 else args), **kwargs)
            if name in _BLIND:
                return function(*args, **kwargs)
            if name in _COPIES and _is_single(result := function(*args, **kwargs)):
                return _flushed(result) if _has_float64(args) else result
            given = _flushed(args)
            result = function(*given, **kwargs)
            if name.startswith("__i") and result is given[0] is not args[0]:
                args[0][...], result = result, args[0]
            if isinstance(result, np.ndarray) and (flushed := _flushed(result)) is not result:
                result[...] = flushed
            return result if isinstance(result, np.ndarray) else _flushed(result)

    def stored(self, value, dtype):
        """What an assignment writes to an array of this type."""
        return self.apply("astype", np.ndarray.astype, (np.asarray(value), dtype), {})
