import doctest
import sys
import tracemalloc
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from pandas.testing import assert_frame_equal

from gpukmeans import KMeans, describe_clusters
from tests.support import strict_cudf
from tests.support.blobs import grid_blobs

pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
X, CLASSES = grid_blobs(3)


def customers(n=600):
    """Cluster 0 earns most, 1 lives in the north, and 2 joined last."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=n)
    days = pd.to_timedelta(rng.integers(100, size=n) + 900 * (labels == 2), "D")
    table = pd.DataFrame(
        {
            "id": [f"c{i}" for i in range(n)],
            "income": rng.normal(3e4, 3e3, n) + 4e4 * (labels == 0),
            "region": np.where(labels == 1, "north", rng.choice(["east", "west", "south"], n)),
            "noise": np.where(rng.random(n) < 0.2, np.nan, rng.normal(0, 1e6, n)),
            "constant": 0.1,
            "joined": pd.Timestamp("2020-01-01") + days,
        }
    )
    return table, labels


def test_the_docstring():
    names = {"describe_clusters": describe_clusters}
    test = doctest.DocTestParser().get_doctest(describe_clusters.__doc__, names, "", "", 0)
    assert doctest.DocTestRunner().run(test) == (0, 3)


def test_means_are_pandas_and_traits_ignore_units():
    table, labels = customers(40_000)
    table.index = np.random.default_rng(0).permutation(len(table))
    found = describe_clusters(table, pd.Series(labels, table.index))
    assert list(found) == ["size", "share", *table, "set_apart_by"]
    assert found["size"].tolist() == np.bincount(labels).tolist()
    np.testing.assert_allclose(found["share"], np.bincount(labels) / len(labels))
    expected = table.drop(columns=["id", "region"]).groupby(labels).mean()
    np.testing.assert_allclose(found[["income", "noise"]], expected[["income", "noise"]], 1e-10)
    assert abs(found.joined - expected.joined).max() < pd.Timedelta("1ms")
    assert found.constant.tolist() == [0.1] * 3
    assert found.set_apart_by.tolist() == [
        "high income, early joined",
        "region = north, early joined, low income",
        "late joined, low income",
    ]


MIXED = {
    "flag": ([True, None, False, True], [1, 0.5]),
    "count": ([1, 2, None, None], [1.5, None]),
    "price": ([Decimal("1.5"), Decimal("2.5"), None, Decimal("4.0")], [2, 4]),
    "text": (["a", None, "b", "b"], ["a", "b"]),
    "rare": ([None, None, "b", None], [None, "b"]),
    "empty": ([None] * 4, [None, None]),
    "hour": ([time(9), time(9), None, time(17)], [time(9), time(17)]),
    "wait": ([timedelta(1), timedelta(3), None, None], [timedelta(2), None]),
    "seen": (
        [datetime(1999, 1, 1), datetime(1999, 1, 3), None, None],
        [datetime(1999, 1, 2), None],
    ),
}
NESTED = {"vector": [[1.0]] * 4, "json": [None, *[{"a": 1}] * 3]}


def arrow_backed(cells):
    return pa.table(cells).to_pandas(types_mapper=pd.ArrowDtype)


def nullable(cells):
    return pd.DataFrame(cells).convert_dtypes()


def as_lists(table):
    if not isinstance(table, pd.DataFrame):
        return pa.table(table).to_pydict()
    table = table.reset_index().astype(object)
    return table.where(table.notna(), None).to_dict("list")


@pytest.mark.parametrize("frame", [pd.DataFrame, nullable, arrow_backed, pl.DataFrame, pa.table])
def test_each_type_of_column_in_each_kind_of_table(frame):
    table = frame({name: given for name, (given, _) in MIXED.items()} | NESTED)
    found = describe_clusters(table, ["x", "x", "y", "y"])
    assert type(found) is type(table)
    cells = as_lists(found)
    del cells["set_apart_by"]
    expected = {name: means for name, (_, means) in MIXED.items()}
    assert cells == {"cluster": ["x", "y"], "size": [2, 2], "share": [0.5, 0.5], **expected}


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table, pa.record_batch])
def test_categories_dates_and_time_zones(convert):
    noon = pd.Timestamp("2024-06-01 12:00", tz="Asia/Tokyo")
    days = [date(2024, 1, 1), date(2024, 1, 3), date(2024, 1, 9), None]
    table = pd.DataFrame(
        {
            "zip": pd.Categorical([10, 10, None, 99], [5, 10, 99]),
            "tier": pd.Categorical(["gold", "gold", "tin", None]),
            "at": noon + pd.to_timedelta([-1, 1, 0, None], "h"),
            "day": pd.array(days, "date32[pyarrow]"),
        }
    )
    cells = as_lists(describe_clusters(convert(table), [0, 0, 1, 1]))
    assert (cells["zip"], cells["tier"]) == ([10, 99], ["gold", "tin"])
    assert [(at, at.hour) for at in cells["at"]] == [(noon, 12)] * 2
    assert cells["day"] == [datetime(2024, 1, 2), datetime(2024, 1, 9)]


def test_names_that_clash_repeat_or_are_not_text():
    names = ["size", "share", "cluster", "a", "a", 7, ("b", 1)]
    found = describe_clusters(pd.DataFrame(np.arange(14).reshape(2, 7), columns=names), [5, 6])
    assert list(found) == ["cluster_size", "cluster_share", *names, "set_apart_by"]
    assert found.iloc[1, :-1].tolist() == [1, 0.5, *range(7, 14)]
    arrow = describe_clusters(pa.table([[1], [2], [3]], names=["a", "a", "size"]), [0])
    assert arrow.column_names[1:-1] == ["cluster_size", "share", "a", "a", "size"]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_the_labels_own_column_is_left_out_but_not_a_namesake(frame):
    table = frame({"age": [20, 30, 60, 70], "group": list("aabb"), "cluster": [4, 4, 3, 3]})
    assert "group" not in describe_clusters(table, table["group"]).columns
    assert "age" in describe_clusters(table, table["age"] > 40).columns
    found = as_lists(describe_clusters(table, [4, 4, 3, 3]))
    assert (found["cluster"], found["set_apart_by"][0]) == ([3, 4], "group = b, high age")


def test_labels_in_another_order_are_warned_of():
    table, labels = customers()
    with pytest.warns(UserWarning, match="by position"):
        describe_clusters(table.sort_values("income"), pd.Series(labels))


def test_weights_count_as_repeated_rows():
    table, labels = customers()
    weights = np.arange(len(table)) % 3
    table.loc[3, "income"] = np.inf  # of no weight
    table = table.drop(columns=["id", "joined"])
    found = describe_clusters(table, labels, sample_weight=weights)
    repeated = describe_clusters(table.loc[table.index.repeat(weights)], labels.repeat(weights))
    assert_frame_equal(found.drop(columns="size"), repeated.drop(columns="size"))
    assert found["size"].sum() == len(table)


def test_offsets_infinity_and_a_single_cluster():
    rows = np.column_stack([1e12 + (CLASSES == 1), np.where(CLASSES == 1, np.inf, 0)])
    found = describe_clusters(rows, CLASSES)
    assert found[[0, 1]].to_numpy().tolist() == [[1e12, 0], [1e12 + 1, np.inf], [1e12, 0]]
    assert found.set_apart_by[1] == "high column 0"
    assert describe_clusters(X, np.zeros(len(X))).set_apart_by.tolist() == ["nothing"]


def test_a_row_of_totals_hides_nothing():
    table, labels = customers()
    table = table[["income", "noise"]]
    found = describe_clusters(pd.concat([table, table.sum().to_frame().T]), [*labels, 3])
    assert [text.split(",")[0] for text in found.set_apart_by[:3]] == [
        "high income",
        "low income",
        "low income",
    ]
    assert "high income" in found.set_apart_by[3]


def test_rows_of_text_and_numbers():
    found = describe_clusters([[1, "a"], [3, "a"], [9, 2]], [0, 0, 1], feature_names=["n", "mixed"])
    assert found[["n", "mixed"]].to_numpy().tolist() == [[2, "a"], [9, 2]]


def test_arrays_on_each_device_give_pandas(array_backend):
    weights = np.arange(len(X)) % 4.0
    rows, labels, on_device = map(array_backend.put, (X.astype(np.float32), CLASSES, weights))
    found = describe_clusters(rows, labels, sample_weight=on_device, feature_names=["u", "v"])
    table = pd.DataFrame(X.astype(np.float32), columns=["u", "v"])
    assert_frame_equal(found, describe_clusters(table, CLASSES, sample_weight=weights))


def test_a_cudf_table_gives_one(cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudf", strict_cudf.module)
    table, labels = customers()
    found = describe_clusters(strict_cudf.DataFrame(table), cupy.asarray(labels))
    assert_frame_equal(found.to_pandas(), describe_clusters(table, labels))


def test_sparse_rows_equal_dense_ones(sparse_backend):
    rows = np.where(X.mean() < X, X, 0)
    rows[5, 0] = np.nan
    weights = np.arange(len(X)) % 4
    found = describe_clusters(sparse_backend.matrix(rows), CLASSES, sample_weight=weights)
    assert_frame_equal(found, describe_clusters(rows, CLASSES, sample_weight=weights))


def test_wide_sparse_rows_stay_sparse():
    labels = np.arange(30_000) % 3
    rows = scipy.sparse.csr_array((np.ones(30_000), labels * 10**8, np.arange(30_001)))
    tracemalloc.start()
    found = describe_clusters(rows, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert found.set_apart_by[1] == "high column 100000000, low column 0, low column 200000000"


@pytest.mark.parametrize("pairing", ["arrays", "series", "shuffled"])
def test_dask_frames(pairing):
    dd = pytest.importorskip("dask.dataframe")
    table, labels = customers()
    weights = np.arange(len(table)) % 3
    table = table.drop(columns="id").assign(segment=labels, weight=weights).sort_values("income")
    chunked = dd.from_pandas(table.reset_index(drop=True), 7)
    chunked = chunked.shuffle("region") if pairing == "shuffled" else chunked  # some are empty
    source = table if pairing == "arrays" else chunked
    found = describe_clusters(chunked, source.segment, sample_weight=source.weight)
    expected = describe_clusters(table, table.segment, sample_weight=table.weight)
    assert abs(found.pop("joined") - expected.pop("joined")).max() < pd.Timedelta("1ms")
    assert_frame_equal(found, expected)
    if pairing == "shuffled":
        with pytest.raises(ValueError, match="by position"):
            describe_clusters(chunked, labels)


@pytest.mark.usefixtures("anywhere")
def test_a_dask_array_with_its_lazy_labels():
    chunked = pytest.importorskip("dask.array").from_array(X, (50, 1))
    labels = KMeans(3, random_state=0, engine="array").fit_predict(chunked)
    weights = np.arange(len(X)) // 60  # none in the first chunk
    found = describe_clusters(chunked, labels, sample_weight=weights)
    assert_frame_equal(found, describe_clusters(X, labels.compute(), sample_weight=weights))


@pytest.mark.parametrize(
    ("args", "params", "message"),
    [
        ((X, CLASSES[1:]), {}, "each of 180 rows"),
        ((X[:2], [0, None]), {}, "missing values"),
        ((X, CLASSES), {"feature_names": ["u"]}, "a name for each of X's 2 columns"),
        ((X, CLASSES), {"sample_weight": -CLASSES}, "not negative"),
        ((pl.LazyFrame({"u": [1]}), [0]), {}, "collect"),
    ],
)
def test_bad_input_is_refused(args, params, message):
    with pytest.raises(ValueError, match=message):
        describe_clusters(*args, **params)
