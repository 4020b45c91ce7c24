"""Reading Dask arrays and frames, chunk by chunk. This loads only once one has arrived."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpukmeans.core.arrays import is_on_gpu, module_of, to_module
from gpukmeans.core.chunk import Chunk
from gpukmeans.core.devices import beside, wait_for_gpu
from gpukmeans.core.transfer import readable_dtype
from gpukmeans.core.types import Array
from gpukmeans.inputs import cudf, sparse
from gpukmeans.inputs.dask_graphs import find_client, find_persisted, is_shuffled, is_view, release
from gpukmeans.inputs.dask_rereading import load_what_fits
from gpukmeans.inputs.data import ChunkedRows
from gpukmeans.inputs.matrix import read_dense, read_matrix
from gpukmeans.inputs.weights import check_weights, read_weights


@contextmanager
def in_chunk(index: int | None) -> Iterator[None]:
    """Around work on a chunk whose place in X is unknown; None if it is known."""
    try:
        yield
    except ValueError as error:
        if index is None:
            raise
        raise ValueError(f"In chunk {index}, counting from its first row: {error}") from None


def finished(array: Any) -> Any:
    """`array`, once any stream can read it. Each of Dask's threads has its own current stream."""
    if is_on_gpu(array):
        wait_for_gpu(array.device)
    return array


class DaskRows(ChunkedRows):
    """Nothing is computed until `load` is called, or an unknown number of rows is asked for."""

    def __init__(self, X: Any) -> None:
        self.source = X
        self.lengths: list[Any] = [np.nan]  # Dask settles a frame's partitions when it computes
        if isinstance(X, da.Array):
            if X.ndim != 2 or X.shape[1] == 0:
                raise ValueError(f"Expected X to be a 2D array with values, got shape {X.shape}.")
            if np.isnan(X.shape[1]):
                raise ValueError("X has an unknown number of columns: call compute_chunk_sizes().")
            self.columns, example = None, np.zeros((1, X.shape[1]), X.dtype)
            self.is_on_gpu = is_on_gpu(da.utils.meta_from_array(X))
            self.lengths = list(X.chunks[0])
        else:
            from gpukmeans.inputs import dask_frames  # arrays need no pandas

            self.source = dask_frames.as_frame(X)
            example = dask_frames.example_row(self.source)
            self.columns, self.is_on_gpu = example, cudf.is_cudf(example)
        row = read_matrix(example, "X")
        self.n_features = row.shape[1]
        self.dtype = readable_dtype(row.dtype, on_gpu=False)
        self.series: Any = None
        """Values that are computed with the rows, and that each chunk holds as its `weights`."""
        self.persisted: list[Any] = []
        """For each chunk, the future of the persisted data that it is made from, or None."""
        self._loaded: list[Any] | None = None

    def __len__(self) -> int:
        if np.isnan(self.lengths).any():
            chunks = self._loaded = self.load()  # kept, so that the source is read once
            if client := find_client():
                counts = client.map(_count_rows, chunks, pure=False)
                with self._releasing_on_error(*counts):
                    self.lengths = client.gather(counts)
                release(counts)
            else:
                self.lengths = list(map(_count_rows, chunks))
        if not sum(self.lengths):
            release(self._loaded or [])
            raise ValueError(f"X has no rows: its shape is {(0, self.n_features)}.")
        return sum(self.lengths)

    @contextmanager
    def _releasing_on_error(self, *futures: Any) -> Iterator[None]:
        try:
            yield
        except BaseException:
            release([*futures, *(self._loaded or [])])
            raise

    def astype(self, dtype: np.dtype) -> "DaskRows":
        converted = copy.copy(self)
        converted.dtype, converted._loaded = dtype, None
        return converted

    def pieces(self) -> list[list[Any]]:
        """For each chunk, the delayed arguments of `read_chunk`."""
        if self.columns is None:
            return self.source.to_delayed().tolist()
        if self.series is None:
            return [[part] for part in self.source.to_delayed()]
        from gpukmeans.inputs.dask_frames import paired_partitions

        return [[pair] for pair in paired_partitions(self.source, self.series)]

    def load(self) -> list[Any]:
        """The chunks, or their futures, if there is a client."""
        if self._loaded is not None:
            loaded, self._loaded = self._loaded, None
            return loaded
        pieces, client = self.pieces(), find_client()
        self.persisted = find_persisted(self.source, pieces) if client else [None] * len(pieces)
        load = partial(_load_chunk, self.n_features, self.dtype)
        if not client:
            size = sum(self.lengths) * self.n_features * self.dtype.itemsize
            return load_what_fits(load, pieces, size)
        delayed = dask.delayed(load)
        return client.compute(
            [delayed(i, *row, persisted=self.persisted[i]) for i, row in enumerate(pieces)]
        )

    def line_up(self, values: Any, name: str) -> Any:
        """One value for each row, in the order of the chunks that `load` gives next."""
        if self.columns is not None:
            from gpukmeans.inputs.dask_frames import must_travel

            if must_travel(self.source, values):
                return self._load_with(values)
        if not np.isscalar(values) and any(map(is_shuffled, (self.source, values))):
            raise ValueError(
                f"X and {name} can't be paired by position, since Dask orders rows anew each time "
                "it computes a shuffle, merge or set_index. Pass a Dask frame and a series of it, "
                "or call persist() on the frame before taking arrays from it."
            )
        return values

    def _load_with(self, series: Any) -> da.Array:
        self.series = series
        len(self)  # loads the chunks
        take, meta = dask.delayed(attrgetter("weights")), _values(series._meta)
        parts = zip(self._loaded or [], self.lengths, strict=True)
        return da.concatenate([da.from_delayed(take(part), (n,), meta=meta) for part, n in parts])

    def read_weights(self, sample_weight: Any) -> Array | None:
        if sample_weight is None:
            return None
        weights = self.line_up(sample_weight, "sample_weight")
        if not dask.is_dask_collection(weights):
            return read_weights(weights, len(self))
        is_array = isinstance(weights, da.Array)
        weights = (weights if is_array else weights.map_partitions(_values)).persist()
        if np.isnan(weights.shape).any():
            weights = weights.compute_chunk_sizes()
        if np.ma.isMaskedArray(da.utils.meta_from_array(weights)):
            weights = da.ma.filled(weights.astype(np.float64), np.nan)
        with self._releasing_on_error():
            return check_weights(weights, len(self))

    def split_weights(self, weights: Any) -> list[Any]:
        """For each chunk, an array or a future; None if there are none, or it has its own."""
        if weights is None or self.series is not None:
            return [None] * len(self.lengths)
        if not dask.is_dask_collection(weights):
            ends = np.cumsum(self.lengths).tolist()
            return [weights[end - n : end] for n, end in zip(self.lengths, ends, strict=True)]
        parts = weights.rechunk((tuple(self.lengths),)).to_delayed().tolist()
        client = find_client()
        return client.compute(parts) if client else list(dask.compute(*parts))


