import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.core.arrays import to_host
from tests.support.contract import Case, check_draw, rows_for, uniforms_for, weights_for


@pytest.fixture(params=[None, weights_for(200, decades=1) * 1000], ids=["plain", "weighted"])
def weights(request):
    return request.param


@pytest.fixture
def case(backend, weights):
    return Case(backend, rows_for(backend, 200, 17, np.float32), weights)


def test_it_describes_its_rows(backend, case, weights):
    data = case.engine.data
    assert data.xp is case.engine.xp is backend.xp
    assert (data.n_rows, data.n_features, data.is_sparse) == (200, 17, backend.is_sparse)
    assert data.is_weighted == (weights is not None)
    assert data.n_positive == np.count_nonzero(case.weights)
    assert np.frexp(data.weight_scale)[0] == 0.5
    assert 1 <= case.weights.max() / data.weight_scale < 2


@pytest.mark.parametrize("indices", [[199, 0, 22, 60, 0], []], ids=["repeated", "none"])
def test_rows_and_weights_are_taken_in_any_order(case, weights, indices):
    data, placed = case.engine.data, case.put(np.array(indices, np.int64))
    assert_array_equal(to_host(data.take(placed)), case.rows[indices], strict=True)
    if weights is None:
        assert data.weights_of(placed) is None
    else:
        assert_array_equal(to_host(data.weights_of(placed)) * data.weight_scale, weights[indices])


def test_what_is_read_makes_an_engine(case):
    engine, indices = case.engine, np.array([150, 22, 3, 3])
    for chosen, given in (indices, case.put(indices)), (slice(40, 110), slice(40, 110)):
        data = engine.over(engine.data.read(given)).data
        assert_array_equal(to_host(data.take(data.xp.arange(data.n_rows))), case.rows[chosen])


def test_a_sample_is_spread_over_the_rows_with_weight_and_repeats(case):
    data, positive = case.engine.data, np.flatnonzero(case.weights)
    assert_array_equal(to_host(data.sample(200)), positive)
    sample = to_host(data.sample(20))
    assert len(set(sample) & set(positive)) == len(sample) == 20
    assert sample.min() < 20 < 180 < sample.max()
    assert_array_equal(to_host(data.sample(20)), sample)


@pytest.mark.parametrize("skipped", [None, [0, 2, 3, 120, 199]], ids=["all", "skipping"])
def test_rows_are_drawn_by_weight(case, skipped):
    uniforms, shares = uniforms_for(300), case.weights.copy()
    shares[skipped or []] = 0
    placed = skipped and case.put(np.array(skipped))
    check_draw(case.engine.data.draw(case.put(uniforms), placed), shares, uniforms)
