"""cuDF's frames and series."""

import pickle
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans, match_labels, plot_clusters, silhouette_score
from tests.support.reference import mixture

pd = pytest.importorskip("pandas")

X = mixture(60, 3, 3, np.float32)
TABLE = pd.DataFrame(X, columns=list("abc"))
GAP = [1] * 7 + [None] + [1] * 52


@pytest.fixture
def to_cudf(any_cupy, monkeypatch):
    """With cuDF itself, if it is there beside a card."""
    if hasattr(any_cupy, "machine") or not find_spec("cudf"):
        from tests.support import strict_cudf

        monkeypatch.setitem(sys.modules, "cudf", strict_cudf.module)
    return __import__("cudf").from_pandas


def fit(rows, weights=None):
    return KMeans(3, init=X[:3]).fit(rows, sample_weight=weights)


@pytest.mark.parametrize(
    "types", [{}, {"a": "int16"}, {"a": "bool", "b": "int64"}, {"c": "Float32"}], ids=str
)
def test_a_frame_is_clustered_on_the_gpu_as_pandas_is_on_the_host(to_cudf, types):
    table, weights = TABLE.astype(types), pd.Series(np.arange(len(X)) % 4)
    model, expected = fit(to_cudf(table), to_cudf(weights)), fit(table, weights)
    assert model.device_ == "cuda:0"
    assert_array_equal(model.cluster_centers_.get(), expected.cluster_centers_, strict=True)
    assert_array_equal(model.predict(to_cudf(table)).get(), expected.labels_)


def test_the_columns_names_are_kept_and_checked(to_cudf):
    model = MiniBatchKMeans(3, init=to_cudf(TABLE[:3])).partial_fit(to_cudf(TABLE))
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_array_equal(model.predict(TABLE), model.labels_.get())
    for method in model.predict, model.transform, model.score, model.partial_fit:
        with pytest.raises(ValueError, match="same order"):
            method(to_cudf(TABLE[["b", "a", "c"]]))
    assert b"cudf" not in pickle.dumps(model)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.array(GAP, "Int8"), r"missing value.*row 7, column 1 \('b'\)"),
        (pd.array(GAP, "boolean"), r"missing value.*row 7, column 1 \('b'\)"),
        (np.inf, r"infinity.*row 0, column 1 \('b'\)"),
        (np.nan, "'b' is empty"),
        ("text", "'b' holds text"),
        (pd.Timestamp("2020-01-01"), "'b' has the type Datetime"),
        (pd.Categorical([1, 2] * 30), "'b' has the type Categorical"),
    ],
)
def test_a_bad_column_is_named(to_cudf, column, message):
    with pytest.raises(ValueError, match=message):
        fit(to_cudf(TABLE.assign(b=column)))


def test_series_that_are_no_matrix_or_no_weights(to_cudf):
    for empty in TABLE.a, TABLE[:0], TABLE[[]]:
        with pytest.raises(ValueError, match="2D array with values"):
            fit(to_cudf(empty))
    with pytest.raises(ValueError, match=r"sample_weight.*nan in row 7"):
        fit(X, to_cudf(pd.Series(GAP, dtype="Int8")))
    with pytest.raises(ValueError, match="sample_weight must hold real numbers"):
        fit(X, to_cudf(pd.Series(pd.date_range("2020", periods=len(X)))))


def test_series_as_labels(to_cudf):
    numbers = pd.Series(np.arange(len(X)) % 3)
    names = numbers.map(dict(enumerate("xyz")))
    for labels in numbers, names, names.astype("category"):
        score = silhouette_score(to_cudf(TABLE), to_cudf(labels))
        assert score == pytest.approx(silhouette_score(X, numbers))
        assert match_labels(to_cudf(numbers), to_cudf(labels)).tolist() == numbers.tolist()
    assert match_labels(numbers, to_cudf(numbers)).device.id == 0


def test_a_frame_is_plotted_by_its_names(to_cudf):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    plot_clusters(to_cudf(TABLE.assign(d="text")), np.zeros(len(X)), x="c", y="a", ax=ax)
    assert_array_equal(ax.collections[0].get_offsets(), X[:, [2, 0]])
