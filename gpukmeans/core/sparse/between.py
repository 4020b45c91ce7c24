"""Distances between two sets of sparse rows, for the silhouette. The host finds them."""

from collections.abc import Callable

import numpy as np

from gpukmeans.core.sparse import pairs
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array


def _on_host(given: SparseRows) -> tuple[SparseRows, np.ndarray]:
    rows = given.to(np).astype(np.float64)
    return rows, rows.row_sums(rows.entries * rows.entries)


def distances_from(block: SparseRows, *, is_cosine: bool) -> Callable[[SparseRows], Array]:
    """A function that gives the distances from `block` to other rows, a column for each."""
    rows, norms = _on_host(block)
    transposed = rows.matrix.T.tocsr()

    def measure(given: SparseRows) -> Array:
        others, other_norms = _on_host(given)
        products = (others.matrix @ transposed).toarray().T
        if is_cosine:
            lengths = np.sqrt(norms)[:, None] * np.sqrt(other_norms)
            return block.xp.asarray(np.maximum(1 - products / np.where(lengths, lengths, 1), 0))
        squares = norms[:, None] + other_norms - 2 * products
        slacks = pairs.slack(rows.lengths, norms)[:, None] + pairs.slack(
            others.lengths, other_norms
        )
        first, second = np.nonzero(squares * 1e-7 <= slacks)
        squares[first, second] = pairs.exact_distances(rows, first, others, second)
        return block.xp.asarray(np.sqrt(squares))

    return measure
