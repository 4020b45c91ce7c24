import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.metrics import silhouette_score

from gpukmeans import elbow
from tests.support.blobs import grid_blobs


def _with_totals(columns):
    table = pd.DataFrame(grid_blobs(4)[0] * [3, 1] + 9, columns=columns)
    table.index = [f"shop {number}" for number in table.index]
    table.loc["<i>Total</i>"] = table.sum()
    return table


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_table_describes_the_models(metric):
    X = grid_blobs(4)[0]
    result = elbow(X, range(1, 6), metric=metric)
    assert np.isnan(result.silhouettes[0])
    for k, line in enumerate(repr(result).splitlines()[4:], start=2):
        labels = result.model(k).labels_
        score, size = silhouette_score(X, labels, metric=metric), np.bincount(labels).min()
        assert result.silhouettes[k - 1] == pytest.approx(score)
        assert result.smallest_sizes[k - 1] == size
        assert line.split()[3:5] == [f"{score:.2f}", str(size)]


def test_sizes_are_in_the_units_of_the_weights():
    result = elbow(grid_blobs(4)[0], [4], sample_weight=np.full(240, 12.5))
    assert result.smallest_sizes.tolist() == [750]


def test_runners_up_are_marked():
    X = grid_blobs(4)[0]
    result = elbow(np.vstack([X, X + 1000]))
    lines = repr(result).splitlines()[3:]
    marks = {int(line.split()[0]): line.split()[-1] for line in lines if "<-" in line}
    assert marks == dict.fromkeys(result.runners_up, "runner-up") | {8: "suggested"}
    assert result._repr_html_().count("runner-up") == len(result.runners_up) > 0


@pytest.mark.parametrize(
    ("convert", "row", "column"),
    [
        (lambda table: table, "'<i>Total</i>'", "'income'"),
        (lambda table: table.set_axis(range(5, 246)), "245", "'income'"),
        (lambda table: table.set_axis([7, 8], axis=1), "'<i>Total</i>'", "0 (7)"),
        (lambda table: table.to_numpy(), "240", "0"),
        (pl.from_pandas, "240", "'income'"),
        (lambda table: dd.from_pandas(table, 3, sort=False), "240 (by position)", "'income'"),
    ],
)
def test_rows_and_columns_go_by_the_users_names(convert, row, column):
    result = elbow(convert(_with_totals(["income", "age"])))
    assert (result.k, result.verdict) == (5, "clear")
    assert f"Row {row} lies far from the rest, and takes 1 of the 5 clusters." in result.reason
    assert f"Column {column} holds 9" in result.reason


def test_a_wide_sparse_column_keeps_its_number():
    X = scipy.sparse.lil_array((240, 50_000))
    X[:, [70, 40_000]] = grid_blobs(4)[0] * [1, 3]
    assert "Column 40000 holds" in elbow(X.tocsr()).reason


def test_of_many_stray_rows_the_farthest_are_named():
    X = np.vstack([1000 + np.arange(10.0).reshape(5, 2), grid_blobs(4, 1000)[0]])
    assert "Rows 4, 3, 2 and 2 more lie far" in elbow(X).reason


def test_only_a_column_that_could_be_an_id_is_called_one():
    X = grid_blobs(4)[0] * [9, 1]
    assert "Column 0 holds" in (reason := elbow(X).reason)
    assert "an id" not in reason
    X[:, 0] = np.arange(len(X))
    assert "drop it if it is an id" in elbow(X).reason


def test_names_stay_text_in_html():
    html = elbow(_with_totals(["<script>", "age"]))._repr_html_()
    assert "&lt;script&gt;" in html
    assert "&lt;i&gt;Total" in html
    assert "<script>" not in html
    assert (html.count("<table>"), html.count("<tr")) == (1, 10)
