"""Arrays, tables and sparse matrices as rows that engines read in place."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import check_array

from gpukmeans.core.arrays import center_dtype, is_mapped
from gpukmeans.core.devices import beside
from gpukmeans.core.messages import quoted, short_errors, shortened
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.threads import with_dtype
from gpukmeans.core.transfer import is_bfloat16, readable_dtype
from gpukmeans.core.types import Array
from gpukmeans.inputs import cudf, sparse, tables
from gpukmeans.inputs.gpu_arrays import as_gpu_array

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost


def read_matrix(X: Any, name: str) -> Array | SparseRows:
    if type(X) is not np.ndarray:
        X = tables.plain_values(X)
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size
    if is_matrix and (X.dtype.kind in "biuf" or is_bfloat16(X.dtype)):
        rows = X  # the other branches would take longer than a small prediction
    elif sparse.is_sparse(X := tables.as_sparse_matrix(X)):
        return sparse.read(X, name)
    elif (rows := as_gpu_array(X := unwrap(X, name))) is None:
        with short_errors():
            rows = _read_host_matrix(X, name)
    elif rows.ndim != 2 or rows.size == 0:
        raise ValueError(f"Expected {name} to be a 2D array with values, got shape {rows.shape}.")
    if rows.dtype.kind == "b":
        return rows.view(np.uint8)
    if is_bfloat16(rows.dtype):
        return rows
    if rows.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers, not {shortened(str(rows.dtype))}.")
    dtype = readable_dtype(rows.dtype, on_gpu=False)
    if dtype == rows.dtype or is_mapped(rows):  # a file is converted a part at a time
        return rows
    with beside(rows):
        return with_dtype(rows, dtype)


def unwrap(value: Any, name: str) -> Any:
    """Host data that only DLPack can read as a NumPy array, and Arrow's chunks as tables."""
    kind = type(value)
    is_opaque = hasattr(kind, "__dlpack_device__") and not hasattr(kind, "__array__")
    if not is_opaque or value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        return tables.from_arrow_chunk(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise ValueError(
            f"{name} can't be read through DLPack: {quoted(error, 200)}. If its type is bfloat16, "
            "or another that NumPy lacks, convert it to float32."
        ) from error


def _read_host_matrix(X: Any, name: str) -> np.ndarray:
    X = tables.as_numbers(cudf.to_pandas(X), name)
    if np.ma.is_masked(X):
        X = X.astype(object if X.dtype.kind in "OSU" else center_dtype(X.dtype)).filled(np.nan)
    if isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1:  # a series' lists
        X = X.tolist()
    if isinstance(X, list | tuple):
        X = np.asarray(X)
    check = partial(check_array, ensure_all_finite=False, input_name=name)
    if isinstance(dtype := getattr(X, "dtype", None), np.dtype):
        if is_bfloat16(dtype):  # which scikit-learn takes for text
            return check(np.asarray(X), dtype=None)
        if dtype.kind == "O" and X.ndim == 2:
            X = tables.objects_as_floats(np.asarray(X), name)
    rows = check(X, dtype="numeric")
    return tables.objects_as_floats(rows, name) if rows.dtype == object else rows


def read_dense(values: Any, name: str) -> Array:
    return sparse.densified(read_matrix(values, name))
