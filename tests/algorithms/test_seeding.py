import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_array_equal

from gpukmeans.algorithms.lloyd import finish
from gpukmeans.algorithms.seeding import greedy_kmeans_plusplus, random_rows
from gpukmeans.core.arrays import to_host
from tests.support.reference import mixture


def _seeds(engine, n_clusters, seed=0, n_trials=None):
    steps = greedy_kmeans_plusplus(engine, n_clusters, np.random.RandomState(seed), n_trials)
    return to_host(finish(steps))


@pytest.mark.parametrize("n_features", [2, 50])
@pytest.mark.parametrize("n_trials", [None, 1, 20])
def test_the_seeds_are_those_of_scikit_learn(backend, n_features, n_trials):
    X = mixture(200 if backend.is_slow else 3000, n_features, 12)
    weights = np.random.default_rng(0).random(len(X))
    _, expected = sklearn.cluster.kmeans_plusplus(
        X, 8, sample_weight=weights, random_state=0, n_local_trials=n_trials
    )
    assert_array_equal(_seeds(backend.engine(X, weights), 8, n_trials=n_trials), expected)


def test_every_distinct_row_is_a_seed_before_any_repeats(backend):
    X = np.repeat(np.array([[0.0], [1e-9], [1], [1e9], [5]]), 10, axis=0)
    weights = np.r_[np.ones(40), np.zeros(10)]
    values = X[_seeds(backend.engine(X, weights), 6), 0]
    assert sorted(values[:4]) == [0, 1e-9, 1, 1e9]
    assert values[4] == values[5] == values[0]


def test_random_rows_are_distinct_and_have_weight(backend):
    engine = backend.engine(mixture(20, 2, 2), np.arange(20.0) % 2)
    chosen = to_host(random_rows(engine, 10, np.random.RandomState(0)))
    assert sorted(chosen) == list(range(1, 20, 2))
    with pytest.raises(ValueError, match="there are 10"):
        random_rows(engine, 11, np.random.RandomState(0))
