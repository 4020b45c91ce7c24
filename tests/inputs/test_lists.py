"""A column of lists is a matrix."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from tests.support.reference import mixture
from tests.support.refusals import refusal

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")


def test_a_series_values_and_arrow_tensors_are_matrices():
    X = np.float32([[0, 1], [2, 5]])
    for column in pd.Series(list(X)).to_numpy(), pa.FixedShapeTensorArray.from_numpy_ndarray(X):
        assert_array_equal(
            KMeans(1).fit(column).cluster_centers_, np.float32([[1, 3]]), strict=True
        )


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
        assert "X has 5 features" in refusal(KMeans(1).fit([[0.0]]).predict, column)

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
        assert message in refusal(KMeans(1).fit, hold(pa.array(lists)))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_lists_beside_other_columns_are_refused(make):
    assert "'e' holds lists" in refusal(KMeans(1).fit, make({"id": [1], "e": [[0.5] * 999]}))
