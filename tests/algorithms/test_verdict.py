import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.preprocessing import scale

from gpukmeans import elbow
from tests.support.blobs import documents, grid_blobs


def _correlated(rng, shape):
    return 0.8 * rng.normal(size=(shape[0], 1)) + 0.6 * rng.normal(size=shape)


WITHOUT_CLUSTERS = {
    "uniform": lambda rng, shape: rng.random(shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 2, shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(2, shape),
    "correlated": _correlated,
    "correlated and skewed": lambda rng, shape: np.exp(_correlated(rng, shape) / 2),
    "counts": lambda rng, shape: rng.poisson(0.7, shape),
    "ratings": lambda rng, shape: (3 + 0.8 * _correlated(rng, shape)).round().clip(1, 5),
}
REAL = [
    (load_iris, {2, 3}, {"clear"}),
    (load_wine, {3}, {"clear", "weak"}),
    (load_breast_cancer, {2}, {"weak"}),
]


@pytest.mark.parametrize("kind", WITHOUT_CLUSTERS)
def test_data_without_clusters_has_none(kind):
    rng, verdicts = np.random.default_rng(0), []
    for shape in (500, 1), (500, 2), (60, 3), (1000, 5), (150, 50):
        X = WITHOUT_CLUSTERS[kind](rng, shape)
        verdicts += [elbow(X).verdict, elbow(np.vstack([X, X.sum(axis=0)])).verdict]
    assert "clear" not in verdicts
    assert verdicts.count("none") >= 8


def test_gaps_that_chance_leaves_between_few_rows_are_no_clusters():
    draws = np.random.default_rng(0).random((40, 100, 1))
    assert sum(elbow(X, range(1, 21)).verdict == "none" for X in draws) >= 37


def test_neither_copies_nor_weights_are_evidence():
    X = np.random.default_rng(0).random((80, 2))
    assert elbow(np.repeat(X, 30, axis=0)).verdict == "none"
    assert elbow(np.repeat(X.round(2) // 0.03, 30, axis=0)).verdict == "none"
    assert elbow(X, sample_weight=np.full(80, 1e6)).verdict == "none"


@pytest.mark.parametrize("n_features", [2, 3, 40])
def test_even_directions_have_no_clusters(n_features):
    X = np.random.default_rng(0).normal(size=(3000, n_features))
    assert elbow(X, metric="cosine").verdict == "none"


def test_common_words_in_short_texts_are_no_topics():
    rng, chances = np.random.default_rng(0), 1 / np.arange(3, 200)
    X = rng.multinomial(1 + rng.poisson(5, 1500), chances / chances.sum())
    assert elbow(scipy.sparse.csr_array(X), metric="cosine").verdict == "none"


@pytest.mark.parametrize(("load", "right_ks", "verdicts"), REAL)
def test_real_tables_get_one_k_in_any_range(load, right_ks, verdicts):
    X = scale(load().data)
    result = elbow(X, range(1, 21))
    assert result.k in right_ks
    assert result.verdict in verdicts
    for ks in range(1, 10), range(result.k, 7), range(1, result.k + 1):
        assert elbow(X, ks).k == result.k


@pytest.mark.parametrize(("load", "right_ks", "verdicts"), REAL)
@pytest.mark.parametrize("far", [25, 1e6])
def test_a_stray_row_only_takes_a_cluster(load, right_ks, verdicts, far):
    X = scale(load().data)
    result = elbow(np.vstack([X, np.full(X.shape[1], far)]))
    assert result.k - 1 in right_ks
    assert result.verdict in verdicts
    assert f"Row {len(X)} lies far" in result.reason


def test_a_stray_row_is_named_even_if_it_takes_no_cluster():
    result = elbow(np.vstack([[5, 5], grid_blobs(4, 3000)[0]]))
    assert (result.k, result.verdict) == (4, "clear")
    assert result.reason.endswith("Row 0 lies far from the rest.")


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_totals_that_were_standardised_with_the_rest_only_take_a_cluster(load):
    X = load().data
    result = elbow(scale(np.vstack([X, X.sum(axis=0)])))
    assert result.k - 1 == elbow(scale(X)).k
    assert f"Row {len(X)} lies far" in result.reason
    assert "before any scaling" in result.reason


def test_groups_that_lie_apart_need_no_bend():
    petal_lengths = elbow(load_iris().data[:, [2]])
    assert (petal_lengths.k, petal_lengths.verdict) == (2, "weak")
    too_late = elbow(grid_blobs(4)[0], range(5, 10))
    assert (too_late.k, too_late.verdict) == (5, "weak")
    assert "hardly bends" in too_late.reason


@pytest.mark.parametrize(("size", "distance"), [(300, 6), (100, 8), (30, 12)])
@pytest.mark.parametrize("n_features", [1, 5])
def test_a_small_group_beside_a_large_one_is_found(size, distance, n_features):
    X = np.random.default_rng(0).normal(size=(10_000, n_features))
    X[:size, 0] += distance
    result = elbow(X)
    labels = result.model().labels_
    assert result.verdict != "none"
    assert size <= np.count_nonzero(labels == labels[0]) < 1.3 * size


def test_one_gap_does_not_vouch_for_slices_of_a_flat_group():
    for X in np.random.default_rng(0).uniform(0, 1, (5, 300, 1)):
        X[:100] = 0.2 * X[:100] - 0.8
        result = elbow(X)
        assert result.verdict == "weak" or (result.k, result.verdict) == (2, "clear")


def test_a_slope_that_chance_makes_steep_does_not_cut_the_range_short():
    X = np.tile(scale(load_iris().data), (3, 1))
    default, wider = elbow(X), elbow(X, range(2, 16))
    assert (default.k, default.verdict) == (wider.k, wider.verdict) == (2, "clear")


@pytest.mark.parametrize("n_large", [1, 2])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_a_far_group_is_a_cluster_however_small_its_share(n_large, kind):
    X = np.random.default_rng(0).normal(size=(20_000, 5))
    X[::2, 0] += 8 * (n_large - 1)
    X[:20, 1:] += 40
    result = elbow(kind(X), range(1, 5))
    assert (result.k, result.verdict) == (n_large + 1, "clear")
    assert result.smallest_sizes[n_large] == 20
    assert "and 17 more lie together, far from the rest" in result.reason


def test_far_rows_that_are_scattered_are_no_group():
    X = np.random.default_rng(0).normal(size=(20_000, 30))
    X[:20] *= 40
    result = elbow(X, range(1, 6))
    assert result.verdict == "none"
    assert "and 17 more lie far from the rest" in result.reason


def test_a_far_group_too_small_to_test_is_named():
    X = np.random.default_rng(0).normal(size=(3000, 1))
    X[:6] += 30
    assert "and 3 more lie far from the rest" in elbow(X).reason


def test_a_shallow_valley_is_weak_however_many_rows_show_it():
    X = np.random.default_rng(0).normal(size=(20_000, 2))
    X[::2, 0] += 2.7
    result = elbow(X)
    assert (result.k, result.verdict) == (2, "weak")


def test_clusters_of_two_or_three_rows_show_no_valleys():
    for X in np.random.default_rng(0).normal(size=(10, 32, 3)):
        assert elbow(X, range(1, 21)).verdict == "none"


def test_a_few_rows_far_apart_are_clear():
    result = elbow(grid_blobs(3, 4, spread=0.02)[0])
    assert (result.k, result.verdict) == (3, "clear")


def test_weights_decide_where_the_rows_are_dense():
    X = np.random.default_rng(0).uniform(-1, 1, (6000, 2))
    weights = np.exp(-20 * ((abs(X) - 0.5) ** 2).sum(axis=1))
    for n_rows in 1000, 6000:  # all rows, and a sample
        result = elbow(X[:n_rows], sample_weight=weights[:n_rows])
        assert (result.k, result.verdict) == (4, "clear")


@pytest.mark.parametrize("columns", [["id"], ["id", "age"]])
def test_batches_of_ids_are_not_clear(columns):
    rng = np.random.default_rng(0)
    ids = np.arange(300) + 10_000 * (np.arange(300) // 100)
    result = elbow(pd.DataFrame({"id": ids, "age": rng.normal(40, 9, 300)})[columns])
    assert result.verdict == "weak"
    assert "may be an id" in result.reason


def test_whole_numbers_that_other_columns_bear_out_are_clear():
    rng, groups = np.random.default_rng(0), np.arange(300) % 3
    X = (rng.normal(size=(300, 2)) + groups[:, None] * [8, 2]) * [10_000, 10]
    result = elbow(X.round())
    assert (result.k, result.verdict) == (3, "clear")
    assert "Column 0 holds 100% of the variance" in result.reason


def test_sparse_rows_get_the_verdict_of_dense_ones():
    X = documents(600, 800, 30)
    X = X[X.any(axis=1)]
    dense, sparse = (elbow(rows, metric="cosine") for rows in (X, scipy.sparse.csr_array(X)))
    assert (sparse.k, sparse.verdict, sparse.reason) == (4, "clear", dense.reason)
    np.testing.assert_allclose(sparse.silhouettes[:4], dense.silhouettes[:4])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_every_backend_gives_the_same_verdict(backend, metric):
    X = np.vstack([grid_blobs(3, 20, spread=0.05)[0] - 0.4, [-40, -40]])
    params = {"ks": range(2, 5), "metric": metric, "sample_weight": 1 + np.arange(61) % 2}
    result = elbow(backend.put(X), **params, **backend.params)
    assert result.is_clear
    expected = elbow(X, **params, device="cpu", engine="array")
    assert repr(result) == repr(expected)
    np.testing.assert_array_equal(result.silhouettes, expected.silhouettes)
