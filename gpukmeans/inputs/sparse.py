"""SciPy's and CuPy's sparse matrices."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from gpukmeans.core.arrays import center_dtype, module_of, to_host
from gpukmeans.core.devices import beside, check_readable
from gpukmeans.core.sparse.rows import MAX_ENTRIES_PER_COLUMN_TO_NARROW, SparseRows, sparse_module
from gpukmeans.core.types import Array

MAX_FEATURES = 2**31 - 1
_MAX_VALUES_MADE_DENSE = 2**20
_MAX_COLUMNS_MADE_DENSE = 2**11


def is_sparse(X: Any) -> bool:
    """Whether `X` is a sparse matrix or array of SciPy or CuPy. Never imports CuPy."""
    # Another thread may still be importing the module.
    on_gpu = getattr(sys.modules.get("cupyx.scipy.sparse"), "issparse", None)
    return scipy.sparse.issparse(X) or (on_gpu is not None and on_gpu(X))


def read(X: Any, name: str) -> SparseRows:
    """The rows of `X`, in its own memory if it is CSR with sorted, distinct indices."""
    if len(X.shape) != 2 or 0 in X.shape:
        raise ValueError(f"Expected {name} to be a 2D array with values, got shape {X.shape}.")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not values of type {X.dtype}.")
    if X.shape[1] > MAX_FEATURES:
        raise ValueError(
            f"{name} has {X.shape[1]:,} columns, beyond the limit of {MAX_FEATURES:,}. "
            "Centres are dense: drop the empty columns."
        )
    check_readable(stored := getattr(X, "data", None))
    with beside(stored):
        _check_indices(X, name)
        matrix = X.tocsr()
        if X.format == "lil":
            _check_indices(matrix, name)
        # A matrix of our own, since even asking about the order leaves a note on the user's.
        arrays = matrix.data, matrix.indices, matrix.indptr
        matrix = sparse_module(module_of(matrix.data)).csr_matrix(arrays, shape=X.shape)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        entries = matrix.data
        if entries.dtype.kind == "b":
            entries = entries.view(np.uint8)
        elif entries.dtype.itemsize > 2:
            entries = entries.astype(center_dtype(entries.dtype), copy=False)
        columns = matrix.indices.astype(np.int32, copy=False)
        return SparseRows(entries, columns, matrix.indptr.astype(np.int64), int(X.shape[1]))


def _check_indices(X: Any, name: str) -> None:
    """The libraries' constructors let these faults pass, and compiled code would crash on them."""
    if X.format == "coo":
        _check_range(X.row, 0, X, name)
        _check_range(X.col, 1, X, name)
    if X.format not in ("csr", "csc", "bsr"):
        return
    axis, block = int(X.format != "csc"), getattr(X, "blocksize", (1, 1))
    n_lines = X.shape[1 - axis] // block[0]
    starts, n_entries = X.indptr, min(len(X.indices), len(X.data))
    is_rising = len(starts) == n_lines + 1 and bool((starts[1:] >= starts[:-1]).all())
    if not (is_rising and int(starts[0]) == 0 and int(starts[-1]) <= n_entries):
        raise ValueError(
            f"{name} is not a valid sparse matrix: indptr must be {n_lines + 1:,} offsets that "
            f"rise from 0 to at most {n_entries:,}."
        )
    _check_range(X.indices[: int(starts[-1])], axis, X, name, block[1])


def _check_range(indices: Array, axis: int, X: Any, name: str, step: int = 1) -> None:
    for index in (int(indices.min()), int(indices.max())) if len(indices) else ():
        if not 0 <= index * step < X.shape[axis]:
            raise ValueError(
                f"{name} is not a valid sparse matrix: it has an entry in "
                f"{('row', 'column')[axis]} {index * step}, outside its shape {X.shape}."
            )


def first_beyond(rows: SparseRows, limit: float) -> tuple[int, int, float]:
    """The row, column and value of the first entry that is NaN or larger in size than `limit`."""
    entry = int((~(rows.xp.abs(rows.entries.astype(np.float64)) <= limit)).argmax())
    row = int(rows.xp.count_nonzero(rows.starts[1:] <= entry))
    return row, int(rows.columns[entry]), float(rows.entries[entry])


def densified(rows: Array | SparseRows) -> Array:
    if not isinstance(rows, SparseRows):
        return rows
    with beside(rows.entries):
        return rows.to_dense(rows.dtype)


def without_empty_columns(rows: Array | SparseRows) -> tuple[np.ndarray | None, Array | SparseRows]:
    """The columns that wide sparse rows use, and the rows in those; otherwise None and the rows."""
    if (
        not isinstance(rows, SparseRows)
        or not 0 < rows.size <= MAX_ENTRIES_PER_COLUMN_TO_NARROW * rows.n_columns
    ):
        return None, rows
    with beside(rows):
        used, ranks = rows.xp.unique(rows.columns, return_inverse=True)
        if 2 * len(used) > rows.n_columns:
            return None, rows
        return to_host(used), replace(rows, columns=ranks.astype(np.int32), n_columns=len(used))


def dense_if_quicker(rows: Any) -> Any:
    """Small sparse rows as an array, since a sparse pass takes many more calls."""
    if not isinstance(rows, SparseRows) or rows.n_columns > _MAX_COLUMNS_MADE_DENSE:
        return rows
    is_quicker = len(rows) * rows.n_columns <= min(2**17 + 10 * rows.size, _MAX_VALUES_MADE_DENSE)
    return densified(rows) if is_quicker else rows


def for_user(rows: Array | SparseRows) -> Any:
    """What a callable `init` is given: an array, or a CSR matrix of floats."""
    if not isinstance(rows, SparseRows):
        return rows
    with beside(rows.entries):
        return rows.astype(center_dtype(rows.dtype), copy=False).matrix
