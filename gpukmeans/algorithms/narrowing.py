"""Sparse rows in fewer columns, so that work on their centres costs less."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from gpukmeans.core.arrays import chunks, convert, module_of, widened_on_gpu
from gpukmeans.core.directions import squared_lengths
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Indices, Matrix

AsFeatures = Callable[[Matrix], Matrix]
"""Turns vectors along other orthonormal axes back into features."""


def narrowed(engine: Engine) -> tuple[Engine, Indices | None]:
    """An engine over only the columns in use and one of zeros, and the former's numbers. Or, if
    that would save little, the same engine and None."""
    data = engine.data
    if not data.is_sparse:
        return engine, None
    used, rows = cast(SparseRows, data.read(slice(None))).narrowed()
    if 2 * len(used) > data.n_features:
        return engine, None
    weights = data.weights_of(data.xp.arange(data.n_rows))
    return engine.over(replace(rows, n_columns=len(used) + 1), weights), used


def narrow_points(points: Matrix, columns: Indices | None) -> Matrix:
    """For a narrowed engine, with the same distances to its rows."""
    if columns is None:
        return points
    xp, part = module_of(points), points.take(columns, axis=1)
    rest = xp.empty(len(points))
    for chunk in chunks(xp, len(points), points.shape[1], min_rows=1):
        others = convert(points[chunk], np.float64)
        others[:, columns] = 0
        rest[chunk] = xp.sqrt(squared_lengths(others))
    return xp.concatenate([part, convert(rest, part.dtype)[:, None]], axis=1)


def sparse_offsets(rows: SparseRows, origins: Matrix) -> tuple[Array, AsFeatures]:
    """Equal sets of consecutive rows, each less its origin, shaped (n_sets, n_members, n_axes).

    The axes are the columns that a set uses, and one more for all the others. There, every row of
    the set has the same offset: minus the origin.
    """
    xp, n_members = rows.xp, len(rows) // len(origins)
    owners = xp.arange(len(rows))
    entry_cells, is_used = rows.cells(owners // n_members), xp.zeros(origins.size, bool)
    is_used[entry_cells] = True
    cells = xp.flatnonzero(is_used)
    sets = cells // rows.n_columns
    ranks = xp.arange(len(cells)) - xp.searchsorted(sets, sets)
    rest = convert(origins, np.float64)
    shared = xp.zeros((len(origins), int(ranks.max()) + 2 if len(cells) else 1))
    shared[sets, ranks] = rest.take(cells)
    rest.reshape(-1)[cells] = 0
    shared[:, -1] = xp.sqrt(squared_lengths(rest))
    offsets = -shared.repeat(n_members, axis=0)
    axes = xp.empty(origins.size, np.int64)
    axes[cells] = ranks
    places = rows.spread(owners * offsets.shape[1]) + axes.take(entry_cells)
    offsets.reshape(-1)[places] += widened_on_gpu(rows.entries)

    def as_features(vectors: Matrix) -> Matrix:
        wide = rest * (vectors[:, -1:] / xp.where(shared[:, -1:] > 0, shared[:, -1:], 1.0))
        wide.reshape(-1)[cells] = vectors[sets, ranks]
        return wide

    return offsets.reshape(len(origins), n_members, -1), as_features
