"""Other libraries' GPU arrays, bfloat16, and scikit-learn's extras on a GPU."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

from gpukmeans import KMeans
from gpukmeans.core import transfer
from gpukmeans.inputs import gpu_arrays
from gpukmeans.inputs.read import read_data
from tests.support.small_fit import X, assert_is_right, fit


class Tensor:
    """Another library's GPU array, which like PyTorch's isn't exported while it has gradients."""

    def __init__(self, array, requires_grad):
        self._array, self.requires_grad = array, requires_grad

    def detach(self):
        return Tensor(self._array, False)

    def __dlpack_device__(self):
        return 2, self._array.device.id

    def __dlpack__(self, stream):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient")
        return self._array


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dlpack_arrays_are_used_in_place(cupy, requires_grad):
    rows = cupy.asarray(X)
    assert read_data(Tensor(rows, requires_grad)).rows is rows
    model = fit(Tensor(rows, requires_grad))
    assert isinstance(model.labels_, cupy.ndarray)
    assert_is_right(model)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_clusters_as_its_values_do(cupy, device):
    rows = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    expected = fit(rows.astype(np.float32), device="cpu")
    assert_array_equal(fit(rows, device=device).cluster_centers_, expected.cluster_centers_)


def test_bfloat16_beside_an_old_numpy(interpreted, monkeypatch):
    cupy, rows = interpreted[0], X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    for module in gpu_arrays, transfer:
        monkeypatch.setattr(module, "NUMPY_ALLOWS_BFLOAT16", False)
    monkeypatch.setattr(cupy.machine, "adopt", adopt := mock.Mock(wraps=cupy.machine.adopt))
    assert fit(rows, device="cuda", engine="compiled").engine_ == "cuda"
    assert rows.dtype not in {call.args[0].dtype for call in adopt.mock_calls}
    cupy.from_dlpack = mock.Mock(side_effect=NotImplementedError("No bfloat16: install ml_dtypes"))
    with pytest.raises(NotImplementedError, match=r"needs NumPy 2\.1\.2"):
        fit(Tensor(cupy.asarray(X), False))


def test_an_array_with_only_the_interface_is_used_in_place(any_cupy):
    rows = any_cupy.asarray(X)[::2]
    foreign = SimpleNamespace(__cuda_array_interface__=rows.__cuda_array_interface__)
    assert read_data(foreign).rows.data.ptr == rows.data.ptr
    assert_array_equal(fit(foreign).labels_.get(), fit(X[::2]).labels_)


def test_a_proxy_of_a_host_object_stays_host_data(any_cupy):
    class Proxy(pytest.importorskip("pandas").Series):
        __cuda_array_interface__ = any_cupy.ones(len(X)).__cuda_array_interface__

    assert isinstance(read_data(X, Proxy(np.arange(len(X)))).weights, np.ndarray)


def test_a_notebook_can_show_a_model_that_starts_from_gpu_centres(any_cupy):
    model = KMeans(3, init=(init := any_cupy.asarray(X[:3])))
    for shown in model, make_pipeline(model), sklearn.clone(model).fit(any_cupy.asarray(X)):
        assert "n_clusters" in estimator_html_repr(shown)
    assert model.init is init


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_brings_distances_to_the_host(any_cupy, library):
    frame, rows, expected = pytest.importorskip(library).DataFrame, any_cupy.asarray(X), fit(X)
    with sklearn.config_context(transform_output=library):
        results = [fit(rows).transform(rows)]
        assert fit(rows).set_output(transform="default").transform(rows).device.id == 0
    model = KMeans(3, init=X[:3], max_iter=2).set_output(transform=library)
    lazy = pytest.importorskip("dask.array").from_array(rows, asarray=False, meta=rows, name=False)
    for result in *results, model.fit_transform(rows), model.transform(lazy):
        assert isinstance(result, frame)
        assert_allclose(result.to_numpy(), expected.transform(X), rtol=1e-4)
