import math
from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import BadValueError
from gpukmeans.core.sampling import draw_weighted
from gpukmeans.core.totals import round_to_bits
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support import reference
from tests.support.awkward import KINDS, make_huddle, make_problem
from tests.support.contract import SHAPES, Case, check_draw, rows_for, uniforms_for, weights_for
from tests.support.reference import mixture


@pytest.fixture(params=[3, 40], ids=["narrow", "wide-weighted"])
def case(request, backend):
    X = rows_for(backend, 200, request.param, np.float32)
    return Case(backend, X, weights_for(200, decades=1) * 1000 if request.param == 40 else None)


def _some_centers(case, start=0):
    """Five, on no row."""
    return case.as_centers(case.rows[start : start + 5] + 0.125)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_clusters", "dtype", "center_dtype"),
    [
        pytest.param(*shape.values, *types, id=f"{shape.id}-{types}")
        for shape, mixed in zip(SHAPES, cycle(["fd", "df"]))
        for types in ("ff", mixed)
    ],
)
def test_labels_and_distances_far_from_the_origin(
    backend, n_rows, n_features, n_clusters, dtype, center_dtype
):
    X, centers = rows_for(backend, n_rows, n_features), mixture(n_clusters, n_features, 7)
    shifted = slice(1 if backend.is_sparse else None)
    X[:, shifted] += 1000
    centers[:, shifted] += 1000
    X[0] = centers[0] = X[0].astype(np.float32)
    Case(backend, X.astype(dtype)).check_measurements(centers.astype(center_dtype))


@pytest.mark.parametrize("kind", range(len(KINDS)), ids=[kind.__name__[1:] for kind in KINDS])
def test_near_ties_go_to_the_nearest_centre(backend, kind):
    count, *sizes = (2, 240, 40) if backend.is_slow or backend.is_sparse else (10,)
    for seed in range(kind, count * len(KINDS), len(KINDS)):
        X, centers, weights = make_problem(seed, *sizes)
        Case(backend, X, weights).check_nearest(centers)


@pytest.mark.parametrize(("n_features", "n_clusters"), [(40, 3), (70, 40), (300, 4)])
def test_near_ties_between_centres_that_huddle_amid_far_rows(backend, n_features, n_clusters):
    X, centers = make_huddle(0, n_features, n_clusters, 60 if backend.is_slow else 2000)
    Case(backend, X).check_nearest(centers)


@pytest.mark.parametrize(
    ("n_features", "dtype", "value"),
    [
        (2, np.float32, np.nan),
        (2, np.float64, -2e140),
        (40, np.float32, -np.inf),
        (40, np.float64, np.nan),
    ],
)
def test_labelling_as_the_first_pass_refuses_a_bad_value(backend, n_features, dtype, value):
    X, weights = rows_for(backend, 300, n_features, dtype), weights_for(300)
    if backend.is_spherical or backend.engine(X).data.is_remote:
        pytest.skip("its rows are checked before it is made")
    for row in 0, 101, 299:  # the second has no weight
        spoilt = X.copy()
        spoilt[row, -1] = value
        with pytest.raises(BadValueError):
            Case(backend, spoilt, weights).check_nearest(X[:3])


def test_the_inertia_is_in_the_users_units(case):
    engine, centers = case.engine, _some_centers(case)
    labels, inertia = engine.label(case.put(centers))
    assert_array_equal(case.read(labels), case.nearest(centers))
    assert type(inertia) is float
    assert inertia == engine.inertia(case.put(centers), labels.copy()) == case.inertia(centers)
    potentials = case.weights / engine.data.weight_scale * case.squares(centers).min(axis=1)
    assert inertia == pytest.approx(potentials.sum() * engine.inertia_scale)


def test_the_inertia_is_rounded_as_the_exact_one_is(backend):
    """Weights move it in small steps across the point where its last bit changes."""
    X, weights = rows_for(backend, 60, 12), weights_for(60, decades=1)
    case, centers, found = Case(backend, X, weights), X[:3] + 0.1, set()
    squares = case.squares(centers).min(axis=1)
    edge = round_to_bits(weights @ squares, 33) + math.ulp(weights @ squares) * 2**19
    for n_steps in -1000, -4, 4, 1000:
        weights[0] += (edge * (1 + n_steps * 2.0**-52) - math.fsum(weights * squares)) / squares[0]
        inertia = backend.engine(X, weights).label(backend.put(centers))[1]
        assert inertia * (1 + backend.is_spherical) == round_to_bits(
            math.fsum(weights * squares), 33
        )
        found.add(inertia)
    assert len(found) == 2


