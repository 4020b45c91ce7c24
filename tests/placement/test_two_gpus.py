"""Data on one card and the job on another, each with a stream that waits for no other."""

import pickle
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from gpukmeans import KMeans, MiniBatchKMeans, elbow, match_labels, silhouette_score
from gpukmeans.core.arrays import to_host
from tests.support.backends import strict_sparse_gpu
from tests.support.reference import mixture

X = mixture(240, 6, 4, np.float32)
WEIGHTS = np.random.default_rng(0).random((len(X), 2))
CLASSES = np.arange(len(X)) % 3


@contextmanager
def _real_cards():
    import cupy
    import cupyx.scipy.sparse

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two cards")
    with ExitStack() as stack:
        for card in 1, 0:
            stack.enter_context(cupy.cuda.Device(card))
            stack.enter_context(cupy.cuda.Stream(non_blocking=True))
        yield cupy, cupyx.scipy.sparse


@pytest.fixture(
    params=[
        pytest.param(lambda: strict_sparse_gpu(2), id="strict"),
        pytest.param(_real_cards, id="gpu", marks=pytest.mark.gpu),
    ]
)
def on_card_1(request):
    """Makes a copy of an array whose values may not have arrived yet. Card 0 is current."""
    with request.param() as (cupy, sparse):

        def put(values):
            with cupy.cuda.Device(1):
                is_sparse = scipy.sparse.issparse(values)
                return (sparse.csr_matrix if is_sparse else cupy.asarray)(values).copy()

        yield put


def kmeans(device, init=X[:4]):
    return KMeans(4, init=init, device=device)


def batches(device):
    return MiniBatchKMeans(4, init=X[:4], max_iter=1, random_state=0, device=device)


def by_interface(array):
    """As Numba's arrays are known. A host array stays as it is."""
    if isinstance(array, np.ndarray):
        return array
    with array.device:  # CuPy names the current card's stream
        return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


def side_by_side(put):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    pieces = put(X[:, :2]), X[:, 2:]
    lazy = [da.from_delayed(dask.delayed(p), p.shape, meta=X[:0, :0]) for p in pieces]
    return da.concatenate(lazy, axis=1)


JOBS = {
    "labels": lambda put, device: kmeans(device).fit(put(X)).labels_,
    "strides": lambda put, device: kmeans(device, X[:4, ::2]).fit(put(X)[::2, ::2]).labels_,
    "interface": lambda put, device: kmeans(device).fit(by_interface(put(X))).labels_,
    "sparse": lambda put, device: kmeans(device).fit(put(scipy.sparse.csr_matrix(X))).labels_,
    "init": lambda put, device: kmeans(device, put(X)[:8:2]).fit(X).cluster_centers_,
    "centres": lambda put, device: kmeans("auto").fit(put(X)).set_params(device=device).score(X),
    "transform": lambda put, device: kmeans(device).fit(X).transform(put(X)),
    "weights": lambda put, device: kmeans(device).fit(X).score(X, None, put(WEIGHTS)[:, 0]),
    "pickle": lambda put, device: pickle.loads(pickle.dumps(kmeans(device).fit(put(X)))).labels_,
    "batches": lambda put, device: batches(device).fit(X, None, put(WEIGHTS)[:, 0]).counts_,
    "widened batch": lambda put, device: (
        batches(device).partial_fit(put(X.astype(float))).partial_fit(put(X)).cluster_centers_
    ),
    "elbow": lambda put, device: elbow(put(X), [2, 4], device=device).model(4).labels_,
    "silhouette": lambda put, device: silhouette_score(put(X), put(CLASSES), device=device),
    "matching": lambda put, _: match_labels(put(CLASSES), put(2 * CLASSES)),
    "dask": lambda put, device: kmeans(device).fit(side_by_side(put)).cluster_centers_,
}


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1", "cpu"])
@pytest.mark.parametrize("job", JOBS)
def test_the_result_is_that_of_host_data(on_card_1, job, device):
    expected = JOBS[job](lambda values: values, "cpu")
    assert_allclose(to_host(JOBS[job](on_card_1, device)), expected, rtol=1e-4, atol=1e-6)
