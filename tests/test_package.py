import inspect
import pickle
import subprocess
import sys
from importlib import resources

import pytest

import gpukmeans

HEAVY_MODULES = {"cupy", "dask", "distributed", "llvmlite", "matplotlib", "numba", "triton"}


def test_all_lists_exactly_the_public_names():
    public = {
        name
        for name, value in vars(gpukmeans).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert sorted(gpukmeans.__all__) == sorted(public)
    assert {"KMeans", "elbow", "k_means", "kmeans_plusplus", "show_config"} <= public


def test_importing_and_a_small_fit_load_no_heavy_module():
    program = """
import sys
import numpy as np
from gpukmeans import KMeans

X = np.random.default_rng(0).normal(size=(500, 4))
KMeans(3, random_state=0).fit(X).predict(X)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "gpukmeans" in loaded
    assert not loaded & HEAVY_MODULES


def test_the_package_is_marked_as_typed():
    assert resources.files("gpukmeans").joinpath("py.typed").is_file()


@pytest.mark.parametrize("name", gpukmeans.__all__)
def test_a_pickle_names_no_inner_module(name):
    assert f"cgpukmeans\n{name}\n".encode() in pickle.dumps(getattr(gpukmeans, name), protocol=0)
