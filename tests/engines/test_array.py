"""What the array engine must mind on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.engines.array import ArrayEngine
from tests import reference
from tests.backends import strict_gpu


@pytest.mark.parametrize(("n_rows", "n_clusters"), [(20_000, 64), (1500, 1500)])
def test_labels_stay_exact_once_products_round_to_tf32(n_rows, n_clusters):
    X = np.random.default_rng(0).random((n_rows, 8), np.float32)
    expected = reference.nearest(X, X[:n_clusters])
    with strict_gpu() as cupy:
        engine = ArrayEngine(cupy.asarray(X))
        for uses_tf32 in False, True:
            cupy.machine.arithmetic.uses_tf32 = uses_tf32
            assert_array_equal(engine.nearest(engine.rows[:n_clusters]).get(), expected)
