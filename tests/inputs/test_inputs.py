"""Data as users bring it: the result of clean data, or a message that names the cause."""

import io
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, elbow
from tests.support import reference
from tests.support.reference import mixture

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


def _calls(X, **params):
    model = KMeans(2, random_state=0, **params).fit(np.eye(3, np.shape(X)[-1]))
    fresh = KMeans(2, **params)
    return [fresh.fit, model.predict, model.transform, model.score, lambda X: elbow(X, **params)]


@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "limit")]
)
def test_a_bad_value_is_located(backend, value, word):
    X = mixture(40, 3, 2)
    X[-1, 1:] = value
    for call in _calls(X, **backend.params):
        with pytest.raises(ValueError, match=word) as caught:
            call(X)
        assert "row 39, column 1" in str(caught.value)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bool])
def test_a_masked_value_is_missing(dtype):
    X = np.ma.ones((12, 3), dtype)
    X[7, 2] = np.ma.masked
    for call in _calls(X):
        with pytest.raises(ValueError, match=r"missing value.*row 7, column 2"):
            call(X)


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


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([1.0, 2.0, 3.0], "2D array"),
        (np.zeros((2, 2, 2)), "dim 3"),
        (np.zeros((0, 2)), "0 sample"),
        (np.zeros((3, 0)), "0 feature"),
        ([[1, 2], [3]], "inhomogeneous"),
        (np.ones((3, 2), complex), "Complex"),
        ([["a", "b"], ["c", "d"]], "strings"),
        (np.zeros((3, 1), "datetime64[s]"), "datetime64"),
        (np.full((3, 1), 1e-200), "Rescale X"),
    ],
)
def test_what_is_no_matrix_of_numbers_is_refused(X, message):
    with pytest.raises(ValueError, match=message):
        KMeans(1).fit(X)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "-1.0 in row 1"),
        ([1, 1, np.nan], "nan in row 2"),
        ([np.inf, 1, 1], "inf in row 0"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "nan in row 1"),
        (pd.Series([1, None, 3], dtype="Int64"), "nan in row 1"),
        (pl.Series([1, None, 3]), "nan in row 1"),
        ([0, 0, 0], "zero in every row"),
        ([1, 1], r"expected \(3,\)"),
        (np.ones((3, 1)), r"expected \(3,\)"),
        (["a", "b", "c"], "real numbers"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    X = np.eye(3)
    for call in KMeans(2).fit, KMeans(2).fit(X).score:
        with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
            call(X, sample_weight=weights)


@pytest.mark.parametrize(
    "weights", [2, [2, 2, 2], pd.Series([2, 2, 2], dtype="Int8"), pl.Series([2.0] * 3)]
)
def test_weights_in_any_container(weights):
    assert KMeans(1).fit([[0], [1], [2]], sample_weight=weights).inertia_ == 4


def test_a_job_that_cannot_fit_is_refused_with_its_size():
    many_rows = np.broadcast_to(np.float32(1), (10**10, 1))
    with pytest.raises(ValueError, match="n_clusters' parameter must be at most 4,194,304"):
        KMeans(10**7).fit(many_rows)
    model = KMeans(1, device="cpu").fit([[0.0]])
    model.cluster_centers_ = np.zeros((10_000, 1), np.float32)
    with pytest.raises(MemoryError, match=r"would take 400,000\.0 GB"):
        model.transform(many_rows)


@pytest.mark.parametrize("dtype", ["Float32", "UInt8", "float32[pyarrow]", "Sparse[int16]"])
def test_narrow_pandas_types_give_float32_centres(dtype):
    values = np.array([[0, 1], [0, 3], [9, 0], [11, 0]])
    model = KMeans(2, init=values[[0, 2]]).fit(pd.DataFrame(values).astype(dtype))
    assert_array_equal(model.cluster_centers_, np.float32([[0, 2], [10, 0]]), strict=True)


def test_pandas_na_in_an_array_and_a_lazy_frame_are_explained():
    with pytest.raises(ValueError, match=r"missing value.*row 1, column 0"):
        KMeans(1).fit(np.array([[1], [pd.NA]], object))
    with pytest.raises(ValueError, match="collect"):
        KMeans(1).fit(pl.LazyFrame(VALUES))


@pytest.mark.parametrize(
    ("n_features", "n_clusters"), [(3, 1), (16, 5), (5, 200), (41, 20), (200, 3)]
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("engine", ["array", "compiled"])
def test_labelling_finds_a_bad_value_in_any_row(engine, dtype, n_features, n_clusters):
    X = mixture(700, n_features, 4).astype(dtype)
    model = KMeans(n_clusters, init=X[:n_clusters], max_iter=1, device="cpu", engine=engine).fit(X)
    values = [np.nan, np.inf, -np.inf] + [-2e140, 1e308] * (dtype == np.float64)
    for row, value in product([0, 1, 255, 256, 432, 699], values):
        spoiled = X.copy()
        spoiled[row, row % n_features] = value
        for method in model.predict, model.score:
            with pytest.raises(ValueError, match=f"in row {row}, column {row % n_features}"):
                method(spoiled)


@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize("row", [0, 1])
def test_labelling_takes_values_up_to_the_limit(engine, row):
    X = mixture(700, 40, 4)
    model = KMeans(4, init=X[:4], max_iter=1, device="cpu", engine=engine).fit(X)
    model.cluster_centers_[2] = X[row] = -1e140
    assert_array_equal(model.predict(X), reference.nearest(X, model.cluster_centers_))


def _refusal(call, *args, **kwargs):
    with pytest.raises((TypeError, ValueError)) as caught:
        call(*args, **kwargs)
    assert len(str(caught.value)) <= 500
    return str(caught.value)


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
        assert "but 'zip' h" in _refusal(call, table)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_stray_cell_among_numbers_is_located(make):
    table = make({"age": ["19", None, "-2.5e1", "#REF!"]})
    assert "'age' holds text ('#REF!' in row 3)" in _refusal(KMeans(1).fit, table)


def test_a_series_values_and_arrow_tensors_are_matrices():
    X = np.float32([[0, 1], [2, 5]])
    for column in pd.Series(list(X)).to_numpy(), pa.FixedShapeTensorArray.from_numpy_ndarray(X):
        assert_array_equal(
            KMeans(1).fit(column).cluster_centers_, np.float32([[1, 3]]), strict=True
        )


def test_digits_among_objects_are_no_numbers():
    rows = [[None, 1], [1.5, "02139"]]
    for X in rows, np.array(rows, object):
        assert "'02139' in row 1, column 1" in _refusal(KMeans(1).fit, X)
    weights = pd.Series([1, "2"])
    assert "'2' in row 1" in _refusal(KMeans(1).fit, np.eye(2), sample_weight=weights)


LIST_COLUMNS = {
    "arrow": lambda column: pa.chunked_array([column[:1], column[1:]]),
    "arrow array": lambda column: column,
    "arrow slice": lambda column: pa.concat_arrays([column, column])[len(column) :],
    "arrow table": lambda column: pa.table({"e": column}),
    "arrow batch": lambda column: pa.record_batch({"e": column}),
    "pandas": lambda column: column.to_pandas(),
    "pandas table": lambda column: pa.table({"e": column}).to_pandas(),
    "pandas on arrow": lambda column: column.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.Series,
    "polars table": lambda column: pl.DataFrame({"e": column}),
}


@pytest.mark.parametrize("hold", LIST_COLUMNS.values(), ids=LIST_COLUMNS)
class TestListColumn:
    @pytest.mark.parametrize("size", [-1, 5])
    def test_is_read_as_its_matrix(self, hold, size):
        X = mixture(60, 5, 3).astype(np.float32)
        column = hold(pa.array(list(X), pa.list_(pa.float32(), size)))
        plain, model = (KMeans(3, random_state=0).fit(rows) for rows in (X, column))
        assert_array_equal(model.cluster_centers_, plain.cluster_centers_, strict=True)
        assert_array_equal(model.predict(X), plain.labels_)
        assert_array_equal(plain.transform(column), plain.transform(X))
        assert "X has 5 features" in _refusal(KMeans(1).fit([[0.0]]).predict, column)

    @pytest.mark.parametrize(
        ("lists", "message"),
        [
            ([[1, 2], [3], [4, 5, 6]], "row 0 has 2 values and row 1 has 1"),
            ([[1, 2], None, [4, 5]], "list in row 1 of X"),
            ([None, [1, 2], [4, 5]], "list in row 0 of X"),
            ([[1, 2], [3, None]], "missing value, first in row 1, column 1. Drop or fill"),
            ([["1", "2"], ["3", "4"]], "holds values such as '1'"),
            ([[[1], [2]], [[3], [4]]], "lists must hold numbers"),
        ],
    )
    def test_that_is_no_matrix_is_refused(self, hold, lists, message):
        assert message in _refusal(KMeans(1).fit, hold(pa.array(lists)))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_lists_beside_other_columns_are_refused(make):
    assert "'e' holds lists" in _refusal(KMeans(1).fit, make({"id": [1], "e": [[0.5] * 999]}))


@pytest.mark.parametrize("library", [pd, pl])
def test_a_header_alone_has_no_rows(library):
    model = KMeans(1).fit(library.DataFrame({"a": [1], "b": [2]}))
    for call in model.fit, model.predict, elbow:
        assert "X has no rows" in _refusal(call, library.read_csv(io.StringIO("a,b\n")))


class _Exporter:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


def test_host_data_with_only_dlpack():
    X = _Exporter(np.float32([[0], [2], [9]]))
    model = KMeans(2, init=[[0], [9]]).fit(X, sample_weight=_Exporter(np.array([3, 1, 1])))
    assert_array_equal(model.cluster_centers_, np.float32([[0.5], [9]]), strict=True)
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert "bfloat16" in _refusal(model.predict, _Exporter(np.ones((3, 1), bfloat16)))


def test_bfloat16_in_any_host_array(tmp_path):
    X = mixture(50, 3, 2).astype(pytest.importorskip("ml_dtypes").bfloat16)
    X.tofile(tmp_path / "rows")
    like_jax = type("Array", (), {"dtype": X.dtype, "__array__": lambda *_, **__: X})()
    plain = KMeans(2, random_state=0).fit(X)
    for rows in np.memmap(tmp_path / "rows", X.dtype, "r", shape=X.shape), like_jax, list(X):
        model = KMeans(2, random_state=0).fit(rows)
        assert_array_equal(model.cluster_centers_, plain.cluster_centers_, strict=True)
        assert_array_equal(model.predict(rows), plain.labels_)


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
    assert cause in _refusal(KMeans(1).fit, X)


def test_errors_about_names_and_parameters_stay_short():
    table = pd.DataFrame(1.0, [0], LONG_NAMES)
    assert "feature names" in _refusal(KMeans(1).fit(table).predict, table.add_prefix("x"))
    assert "'tol'" in _refusal(KMeans(1, tol=LONG_NAMES).fit, table)


def test_sparse_columns_that_leave_out_missing_values_are_read_as_plain_ones():
    table = pd.DataFrame({"a": [0.0, 2], "b": [1.0, 3]})
    model = KMeans(1).fit(table.astype(pd.SparseDtype(float)))
    assert model.cluster_centers_.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"NaN.*row 1, column 1 \('b'\)"):
        model.fit(table.assign(b=[1, np.nan]).astype(pd.SparseDtype(float)))
