"""A fit so small that tests can make it on any device."""

import numpy as np

from gpukmeans import KMeans
from tests.support.reference import mixture

X = mixture(120, 3, 3, np.float32)


def fit(rows=X, **params):
    return KMeans(3, init=X[:3], max_iter=2, **params).fit(rows)


def assert_is_right(model):
    expected = fit(device="cpu", engine="array")
    assert model.cluster_centers_.tolist() == expected.cluster_centers_.tolist()
    assert model.labels_.tolist() == expected.labels_.tolist()
