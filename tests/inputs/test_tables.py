"""Tables as users bring them: the result of their numbers, or a message that names the cause."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, elbow
from tests.support.refusals import refusal

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

CSV = """id,diagnosis,radius,texture,
1,M,17.9,10,
2,M,20.5,17,
3,B,9.5,12,
4,B,8.1,16,
"""
VALUES = {"a": [0.5, 1.5, 9.0, 11.0], "b": [1, 2, 30, 40], "c": [True, False, True, True]}


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"a": [1.0, 2, 3], "b": pd.array([1, None, 3], "Int64")}),
        pd.DataFrame({"a": [1.0, 2, 3], "b": pd.array([1, None, 3], "float64[pyarrow]")}),
        pd.DataFrame({"a": [1.0, 2, 3], "b": pd.array([True, None, False], "boolean")}),
        pd.DataFrame({"a": [1.0, 2, 3], "b": pd.Series([1, None, 3], dtype=object)}),
        pd.DataFrame({"a": [1.0, 2, 3], "b": pd.Series([1, pd.NA, 3], dtype=object)}),
        pl.DataFrame({"a": [1.0, 2, 3], "b": [1, None, 3]}),
        pl.DataFrame({"a": [True, True, False], "b": [True, None, False]}),
    ],
)
def test_a_missing_value_in_a_table_is_named(table):
    with pytest.raises(ValueError, match=r"missing value.*row 1, column 1 \('b'\)"):
        KMeans(2).fit(table)


@pytest.mark.parametrize("library", [pd, pl])
def test_one_error_names_every_column_that_holds_no_numbers(library):
    table = library.read_csv(io.StringIO(CSV))
    empty = table.columns[-1]
    with pytest.raises(ValueError, match=f"'diagnosis' holds text, {empty!r} is empty. Drop"):
        KMeans(2).fit(table)
    with pytest.raises(ValueError, match=f"{empty!r} is empty"):
        KMeans(2).fit(table[["radius", empty]])
    labels = KMeans(2, random_state=0).fit_predict(table[["radius", "texture"]])
    assert labels[0] == labels[1] != labels[2] == labels[3]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize(
    "column",
    [
        pd.to_datetime(["2020-01-01", "2021-01-01"]),
        pd.to_timedelta([1, 2], "D"),
        pd.Categorical(["u", "v"]),
    ],
)
def test_dates_and_categories_are_refused_by_name(convert, column):
    with pytest.raises(ValueError, match="'odd' has the type"):
        KMeans(2).fit(convert(pd.DataFrame({"x": [1.0, 2.0], "odd": column})))


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(VALUES),
        pd.DataFrame(VALUES).convert_dtypes(),
        pd.DataFrame(VALUES).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(VALUES).astype(object),
        pl.DataFrame(VALUES),
        pl.DataFrame(VALUES).cast({"a": pl.Decimal(5, 1)}),
        pl.DataFrame(VALUES).to_arrow(),
    ],
)
def test_tables_give_the_result_of_their_numbers(table):
    plain = KMeans(2, random_state=0).fit(np.array(list(VALUES.values()), float).T)
    model = KMeans(2, random_state=0).fit(table)
    assert_array_equal(model.cluster_centers_, plain.cluster_centers_, strict=True)
    assert_array_equal(model.predict(table), plain.labels_)


@pytest.mark.parametrize("library", [pd, pl])
def test_feature_names_are_checked_and_set_output_works(library):
    table = library.DataFrame(VALUES)
    model = KMeans(2, random_state=0).set_output(transform=library.__name__).fit(table)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    for result in model.transform(table), model.fit_transform(table):
        assert isinstance(result, library.DataFrame)
        assert list(result.columns) == ["kmeans0", "kmeans1"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(table[["b", "a", "c"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(np.zeros((1, 3)))


@pytest.mark.parametrize("dtype", ["Float32", "UInt8", "float32[pyarrow]", "Sparse[int16]"])
def test_narrow_pandas_types_give_float32_centres(dtype):
    values = np.array([[0, 1], [0, 3], [9, 0], [11, 0]])
    model = KMeans(2, init=values[[0, 2]]).fit(pd.DataFrame(values).astype(dtype))
    assert_array_equal(model.cluster_centers_, np.float32([[0, 2], [10, 0]]), strict=True)


@pytest.mark.parametrize(
    ("types", "expected"),
    [(["f4", "?"], "f4"), (["?", "?"], "f4"), (["u1", "i2"], "f4"), (["f4", "i4"], "f8")],
)
def test_columns_of_numpys_types_are_read_in_one_that_holds_them_all(types, expected):
    table = pd.DataFrame({"a": [0, 1], "b": [1, 1]}).astype(dict(zip("ab", types, strict=True)))
    centers = KMeans(1).fit(table).cluster_centers_
    assert_array_equal(centers, np.array([[0.5, 1]], expected), strict=True)


def test_pandas_na_in_an_array_and_a_lazy_frame_are_explained():
    with pytest.raises(ValueError, match=r"missing value.*row 1, column 0"):
        KMeans(1).fit(np.array([[1], [pd.NA]], object))
    with pytest.raises(ValueError, match="collect"):
        KMeans(1).fit(pl.LazyFrame(VALUES))


POSTCODES = ["02139", "10001", "94105", "60601"]


@pytest.mark.parametrize(
    ("make", "codes"),
    [
        (pd.DataFrame, POSTCODES),
        (pd.DataFrame, pd.Series(POSTCODES, dtype=object)),
        (pd.DataFrame, pd.Series([2139, 10001, 94105, "60601"])),
        (pd.DataFrame, pd.Series(POSTCODES, dtype="string[pyarrow]")),
        (pd.DataFrame, [code.encode() for code in POSTCODES]),
        (pd.DataFrame, pd.Categorical(POSTCODES)),
        (pd.DataFrame, pd.Categorical([1, 2, 3, 4])),
        (pl.DataFrame, POSTCODES),
        (pl.DataFrame, pl.Series(POSTCODES, dtype=pl.Categorical)),
        (pl.DataFrame, pl.Series(POSTCODES, dtype=pl.Enum(POSTCODES))),
        (pa.table, POSTCODES),
        (pa.record_batch, POSTCODES),
        (pa.table, pa.array([1, 2, 3, 4]).dictionary_encode()),
    ],
)
def test_digits_as_text_and_categories_are_no_numbers(make, codes):
    model = KMeans(2).fit(make({"x": VALUES["a"], "zip": VALUES["b"]}))
    table = make({"x": VALUES["a"], "zip": codes})
    for call in model.predict, model.transform, model.score, KMeans(2).fit, elbow:
        assert "but 'zip' h" in refusal(call, table)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_stray_cell_among_numbers_is_located(make):
    table = make({"age": ["19", None, "-2.5e1", "#REF!"]})
    assert "'age' holds text ('#REF!' in row 3)" in refusal(KMeans(1).fit, table)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_header_alone_has_no_rows(library):
    model = KMeans(1).fit(library.DataFrame({"a": [1], "b": [2]}))
    for call in model.fit, model.predict, elbow:
        assert "X has no rows" in refusal(call, library.read_csv(io.StringIO("a,b\n")))


LONG_NAMES = [f"{number}{'n' * 999}" for number in range(300)]


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        (pd.DataFrame("t", [0], LONG_NAMES), "holds text, and 297 more"),
        (pd.DataFrame(np.nan, [0], LONG_NAMES), "is empty, and 297 more"),
        (pd.DataFrame(1.0, [0], LONG_NAMES * 2), "unique"),
        (pd.DataFrame({"a": [dict.fromkeys(range(999))]}), "holds values such as {0"),
        (pl.DataFrame({"a": pl.Series(LONG_NAMES, dtype=pl.Enum(LONG_NAMES))}), "type Enum"),
        (np.zeros((1, 1), [(name, float) for name in LONG_NAMES]), "numeric"),
        (pd.DataFrame(index=range(999)), "no columns"),
        (pd.DataFrame({"a": [LONG_NAMES[0], None]}), "holds text. Drop"),
        (np.linspace(0, 1, 999), "Reshape your data"),
        (np.full((30, 30), np.pi * 1j), "Complex"),
    ],
)
def test_errors_stay_short(X, cause):
    assert cause in refusal(KMeans(1).fit, X)


def test_errors_about_names_and_parameters_stay_short():
    table = pd.DataFrame(1.0, [0], LONG_NAMES)
    assert "feature names" in refusal(KMeans(1).fit(table).predict, table.add_prefix("x"))
    assert "'tol'" in refusal(KMeans(1, tol=LONG_NAMES).fit, table)


def test_sparse_columns_that_leave_out_missing_values_are_read_as_plain_ones():
    table = pd.DataFrame({"a": [0.0, 2], "b": [1.0, 3]})
    model = KMeans(1).fit(table.astype(pd.SparseDtype(float)))
    assert model.cluster_centers_.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"NaN.*row 1, column 1 \('b'\)"):
        model.fit(table.assign(b=[1, np.nan]).astype(pd.SparseDtype(float)))
