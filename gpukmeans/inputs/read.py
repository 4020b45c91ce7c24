"""Choosing the reader for X."""

from typing import Any

from gpukmeans.inputs.data import Data, is_dask
from gpukmeans.inputs.matrix import read_matrix
from gpukmeans.inputs.weights import read_weights


def read_data(X: Any, sample_weight: Any = None) -> Data:
    if is_dask(X):
        from gpukmeans.inputs.dask_rows import DaskRows

        chunked = DaskRows(X)
        return Data(chunked, chunked.read_weights(sample_weight), X)
    rows = read_matrix(X, "X")
    return Data(rows, read_weights(sample_weight, len(rows)), X)