def _count_rows(chunk: Chunk) -> int:
    return len(chunk.rows)


def _load_chunk(
    n_features: int, dtype: np.dtype, index: int, *pieces: Any, persisted: Any = None
) -> Chunk:
    values = _values(pieces[0][1]) if isinstance(pieces[0], tuple) else None
    with in_chunk(index):
        rows = read_chunk(n_features, dtype, *pieces)
    return Chunk(rows, values, is_borrowed=is_view(rows, persisted))


def _values(series: Any) -> np.ndarray:
    """With NaN for pandas' NA. Text stays as it is, to be refused."""
    series = cudf.to_pandas(series)
    is_numeric = getattr(series, "dtype", np.dtype(object)).kind in "biuf"
    return series.to_numpy(np.float64, na_value=np.nan) if is_numeric else series.to_numpy()


def read_chunk(n_features: int, dtype: np.dtype, *pieces: Any) -> Array:
    """One run of rows, from its pieces side by side, as the matrix that the collection promised."""
    if isinstance(pieces[0], tuple):  # a partition, and its part of a series
        pieces = pieces[0][:1]
    if any(sparse.is_sparse(piece) for piece in pieces):
        raise ValueError("X has sparse chunks, but a Dask array's must be dense.")
    if pieces[0].shape[0] == 0:
        return np.empty((0, n_features), dtype)
    matrices = [read_dense(finished(piece), "X") for piece in pieces if piece.shape[1:] != (0,)]
    rows, xp = matrices[0], module_of(matrices[0])
    if len(matrices) > 1:
        with beside(rows):
            rows = xp.concatenate([to_module(matrix, xp) for matrix in matrices], axis=1)
    if rows.shape[1] != n_features and hasattr(pieces[0], "columns") and pieces[0].shape[1] == 1:
        raise ValueError(
            f"The lists in X must have one length, but its first has {n_features:,} values and "
            f"row 0 has {rows.shape[1]:,}."
        )
    is_safe = rows.dtype.kind == "V" or np.can_cast(rows.dtype, dtype)
    if rows.shape[1] != n_features or not is_safe:
        raise ValueError(
            f"A chunk of X has {rows.shape[1]} columns of {rows.dtype}, but X declares "
            f"{n_features} of {dtype}. Mend its meta."
        )
    with beside(rows):
        return finished(rows.astype(dtype, copy=False))