def test_rows_are_measured_to_the_centres_that_their_labels_name(case):
    engine, old, new = case.engine, _some_centers(case), _some_centers(case, 5)
    labels = engine.nearest(case.put(old))
    squares = case.squares(new)[np.arange(200), case.nearest(old)]
    expected = case.weights / engine.data.weight_scale @ squares * engine.inertia_scale
    assert engine.inertia(case.put(new), labels) == pytest.approx(expected, rel=1e-9)


def test_changes_count_only_rows_with_weight(case):
    engine, has_weight = case.engine, case.weights > 0
    old, new = _some_centers(case), _some_centers(case, 5)
    n_changed = engine.count_changes(engine.nearest(case.put(old)), engine.nearest(case.put(new)))
    assert n_changed == np.count_nonzero((case.nearest(old) != case.nearest(new)) & has_weight)


def test_rows_are_drawn_by_their_distance_from_any_seeds(case):
    uniforms = uniforms_for(100)
    for seeds in _some_centers(case)[:2], _some_centers(case), _some_centers(case, 5):
        drawn = case.engine.draw_by_distance(case.put(seeds), case.put(uniforms))
        potentials = ArrayEngine(case.rows, case.weights).potentials(case.as_points(seeds))
        check_draw(drawn, potentials, uniforms)
        assert_array_equal(to_host(drawn), draw_weighted(potentials, uniforms))


def test_a_subset_has_only_the_weights_that_it_is_given(backend):
    X, indices = rows_for(backend, 200, 40, np.float32), np.arange(150) * 7 % 120
    engine, weights = backend.engine(X, weights_for(200)), weights_for(150)
    for chosen, given in (slice(50, None), None), (indices, weights):
        placed = chosen if isinstance(chosen, slice) else backend.put(chosen)
        part = Case(backend, X[chosen], given, engine.subset(placed, backend.put(given)))
        assert (part.engine.xp, part.engine.dtype) == (engine.xp, engine.dtype)
        assert part.engine.label(backend.put(X[:5]))[1] == part.inertia(X[:5])
        part.check_passes([X[:5]])


def test_rows_and_other_points_become_centres(case):
    engine, indices, points = case.engine, np.array([7, 199, 7]), mixture(4, case.rows.shape[1], 2)
    assert engine.dtype == np.float32
    taken, centers = engine.take(case.put(indices)), engine.as_centers(case.put(points))
    assert_array_equal(to_host(taken), case.rows[indices].astype(np.float32), strict=True)
    assert_array_equal(to_host(centers), case.as_centers(points), strict=True)
    assert taken.flags.c_contiguous


def test_the_pilot_sample_is_the_array_engines(backend):
    X, weights = rows_for(backend, 400, 8) + np.eye(8)[0], weights_for(400)
    case = Case(backend, X, weights)
    pilot, expected = case.engine.pilot, ArrayEngine(case.rows, weights).pilot
    assert len(pilot.rows) == np.count_nonzero(weights)
    assert expected.origin.any()
    assert_array_equal(to_host(pilot.origin), expected.origin)
    squares = reference.squared_distances(case.rows[weights > 0], [expected.origin])
    assert_allclose(pilot.squared_radii, squares[:, 0], rtol=1e-9)


@pytest.mark.parametrize(("n_rows", "n_features"), [(200, 3), (30, 203)])
def test_a_batchs_means_are_plain_ones(backend, n_rows, n_features):
    X, weights = rows_for(backend, n_rows, n_features, np.float32), weights_for(n_rows, decades=1)
    case, centers = Case(backend, X, weights * 1000), X[[0, 2, 2, 3, 4]]
    found, expected = case.engine.batch_means(backend.put(centers)), case.plain_means(centers)
    assert_allclose(found.weights, np.bincount(case.nearest(centers), case.weights, 5), rtol=1e-12)
    assert found.inertia() == case.inertia(centers)
    means = to_host(found.means)
    if found.cells is not None:
        values, means = means, np.where(found.weights[:, None] > 0, 0, centers)
        means[tuple(map(to_host, found.cells))] = values
    assert_array_equal(means, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_after_a_batchs_means_its_rows_are_labelled_as_by_the_engine(backend, dtype):
    X = rows_for(backend, 300, 40, np.float32)
    case, centers = Case(backend, X), (X[:6] * 0.9).astype(dtype)
    labels, inertia = case.engine.batch_means(backend.put(X[:6])).label(backend.put(centers))
    assert_array_equal(case.read(labels), case.nearest(centers))
    assert inertia == case.engine.label(backend.put(centers))[1]
