"""Other libraries' GPU arrays, and bfloat16."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
