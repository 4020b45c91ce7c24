"""The four promises, on each engine, over seeded awkward problems."""

import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans
from tests.support import reference
from tests.support.awkward import KINDS, make_problem

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def _problem(backend, seed):
    if not backend.is_slow:
        return make_problem(seed)
    if seed >= 2 * len(KINDS):
        pytest.skip("a slow backend takes each kind of problem twice")
    return make_problem(seed, max_rows=240, max_clusters=40)


@pytest.mark.parametrize("seed", range(70))
def test_fit_is_exact_true_and_the_same_on_every_engine(backend, seed):
    X, centers, weights = _problem(backend, seed)
    X.flags.writeable = False
    params = {"init": centers, "max_iter": 3 if backend.is_slow else 12}
    model = backend.kmeans(len(centers), **params).fit(X, sample_weight=weights)
    found = model.cluster_centers_

    squares = reference.squared_distances(X, found)
    assert_array_equal(model.labels_, squares.argmin(axis=1))
    assert_array_equal(model.predict(X), model.labels_)

    assert type(model.inertia_) is float
    assert model.inertia_ == pytest.approx(reference.inertia(X, found, weights), rel=1e-9, abs=0)
    assert model.inertia_ == -model.score(X, sample_weight=weights)
    assert_allclose(model.transform(X), np.sqrt(squares), rtol=1e-4 if X.itemsize == 4 else 1e-9)
    assert not model.transform(found).diagonal().any()

    plain = KMeans(len(centers), **params, device="cpu", engine="array").fit(X, None, weights)
    assert found.tobytes() == plain.cluster_centers_.tobytes()
    assert model.n_iter_ == plain.n_iter_


@pytest.mark.parametrize("make_state", [int, np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_one_seed_gives_the_same_bits(backend, make_state, init):
    X = reference.mixture(120 if backend.is_slow else 3000, 5, 6, np.float32)
    global_state = np.random.get_state()[1].copy()  # noqa: NPY002
    fits = [
        backend.kmeans(4, init=init, n_init=1, max_iter=4, random_state=make_state(seed)).fit(X)
        for seed in [7, 7, 8]
    ]
    assert fits[0].cluster_centers_.tobytes() == fits[1].cluster_centers_.tobytes()
    assert fits[0].inertia_ == fits[1].inertia_
    assert fits[0].cluster_centers_.tobytes() != fits[2].cluster_centers_.tobytes()
    backend.kmeans(2, init=init, n_init=1, max_iter=1).fit(X)
    assert_array_equal(np.random.get_state()[1], global_state)  # noqa: NPY002


@pytest.mark.parametrize(("n_features", "n_clusters"), [(3, 12), (40, 70), (600, 300)])
def test_the_thread_count_changes_no_bit(use_threads, n_features, n_clusters):
    X = reference.mixture(1_200_000 // (n_features + 20), n_features, 9, spread=0.5)
    weights = np.random.default_rng(0).random(len(X))
    results = set()
    for n_threads in [1, 2, 8] + [8] * (17 if n_features == 3 else 0):
        use_threads(n_threads)
        model = KMeans(n_clusters, max_iter=5, random_state=0, device="cpu", engine="compiled")
        model.fit(X, sample_weight=weights)
        results.add((model.cluster_centers_.tobytes(), model.labels_.tobytes(), model.inertia_))
    assert len(results) == 1


def _peak_bytes(call):
    call()  # loads the kernels
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("engine", ["array", "compiled"])
def test_no_matrix_of_rows_by_clusters_is_made(engine):
    X = reference.mixture(50_000, 4, 9, np.float32)
    model = KMeans(1000, init=X[:1000], max_iter=1, device="cpu", engine=engine)
    assert _peak_bytes(lambda: model.fit(X).score(X)) < len(X) * 1000 / 3


@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize(("dtype", "max_copies"), [(np.uint8, 0.6), (np.float16, 1.2)])
def test_narrow_types_are_not_widened(engine, dtype, max_copies):
    X = np.tile(reference.mixture(1000, 512, 9, dtype), (60, 1))
    model = KMeans(3, max_iter=1, random_state=0, device="cpu", engine=engine)
    assert _peak_bytes(lambda: model.fit(X)) < max_copies * X.nbytes
