"""Finding GPUs and their arrays. CuPy loads on first use."""

from functools import cache
from typing import Any, NamedTuple

from gpukmeans.engines.arrays import Array, is_on_gpu

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged


class Problem(NamedTuple):
    """Why a GPU can't be used."""

    reason: str
    is_card_present: bool


def as_gpu_array(value: Any) -> Array | None:
    """A CuPy view of `value` if it lies on a GPU."""
    if is_on_gpu(value):
        return value
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES:
        import cupy

        return cupy.from_dlpack(value)
    return None


@cache
def find_problem(index: int) -> Problem | None:
    """Probe a GPU by running a kernel: CuPy's `is_available` misses a lack of NVRTC."""
    try:
        import cupy

        n_cards = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        return Problem(f"{type(error).__name__}: {error}", is_card_present=False)
    if index >= n_cards:
        return Problem(f"there is no GPU {index}; CUDA sees {n_cards}", is_card_present=False)
    try:
        with cupy.cuda.Device(index):
            ones = cupy.ones((2, 2))
            float((ones @ ones).sum())
    except Exception as error:
        return Problem(f"{type(error).__name__}: {error}", is_card_present=True)
    return None
