import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from tests.support.blobs import documents


def test_rows_can_be_chosen_and_scaled(sparse_backend):
    X = documents(60, 90, 40, np.float32)
    rows, put = sparse_backend.engine(X).rows, sparse_backend.put
    for chosen in slice(3, 30), slice(None, None, -7), slice(22, 23), np.array([22, 5, 5, 0]):
        part = rows[chosen if isinstance(chosen, slice) else put(chosen)]
        assert_array_equal(to_host(part.to_dense(np.float32)), X[chosen])
    norms = to_host(rows.squared_norms())
    assert_allclose(norms, (X.astype(float) ** 2).sum(axis=1), rtol=1e-15)
    assert_array_equal(norms, rows.to(np).squared_norms())
    factors = np.arange(60) / 7
    assert_array_equal(to_host(rows.scaled(put(factors)).to_dense(float)), X * factors[:, None])
