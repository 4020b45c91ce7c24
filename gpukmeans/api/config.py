"""Describing the installation."""

import platform
import sys
from contextlib import suppress
from importlib import metadata

import numpy as np

from gpukmeans._version import __version__
from gpukmeans.inputs.read import read_data
from gpukmeans.placement import cpu
from gpukmeans.placement import gpu as gpus
from gpukmeans.placement.job import PASSES_PER_FIT, Job

_LIBRARIES = "numpy", "scipy", "sklearn", "numba", "cupy", "triton"


def show_config() -> None:
    """Print the versions, and the device and engine that a large fit would use, and why.

    With a GPU, this runs the cuda engine's self-check, which compiles kernels the first time.
    """
    print(f"gpukmeans {__version__}, Python {platform.python_version()}, {sys.platform}")
    distributions = metadata.packages_distributions()
    for library in _LIBRARIES:
        names = sorted(set(distributions.get(library, [])))
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
        print(versions or f"{library} is not installed")
    device, engine = _describe_choice(gpus.current_gpu())
    print(f"device: {device}\nengine: {engine}")
    print("Jobs take these once that repays the wait for them. Until then, the array engine runs.")


def _describe_cpu_engine() -> str:
    with suppress(RuntimeError):
        cpu.load_compiled("gpukmeans.engines.cpu.engine", "compiled")
    if cpu.problem:
        return f"array (the cpu engine can't run: {cpu.problem})"
    return "cpu (Numba kernels)"


def _describe_choice(gpu: int) -> tuple[str, str]:
    if problem := gpus.find_problem(gpu):
        return f"cpu (no usable GPU: {problem.reason})", _describe_cpu_engine()
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(gpu)["name"].decode()
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    architecture = cupy.cuda.Device(gpu).compute_capability
    device = f"cuda:{gpu} ({name}, sm_{architecture}, driver for CUDA {major}.{minor})"
    data = read_data(np.zeros((1, 128), np.float32))
    job = Job(data, 256, PASSES_PER_FIT, "cuda", "compiled")
    if problem := gpus.find_engine_problem(job, gpu):
        return device, f"array (the cuda engine can't run: {problem.reason})"
    return device, "cuda (Triton kernels, which passed their self-check)"
