"""From what users give to arrays that engines read, or to a message that names the cause."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from gpukmeans import _cudf, _gpu, _sparse, _tables
from gpukmeans._messages import quoted, short_errors, shortened
from gpukmeans.engines.arrays import (
    Array,
    ScaledRows,
    center_dtype,
    chunks,
    is_mapped,
    is_on_gpu,
    module_of,
    squared_norms,
    to_host,
    to_module,
)
from gpukmeans.engines.base import LARGEST_VALUE, Engine
from gpukmeans.engines.sharded.memory import free_on_host
from gpukmeans.engines.sharded.transfer import is_bfloat16, readable_dtype
from gpukmeans.engines.spherical import SphericalEngine, row_scales, unit_scales
from gpukmeans.engines.threads import map_parts, with_dtype

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost
_LEAST_COPIES_OF_CENTERS = 3


class Data(NamedTuple):
    rows: Array
    """Two-dimensional and not empty, where the user had it. Its values are not yet checked."""
    weights: Array | None
    """Checked, and on the host or a GPU."""
    source: Any
    """What the user gave, for naming columns in messages."""
    first_row: int = 0
    """The number that messages give to the first row."""


class ChunkedRows:
    """The base of `_dask_rows.DaskRows`, by which they are known without loading Dask."""

    n_features: int


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def count_features(rows: Array) -> int:
    return rows.n_features if isinstance(rows, ChunkedRows) else rows.shape[1]


def read_data(X: Any, sample_weight: Any = None) -> Data:
    if is_dask(X):
        from gpukmeans._dask_rows import DaskRows

        chunked = DaskRows(X)
        return Data(chunked, chunked.read_weights(sample_weight), X)
    rows = read_matrix(X, "X")
    return Data(rows, read_weights(sample_weight, len(rows)), X)


def read_matrix(X: Any, name: str) -> Array:
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size
    if is_matrix and (X.dtype.kind in "biuf" or is_bfloat16(X.dtype)):
        rows = X  # the other branches would take longer than a small prediction
    elif _sparse.is_sparse(X := _tables.as_sparse_matrix(X)):
        return _sparse.read(X, name)
    elif (rows := _gpu.as_gpu_array(X := unwrap(X, name))) is None:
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
    if is_mapped(rows):  # converted a part at a time, if need be
        return rows
    with _gpu.beside(rows):
        return with_dtype(rows, readable_dtype(rows.dtype, on_gpu=False))


def unwrap(value: Any, name: str) -> Any:
    """Host data that only DLPack can read as a NumPy array, and Arrow's chunks as tables."""
    kind = type(value)
    is_opaque = hasattr(kind, "__dlpack_device__") and not hasattr(kind, "__array__")
    if not is_opaque or value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        return _tables.from_arrow_chunk(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise ValueError(
            f"{name} can't be read through DLPack: {quoted(error, 200)}. If its type is bfloat16, "
            "or another that NumPy lacks, convert it to float32."
        ) from error


def _read_host_matrix(X: Any, name: str) -> np.ndarray:
    X = _tables.as_numbers(_cudf.to_pandas(X), name)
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
            X = _tables.objects_as_floats(np.asarray(X), name)
    rows = check(X, dtype="numeric")
    return _tables.objects_as_floats(rows, name) if rows.dtype == object else rows


def read_weights(sample_weight: Any, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = _gpu.as_gpu_array(sample_weight := unwrap(sample_weight, "sample_weight"))
    if weights is None:
        weights = np.ma.asarray(_cudf.to_pandas(sample_weight))
        if weights.dtype.kind == "O":
            weights = _tables.objects_as_floats(weights.filled(np.nan), "sample_weight")
    with _gpu.beside(weights):
        return check_weights(weights, n_rows)


def check_weights(weights: Array, n_rows: int) -> Array | None:
    if weights.dtype.kind not in "biuf" and not is_bfloat16(weights.dtype):
        raise ValueError(
            f"sample_weight must hold real numbers, not {shortened(str(weights.dtype))}."
        )
    if np.ma.is_masked(weights):
        weights = weights.astype(np.float64).filled(np.nan)
    elif np.ma.isMaskedArray(weights):
        weights = np.asarray(weights)
    weights = with_dtype(weights, np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}!")
    xp = module_of(weights)
    weights = xp.broadcast_to(weights, (n_rows,))
    extremes = np.array(map_parts(lambda part: (float(part.min()), float(part.max())), weights))
    lowest, highest = extremes.min(), extremes.max()
    if not 0 <= lowest <= highest < np.inf:
        row = int(((weights >= 0) & (weights < np.inf)).argmin())
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {float(weights[row])} "
            f"in row {row}."
        )
    if highest == 0:
        raise ValueError("sample_weight is zero in every row: at least one must be non-zero.")
    return None if lowest == highest == 1 else weights


def check_values(engine: Engine, data: Data, *, is_training: bool) -> None:
    """Refuse missing values, and magnitudes whose squares leave float64's range."""
    largest = engine.magnitudes.largest
    if not largest <= LARGEST_VALUE:
        raise ValueError(_describe_bad_value(engine.rows, data.source, "X", data.first_row))
    if is_training and 0 < largest < 1 / LARGEST_VALUE:
        raise ValueError(
            f"All values of X are below {1 / LARGEST_VALUE:g}, where squared distances "
            "underflow. Rescale X."
        )


def _first_bad_value(rows: Array) -> tuple[int, int, float]:
    if isinstance(rows, _sparse.SparseRows):
        return _sparse.first_beyond(rows, LARGEST_VALUE)
    xp = module_of(rows)
    for chunk in chunks(xp, *rows.shape):
        is_bad = ~(xp.abs(rows[chunk].astype(np.float64)) <= LARGEST_VALUE)
        if is_bad.any():
            break
    row, column = divmod(chunk.start * rows.shape[1] + int(is_bad.argmax()), rows.shape[1])
    return row, column, float(rows[row, column])


def _describe_bad_value(rows: Array, source: Any, name: str, first_row: int = 0) -> str:
    row, column, value = _first_bad_value(rows)
    place = f"row {first_row + row}, column {_tables.column_name(source, column)}"
    if np.isnan(value):
        advice = _tables.describe_bad_columns(source) or "Drop or fill the missing values."
        return f"Input {name} contains NaN or a missing value, first in {place}. {advice}"
    if np.isinf(value):
        return f"Input {name} contains infinity, first in {place}. Drop or replace such values."
    return f"Input {name} contains {value:g} in {place}, beyond the limit of {LARGEST_VALUE:g}."


def unit_rows(
    rows: Array, name: str, first_row: int = 0, weights: Array | float | None = None
) -> tuple[Array, Array | None]:
    """Finite rows as float64 unit vectors, and the indices of any that have no direction.

    Those stay zero, and must have no weight. Dense rows are scaled as they are read, not copied.
    """
    is_sparse = isinstance(rows, _sparse.SparseRows)
    scales = unit_scales(rows.squared_norms()) if is_sparse else row_scales(rows)
    empty = None
    if not all(map_parts(lambda part: part.all(), scales)):
        empty = module_of(scales).flatnonzero(scales == 0)
        if (is_refused := (scales == 0) & (weights is None or weights > 0)).any():
            raise ValueError(
                f"Row {first_row + int(is_refused.argmax())} of {name} has no direction, so "
                "metric='cosine' can't compare it: its values are all zero, or below "
                f"{1 / LARGEST_VALUE:g}. Drop such rows{', or weigh them 0' * (name == 'X')}."
            )
    return rows.scaled(scales) if is_sparse else ScaledRows(rows, scales), empty


def read_dense(values: Any, name: str) -> Array:
    return _sparse.densified(read_matrix(values, name))


def read_centers(centers: Any, n_clusters: int, engine: Engine) -> Array:
    """Starting centres as a new array in the engine's module and type."""
    given = to_host(read_dense(centers, "init"))
    for axis, size, what in (0, n_clusters, "clusters"), (1, engine.n_features, "features"):
        if given.shape[axis] != size:
            raise ValueError(
                f"The shape of the initial centers {given.shape} does not match the number of "
                f"{what}{' of the data' * axis} {size}."
            )
    with np.errstate(over="ignore"):
        rounded = given.astype(engine.dtype, order="C")
    check_centers(rounded, centers, "init", is_cosine=isinstance(engine, SphericalEngine))
    return to_module(rounded, engine.xp)


def check_centers(centers: Array, source: Any, name: str, *, is_cosine: bool) -> None:
    """For float32 or float64. Ordinary values take one pass, since every prediction pays for it."""
    if centers.size <= 2**13:  # BLAS stays on one thread, and a GPU compiles and launches nothing
        centers = to_host(centers)
        if not is_cosine and float(np.vdot(centers, centers)) <= LARGEST_VALUE:
            return
    with _gpu.beside(centers):
        norms = squared_norms(centers)
        if not (float(norms.max()) <= LARGEST_VALUE or float(abs(centers).max()) <= LARGEST_VALUE):
            raise ValueError(_describe_bad_value(centers, source, name))
        if is_cosine and float(norms.min()) < 1 / LARGEST_VALUE:
            unit_rows(centers, name)


def check_room_for_centers(n_centers: int, rows: Array) -> None:
    n_features = count_features(rows)
    size = n_centers * n_features * center_dtype(rows.dtype).itemsize
    if size < 2**27 or is_on_gpu(rows):
        return
    if _LEAST_COPIES_OF_CENTERS * size > (free := free_on_host()):
        raise MemoryError(
            f"{n_centers:,} dense centres of {n_features:,} features take {size / 1e9:,.1f} GB, "
            f"and a fit holds several copies, but {free / 1e9:,.1f} GB of memory are free. Use "
            "fewer clusters or columns."
        )
