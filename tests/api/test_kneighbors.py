import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans
from gpukmeans.core.arrays import is_on_gpu, to_host
from tests.support.reference import mixture


def test_a_case_worked_out_by_hand(backend):
    model = KMeans.from_centers([[0.0, 0], [6, 8], [0, 0], [3, 5]], **backend.params)
    X = backend.put(np.array([[3.0, 4], [6, 8]]))
    distances, indices = model.kneighbors(X, 3)
    assert is_on_gpu(distances) == is_on_gpu(indices) == is_on_gpu(X)
    assert to_host(indices).tolist() == [[3, 0, 1], [1, 3, 0]]
    assert to_host(distances).tolist() == [[1, 5, 5], [0, 18**0.5, 10]]
    assert (distances.dtype, indices.dtype) == (np.float64, np.int32)


@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_it_agrees_with_predict_and_transform(estimator, metric, form, dtype):
    X = np.random.default_rng(0).integers(4, size=(300, 9)).astype(dtype)
    model = estimator(12, metric=metric, random_state=0).fit(X)
    X[7] = 0
    distances, indices = model.kneighbors(form(X), 5)
    assert_array_equal(indices[:, 0], model.predict(form(X)))
    assert_allclose(distances, np.sort(model.transform(X), axis=1)[:, :5], rtol=1e-4)
    assert (np.diff(distances, axis=1) >= 0).all()
    assert model.kneighbors(form(X))[1].shape == (300, 1)


@pytest.mark.parametrize("n_neighbors", [0, 3, 1.5, None])
def test_a_bad_count_is_refused(n_neighbors):
    with pytest.raises(ValueError, match="n_neighbors"):
        KMeans.from_centers([[0.0], [1.0]]).kneighbors([[0.0]], n_neighbors)


def test_a_bad_value_is_named(backend):
    X = mixture(50, 3, 2)
    model = KMeans.from_centers(X[:4], **backend.params)
    X[31, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*31"):
        model.kneighbors(backend.put(X), 2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_dask_input_gets_lazy_answers(anywhere, metric):
    dask, pd = pytest.importorskip("dask"), pytest.importorskip("pandas")
    da, dd = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")
    X = mixture(90, 4, 3)
    expected = KMeans.from_centers(X[:6], metric=metric).kneighbors(X, 3)
    table = pd.DataFrame(X, columns=list("abcd"))
    frame = dd.from_pandas(table, npartitions=3)
    for lazy, centers in (da.from_array(X, ((40, 0, 50), 2)), X[:6]), (frame, table[:6]):
        model = KMeans.from_centers(centers, metric=metric)
        for found, wanted in zip(dask.compute(*model.kneighbors(lazy, 3)), expected, strict=True):
            assert_array_equal(found, wanted, strict=True)
    shuffled = dask.compute(*model.kneighbors(frame.shuffle(on="a"), 3))
    for found, wanted in zip(shuffled, expected, strict=True):
        pd.testing.assert_frame_equal(found.sort_index(), pd.DataFrame(wanted))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_gpu_gives_the_bits_of_the_cpu(engine, metric):
    X = mixture(600, 20, 5, np.float32).round(1)
    expected = KMeans.from_centers(X[:40], metric=metric, device="cpu").kneighbors(X, 8)
    model = KMeans.from_centers(X[:40], metric=metric, device="cuda", engine=engine)
    found = model.kneighbors(pytest.importorskip("cupy").asarray(X), 8)
    assert_array_equal(found[0].get(), expected[0], strict=True)
    assert_array_equal(found[1].get(), expected[1], strict=True)
