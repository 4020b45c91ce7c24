import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.core.arrays import to_host
from tests.support.awkward import make_drift
from tests.support.backends import assigned
from tests.support.contract import SHAPES, Case, rows_for, weights_for
from tests.support.reference import mixture


@pytest.mark.parametrize(("n_rows", "n_features", "n_clusters"), SHAPES)
@pytest.mark.parametrize(
    ("dtype", "is_weighted"), [(np.float32, False), (np.float64, True)], ids=["f32", "f64-weighted"]
)
def test_passes_give_exact_labels_and_the_same_bits(
    backend, n_rows, n_features, n_clusters, dtype, is_weighted
):
    X = rows_for(backend, n_rows, n_features, dtype)
    case = Case(backend, X, weights_for(n_rows) if is_weighted else None)
    case.check_passes([X[:n_clusters]], n_passes=3 if backend.is_slow else 8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_means_are_correctly_rounded_after_a_huge_row_has_come_and_gone(
    backend, dtype, is_weighted
):
    X = mixture(120, 3, 2, dtype) * dtype(1e-3)
    X[0] = 1e30
    case, centers = Case(backend, X, weights_for(120) if is_weighted else None), X[[0, 2, 3]]
    found = assigned(case.engine, X[[1, 2, 3]]).step(backend.put(centers))
    assert_array_equal(to_host(found.means), case.exact_means(case.nearest(centers), centers))


@pytest.mark.parametrize(("n_features", "n_clusters"), [(2, 5), (2, 260), (48, 5), (48, 140)])
def test_centres_may_jump_and_return(backend, n_features, n_clusters):
    X = rows_for(backend, 300 if backend.is_slow else 500, n_features, np.float32)
    first = X[:n_clusters].copy()
    jumped, far = first.copy(), first.copy()
    jumped[1], far[0] = X[-1], 1e30
    Case(backend, X).check_passes([first, jumped, first, far, first, first[::-1].copy()])


@pytest.mark.parametrize(("n_features", "n_clusters"), [(1, 300), (9, 200), (40, 5), (130, 70)])
def test_bounds_hold_while_centres_creep(backend, n_features, n_clusters):
    if backend.is_spherical:
        pytest.skip("these rows all have one direction")
    is_brief = backend.is_slow or backend.is_sparse
    X, series = make_drift(0, n_features, n_clusters, 150 if is_brief else 600)
    case = Case(backend, X)
    assignment = case.engine.assignment(backend.put(series[0]))
    for centers in series[-10::2] if backend.is_slow else series:
        assignment.step(backend.put(centers))
        assert_array_equal(case.read(assignment.labels), case.nearest(centers))


@pytest.mark.parametrize("n_features", [3, 40])
def test_ties_go_to_the_lowest_index(backend, n_features):
    n_rows = 100 if backend.is_slow else 400
    X = np.random.default_rng(0).integers(2, size=(n_rows, n_features)).astype(np.float32)
    X += backend.is_spherical  # so that every row has a direction
    case, centers = Case(backend, X), np.concatenate([X[:70], X[:70]])
    case.check_nearest(centers)
    case.check_passes([centers[::-1].copy(), centers])


def test_each_starts_afresh_and_outlasts_the_engines_other_passes(backend):
    X = rows_for(backend, 300, 45, np.float32)
    case = Case(backend, X)
    for n_clusters, n_others in (3, 40), (40, 3), (3, 2):
        case.engine.seeder(backend.put(np.array([0]))).screen(backend.put(case.rows[1:3]))
        assignment, first = case.check_passes([X[:n_clusters]]), case.expect(X[:n_clusters])
        case.check_nearest(X[-n_others:])
        found = assignment.step(backend.put(first.means))
        case.check_pass(assignment, found, case.expect(first.means, first.labels))
        del assignment


def _check_step(case, assignment, centers, min_shift, max_passes, old_labels=-1):
    """However many passes a step makes, it ends as single ones do, and skips no stop."""
    found = assignment.step(case.put(centers), min_shift=min_shift, max_passes=max_passes)
    assert 1 <= found.n_passes <= max_passes
    last = case.expect(centers, old_labels)
    for _ in range(found.n_passes - 1):
        assert last.n_changed > 0
        assert last.n_filled == len(centers)
        assert last.shift > min_shift
        last = case.expect(last.means, last.labels)
    case.check_pass(assignment, found, last)
    return last


@pytest.mark.parametrize("n_features", [2, 20])
def test_several_passes_stop_at_their_limit_a_small_shift_or_no_change(backend, n_features):
    X = mixture(100, n_features, 1, np.float32, spread=0, seed=5)
    case, start = Case(backend, X), X[:4]
    passes = [case.expect(start)]
    while passes[-1].n_changed:
        passes.append(case.expect(passes[-1].means, passes[-1].labels))
    assert len(passes) > 3
    for min_shift, max_passes in (0.0, 2), (passes[1].shift * (1 + 1e-6), 50), (0.0, 50):
        assignment = case.engine.assignment(backend.put(start))
        last = _check_step(case, assignment, start, min_shift, max_passes)
    while last.n_changed:
        last = _check_step(case, assignment, last.means, 0.0, 50, last.labels)
    nudged = last.means * np.float32(1.0001)
    last = _check_step(case, assignment, nudged, 0.0, 50, last.labels)
    assert last.n_changed == 0 < last.shift


@pytest.mark.parametrize(("middle", "n_passes"), [(50, 1), (0, 2)], ids=["at-once", "later"])
def test_several_passes_stop_at_an_empty_cluster(backend, middle, n_passes):
    X, start = (np.c_[xs, [100] * len(xs)] for xs in ([-1.5, -1, 1, 1.5], [-2.9, middle, 2.9]))
    case, centers, labels = Case(backend, X), start, -1
    assignment = case.engine.assignment(backend.put(start))
    for _ in range(n_passes):
        last = _check_step(case, assignment, centers, 0.0, 50, labels)
        centers, labels = last.means, last.labels
        if last.n_filled < 3:
            break
    assert last.n_filled == 2
    assert last.n_changed > 0


@pytest.mark.parametrize("n_features", [3, 40])
def test_far_rows_come_in_order_and_can_fill_empty_clusters(backend, n_features):
    X = np.random.default_rng(0).integers(3, size=(120, n_features)).astype(float)
    X[:, 0], X[:, 4:] = 1, 0  # many rows are equally far, and some on their centres
    case, centers = Case(backend, X, weights_for(120)), X[[0, 0, 2, 2, 3]]
    assignment, labels = assigned(case.engine, centers), case.nearest(centers)
    weights = to_host(assignment.cluster_weights()) * case.engine.data.weight_scale
    assert_allclose(weights, np.bincount(labels, case.weights, 5), rtol=1e-12)

    squares = case.squares(centers).min(axis=1) * (case.weights > 0)
    order = np.argsort(-squares, kind="stable")[: np.count_nonzero(squares > 1e-20)]
    assert len(order) < case.engine.data.n_positive
    for count in 1, 7, 200:
        assert_array_equal(to_host(assignment.farthest(count)), order[:count])

    moved = labels.copy()
    moved[order[:2]] = 1, 3
    means = assignment.means_if_moved(backend.put(order[:2]), backend.put(np.array([1, 3])))
    assert_array_equal(to_host(means), case.exact_means(moved, centers))
    found = assignment.step(backend.put(centers))
    case.check_pass(assignment, found, case.expect(centers, labels))  # nothing has really moved
