"""A column of lists of one length, which is how Parquet holds embeddings, as a matrix."""

from operator import length_hint

import narwhals as nw
import numpy as np


def holds_lists(column: nw.Series) -> bool:
    if (dtype := column.dtype) in (nw.Object, nw.Unknown):  # the latter for Arrow's tensors
        values = column.drop_nulls().head(1).to_list()
        return bool(values) and isinstance(values[0], np.ndarray | list | tuple)
    return dtype in (nw.List, nw.Array)


def to_matrix(column: nw.Series, place: str) -> np.ndarray:
    """In the column's own memory, if that is one Arrow buffer without nulls."""
    if column.dtype in (nw.Object, nw.Unknown):
        rows = column.to_numpy().tolist()
        _check_lengths(np.fromiter(map(length_hint, rows), np.int64), place)
        return np.array(rows)
    if column.implementation.is_polars():  # which works without PyArrow
        series = column.to_native()
        lists = series.list if column.dtype == nw.List else series.arr
        _check_lengths(lists.len().fill_null(0).to_numpy(), place)
        values = series.explode().to_numpy()
    else:
        import pyarrow.compute as pc

        native = column.to_native()
        lists = native if column.implementation.is_pyarrow() else column.to_arrow()
        _check_lengths(np.asarray(pc.list_value_length(lists).fill_null(0)), place)
        values = np.asarray(pc.list_flatten(lists))
    return values.reshape(len(column), -1, *values.shape[1:])


def _check_lengths(lengths: np.ndarray, place: str) -> None:
    if not lengths.all():
        raise ValueError(
            f"The list in row {lengths.argmin()} of {place} is missing or empty. Drop such rows."
        )
    if row := (lengths != lengths[0]).argmax():
        raise ValueError(
            f"The lists in {place} must have one length, but row 0 has {lengths[0]:,} values and "
            f"row {row} has {lengths[row]:,}."
        )
