"""pandas, Polars, Arrow and cuDF tables: their types, and their columns' names in messages."""

from numbers import Number
from typing import Any

import narwhals as nw
import numpy as np

from gpukmeans.core.messages import quoted, shortened
from gpukmeans.inputs import lists

_MAX_NAMED_CHARACTERS = 250
_NUMBER = r"^[-+]?[\d.]+(?:[eE][-+]?\d+)?$"


def from_arrow_chunk(value: Any) -> Any:
    """Arrow's arrays and record batches as the columns and tables that Narwhals knows."""
    arrow = nw.dependencies.get_pyarrow()
    if arrow is not None and isinstance(value, arrow.Array):
        return arrow.chunked_array([value])
    if arrow is not None and isinstance(value, arrow.RecordBatch):
        return arrow.table(value)
    return value


def _wrap(X: Any) -> Any:
    return nw.from_native(from_arrow_chunk(X), allow_series=True, pass_through=True)


def _list_column(wrapped: Any) -> nw.Series | None:
    """A series of lists, or a table's only column if it is one."""
    if isinstance(wrapped, nw.DataFrame) and wrapped.shape[1] == 1:
        wrapped = wrapped.get_column(wrapped.columns[0])
    return wrapped if isinstance(wrapped, nw.Series) and lists.holds_lists(wrapped) else None


def _table_of_features(X: Any) -> nw.DataFrame | None:
    table = _wrap(X)
    return table if isinstance(table, nw.DataFrame) and _list_column(table) is None else None


def column_name(X: Any, column: int) -> str:
    table = _table_of_features(X)
    return str(column) if table is None else f"{column} ({quoted(table.columns[column])})"


def describe_bad_columns(X: Any) -> str | None:
    """What to do about the columns of a table that hold no numbers, if there are any."""
    if (table := _table_of_features(X)) is None:
        return None
    faults = [
        f"{quoted(column.name)} {fault}"
        for column in table.iter_columns()
        if (fault := "is empty" if _is_empty(column) else _find_fault(column))
    ]
    if not faults:
        return None
    n_named = int((np.cumsum([len(fault) + 2 for fault in faults]) <= _MAX_NAMED_CHARACTERS).sum())
    rest = f", and {len(faults) - n_named:,} more hold none" * (n_named < len(faults))
    return (
        f"Every column must hold numbers, but {', '.join(faults[:n_named])}{rest}. "
        "Drop, convert or encode these columns."
    )


def _is_empty(column: nw.Series) -> bool:
    if column.null_count() == len(column):
        return True
    return column.dtype.is_float() and (column.is_null() | column.is_nan()).all()


def _is_numeric(dtype: nw.dtypes.DType) -> bool:
    return dtype.is_numeric() or dtype == nw.Boolean


def _find_fault(column: nw.Series) -> str | None:
    """Digits as text, categories and dates would all convert silently, to meaningless numbers."""
    if _is_numeric(dtype := column.dtype):
        return None
    if dtype == nw.String:
        return _describe_text(column)
    if lists.holds_lists(column):
        return "holds lists, which are read only as a table's one column"
    if dtype in (nw.Object, nw.Unknown):
        return _find_odd_values(column.drop_nulls().to_numpy())
    return f"has the type {shortened(str(dtype))}"


def _describe_text(column: nw.Series) -> str:
    """One stray cell makes a reader take a column of numbers for text, and is hard to find."""
    is_number = column.cast(nw.String).fill_null("").str.contains(_NUMBER)
    is_stray = ~(is_number | column.is_null())
    if not (is_number.any() and is_stray.any()):
        return "holds text"
    row = int(is_stray.to_numpy().argmax())
    return f"holds text ({quoted(nw.to_py_scalar(column[row]), 30)} in row {row})"


def _find_odd_values(values: np.ndarray) -> str | None:
    if values.dtype.kind in "biufV":
        return None
    kinds = set(map(type, values.flat)) - {type(None)}
    odd = {k for k in kinds if not issubclass(k, Number | np.bool_) or k is np.timedelta64}
    if not odd:
        return None
    return f"holds values such as {quoted(next(v for v in values.flat if type(v) in odd))}"


def plain_values(X: Any) -> Any:
    """A pandas frame of NumPy's number types as an array. Anything else stays as it is.

    Looking into each column would take longer than a small fit.
    """
    if not (nw.dependencies.is_pandas_dataframe(X) and X.size and X.columns.is_unique):
        return X
    dtypes = set(X.dtypes.tolist())
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return X
    return X.to_numpy(np.result_type(*dtypes))


def as_sparse_matrix(X: Any) -> Any:
    """A pandas frame of sparse columns as SciPy's matrix, or as a plain frame if they leave out
    other values than zero. Anything else stays as it is."""
    is_frame = nw.dependencies.is_pandas_dataframe(X) and X.size
    if not is_frame or not all(hasattr(dtype, "fill_value") for dtype in X.dtypes):
        return X
    is_sparse = all(dtype.fill_value == 0 for dtype in X.dtypes)
    return X.sparse.to_coo() if is_sparse else X.sparse.to_dense()


def as_numbers(X: Any, name: str) -> Any:
    """A table of numbers, or the matrix in a column of lists. What is neither stays as it is."""
    wrapped = _wrap(X)
    if isinstance(wrapped, nw.LazyFrame):
        raise ValueError(f"{name} is a lazy frame. Call its collect() first.")
    if not isinstance(wrapped, nw.DataFrame | nw.Series):
        return X
    if 0 in wrapped.shape:
        missing = "rows" if wrapped.shape[1:] != (0,) else "columns"
        raise ValueError(f"{name} has no {missing}: its shape is {wrapped.shape}.")
    if (column := _list_column(wrapped)) is not None:
        place = name if column.name in (None, "") else f"{name}'s column {quoted(column.name)}"
        matrix = lists.to_matrix(column, place)
        if fault := _find_odd_values(matrix):
            raise ValueError(f"The lists must hold numbers, but {place} {fault}.")
        return matrix
    if isinstance(wrapped, nw.Series):
        return X
    others = [key for key, dtype in wrapped.schema.items() if not _is_numeric(dtype)]
    if any(_find_fault(wrapped.get_column(key)) for key in others):
        raise ValueError(describe_bad_columns(X))
    return _with_plain_types(X) if wrapped.implementation.is_pandas() else X


def _with_plain_types(frame: Any) -> Any:
    """Nullable numbers in their own width, and pandas' NA as NaN."""
    dtypes = set(frame.dtypes)
    plain = [getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes]
    is_nullable = any(hasattr(dtype, "numpy_dtype") for dtype in dtypes)
    if is_nullable and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in plain):
        has_gaps = frame.isna().any(axis=None)
        return frame.astype(np.float64 if has_gaps else np.result_type(*plain))
    return frame.where(frame.notna(), np.nan) if np.dtype(object) in dtypes else frame


def objects_as_floats(values: np.ndarray, name: str) -> np.ndarray:
    """With NaN for what is missing. NumPy alone would parse text."""
    if any(issubclass(kind, str | bytes) for kind in set(map(type, values.flat))):
        first = next(i for i, value in enumerate(values.flat) if isinstance(value, str | bytes))
        index = np.unravel_index(first, values.shape)
        place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
        raise ValueError(
            f"{name} must hold real numbers, but has the text {quoted(values[index])} in {place}."
        )
    if (pandas := nw.dependencies.get_pandas()) is not None:
        values = np.where(pandas.isna(values), np.nan, values)
    return values.astype(np.float64)
