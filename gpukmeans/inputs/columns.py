"""X as numbers and text, whatever its columns hold and however they are named."""

from collections.abc import Hashable
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, cast

import narwhals as nw
import numpy as np
from narwhals.dtypes import DType

from gpukmeans.core.arrays import to_host
from gpukmeans.core.devices import beside
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array
from gpukmeans.inputs import cudf, sparse, tables
from gpukmeans.inputs.matrix import read_matrix

_TIMES = nw.Date, nw.Datetime, nw.Duration


class Schema(NamedTuple):
    names: list[Any]
    time_types: dict[int, DType]
    """Of the columns that hold times, by position."""


class Columns(NamedTuple):
    n_rows: int
    schema: Schema
    numbers: list[Array] | Array | SparseRows
    """All columns but `texts`, one by one or as a matrix. Times are in microseconds."""
    texts: dict[int, nw.Series]
    """By position."""

    def read(self, rows: slice) -> Array:
        """Some rows of dense `numbers`, on the host."""
        if isinstance(self.numbers, list):
            cells = np.array([column[rows] for column in self.numbers], np.float64)
            return cells.reshape(len(self.numbers), len(range(self.n_rows)[rows])).T
        with beside(self.numbers):
            return to_host(cast(Array, self.numbers)[rows])


def read_columns(X: Any, names: Any) -> Columns:
    """Under their own names unless others are given. Columns of lists are left out."""
    X = tables.from_arrow_chunk(cudf.to_pandas(X))
    is_mixed = isinstance(X, np.ndarray) and (X.dtype.kind in "OU" or X.dtype.names)
    if is_mixed or isinstance(X, list | tuple):
        import pandas as pd

        X = pd.DataFrame(X)
    if nw.dependencies.is_pandas_dataframe(X):
        names, dtypes = X.columns.tolist() if names is None else names, set(X.dtypes)
        # One block is read in place, and far sooner than its columns.
        is_plain = dtypes <= {np.dtype(np.float32), np.dtype(np.float64)}
        X = X.to_numpy() if is_plain else tables.as_sparse_matrix(X)
    own_names, parts = _split(X)
    if not parts:
        rows = read_matrix(X, "X")
        names = _check_names(names, range(rows.shape[1]))
        used, rows = sparse.without_empty_columns(rows)
        names = list(names) if used is None else [names[column] for column in used.tolist()]
        return Columns(len(rows), Schema(names, {}), rows, {})
    schema, numbers, texts = Schema([], {}), [], {}
    for name, part in zip(_check_names(names, own_names), parts, strict=True):
        column = nw.from_native(part, series_only=True)
        if _is_nested(column, dtype := column.dtype):
            continue
        if (values := _as_numbers(column, dtype)) is None:
            texts[len(schema.names)] = column
        else:
            numbers.append(values)
        if isinstance(dtype, _TIMES):
            schema.time_types[len(schema.names)] = dtype
        schema.names.append(name)
    return Columns(len(parts[0]), schema, numbers, texts)


def _split(X: Any) -> tuple[list[Any], list[Any]]:
    """The names and columns of a table. Narwhals would refuse a name that repeats."""
    if nw.dependencies.is_pandas_dataframe(X):
        return list(X.columns), [part for _, part in X.items()]
    if nw.dependencies.is_pyarrow_table(X):
        return X.column_names, X.columns
    return (X.columns, X.get_columns()) if nw.dependencies.is_polars_dataframe(X) else ([], [])


def _check_names(given: Any, own: Any) -> Any:
    if given is not None and (isinstance(given, str) or len(given) != len(own)):
        raise ValueError(f"feature_names must hold a name for each of X's {len(own):,} columns.")
    return own if given is None else list(given)


def _is_nested(column: nw.Series, dtype: DType) -> bool:
    if isinstance(dtype, nw.Object | nw.Unknown):
        return not all(isinstance(value, Hashable) for value in column.drop_nulls()[:100].to_list())
    return dtype.is_nested()


def _as_numbers(column: nw.Series, dtype: DType) -> Array | None:
    """With NaN for what is missing. None for text and categories."""
    if isinstance(dtype, _TIMES):
        start: Any = np.timedelta64(0, "us") if dtype == nw.Duration else np.datetime64(0, "us")
        times = column.cast(nw.Datetime("us")) if dtype == nw.Date else column
        return (times.to_numpy() - start) / np.timedelta64(1, "us")
    if isinstance(dtype, nw.Object | nw.Unknown):
        kinds = set(map(type, column.drop_nulls().to_numpy()))
        if not kinds or not all(issubclass(kind, Real | Decimal | np.bool_) for kind in kinds):
            return None
    elif isinstance(dtype, nw.Decimal | nw.Int128):
        column = column.cast(nw.Float64)
    elif not dtype.is_numeric() and dtype != nw.Boolean:
        return None
    if (values := column.to_numpy()).dtype == object:
        return np.where(column.is_null().to_numpy(), np.nan, values).astype(np.float64)
    return values


def as_times(microseconds: Array, dtype: DType, backend: Any) -> Any:
    """A series of the library `backend`."""
    times = microseconds.round().astype("m8[us]" if dtype == nw.Duration else "M8[us]")
    series = nw.new_series("", times, backend=backend)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        series = series.dt.replace_time_zone("UTC").dt.convert_time_zone(dtype.time_zone)
    return series.to_native()


def factorize(column: nw.Series) -> tuple[list[object], Array]:
    """The distinct values, and each row's place among them, or else -1."""
    native = column.to_native()
    if column.implementation.is_pandas():
        places, distinct = native.factorize()
        return distinct.tolist(), places
    if column.implementation.is_pyarrow():
        encoded = native.dictionary_encode().combine_chunks()
        return encoded.dictionary.to_pylist(), encoded.indices.cast("int64").fill_null(
            -1
        ).to_numpy()
    if not len(distinct := native.drop_nulls().unique(maintain_order=True)):
        return [], np.full(len(native), -1)
    places = native.replace_strict(distinct, np.arange(len(distinct)), default=-1)
    return distinct.to_list(), places.to_numpy()
