"""Sparse matrices that are refused."""

import numpy as np
import pytest
import scipy.sparse as sp

from gpukmeans import KMeans
from tests.support.blobs import documents

DENSE = documents(200, 120, 8)


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN or a missing value, first"), (-np.inf, "infinity, first"), (1e200, "1e\\+200")],
)
def test_a_bad_value_is_located(sparse_backend, value, message):
    dense = DENSE.copy()
    dense[23, 0] = dense[90, 3] = value  # the first follows an empty row
    with pytest.raises(ValueError, match=f"X contains {message} in row 23, column 0"):
        sparse_backend.kmeans(3).fit(sparse_backend.matrix(dense))


def _corrupt(layout, name, position, value):
    X = sp.eye_array(4, 6, format=layout)
    getattr(X, name)[position] = value
    return X


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sp.coo_array(np.ones(5)), r"2D array with values, got shape \(5,\)"),
        (sp.csr_array((0, 5)), r"2D array with values, got shape \(0, 5\)"),
        (sp.csr_array(np.eye(4) * 1j), "real numbers, not values of type complex128"),
        (sp.csr_array((4, 2**31)), "2,147,483,648 columns, beyond the limit"),
        (_corrupt("csr", "indices", 2, 6), r"entry in column 6, outside its shape \(4, 6\)"),
        (_corrupt("csc", "indices", 2, -1), "entry in row -1"),
        (_corrupt("csr", "indptr", 1, 3), "indptr must be 5 offsets that rise from 0 to at most 4"),
        (_corrupt("csr", "indptr", 4, 9), "indptr must be"),
    ],
)
def test_bad_matrices_are_refused(X, message):
    with pytest.raises(ValueError, match=message):
        KMeans(2).fit(X)


def test_another_width_is_refused():
    model = KMeans(2).fit(sp.csr_array(DENSE))
    with pytest.raises(ValueError, match="X has 7 features, but KMeans is expecting 120"):
        model.predict(sp.csr_array(DENSE[:, :7]))


@pytest.mark.parametrize(("index", "column"), [(-1, -2), (2, 4)])
def test_indices_outside_the_shape_are_refused_in_any_format(index, column):
    X = sp.csr_array(np.ones((4, 4)))
    blocks, triples, lists = X.tobsr((1, 2)), X.tocoo(copy=True), X.tolil()
    blocks.indices[0], triples.col[0], lists.rows[0][0] = index, column, column
    for broken in blocks, triples, lists:
        with pytest.raises(ValueError, match=f"entry in column {column}, outside"):
            KMeans(1).fit(X).predict(broken)
