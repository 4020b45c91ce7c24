"""The sparse engines, and matrices to try them on."""

from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse

from gpukmeans import KMeans
from gpukmeans.core.arrays import to_module
from gpukmeans.core.sparse.rows import sparse_module
from gpukmeans.inputs import sparse as _sparse
from tests.support import strict_cupyx
from tests.support.backends import strict_gpu


class SparseBackend(NamedTuple):
    xp: Any
    engine_name: str

    @property
    def params(self):
        return {"device": "cpu" if self.xp is np else "cuda", "engine": self.engine_name}

    def put(self, array):
        return None if array is None else to_module(array, self.xp)

    def matrix(self, X):
        return sparse_module(self.xp).csr_matrix(scipy.sparse.csr_matrix(X))

    def engine(self, X, weights=None):
        rows = _sparse.read(scipy.sparse.csr_array(X), "X").to(self.xp)
        gpu = None if self.xp is np else 0
        return _sparse.choose_engine(rows, self.engine_name, 1, gpu)(rows, self.put(weights))

    def kmeans(self, *args, **params):
        return KMeans(*args, **self.params, **params)


@contextmanager
def strict_sparse_gpu(n_cards=1):
    with strict_cupyx.installed() as sparse, strict_gpu(n_cards) as cupy:
        yield cupy, sparse


@pytest.fixture(
    params=["array", "compiled", "strict", pytest.param("gpu", marks=pytest.mark.gpu)],
    name="sparse_backend",
)
def each_sparse_backend(request):
    if request.param == "strict":
        with strict_sparse_gpu() as (cupy, _):
            yield SparseBackend(cupy, "array")
    elif request.param == "gpu":
        yield SparseBackend(pytest.importorskip("cupy"), "array")
    else:
        yield SparseBackend(np, request.param)


def documents(n_rows, n_features, n_words, dtype=np.float64, n_topics=4, seed=0):
    """Dense unit rows of a few words, mostly their topic's own. Every 23rd row is empty."""
    rng = np.random.default_rng(seed)
    X = np.zeros((n_rows, n_features))
    topics = rng.integers(n_topics, size=(n_rows, 1)) * (rng.random((n_rows, n_words)) < 0.9)
    ranks = (n_features ** rng.random((n_rows, n_words))).astype(int)
    columns = (ranks + topics * (n_features // n_topics)) % n_features
    X[np.arange(n_rows)[:, None], columns] = rng.random(columns.shape) + 0.5
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    X[22::23] = 0
    return X.astype(dtype)
