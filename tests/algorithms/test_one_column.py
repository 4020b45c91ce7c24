from fractions import Fraction
from functools import cache

import numpy as np
import pytest

from gpukmeans import KMeans, elbow
from gpukmeans.algorithms import one_column
from gpukmeans.core.arrays import to_host
from gpukmeans.core.segments import last_segments
from tests.support.backends import loopback_cluster

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PLAIN = {"device": "cpu", "engine": "array"}
KINDS = {
    "heavy tail": lambda rng, n: rng.lognormal(0, 2, n),
    "offset": lambda rng, n: rng.normal(size=n) + 1e9,
    "far outliers": lambda rng, n: np.append(rng.normal(size=n - 3), [-1e30, 1e12, 1e100]),
    "far groups": lambda rng, n: rng.normal(size=n) + 1e9 * rng.integers(-1, 2, n),
    "whole numbers": lambda rng, n: rng.integers(12, size=n) * 1.0,
    "tiny": lambda rng, n: rng.normal(size=n) * 1e-100,
}


def _optimum(values, weights, n_clusters):
    """By trying every cut, in exact arithmetic."""
    pairs = [(Fraction(x), Fraction(w)) for x, w in sorted(zip(values, weights, strict=True)) if w]
    sums = np.cumsum([(0, 0, 0)] + [(w, w * x, w * x * x) for x, w in pairs], axis=0)

    @cache
    def inertia(first, end):
        weight, moment, squares = sums[end] - sums[first]
        return squares - moment**2 / weight

    @cache
    def best(end, count):
        if count == 1:
            return inertia(0, end)
        return min(best(cut, count - 1) + inertia(cut, end) for cut in range(count - 1, end))

    return float(best(len(pairs), n_clusters))


def _column(kind, n_rows, is_weighted):
    rng = np.random.default_rng(n_rows)
    weights = rng.lognormal(0, 2, n_rows) * (np.arange(n_rows) % 5 > 0)
    return KINDS[kind](rng, n_rows)[:, None], weights if is_weighted else np.ones(n_rows)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_default_fit_and_a_sweep_find_the_optimum_in_rising_order(kind, is_weighted):
    X, weights = _column(kind, 43, is_weighted)
    model = KMeans(7).fit(X, sample_weight=weights)
    assert model.inertia_ == pytest.approx(_optimum(X[:, 0], weights, 7), rel=1e-9, abs=0)
    assert (np.diff(model.cluster_centers_[:, 0]) > 0).all()
    swept = elbow(X, [4, 7], sample_weight=weights)
    assert swept.inertias[0] == pytest.approx(_optimum(X[:, 0], weights, 4), rel=1e-9, abs=0)
    assert swept.model(7).cluster_centers_.tobytes() == model.cluster_centers_.tobytes()


@pytest.mark.parametrize("n_values", [1, 2, 3, 64, 65, 300])
def test_the_kernel_makes_the_same_choices(n_values):
    from gpukmeans.engines.cpu import batch

    rng = np.random.default_rng(0)
    values = np.sort([make(rng, 303)[-n_values:] for make in KINDS.values()])
    arguments = values, rng.integers(3, size=values.shape) / 3, min(n_values, 9)
    assert (batch.last_segments(*arguments) == last_segments(*arguments)).all()


def test_few_distinct_values_give_repeated_centres():
    model = KMeans(5).fit([[3.0], [1.0], [3.0], [1.0], [2.0], [9.0]], None, [1, 1, 1, 1, 1, 0])
    assert model.inertia_ == 0
    assert set(model.cluster_centers_[:, 0]) == {1, 2, 3}
    assert (np.diff(model.cluster_centers_[:, 0]) >= 0).all()


def test_given_centres_keep_their_order():
    X = [[0.0], [1.0], [10.0], [11.0]]
    assert KMeans(2, init=[[9], [2]], refine=True).fit(X).labels_.tolist() == [1, 1, 0, 0]


def test_a_sweep_never_rises_where_centres_are_rounded():
    for seed in range(10):
        X = (2**23 + np.random.default_rng(seed).integers(14, size=(30, 1))).astype(np.float32)
        assert (np.diff(elbow(X, range(1, 12)).inertias) <= 0).all()


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(one_column, "_MAX_VALUES", 64)
    monkeypatch.setattr(one_column, "_MAX_ROWS_TO_SORT", 200)
    monkeypatch.setattr(one_column, "_SAMPLE_SIZE", 100)
    monkeypatch.setattr(one_column, "_N_FAR_ROWS", 10)


@pytest.mark.parametrize("max_sorted", [2**21, 9000])
@pytest.mark.parametrize("kind", KINDS)
def test_a_summary_ends_near_the_optimum(kind, max_sorted, monkeypatch):
    X, weights = _column(kind, 12_000, True)
    optimum = KMeans(7).fit(X, sample_weight=weights).inertia_
    monkeypatch.setattr(one_column, "_MAX_VALUES", 1000)
    monkeypatch.setattr(one_column, "_MAX_ROWS_TO_SORT", max_sorted)
    monkeypatch.setattr(one_column, "_SAMPLE_SIZE", 3000)
    monkeypatch.setattr(one_column, "_N_FAR_ROWS", 200)
    margin = 1e-3 if max_sorted > len(X) else 0.02
    assert optimum <= KMeans(7).fit(X, sample_weight=weights).inertia_ <= optimum * (1 + margin)


def _bits(X, weights, **params):
    model = KMeans(5, **params).fit(X, sample_weight=weights)
    return to_host(model.cluster_centers_).tobytes(), model.inertia_


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("n_rows", [50, 150, 300])
def test_one_result_on_every_engine(backend, n_rows):
    X, weights = _column("heavy tail", n_rows, True)
    assert _bits(X, weights, **backend.params) == _bits(X, weights, **PLAIN)


@pytest.mark.usefixtures("small_limits")
def test_one_result_on_dask_workers():
    da = pytest.importorskip("dask.array")
    with loopback_cluster(processes=False) as cluster, cluster.get_client():
        for n_rows in 50, 150, 300:
            X, weights = _column("heavy tail", n_rows, True)
            assert _bits(da.from_array(X, 40), weights, **PLAIN) == _bits(X, weights, **PLAIN)
