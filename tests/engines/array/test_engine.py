"""The array engine's products and ties, above all on a GPU."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

from gpukmeans import KMeans
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.inputs.read import read_data
from tests.support import reference
from tests.support.backends import assigned, strict_gpu


@pytest.mark.parametrize(("n_rows", "n_clusters"), [(20_000, 64), (1500, 1500)])
def test_labels_stay_exact_once_products_round_to_tf32(n_rows, n_clusters):
    X = np.random.default_rng(0).random((n_rows, 8), np.float32)
    expected = reference.nearest(X, X[:n_clusters])
    with strict_gpu() as cupy:
        engine = ArrayEngine(cupy.asarray(X))
        for uses_tf32 in False, True:
            cupy.machine.arithmetic.uses_tf32 = uses_tf32
            assert_array_equal(engine.nearest(engine.rows[:n_clusters]).get(), expected)


def _tied_problem(kind, n_rows, n_features, n_clusters):
    rng = np.random.default_rng(0)
    if kind in ("lattice", "tenths"):
        X = rng.integers(2, size=(n_rows, n_features)) * (1 if kind == "lattice" else 0.1)
    else:
        X = rng.random((n_rows, n_features))
    X = X.astype(np.float32)
    return X, X[np.arange(n_clusters) // 2 if kind == "twins" else np.arange(n_clusters)]


def _operations(X, centers):
    with strict_gpu() as cupy:
        engine, centers = ArrayEngine(cupy.asarray(X)), cupy.asarray(centers)
        engine.nearest(centers[:1])
        before = cupy.machine.operations
        engine.nearest(centers)
        return cupy.machine.operations - before


@pytest.mark.parametrize("kind", ["noise", "lattice", "twins"])
def test_no_column_costs_a_launch(kind):
    assert _operations(*_tied_problem(kind, 8192, 500, 32)) < 150


@pytest.mark.parametrize(
    ("kind", "most"), [("noise", 25), ("lattice", 25), ("twins", 50), ("tenths", 50)]
)
def test_a_chunk_of_scores_takes_few_launches(kind, most):
    X, centers = _tied_problem(kind, 2**15, 100, 1024)
    assert _operations(X, centers) - _operations(X[: 2**14], centers) <= 2 * most


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["lattice", "twins", "tenths"])
def test_many_ties_go_to_the_first_of_the_nearest(backend, kind, dtype, metric):
    if backend.is_slow:
        pytest.skip("needs thousands of ties")
    X, centers = _tied_problem(kind, 20_000, 24, 40)
    X, centers = (values.astype(float).round(1).astype(dtype) for values in (X, centers))
    models = backend.kmeans(1, metric=metric), KMeans(1, engine="compiled", metric=metric)
    for model in models:
        model.fit(X[:1]).cluster_centers_ = centers
    labels, expected = (model.predict(X) for model in models)
    assert_array_equal(labels, expected if metric == "cosine" else reference.nearest(X, centers))


@pytest.mark.parametrize("flaw", ["a row", "a centre", "too wide"])
def test_a_lattice_is_trusted_only_where_nothing_rounds(flaw):
    X, centers = _tied_problem("lattice", 4000, 12, 40)
    if flaw == "a row":
        X[-500:, 1] = 0.5 + 2.0**-24
    elif flaw == "a centre":
        centers[:, 1] *= 1 - np.arange(40, dtype=np.float32) % 2 * 2.0**-24
    else:
        X[::3, 0] += 2**13
        centers[::2, 0] += 2**13
    assert_array_equal(ArrayEngine(X).nearest(centers), reference.nearest(X, centers))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_bounds_spare_most_rows_once_the_centres_barely_move(form):
    X = reference.mixture(5000, 20, 6, np.float32)
    centers = KMeans(6, random_state=0, engine="array").fit(X).cluster_centers_
    engine = (ArrayEngine if form is np.asarray else SparseEngine)(read_data(form(X)).rows)
    assignment = assigned(engine, centers)
    with mock.patch.object(engine, "relabel", wraps=engine.relabel) as relabel:
        assignment.step(moved := centers + np.float32(0.01))
    assert len(relabel.call_args.args[1]) < len(X) / 10
    assert_array_equal(assignment.labels, reference.nearest(X, moved))


@pytest.mark.parametrize("n_features", [2, 20])
def test_a_centre_whose_score_overflowed_can_come_back(n_features):
    X = reference.mixture(300, n_features, 2, np.float32)
    assignment = assigned(ArrayEngine(X), np.stack([X[0], np.full_like(X[0], 1e25)]))
    assignment.step(X[:2])
    assert_array_equal(assignment.labels, reference.nearest(X, X[:2]))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("n_features", "n_clusters", "offset"), [(3, 9, 0), (30, 60, 0), (30, 9, 99)]
)
def test_threads_change_no_bit_and_leave_blas_as_it_was(
    use_threads, form, n_features, n_clusters, offset
):
    X = form(
        reference.mixture(90_000 if n_features < 9 else 32_000, n_features, 9, spread=0.5) + offset
    )
    results, blas = set(), threadpool_info()
    for engine, n_threads in ("compiled", 1), ("array", 1), ("array", 4):
        use_threads(n_threads)
        model = KMeans(n_clusters, max_iter=8, random_state=0, engine=engine).fit(X)
        results.add((model.cluster_centers_.tobytes(), model.labels_.tobytes(), model.inertia_))
    assert len(results) == 1
    assert threadpool_info() == blas
