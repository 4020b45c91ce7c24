"""Refusing values that can't be clustered, with a message that says where they are."""

from typing import Any

import numpy as np

from gpukmeans.core.arrays import ScaledRows, chunks, module_of, squared_norms, to_host
from gpukmeans.core.devices import beside
from gpukmeans.core.directions import row_scales, unit_scales
from gpukmeans.core.interfaces import LARGEST_VALUE
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.threads import map_parts
from gpukmeans.core.types import Array, Floats, Indices, Matrix
from gpukmeans.inputs import sparse, tables
from gpukmeans.inputs.data import Data


def check_range(values: ValueRange, *, is_training: bool) -> None:
    if is_training and 0 < values.largest < 1 / LARGEST_VALUE:
        raise ValueError(
            f"All values of X are below {1 / LARGEST_VALUE:g}, where squared distances "
            "underflow. Rescale X."
        )


def bad_value_error(data: Data) -> ValueError:
    """In place of a pass's `BadValueError`, which doesn't know the place."""
    return ValueError(_describe_bad_value(data.rows, data.source, "X", data.first_row))


def _first_bad_value(rows: Array | SparseRows) -> tuple[int, int, float]:
    if isinstance(rows, SparseRows):
        return sparse.first_beyond(rows, LARGEST_VALUE)
    xp = module_of(rows)
    for chunk in chunks(xp, *rows.shape):
        is_bad = ~(xp.abs(rows[chunk].astype(np.float64)) <= LARGEST_VALUE)
        if is_bad.any():
            break
    row, column = divmod(chunk.start * rows.shape[1] + int(is_bad.argmax()), rows.shape[1])
    return row, column, float(rows[row, column])


def _describe_bad_value(
    rows: Array | SparseRows, source: Any, name: str, first_row: int = 0
) -> str:
    with beside(rows):
        row, column, value = _first_bad_value(rows)
    place = f"row {first_row + row}, column {tables.column_name(source, column)}"
    if np.isnan(value):
        advice = tables.describe_bad_columns(source) or "Drop or fill the missing values."
        return f"Input {name} contains NaN or a missing value, first in {place}. {advice}"
    if np.isinf(value):
        return f"Input {name} contains infinity, first in {place}. Drop or replace such values."
    return f"Input {name} contains {value:g} in {place}, beyond the limit of {LARGEST_VALUE:g}."


def unit_rows(
    rows: Array | SparseRows, name: str, first_row: int = 0, weights: Floats | float | None = None
) -> tuple[ScaledRows | SparseRows, Indices | None]:
    """Finite rows as float64 unit vectors, and the indices of any that have no direction.

    Those stay zero, and must have no weight. Dense rows are scaled as they are read, not copied.
    """
    scales = unit_scales(rows.squared_norms()) if isinstance(rows, SparseRows) else row_scales(rows)
    empty = None
    if not all(map_parts(lambda part: part.all(), scales)):
        empty = module_of(scales).flatnonzero(scales == 0)
        if (is_refused := (scales == 0) & (weights is None or weights > 0)).any():
            raise ValueError(
                f"Row {first_row + int(is_refused.argmax())} of {name} has no direction, so "
                "metric='cosine' can't compare it: its values are all zero, or below "
                f"{1 / LARGEST_VALUE:g}. Drop such rows{', or weigh them 0' * (name == 'X')}."
            )
    return rows.scaled(scales) if isinstance(rows, SparseRows) else ScaledRows(rows, scales), empty


def check_centers(centers: Matrix, source: Any, name: str, *, is_cosine: bool) -> None:
    """For float32 or float64. Ordinary values take one pass, since every prediction pays for it."""
    if centers.size <= 2**13:  # BLAS stays on one thread, and a GPU compiles and launches nothing
        centers = to_host(centers)
        if not is_cosine and float(np.vdot(centers, centers)) <= LARGEST_VALUE:
            return
    with beside(centers):
        norms = squared_norms(centers)
        if not (float(norms.max()) <= LARGEST_VALUE or float(abs(centers).max()) <= LARGEST_VALUE):
            raise ValueError(_describe_bad_value(centers, source, name))
        if is_cosine and float(norms.min()) < 1 / LARGEST_VALUE:
            unit_rows(centers, name)
