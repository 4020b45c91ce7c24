import numpy as np
import pytest

from gpukmeans import KMeans

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")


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
