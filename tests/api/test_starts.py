from unittest import mock

import pytest

from gpukmeans import KMeans, MiniBatchKMeans
from tests.support.reference import mixture

X = mixture(100, 2, 3)


@pytest.mark.parametrize(("init", "n_starts"), [("k-means++", 1), ("random", 10), (X[:3], 1)])
def test_auto_restarts_only_from_random_rows(init, n_starts):
    steps = KMeans(3, init=init, random_state=0).iter_fit(X)
    assert len({step.restart for step in steps}) == n_starts


@pytest.mark.parametrize(("kind", "n_starts"), [(KMeans, 10), (MiniBatchKMeans, 3)])
def test_auto_restarts_from_a_callable(kind, n_starts):
    init = mock.Mock(return_value=X[:3])
    kind(3, init=init, random_state=0).fit(X)
    assert init.call_count == n_starts
