import numpy as np
from numpy.testing import assert_array_equal

from gpukmeans.core.arrays import to_host
from gpukmeans.core.distances import exact_distances


def test_columns_are_added_in_order_for_any_number_of_pairs(array_backend):
    X = np.random.default_rng(0).normal(size=(300_000, 40))
    rows, centers = array_backend.put(X), array_backend.put(X[:2])
    for n_pairs in 100, len(X):
        indices = array_backend.xp.arange(n_pairs)
        found = to_host(exact_distances(rows, indices, centers, indices % 2))
        gaps = X[:n_pairs] - X[np.arange(n_pairs) % 2]
        assert_array_equal(found, (gaps * gaps).cumsum(axis=1)[:, -1])
