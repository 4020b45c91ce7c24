"""What the CPU's jobs get when the compiler is missing or broken."""

import sys
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, show_config
from gpukmeans.core.loading import preload
from gpukmeans.engines.jit.compiler import generic_kernel
from gpukmeans.placement import cpu
from tests.support.reference import mixture

X = mixture(8000, 16, 20)
"""Large enough for "auto" to choose the compiled engine."""


@pytest.fixture(params=["import", "compile"])
def broken_compiler(request, monkeypatch):
    monkeypatch.setattr(cpu, "problem", None)
    if request.param == "import":
        preload.cache_clear()
        for module in "cpu.engine", "sparse.cpu":
            monkeypatch.setitem(sys.modules, f"gpukmeans.engines.{module}", None)
        return "ModuleNotFoundError"

    @generic_kernel
    def untypable():
        return object()

    for engine in "cpu.engine.CpuEngine", "sparse.cpu.SparseCpuEngine":  # after the seeds' draws
        monkeypatch.setattr(f"gpukmeans.engines.{engine}.assignment", lambda *_: untypable())
    return "TypingError"


def fit(rows, engine):
    rng = np.random.default_rng(0)
    return KMeans(20, init="random", n_init=1, max_iter=2, random_state=rng, engine=engine).fit(
        rows
    )


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_auto_takes_the_array_engine_with_one_warning(broken_compiler, form, capsys):
    with pytest.warns(RuntimeWarning, match=f"array engine.*{broken_compiler}") as caught:
        models = [fit(form(X), "auto") for _ in range(2)]
    assert len(caught) == 1
    for model in models:
        assert model.engine_ == "array"
        assert_array_equal(model.cluster_centers_, fit(form(X), "array").cluster_centers_)
    with mock.patch("gpukmeans.placement.gpu.find_problem"):
        show_config()
    assert f"engine: array (the cpu engine can't run: {broken_compiler}" in capsys.readouterr().out


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_compiled_raises_with_the_reason(broken_compiler, form):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"engine='compiled'.*{broken_compiler}") as raised:
            fit(form(X), "compiled")
        assert len(str(raised.value)) <= 500
