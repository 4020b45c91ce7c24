"""Values that can't be clustered are found, wherever they lie."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from tests.support import reference
from tests.support.reference import mixture
from tests.support.refusals import calls_that_read


@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "limit")]
)
def test_a_bad_value_is_located(backend, value, word):
    X = mixture(40, 3, 2)
    X[-1, 1:] = value
    for call in calls_that_read(X, **backend.params):
        with pytest.raises(ValueError, match=word) as caught:
            call(X)
        assert "row 39, column 1" in str(caught.value)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bool])
def test_a_masked_value_is_missing(dtype):
    X = np.ma.ones((12, 3), dtype)
    X[7, 2] = np.ma.masked
    for call in calls_that_read(X):
        with pytest.raises(ValueError, match=r"missing value.*row 7, column 2"):
            call(X)


@pytest.mark.parametrize(
    ("n_features", "n_clusters"), [(3, 1), (16, 5), (5, 200), (41, 20), (200, 3)]
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("engine", ["array", "compiled"])
def test_labelling_finds_a_bad_value_in_any_row(engine, dtype, n_features, n_clusters):
    X = mixture(700, n_features, 4).astype(dtype)
    model = KMeans(n_clusters, init=X[:n_clusters], max_iter=1, device="cpu", engine=engine).fit(X)
    values = [np.nan, np.inf, -np.inf] + [-2e140, 1e308] * (dtype == np.float64)
    for row, value in product([0, 1, 255, 256, 432, 699], values):
        spoiled = X.copy()
        spoiled[row, row % n_features] = value
        for method in model.predict, model.score:
            with pytest.raises(ValueError, match=f"in row {row}, column {row % n_features}"):
                method(spoiled)


@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize("row", [0, 1])
def test_labelling_takes_values_up_to_the_limit(engine, row):
    X = mixture(700, 40, 4)
    model = KMeans(4, init=X[:4], max_iter=1, device="cpu", engine=engine).fit(X)
    model.cluster_centers_[2] = X[row] = -1e140
    assert_array_equal(model.predict(X), reference.nearest(X, model.cluster_centers_))
