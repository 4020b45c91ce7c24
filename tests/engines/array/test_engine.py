"""The array engine's products and ties, above all on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support import reference
from tests.support.backends import strict_gpu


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


@pytest.mark.parametrize("kind", ["noise", "lattice", "twins", "tenths"])
def test_a_chunk_of_scores_takes_few_launches(kind):
    X, centers = _tied_problem(kind, 2**15, 100, 1024)
    assert _operations(X, centers) - _operations(X[: 2**14], centers) <= 2 * 25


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


def test_later_seeds_reuse_the_rows_norms():
    X = np.random.default_rng(0).random((9000, 1000), np.float32)
    with strict_gpu() as cupy:
        engine = ArrayEngine(cupy.asarray(X))
        seeder = engine.seeder_at(engine.rows[:1])
        assert engine.pilot
        assert engine.value_range
        counts, gains = [cupy.machine.operations], []
        for _ in range(2):
            gains.append(seeder.screen(engine.rows[1:4]))
            counts.append(cupy.machine.operations)
    assert_array_equal(*gains)
    assert counts[2] - counts[1] < counts[1] - counts[0]
