"""cuDF's frames and series, which lie on the current GPU. This never imports cuDF."""

import sys
from typing import Any

import numpy as np

from gpukmeans.core.devices import wait_for_gpu
from gpukmeans.core.types import Array


def is_cudf(value: Any) -> bool:
    cudf = sys.modules.get("cudf")
    # Another thread may still be importing it.
    return cudf is not None and isinstance(
        value, (getattr(cudf, "DataFrame", ()), getattr(cudf, "Series", ()))
    )


def to_pandas(value: Any) -> Any:
    """Anything but cuDF's objects stays as it is."""
    return value.to_pandas() if is_cudf(value) else value


def to_cupy(value: Any) -> Array | None:
    """In the columns' common type, with NaN for nulls; None unless all hold numbers."""
    import cupy

    frame = value.to_frame() if value.ndim == 1 else value
    plain = list(map(_plain, frame.dtypes))
    if any(dtype.kind not in "biuf" for dtype in plain):
        return None
    has_nulls = any(frame[name].has_nulls for name in frame.columns)
    common = np.dtype(np.float64) if has_nulls or not plain else np.result_type(*set(plain))
    if any(dtype != common for dtype in frame.dtypes):
        value = value.astype(common)
    if has_nulls:
        value = value.fillna(np.nan)
    # cuDF works on a stream of its own, but CuPy allocates and copies for it on the current one.
    wait_for_gpu(cupy.cuda.Device())
    values = value.to_cupy()
    wait_for_gpu(cupy.cuda.Device())
    return values


def _plain(dtype: Any) -> Any:
    is_decimal = dtype.name.startswith("decimal")
    return np.dtype(np.float64) if is_decimal else getattr(dtype, "numpy_dtype", dtype)
