"""Compressed sparse rows, on the host or a GPU."""

from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, Self

import numpy as np

from gpukmeans.core.arrays import chunks, convert, module_of, to_host, to_module, widened_on_gpu
from gpukmeans.core.types import Array

MAX_ENTRIES_PER_COLUMN_TO_NARROW = 32
"""With more, work on the columns without entries is too little to be worth avoiding."""


def sparse_module(xp: ModuleType) -> Any:
    return import_module("scipy.sparse" if xp is np else "cupyx.scipy.sparse")


@dataclass(frozen=True, eq=False)
class SparseRows:
    """CSR arrays, with as much of an array's interface as its users need.

    An *entry* is a stored value, which may be zero.
    """

    entries: Array
    columns: Array
    """int32, for each entry. They rise within a row."""
    starts: Array
    """int64: where each row's entries start, and then their number."""
    n_columns: int

    ndim = 2
    xp = property(lambda self: module_of(self.entries))
    shape = property(lambda self: (len(self), self.n_columns))
    dtype = property(lambda self: self.entries.dtype)
    device = property(lambda self: self.entries.device)
    size = property(lambda self: self.entries.size, doc="The number of entries, as in SciPy.")
    nbytes = property(lambda self: self.entries.nbytes + self.columns.nbytes + self.starts.nbytes)

    @classmethod
    def from_dense(cls, dense: Array) -> Self:
        xp, (n_rows, n_columns) = module_of(dense), dense.shape
        cells = xp.flatnonzero(widened_on_gpu(dense) != 0)
        starts = xp.searchsorted(cells, xp.arange(n_rows + 1) * n_columns)
        return cls(dense.take(cells), (cells % n_columns).astype(np.int32), starts, n_columns)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, chosen: slice | Array) -> Self:
        """The rows in a slice, which are views, or at the given indices, which aren't negative."""
        xp = self.xp
        if isinstance(chosen, slice):
            first, end, step = chosen.indices(len(self))
            if step != 1 or end < first:
                return self[xp.arange(first, end, step)]
            if end - first == len(self):
                return self
            starts = self.starts[first : end + 1] - self.starts[first]
            positions: Any = slice(int(self.starts[first]), int(self.starts[end]))
        else:
            firsts = self.starts[chosen]
            starts = xp.zeros(len(firsts) + 1, np.int64)
            starts[1:] = xp.cumsum(self.starts[1:][chosen] - firsts)
            positions = _spread(firsts - starts[:-1], starts)
            positions += xp.arange(len(positions))
        return type(self)(self.entries[positions], self.columns[positions], starts, self.n_columns)

    @property
    def lengths(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    @property
    def mean_length(self) -> int:
        return self.size // max(len(self), 1) + 1

    def spread(self, per_row: Array) -> Array:
        """Each row's value, repeated for each of its entries."""
        return _spread(per_row, self.starts)

    def cells(self, targets: Array) -> Array:
        """Where the entries lie in a flattened dense array, given each row's number in it."""
        return self.spread(targets.astype(np.int64) * self.n_columns) + self.columns

    def row_sums(self, terms: Array) -> Array:
        """Add up a float64 term for each entry, in an order that is the same in every run."""
        if self.xp is not np:  # CuPy's segmented sums use atomics, or subtract running totals
            return self._pairwise_sums(terms.copy())
        sums, filled = np.zeros(len(self)), np.flatnonzero(self.lengths)
        sums[filled] = np.add.reduceat(terms, self.starts[filled])
        return sums

    def _pairwise_sums(self, terms: Array) -> Array:
        """`row_sums` with the same bits on every device. It overwrites the terms."""
        xp, lengths = self.xp, self.lengths
        sums, filled = xp.zeros(len(self)), xp.flatnonzero(lengths)
        if self.size:
            n_left = self.spread(self.starts[1:]) - xp.arange(self.size)
            for step in (1 << bit for bit in range((int(lengths.max()) - 1).bit_length())):
                terms[:-step] += xp.where(n_left[:-step] > step, terms[step:], 0.0)
            sums[filled] = terms[self.starts[filled]]
        return sums

    def squared_norms(self) -> Array:
        """In float64, with the same bits on every device."""
        norms = self.xp.empty(len(self))
        for chunk in chunks(self.xp, len(self), 4 * self.mean_length):
            part = self[chunk]
            norms[chunk] = part._pairwise_sums(self.xp.square(convert(part.entries, np.float64)))
        return norms

    def scaled(self, factors: Array) -> Self:
        """A float64 copy of the entries, with each row's multiplied by its float64 factor."""
        entries = self.spread(factors)
        entries *= widened_on_gpu(self.entries)
        return replace(self, entries=entries)

    def astype(self, dtype: Any, copy: bool = True) -> Self:
        return replace(self, entries=convert(self.entries, dtype, copy=copy))

    def mean(self, axis: int, dtype: type) -> Array:
        """The mean row. It is added up on the host, where the order is fixed."""
        assert axis == 0
        sums = np.bincount(to_host(self.columns), to_host(self.entries), self.n_columns)
        return self.xp.asarray((sums / len(self)).astype(dtype))

    def to(self, xp: ModuleType) -> Self:
        """On the host, or on the current GPU."""
        entries, columns, starts = (
            to_module(array, xp) for array in (self.entries, self.columns, self.starts)
        )
        return type(self)(entries, columns, starts, self.n_columns)

    def to_dense(self, dtype: Any) -> Array:
        dense = self.xp.zeros(self.shape, dtype)
        dense.reshape(-1)[self.cells(self.xp.arange(len(self)))] = convert(self.entries, dtype)
        return dense

    @cached_property
    def matrix(self) -> Any:
        """As SciPy's or CuPy's `csr_matrix`, on the same entries."""
        arrays = self.entries, self.columns, self.starts
        matrix = sparse_module(self.xp).csr_matrix(arrays, shape=self.shape)
        matrix.has_canonical_format = True
        return matrix

    def narrowed(self) -> tuple[Array, Self]:
        """The columns that have entries, or a few more, and the rows in those columns alone."""
        xp = self.xp
        if self.size > MAX_ENTRIES_PER_COLUMN_TO_NARROW * self.n_columns:
            return xp.arange(self.n_columns), self
        ranks = xp.zeros(self.n_columns, np.int32)
        ranks[self.columns if self.size else 0] = 1  # an array must keep some column
        used = xp.flatnonzero(ranks != 0)
        ranks[used] = xp.arange(len(used), dtype=np.int32)
        return used, replace(self, columns=ranks.take(self.columns), n_columns=len(used))


def _spread(per_row: Array, starts: Array) -> Array:
    xp = module_of(starts)
    if xp is np:
        return per_row.repeat(starts[1:] - starts[:-1])
    return per_row[xp.searchsorted(starts[1:], xp.arange(int(starts[-1])), side="right")]
