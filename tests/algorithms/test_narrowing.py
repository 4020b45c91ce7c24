import numpy as np
from numpy.testing import assert_allclose

from gpukmeans.algorithms.narrowing import sparse_offsets
from gpukmeans.core.arrays import to_host
from tests.support.blobs import documents


def test_offsets_along_few_axes_are_the_true_ones(sparse_backend):
    X, origins = documents(50, 400, 3), documents(3, 400, 90, seed=1)
    members = np.array([[0, 1, 2, 2], [22, 45, 22, 45], [3, 4, 5, 22]])
    put = sparse_backend.put
    rows = sparse_backend.engine(X).data.read(put(members.ravel()))
    offsets, as_features = sparse_offsets(rows, put(origins))
    assert offsets.shape[2] <= 10
    for index in range(4):
        expected = X[members[:, index]] - origins
        assert_allclose(to_host(as_features(offsets[:, index])), expected, atol=1e-15)
        assert_allclose((to_host(offsets)[:, index] ** 2).sum(axis=1), (expected**2).sum(axis=1))
