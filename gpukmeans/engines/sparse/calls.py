"""Calling the sparse kernels, apart from any engine: a GPU's ties come here too."""

import numpy as np
from numpy.typing import DTypeLike

from gpukmeans.core.arrays import center_dtype
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array, Floats, Indices
from gpukmeans.engines.jit.thread_pool import ThreadPool
from gpukmeans.engines.sparse import kernels


def frozen(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Contiguous and read-only. Numba would compile again for every other kind of array."""
    array = np.ascontiguousarray(array, dtype)
    view = array.view() if array.flags.aligned else array.copy()
    view.flags.writeable = False
    return view


def arrays_of(rows: SparseRows) -> kernels.Rows:
    entries = frozen(rows.entries, center_dtype(rows.dtype))
    return kernels.Rows(entries, frozen(rows.columns), frozen(rows.starts))


def run(pool: ThreadPool, kernel: object, count: int, cycles: float, *arguments: object) -> None:
    """Over `count` rows, pairs or columns, each of which takes this many cycles."""
    pool.run(kernel, -(-count // kernels.BLOCK), kernels.BLOCK * cycles, *arguments)


def exact_distances(
    rows: SparseRows, indices: Indices, centers: SparseRows, clusters: Indices
) -> Floats:
    """As `pairs.exact_distances`."""
    squares, cycles = np.empty(len(indices)), 20 + 8 * (rows.mean_length + centers.mean_length)
    pairs = arrays_of(rows), frozen(indices, np.int64), arrays_of(centers), frozen(clusters)
    run(ThreadPool(), kernels.exact_distances, len(squares), cycles, *pairs, squares)
    return squares
