"""One seed gives one result, on every engine and device and on Dask."""

import numpy as np
import pytest
import scipy.sparse
from threadpoolctl import threadpool_limits

from gpukmeans import KMeans, MiniBatchKMeans, elbow
from gpukmeans.core.arrays import to_host
from tests.support.awkward import KINDS, make_problem
from tests.support.backends import BACKENDS, SPARSE_BACKENDS, loopback_cluster
from tests.support.reference import mixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PLAIN = {"device": "cpu", "engine": "array"}


def _bits(model):
    arrays = [model.cluster_centers_, model.labels_, getattr(model, "counts_", [])]
    return [to_host(array).tobytes() for array in arrays], model.inertia_


def _default_fit(X, weights, **params):
    model = KMeans(9, random_state=3, **params).fit(X, sample_weight=weights)
    return _bits(model), model.n_iter_, model.score(X)


def _restarts(X, weights, **params):
    model = KMeans(4, init="random", n_init=3, max_iter=4, random_state=3, **params)
    return _bits(model.fit(X, sample_weight=weights))


def _mini_batches(X, weights, **params):
    model = MiniBatchKMeans(5, batch_size=64, max_iter=2, random_state=3, **params)
    first = _bits(model.fit(X, sample_weight=weights)), model.n_steps_
    return first, _bits(model.partial_fit(X, sample_weight=weights))


def _sweep(X, weights, **params):
    found = elbow(X, [2, 3, 5], sample_weight=weights, random_state=3, **params)
    return found.inertias.tolist(), found.reason, _bits(found.model(5))


CALLS = pytest.mark.parametrize("call", [_default_fit, _restarts, _mini_batches, _sweep])
CASES = pytest.mark.parametrize(
    ("n_features", "dtype", "is_weighted", "metric"),
    [
        (3, np.float32, False, "euclidean"),
        (20, np.float64, True, "euclidean"),
        (20, np.float32, True, "cosine"),
    ],
)


def _rows(n_rows, n_features, dtype, is_weighted):
    weights = np.random.default_rng(1).random(n_rows) * (np.arange(n_rows) % 7 > 0)
    return mixture(n_rows, n_features, 9, dtype), weights if is_weighted else None


@pytest.fixture(params=BACKENDS + SPARSE_BACKENDS[1:])
def any_backend(request):
    with request.param() as backend:
        yield backend


@CALLS
@CASES
def test_on_every_engine(any_backend, call, n_features, dtype, is_weighted, metric):
    if any_backend.is_slow and call is not _default_fit and not any_backend.is_sparse:
        pytest.skip("the interpreter takes too long")
    X, weights = _rows(150 if any_backend.is_slow else 9000, n_features, dtype, is_weighted)
    if any_backend.is_sparse:
        X = scipy.sparse.csr_array(X * (X.min(axis=1, keepdims=True) < X))
    found = call(X, weights, metric=metric, **any_backend.params)
    assert found == call(X, weights, metric=metric, **PLAIN)


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_on_awkward_rows(backend, seed):
    if backend.is_slow and seed >= len(KINDS):
        pytest.skip("a slow backend takes each kind of problem once")
    X, centers, weights = make_problem(seed, *([100, 5] if backend.is_slow else []))
    fits = (
        KMeans(len(centers), max_iter=20, random_state=seed, **params).fit(X, None, weights)
        for params in (backend.params, PLAIN)
    )
    assert _bits(next(fits)) == _bits(next(fits))


def test_a_seed_wins_a_row_by_less_than_float32_can_tell(backend):
    """The second row's squared distances are 14 and 13 units, whose roots both round to 4."""
    X = (np.array([[0, 0, 0], [1, 2, 3], [3, 5, 3]]) * 2.0**-149).astype(np.float32)
    seeder = backend.engine(X).seeder_at(backend.put(X[:1]))
    seeder.screen(backend.put(X[2:]))
    seeder.add(0)
    assert seeder.total() == 13 * 2.0**-298


def test_a_sweep_with_any_number_of_blas_threads():
    X, found = np.random.default_rng(0).normal(size=(700, 800)), set()
    for count in 1, 2:
        with threadpool_limits(count, "blas"):
            result = elbow(X, [2, 3], device="cpu", engine="compiled")
        found.add((result.model(3).init.tobytes(), result.silhouettes.tobytes()))
    assert len(found) == 1


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster(processes=False) as cluster:
        yield cluster


@CALLS
@CASES
def test_on_dask_workers(cluster, call, n_features, dtype, is_weighted, metric):
    da = pytest.importorskip("dask.array")
    X, weights = _rows(900, n_features, dtype, is_weighted)
    with cluster.get_client():
        found = call(da.from_array(X, ((100, 1, 499, 300), -1)), weights, metric=metric, **PLAIN)
    assert found == call(X, weights, metric=metric, **PLAIN)
