import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd, shift_tolerance
from gpukmeans.core.arrays import to_host
from tests.support import reference
from tests.support.reference import mixture


def _lloyd(backend, X, start, *arguments, weights=None, **options):
    start = backend.put(start)
    return lloyd(backend.engine(X, weights).assignment(start), start, *arguments, **options)


@pytest.mark.parametrize(("n_features", "n_clusters"), [(2, 4), (40, 20)])
def test_each_iteration_is_the_textbook_s(backend, n_features, n_clusters):
    X = mixture(100 if backend.is_slow else 2000, n_features, 5, spread=1)
    expected = reference.textbook_lloyd(X, X[:n_clusters], 300)
    steps = _lloyd(backend, X, X[:n_clusters], 300, Tolerance(0), every_pass=True)
    for step, (labels, centers) in zip(steps, expected, strict=True):
        assert_array_equal(to_host(step.assignment.labels), labels)
        assert_allclose(to_host(step.centers), centers, rtol=0, atol=1e-13)
    assert step.stop == "strict"


@pytest.mark.parametrize(("max_iter", "tolerance"), [(300, 0.0), (300, 0.05), (5, 0.0)])
def test_how_often_the_host_looks_changes_nothing(backend, max_iter, tolerance):
    X = mixture(80, 2, 3, spread=1)
    start = np.vstack([X[:3], [1e3, 1e3], [2e3, 2e3]])  # two clusters start empty
    results, start, limit = set(), backend.put(start), Tolerance(tolerance, 1e-3)
    for every_pass in True, False:
        assignment = backend.engine(X).assignment(start)
        run = finish(lloyd(assignment, start, max_iter, limit, every_pass=every_pass))
        assert_array_equal(to_host(assignment.labels), reference.nearest(X, to_host(run.centers)))
        results.add((to_host(run.centers).tobytes(), *run[2:]))
    assert len(results) == 1


def test_empty_clusters_take_the_farthest_rows_and_that_pass_does_not_converge(backend):
    X = np.array([[0.0], [-4], [4], [3], [-3], [50]])
    start, weights = np.array([[0.0], [200], [300]]), np.array([1.0, 1, 1, 1, 1, 0])
    first = next(_lloyd(backend, X, start, 10, Tolerance(np.inf), weights=weights))
    assert to_host(first.centers).tolist() == [[0], [-4], [4]]
    assert first.stop is None


@pytest.mark.parametrize(("n_rows", "error"), [(100, 1e-9), (5000, 0.1)], ids=["all", "sampled"])
def test_tolerance_is_the_mean_variance_without_outliers_or_absent_rows(backend, n_rows, error):
    X = mixture(n_rows, 3, 4) + 1e6
    expected = pytest.approx(0.5 * X.var(axis=0).mean(), rel=error)
    assert shift_tolerance(backend.engine(X), 0.5) == expected
    assert shift_tolerance(backend.engine(np.vstack([X, [[-9999] * 3]])), 0.5) == expected
    weights = np.r_[np.ones(n_rows), np.zeros(n_rows)]
    assert shift_tolerance(backend.engine(np.vstack([X, X + 9]), weights), 0.5) == expected
