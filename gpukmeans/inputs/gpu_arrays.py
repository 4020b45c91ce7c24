"""Other libraries' arrays on a GPU, as CuPy's. CuPy loads only once one has arrived."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.core.arrays import is_on_gpu
from gpukmeans.core.devices import check_cuda_works, check_readable, using_gpu
from gpukmeans.core.loading import LoadError, preload
from gpukmeans.core.transfer import NUMPY_ALLOWS_BFLOAT16
from gpukmeans.core.types import Array
from gpukmeans.inputs import cudf

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_INTERFACE = "__cuda_array_interface__"


def as_gpu_array(value: Any) -> Array | None:
    """`value` for CuPy if it lies on a GPU, safe to read on its GPU's current stream.

    This is a view, but for cuDF's frames.
    """
    if is_on_gpu(value):
        check_readable(value)
        return value
    read: Callable[[Any], Array | None] | None
    if hasattr(type(value), "__dlpack_device__"):
        read = _from_dlpack if value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES else None
    elif cudf.is_cudf(value):
        read = cudf.to_cupy
    else:
        # cudf.pandas gives the interface to its proxies of NumPy's and pandas' objects.
        is_proxy = isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy")
        read = None if is_proxy or not hasattr(value, _INTERFACE) else _from_interface
    if read is None:
        return None
    check_cuda_works()
    try:
        preload("cupy")
        import cupy  # noqa: F401
    except (ImportError, LoadError) as error:
        raise ImportError(
            "Data on a GPU needs CuPy: install gpukmeans[cuda12] or gpukmeans[cuda13]."
        ) from error
    return read(value)


def _from_dlpack(value: Any) -> Array:
    try:
        # PyTorch exports no tensor that tracks gradients.
        exported = value.detach() if getattr(value, "requires_grad", False) else value
        return sys.modules["cupy"].from_dlpack(exported)
    except NotImplementedError as error:
        if "bfloat16" in str(error) and not NUMPY_ALLOWS_BFLOAT16:  # CuPy would blame ml_dtypes
            reason = f"bfloat16 on a GPU needs NumPy 2.1.2 or later, not {np.__version__}."
            raise NotImplementedError(reason) from None
        raise


def _from_interface(value: Any) -> Array:
    """With its own GPU current, since CuPy would otherwise copy it to the current one."""
    cupy, address = sys.modules["cupy"], getattr(value, _INTERFACE)["data"][0]
    gpu = cupy.cuda.runtime.pointerGetAttributes(address).device if address else -1
    with using_gpu(gpu if gpu >= 0 else None):
        return cupy.asarray(value)
