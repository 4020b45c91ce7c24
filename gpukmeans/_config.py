"""Describing the installation."""

import platform
from importlib import metadata

import gpukmeans
from gpukmeans import _gpu


def show_config() -> None:
    """Print the versions, and the device and engine that a large fit would use, and why."""
    print(f"gpukmeans {gpukmeans.__version__}, Python {platform.python_version()}")
    for name in "numpy", "scipy", "scikit-learn", "numba":
        print(f"{name} {metadata.version(name)}")
    problem = _gpu.find_problem(0)
    print("device: cuda:0" if problem is None else f"device: cpu ({problem.reason})")
