import numpy as np
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, k_means, kmeans_plusplus
from tests.support.reference import mixture


def test_the_functions_agree_with_the_estimator():
    X, weights = mixture(300, 4, 5), np.arange(300) % 3
    seeds, indices = kmeans_plusplus(X, 5, sample_weight=weights, random_state=1)
    assert_array_equal(seeds, X[indices])
    assert weights[indices].all()
    model = KMeans(5, init=seeds).fit(X, sample_weight=weights)
    found = k_means(X, 5, sample_weight=weights, random_state=1, refine=False, return_n_iter=True)
    assert_array_equal(found[0], model.cluster_centers_)
    assert found[2:] == (model.inertia_, model.n_iter_)
