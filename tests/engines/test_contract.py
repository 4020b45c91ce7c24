"""What every engine must do, pass by pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support import reference
from tests.support.reference import mixture

SHAPES = [
    pytest.param(1, 1, 1, id="one-value"),
    pytest.param(300, 1, 3, id="one-column"),
    pytest.param(1100, 3, 33, id="pixels"),
    pytest.param(700, 2, 300, id="narrow-many-centres"),
    pytest.param(257, 15, 1, id="one-centre"),
    pytest.param(600, 17, 10, id="past-one-tile-of-columns"),
    pytest.param(500, 70, 130, id="wide-several-groups"),
    pytest.param(40, 33, 40, id="every-row-a-centre"),
    pytest.param(90, 1536, 5, id="very-wide"),
    pytest.param(270, 203, 3, id="wide-few-centres"),
]


def _weights(n_rows):
    rng = np.random.default_rng(1)
    weights = 10.0 ** rng.uniform(-6, 6, n_rows)
    weights[1::5] = 0
    return weights


def _check_pass(engine, found, X, centers, weights, old_labels):
    labels = reference.nearest(X, centers)
    assert to_host(engine.labels).dtype == np.int32
    assert_array_equal(to_host(engine.labels), labels)
    assert_array_equal(to_host(engine.centers), centers)
    fresh = ArrayEngine(X, weights)
    means = fresh.reassign(centers).means
    assert to_host(found.means).dtype == means.dtype
    assert_array_equal(to_host(found.means), means)
    assert_array_equal(to_host(engine.sums()), fresh.sums())
    present = np.ones(len(X), bool) if weights is None else weights > 0
    n_changed, n_filled, shift = to_host(found.signals)
    assert n_changed == np.count_nonzero((labels != old_labels) & present)
    assert n_filled == len(set(labels[present]))
    assert shift == pytest.approx(((means.astype(float) - centers) ** 2).sum(), rel=1e-9, abs=0)
    return labels, means


@pytest.mark.parametrize(("n_rows", "n_features", "n_clusters"), SHAPES)
@pytest.mark.parametrize(
    ("dtype", "is_weighted"), [(np.float32, False), (np.float64, True)], ids=["f32", "f64-weighted"]
)
def test_passes_give_exact_labels_and_the_same_bits(
    backend, n_rows, n_features, n_clusters, dtype, is_weighted
):
    X = mixture(n_rows, n_features, 7, dtype)
    weights = _weights(n_rows) if is_weighted else None
    engine = backend.engine(X, weights)
    centers, labels = X[:n_clusters].copy(), -1
    for _ in range(3 if backend.is_slow else 8):
        found = engine.reassign(backend.put(centers))
        labels, centers = _check_pass(engine, found, X, centers, weights, labels)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int8, np.int16, np.uint16, np.float64])
@pytest.mark.parametrize("n_features", [3, 40])
def test_each_stored_type_and_layout_is_read_in_place(backend, dtype, n_features):
    values = mixture(200, 2 * n_features, 5) * 10
    values = np.abs(values) if np.dtype(dtype).kind == "u" else values
    stored = np.asfortranarray(values.astype(dtype))
    X, weights = stored[::-1, ::2], _weights(200) if n_features == 3 else None
    engine = backend.engine_type(backend.put(stored)[::-1, ::2], backend.put(weights))
    sizes = np.abs(X.astype(float))
    assert engine.value_range == (sizes[sizes > 0].min(), sizes.max())
    centers, labels = X[:6].astype(engine.dtype, order="C"), -1
    for _ in range(2):
        found = engine.reassign(backend.put(centers))
        labels, centers = _check_pass(engine, found, X, centers, weights, labels)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("n_features", [2, 40])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_magnitudes_show_a_value_that_is_not_finite(backend, value, n_features, dtype):
    X = mixture(1500, n_features, 2, dtype)
    X[-1, -1] = value
    assert not np.isfinite(backend.engine(X).value_range.largest)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_means_are_correctly_rounded_after_a_huge_row_has_come_and_gone(
    backend, dtype, is_weighted
):
    X = mixture(120, 3, 2, dtype) * dtype(1e-3)
    X[0] = 1e30
    weights = _weights(120) if is_weighted else None
    engine = backend.engine(X, weights)
    engine.reassign(backend.put(X[[1, 2, 3]]))
    centers = X[[0, 2, 3]]
    found = engine.reassign(backend.put(centers))
    expected = reference.exact_means(X, reference.nearest(X, centers), centers, weights)
    assert_array_equal(to_host(found.means), expected)


@pytest.mark.parametrize(("n_features", "n_clusters"), [(2, 5), (2, 260), (48, 5), (48, 140)])
def test_centres_may_jump_return_and_change_in_number(backend, n_features, n_clusters):
    X = mixture(500, n_features, 9, np.float32)
    engine = backend.engine(X)
    first = X[:n_clusters].copy()
    jumped, far = first.copy(), first.copy()
    jumped[1], far[0] = X[-1], 1e30
    labels = -1
    for centers in first, jumped, first, far, first, first[::-1].copy():
        found = engine.reassign(backend.put(centers))
        labels, _ = _check_pass(engine, found, X, centers, None, labels)
    fewer = first[1:].copy()
    _check_pass(engine, engine.reassign(backend.put(fewer)), X, fewer, None, -1)
    engine.forget_labels()
    _check_pass(engine, engine.reassign(backend.put(fewer)), X, fewer, None, -1)


def test_a_halted_pass_changes_nothing(backend):
    X = mixture(300, 20, 4, np.float32)
    engine = backend.engine(X)
    found = engine.reassign(backend.put(X[:4]))
    found = engine.reassign(found.means, halted=backend.put(np.array(True)))
    labels, means = _check_pass(engine, found, X, X[:4], None, -1)
    found = engine.reassign(found.means, halted=backend.put(np.array(False)))
    _check_pass(engine, found, X, means, None, labels)


@pytest.mark.parametrize(("n_rows", "n_features", "n_clusters"), SHAPES)
@pytest.mark.parametrize(
    ("dtype", "center_dtype"),
    [(np.float32, np.float32), (np.float32, np.float64), (np.float64, np.float32)],
)
def test_measurements(backend, n_rows, n_features, n_clusters, dtype, center_dtype):
    X = (mixture(n_rows, n_features, 7) + 1000).astype(dtype)
    centers = (mixture(n_clusters, n_features, 7) + 1000).astype(center_dtype)
    X[0] = centers[0] = X[0].astype(np.float32)
    engine, placed = backend.engine(X), backend.put(centers)
    squares = reference.squared_distances(X, centers)
    labels = engine.nearest(placed)
    assert_array_equal(to_host(labels), squares.argmin(axis=1))
    assert_allclose(to_host(engine.errors(placed, labels)), squares.min(axis=1), rtol=1e-12)
    distances = to_host(engine.distances(placed))
    assert distances.dtype == np.promote_types(dtype, center_dtype)
    assert_allclose(distances, np.sqrt(squares), rtol=1e-4 if dtype == center_dtype else 1e-9)


@pytest.mark.parametrize("n_features", [3, 40])
def test_ties_go_to_the_lowest_index(backend, n_features):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(400, n_features)).astype(np.float32)
    centers = np.concatenate([X[:70], X[:70]])
    engine = backend.engine(X)
    assert_array_equal(to_host(engine.nearest(backend.put(centers))), reference.nearest(X, centers))
    labels = -1
    for start in centers[::-1].copy(), centers:
        labels, _ = _check_pass(engine, engine.reassign(backend.put(start)), X, start, None, labels)


def test_farthest_rows_have_weight_and_distance_and_come_in_order(backend):
    X = np.array([[0.0], [3], [-3], [9], [1], [0]])
    engine = backend.engine(X, np.array([1.0, 1, 1, 0, 1, 1]))
    engine.reassign(backend.put(np.array([[0.0], [100]])))
    assert to_host(engine.farthest(1)).tolist() == [1]
    assert to_host(engine.farthest(5)).tolist() == [1, 2, 4]


@pytest.mark.parametrize("n_features", [2, 40])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_trials", [3, 40])
def test_seeding_passes(backend, n_features, is_weighted, n_trials):
    X = mixture(1300, n_features, 6, np.float32)
    weights = np.random.default_rng(0).integers(3, size=len(X)) * 0.5 if is_weighted else None
    masses = np.ones(len(X)) if weights is None else weights
    engine = backend.engine(X, weights)
    engine.start_seeding(backend.put(X[:1]))
    errors = reference.squared_distances(X, X[:1])[:, 0]
    for step in range(3):
        uniforms = np.random.default_rng(step).random(n_trials)
        uniforms[:2] = 0, 1 - 2**-53
        drawn = to_host(engine.draw(backend.put(uniforms)))
        running = np.cumsum(errors * masses)
        assert np.all((errors * masses)[drawn] > 0)
        assert_array_equal(drawn[2:], np.searchsorted(running, uniforms[2:] * running[-1]))
        trials = np.minimum(reference.squared_distances(X, X[drawn]), errors[:, None])
        expected = masses @ (errors[:, None] - trials)
        gains = to_host(engine.gains(backend.put(X[drawn])))
        assert_allclose(gains / gains.max(), expected / expected.max(), atol=2e-3)
        engine.add_seed(backend.put(X[drawn]), backend.put(np.array(n_trials - 1)))
        errors = trials[:, -1]


def test_nothing_is_drawn_once_every_row_lies_on_a_seed(backend):
    X = np.full((20, 2), 0.1)
    engine = backend.engine(X)
    engine.start_seeding(backend.put(X[:1]))
    assert to_host(engine.draw(backend.put(np.array([0.0, 0.5])))).tolist() == [20, 20]


def test_few_and_many_centres_take_turns_on_rows_of_middling_width(backend):
    X = mixture(300, 45, 7, np.float32)
    engine = backend.engine(X)
    for n_clusters, n_others in (3, 40), (40, 3), (4, 2):
        engine.start_seeding(backend.put(X[:1]))
        engine.gains(backend.put(X[1:3]))
        centers, labels = X[:n_clusters].copy(), -1
        for _ in range(2):
            found = engine.reassign(backend.put(centers))
            labels, centers = _check_pass(engine, found, X, centers, None, labels)
            others = to_host(engine.nearest(backend.put(X[-n_others:])))
            assert_array_equal(others, reference.nearest(X, X[-n_others:]))
