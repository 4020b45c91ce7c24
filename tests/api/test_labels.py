import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

from gpukmeans import KMeans, match_labels
from gpukmeans.core.arrays import to_host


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


def test_the_result_lies_where_the_labels_do(backend):
    renamed = match_labels(backend.put(np.array([5, 5, 9])), backend.put(np.array([1, 1, 0])))
    assert isinstance(renamed, backend.xp.ndarray)
    assert to_host(renamed).tolist() == [5, 5, 9]
    assert match_labels(list("xxy"), backend.put(np.array([1, 1, 0]))).tolist() == list("xxy")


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
def test_bad_input_is_refused(y_true, labels, message):
    with pytest.raises(ValueError, match=message):
        match_labels(y_true, labels)


def test_a_nan_in_a_list_of_text_is_missing():
    with pytest.raises(ValueError, match="missing values"):
        match_labels(["a", float("nan"), "b"], [0, 1, 1])
