"""The silhouettes, and `match_labels`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.metrics
from sklearn.datasets import load_breast_cancer
from threadpoolctl import threadpool_info, threadpool_limits

from gpukmeans import KMeans, match_labels, silhouette_samples, silhouette_score
from gpukmeans.core.arrays import to_host
from tests.support import reference
from tests.support.blobs import grid_blobs


def test_a_silhouette_worked_out_by_hand():
    # The silhouettes are (4 − 1) / 4, (3 − 1) / 3, and 0 for the row that is alone.
    assert silhouette_score([[0], [1], [4]], ["a", "a", "b"]) == pytest.approx((3 / 4 + 2 / 3) / 3)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    "sizes",
    [[700, 600], [512, 512, 512], [1, 1300, 2, 1, 200], [2] * 400 + [1] * 300],
    ids=["straddling tiles", "filling tiles", "spanning three tiles", "many in a tile"],
)
def test_equals_scikit_learn(sizes, metric):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = reference.mixture(len(labels), 5, 3) + labels[:, None] % 7
    X[3] = 0
    expected = sklearn.metrics.silhouette_samples(X, labels, metric=metric)
    assert silhouette_score(X, labels, metric=metric) == pytest.approx(expected.mean(), abs=1e-9)
    for rows in X, scipy.sparse.csr_array(X):
        assert silhouette_samples(rows, labels, metric=metric) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_on_each_device(array_backend, metric):
    X, classes = grid_blobs(5, 700, dtype=np.float32)
    given = array_backend.put(X), array_backend.put(classes)
    score = silhouette_score(*given, metric=metric, device=array_backend.params["device"])
    expected = sklearn.metrics.silhouette_samples(X.astype(float), classes, metric=metric)
    assert type(score) is float
    assert score == pytest.approx(expected.mean(), abs=1e-8)
    samples = silhouette_samples(*given, metric=metric, device=array_backend.params["device"])
    assert isinstance(samples, array_backend.xp.ndarray)
    np.testing.assert_allclose(to_host(samples), expected, atol=1e-7)


def test_samples_of_a_dask_frame_keep_its_order_or_are_refused():
    dd = pytest.importorskip("dask.dataframe")
    X, classes = grid_blobs(3)
    table = dd.from_pandas(pd.DataFrame(X, columns=["u", "v"]).assign(kind=classes), 3)
    samples = silhouette_samples(table[["u", "v"]], table.kind)
    np.testing.assert_allclose(samples, silhouette_samples(X, classes))
    table = table.shuffle("u")
    with pytest.raises(ValueError, match="persist"):
        silhouette_samples(table[["u", "v"]], table.kind)


def test_threads_change_no_bit_and_leave_blas_as_it_was():
    X, classes = grid_blobs(7, 500)
    before = threadpool_info()
    score = silhouette_score(X, classes)
    assert threadpool_info() == before
    with threadpool_limits(1):
        assert silhouette_score(X, classes) == score


def test_a_sample_is_scikit_learns():
    X, classes = grid_blobs(5)
    params = {"sample_size": 50, "random_state": 3}
    expected = sklearn.metrics.silhouette_score(X, classes, **params)
    assert silhouette_score(X, classes, **params) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("dtype", "factor", "gap"),
    [(np.float64, 1, 1e12), (np.float32, 1e19, 0), (np.float32, 1e-25, 0)],
)
def test_offsets_and_scales_lose_nothing(dtype, factor, gap):
    X, classes = grid_blobs(4, 200)
    X = (X * factor + gap * (classes[:, None] > 1)).astype(dtype)
    distances = np.sqrt(reference.squared_distances(X, X))
    expected = sklearn.metrics.silhouette_score(distances, classes, metric="precomputed")
    assert silhouette_score(X, classes) == pytest.approx(expected, abs=1e-7)


def test_equal_rows_score_zero():
    assert silhouette_score(np.ones((6, 2)), [0, 0, 0, 1, 1, 1]) == 0


def test_memory_holds_no_table_of_rows_by_clusters():
    X = reference.mixture(4000, 2, 3)
    tracemalloc.start()
    with threadpool_limits(1):
        silhouette_score(X, np.arange(4000) // 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 2000 * 8 / 3


@pytest.mark.parametrize(
    ("labels", "params", "message"),
    [
        ([0, 0, 0], {}, "Number of labels is 1"),
        ([0, 1, 2], {}, "Number of labels is 3"),
        ([0, 1], {}, "each of 3 rows"),
        ([0, 1, 1], {"metric": "manhattan"}, "one of 'euclidean', 'cosine'"),
        ([0, 1, 1], {"sample_size": 0}, "sample_size"),
    ],
)
def test_bad_input_to_the_silhouette_is_refused(labels, params, message):
    with pytest.raises(ValueError, match=message):
        silhouette_score(np.eye(3), labels, **params)


def _polars_series(values):
    return pytest.importorskip("polars").Series(values)


def test_breast_cancer_scores_the_same_however_clusters_are_numbered():
    X, y = load_breast_cancer(return_X_y=True)
    labels = KMeans(2, random_state=0).fit_predict(X)
    assert (match_labels(y, labels) == y).sum() == (match_labels(y, 1 - labels) == y).sum() == 486


def test_the_best_assignment_beats_a_greedy_one():
    # Cluster 7 has 3 a and 2 b; cluster -1 has 2 a.
    assert "".join(match_labels(list("aaabbaa"), [7] * 5 + [-1] * 2)) == "bbbbbaa"


def test_unequal_counts():
    assert "".join(match_labels(list("aaabbbba"), [0, 0, 0, 1, 1, 2, 2, 2])) == "aaabbbbb"
    assert "".join(match_labels(list("aabccc"), [1, 1, 1, 0, 0, 0])) == "aaaccc"


@pytest.mark.parametrize(
    "column",
    [pd.Series, pd.Categorical, _polars_series, pd.DataFrame, lambda v: pd.array(v, "string")],
)
def test_text_columns(column):
    assert match_labels(column(["M", "B", "B"]), [0, 1, 1]).tolist() == ["M", "B", "B"]


def test_the_result_lies_where_the_labels_do(array_backend):
    renamed = match_labels(
        array_backend.put(np.array([5, 5, 9])), array_backend.put(np.array([1, 1, 0]))
    )
    assert isinstance(renamed, array_backend.xp.ndarray)
    assert to_host(renamed).tolist() == [5, 5, 9]
    assert match_labels(list("xxy"), array_backend.put(np.array([1, 1, 0]))).tolist() == list("xxy")


@pytest.mark.parametrize(
    ("y_true", "labels", "message"),
    [
        ([0, 1], [0, 1, 1], "labels must hold one value for each of 2 rows"),
        ([], [], "y_true must hold one value for each row"),
        ([0, np.nan], [0, 1], "y_true has missing values"),
        (["a", None], [0, 1], "y_true has missing values"),
        (pd.array(["a", None], "string"), [0, 1], "y_true has missing values"),
        (np.ma.array([0, 1], mask=[0, 1]), [0, 1], "y_true has masked values"),
        (np.arange(9000), np.arange(9000), "ids rather than classes"),
    ],
)
def test_bad_labels_to_match_are_refused(y_true, labels, message):
    with pytest.raises(ValueError, match=message):
        match_labels(y_true, labels)


def test_a_nan_in_a_list_of_text_is_missing():
    with pytest.raises(ValueError, match="missing values"):
        match_labels(["a", float("nan"), "b"], [0, 1, 1])
