import subprocess
import sys

import pytest

from gpukmeans import precompile
from gpukmeans.core.devices import findings
from gpukmeans.placement import waits

PROGRAM = """
import gc
import numpy as np
import scipy.sparse as sp
from gpukmeans import KMeans, precompile

precompile("cpu")
import gpukmeans.engines.sparse.kernels
from numba.core.dispatcher import Dispatcher
from gpukmeans.engines.jit.cache import KernelCache

for each in gc.get_objects():
    if type(each) is Dispatcher and isinstance(each._cache, KernelCache):
        assert each.overloads, f"{each.__name__} was left out"
KernelCache.load_overload = None  # so that any further kernel fails
X = np.random.default_rng(0).integers(9, size=(20_000, 12))
for form in np.asarray, lambda X: sp.csr_array(np.pad(X[:500], [(0, 0), (0, 5000)])):
    for dtype in np.float32, np.float64, np.uint8:
        model = KMeans(30, max_iter=2, random_state=0).fit(form(X.astype(dtype)))
        assert model.engine_ == "cpu"
        model.predict(form(X)), model.transform(form(X.astype(np.float32)))
"""


def test_every_kernel_is_loaded_and_auto_takes_them_at_once():
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", PROGRAM], check=True)


@pytest.mark.usefixtures("without_cupy")
def test_a_gpu_is_needed_only_if_it_is_named():
    precompile()
    with pytest.raises(RuntimeError, match="can't be used"):
        precompile("cuda")
    with pytest.raises(ValueError, match="device"):
        precompile("gpu")


@pytest.mark.gpu
def test_a_gpu_is_started_and_its_kernels_are_checked():
    precompile()
    assert {(0, True), (0, False)} <= waits.GPU.over_for
    assert findings.checked_cases
