"""Arrays of any library, and what is no matrix of numbers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from tests.support.reference import mixture
from tests.support.refusals import refusal

pd = pytest.importorskip("pandas")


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


def test_digits_among_objects_are_no_numbers():
    rows = [[None, 1], [1.5, "02139"]]
    for X in rows, np.array(rows, object):
        assert "'02139' in row 1, column 1" in refusal(KMeans(1).fit, X)
    weights = pd.Series([1, "2"])
    assert "'2' in row 1" in refusal(KMeans(1).fit, np.eye(2), sample_weight=weights)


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
    assert "bfloat16" in refusal(model.predict, _Exporter(np.ones((3, 1), bfloat16)))


def test_bfloat16_in_any_host_array(tmp_path):
    X = mixture(50, 3, 2).astype(pytest.importorskip("ml_dtypes").bfloat16)
    X.tofile(tmp_path / "rows")
    like_jax = type("Array", (), {"dtype": X.dtype, "__array__": lambda *_, **__: X})()
    plain = KMeans(2, random_state=0).fit(X)
    for rows in np.memmap(tmp_path / "rows", X.dtype, "r", shape=X.shape), like_jax, list(X):
        model = KMeans(2, random_state=0).fit(rows)
        assert_array_equal(model.cluster_centers_, plain.cluster_centers_, strict=True)
        assert_array_equal(model.predict(rows), plain.labels_)
