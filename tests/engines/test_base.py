"""What the engines over rows in this process share, beyond the contract."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import BadValueError
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support.backends import assigned
from tests.support.contract import Case, weights_for
from tests.support.reference import mixture


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int8, np.int16, np.uint16, np.float64])
@pytest.mark.parametrize("n_features", [3, 40])
def test_each_stored_type_and_layout_is_read_in_place(backend, dtype, n_features):
    values = mixture(200, 2 * n_features, 5) * 10
    values = np.abs(values) if np.dtype(dtype).kind == "u" else values
    stored = np.asfortranarray(values.astype(dtype))
    X, weights = stored[::-1, ::2], weights_for(200) if n_features == 3 else None
    engine = backend.engine_type(backend.put(stored)[::-1, ::2], backend.put(weights))
    sizes = np.abs(X.astype(float))
    assert engine.value_range == (sizes[sizes > 0].min(), sizes.max())
    start = X[:6].astype(engine.dtype, order="C")
    assignment = Case(backend, X, weights, engine).check_passes([start], n_passes=2)
    # Shards on different engines add these up.
    fresh = assigned(ArrayEngine(X, weights), to_host(assignment.centers))
    assert_array_equal(to_host(assignment.sums()), fresh.sums())


@pytest.mark.parametrize("n_features", [2, 40])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_finding_the_range_refuses_a_value_that_is_not_finite(backend, n_features, dtype):
    X = mixture(1500, n_features, 2, dtype)
    for value in np.nan, np.inf, -np.inf:
        X[-1, -1] = value
        with pytest.raises(BadValueError):
            _ = backend.engine(X).value_range


def test_column_order_changes_no_bit_of_the_squared_distances(backend):
    X = mixture(90, 20, 4)
    centers, labels = backend.put(X[:3]), backend.put(np.arange(90, dtype=np.int32) % 3)
    engines = backend.engine(X), backend.engine(np.asfortranarray(X))
    assert_array_equal(*(to_host(engine.squared_distances(centers, labels)) for engine in engines))
