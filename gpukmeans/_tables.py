"""pandas, Polars, Arrow and cuDF tables: their types, and their columns' names in messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import narwhals as nw
import numpy as np

from gpukmeans._cudf import is_cudf


def _as_table(X: Any) -> nw.DataFrame | None:
    table = nw.from_native(X, eager_only=True, pass_through=True)
    return table if isinstance(table, nw.DataFrame) else None


def column_name(X: Any, column: int) -> str:
    table = _as_table(X)
    return str(column) if table is None else f"{column} ({table.columns[column]!r})"


def describe_bad_columns(X: Any) -> str | None:
    """What to do about the columns of a table that hold no numbers, if there are any."""
    table = _as_table(X)
    if table is None:
        return None
    faults = []
    for name, dtype in table.schema.items():
        column = table.get_column(name)
        is_missing = column.is_null() | column.is_nan() if dtype.is_float() else column.is_null()
        if len(table) and is_missing.all():
            faults.append(f"{name!r} is empty")
        elif dtype == nw.String:
            faults.append(f"{name!r} holds text")
        elif dtype == nw.Object:
            odd = next(
                (v for v in column.drop_nulls() if not isinstance(v, Number | np.bool_)), None
            )
            faults += [] if odd is None else [f"{name!r} holds values such as {odd!r}"]
        elif not (dtype.is_numeric() or dtype == nw.Boolean):
            faults.append(f"{name!r} has the type {dtype}")
    if not faults:
        return None
    return f"Every column must hold numbers, but {', '.join(faults)}. Drop or encode these columns."


@contextmanager
def naming_bad_columns(X: Any) -> Iterator[None]:
    """Around the conversion of `X`: if it is a table that fails, say which columns are at fault."""
    table = _as_table(X)
    # Dates would convert silently, to counts in a unit that the user never chose. A cuDF frame
    # comes here only if it holds more than numbers.
    if table is not None and (is_cudf(X) or any(t.is_temporal() for t in table.schema.dtypes())):
        raise ValueError(describe_bad_columns(X))
    try:
        yield
    except (TypeError, ValueError) as error:
        if description := describe_bad_columns(X):
            raise ValueError(description) from error
        raise


def as_sparse_matrix(X: Any) -> Any:
    """A pandas frame of sparse columns as SciPy's matrix; anything else as it is."""
    is_frame = nw.dependencies.is_pandas_dataframe(X) and X.shape[1]
    is_sparse = is_frame and all(getattr(dtype, "fill_value", None) == 0 for dtype in X.dtypes)
    return X.sparse.to_coo() if is_sparse else X


def with_plain_types(X: Any) -> Any:
    """Nullable numbers in their own width, and pandas' NA as NaN."""
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise ValueError("X is a lazy frame. Call its collect() first.")
    pandas = nw.dependencies.get_pandas()
    if pandas is None:
        return X
    if isinstance(X, pandas.DataFrame):
        dtypes = set(X.dtypes)
        plain = [getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes]
        is_nullable = any(hasattr(dtype, "numpy_dtype") for dtype in dtypes)
        if is_nullable and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in plain):
            has_gaps = X.isna().any(axis=None)
            return X.astype(np.float64 if has_gaps else np.result_type(*plain))
        return X.where(X.notna(), np.nan) if np.dtype(object) in dtypes else X
    if isinstance(X, np.ndarray) and X.dtype == object:
        return np.where(pandas.isna(X), np.nan, X)
    return X


def missing_as_nan(column: Any) -> np.ndarray:
    """A column of Python objects as float64."""
    series = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        column = series.cast(nw.Float64).to_numpy()
    return np.asarray(column, dtype=np.float64)
