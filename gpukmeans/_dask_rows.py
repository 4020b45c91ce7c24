"""Reading Dask arrays and frames, chunk by chunk. This loads only once one has arrived."""

import sys
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpukmeans import _cudf, _gpu, _sparse
from gpukmeans._inputs import ChunkedRows, check_weights, read_matrix, read_weights
from gpukmeans.engines.arrays import Array, is_on_gpu, module_of, to_module
from gpukmeans.engines.cuda import wait_for_card
from gpukmeans.engines.sharded.transfer import readable_dtype


def find_client() -> Any:
    """The current `distributed.Client`, if there is one."""
    try:
        return sys.modules["distributed"].get_client()
    except (KeyError, ValueError):
        return None


def release(values: list[Any]) -> None:
    """Let go of any futures now, since a traceback may refer to them for long."""
    for value in values:
        if hasattr(value, "release"):
            value.release()


def finished(array: Array) -> Array:
    """`array`, once any stream can read it. Each of Dask's threads has its own current stream."""
    if is_on_gpu(array):
        wait_for_card(array.device)
    return array


class DaskRows(ChunkedRows):
    """Nothing is computed until `load` is called, or an unknown number of rows is asked for."""

    def __init__(self, X: Any, dtype: np.dtype | None = None) -> None:
        self.source = X
        if isinstance(X, da.Array):
            if X.ndim != 2 or X.shape[1] == 0:
                raise ValueError(f"Expected X to be a 2D array with values, got shape {X.shape}.")
            if np.isnan(X.shape[1]):
                raise ValueError("X has an unknown number of columns: call compute_chunk_sizes().")
            self.columns, example = None, np.zeros((1, X.shape[1]), X.dtype)
            self.is_on_gpu = is_on_gpu(da.utils.meta_from_array(X))
            pieces, self.lengths = X.to_delayed().tolist(), list(X.chunks[0])
        elif hasattr(type(X), "columns") and X.ndim == 2:
            from dask.dataframe.utils import make_meta, meta_nonempty

            self.columns = make_meta(X)
            example, self.is_on_gpu = meta_nonempty(self.columns), _cudf.is_cudf(self.columns)
            pieces = [[part] for part in X.to_delayed()]
            self.lengths = [np.nan] * len(pieces)
        else:
            raise ValueError(f"Expected X to be a 2D Dask array or frame, got {type(X).__name__}.")
        example = read_matrix(example, "X")
        self.n_features = example.shape[1]
        self.dtype = dtype or readable_dtype(example.dtype, on_gpu=False)
        read = dask.delayed(_read_chunk)
        self.chunks = [read(self.n_features, self.dtype, *row) for row in pieces]
        self._loaded: list[Any] | None = None
        self.last_job: Any = None

    def __len__(self) -> int:
        if np.isnan(self.lengths).any():
            chunks = self._loaded = self.load()  # kept, so that the source is read once
            client = find_client()
            if client is None:
                self.lengths = [len(chunk) for chunk in chunks]
            else:
                self.lengths = client.gather(client.map(len, chunks, pure=False))
        if not sum(self.lengths):
            release(self._loaded or [])
            raise ValueError(f"X has no rows: its shape is {(0, self.n_features)}.")
        return sum(self.lengths)

    def astype(self, dtype: np.dtype) -> "DaskRows":
        return DaskRows(self.source, dtype)

    def load(self) -> list[Any]:
        """The chunks: futures if there is a client, and otherwise arrays."""
        if self._loaded is not None:
            loaded, self._loaded = self._loaded, None
            return loaded
        if client := find_client():
            return client.compute(self.chunks)
        import psutil

        size = np.nansum(self.lengths) * self.n_features * self.dtype.itemsize
        if size > (free := psutil.virtual_memory().available):
            raise MemoryError(
                f"Without a distributed.Client, all {size / 1e9:,.1f} GB of X would be loaded "
                f"into this process, but {free / 1e9:,.1f} GB are free. Connect to a cluster, or "
                "save X with numpy.save and open it with numpy.load(mmap_mode='r')."
            )
        return list(dask.compute(*self.chunks))

    def read_weights(self, sample_weight: Any) -> Array | None:
        if sample_weight is None:
            return None
        if not dask.is_dask_collection(sample_weight):
            return read_weights(sample_weight, len(self))
        is_array = isinstance(sample_weight, da.Array)
        weights = (sample_weight if is_array else sample_weight.map_partitions(_values)).persist()
        if np.isnan(weights.shape).any():
            weights = weights.compute_chunk_sizes()
        if np.ma.isMaskedArray(da.utils.meta_from_array(weights)):
            weights = da.ma.filled(weights.astype(np.float64), np.nan)
        return check_weights(weights, len(self))

    def split_weights(self, weights: Array | None) -> list[Any]:
        """One for each chunk: None, an array, or a future."""
        if weights is None:
            return [None] * len(self.chunks)
        if not dask.is_dask_collection(weights):
            ends = np.cumsum(self.lengths).tolist()
            return [weights[end - n : end] for n, end in zip(self.lengths, ends, strict=True)]
        parts = weights.rechunk((tuple(self.lengths),)).to_delayed().tolist()
        client = find_client()
        return client.compute(parts) if client else list(dask.compute(*parts))


def _values(series: Any) -> np.ndarray:
    """With NaN for pandas' NA. Text stays as it is, to be refused."""
    series = _cudf.to_pandas(series)
    is_numeric = getattr(series, "dtype", np.dtype(object)).kind in "biuf"
    return series.to_numpy(np.float64, na_value=np.nan) if is_numeric else series.to_numpy()


def _read_chunk(n_features: int, dtype: np.dtype, *pieces: Any) -> Array:
    """One run of rows, from its pieces side by side, as the matrix that the collection promised."""
    if any(_sparse.is_sparse(piece) for piece in pieces):
        raise ValueError("X has sparse chunks, but a Dask array's must be dense.")
    if pieces[0].shape[0] == 0:
        return np.empty((0, n_features), dtype)
    matrices = [read_matrix(finished(piece), "X") for piece in pieces if piece.shape[1:] != (0,)]
    rows, xp = matrices[0], module_of(matrices[0])
    if len(matrices) > 1:
        with _gpu.beside(rows):
            rows = xp.concatenate([to_module(matrix, xp) for matrix in matrices], axis=1)
    is_safe = rows.dtype.kind == "V" or np.can_cast(rows.dtype, dtype)
    if rows.shape[1] != n_features or not is_safe:
        raise ValueError(
            f"A chunk of X has {rows.shape[1]} columns of {rows.dtype}, but X declares "
            f"{n_features} of {dtype}. Mend its meta."
        )
    with _gpu.beside(rows):
        return finished(rows.astype(dtype, copy=False))
