"""Describing the machine, and giving every library the same instruction set."""

import os
import platform
import re
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import joblib
import numpy as np
import threadpoolctl

from gpukmeans import KMeans

AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512F AVX512_SKX AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
}
_PACKAGES = re.compile(
    r"gpukmeans|numpy|numba|scikit.learn.*|faiss.*|superkmeans|cupy.*|triton|torch|flash.*|cuml.*"
    r"|dask.ml|k.means.constrained"
)


def is_held_to_avx2() -> bool:
    return AVX2_ENVIRONMENT.items() <= os.environ.items()


def count_cores() -> int:
    """Those that the libraries may use."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit), joblib.cpu_count()) if limit.isdigit() else joblib.cpu_count()


@cache
def find_gpu_problem() -> str | None:
    try:
        KMeans(1, device="cuda", engine="array").fit(np.eye(2))
    except RuntimeError as error:
        return str(error)
    return None


def has_gpu() -> bool:
    return find_gpu_problem() is None


def synchronize() -> None:
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


@cache
def import_with_current_blas(name: str) -> ModuleType:
    """Import a peer whose own OpenBLAS may be too old to know this CPU, on NumPy's kernel."""
    pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas").info()
    kernels = [pool["architecture"] for pool in pools if "numpy" in pool["filepath"]]
    with mock.patch.dict(os.environ, [("OPENBLAS_CORETYPE", kernel) for kernel in kernels]):
        return import_module(name)


def describe() -> dict[str, Any]:
    """Call this after the runs, once the peers have loaded their thread pools."""
    versions = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": _cpu_name(),
        "cores": joblib.cpu_count(),
        "held_to_avx2": is_held_to_avx2(),
        "gpu": _gpu_name() if has_gpu() else None,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"Python": platform.python_version()}
        | {name: versions[name] for name in sorted(versions) if _PACKAGES.fullmatch(name)},
        "thread_pools": [
            {
                "owner": Path(pool["filepath"]).parent.name.removesuffix(".libs"),
                "library": pool["internal_api"],
                "version": pool["version"],
                "kernel": pool.get("architecture"),
                "threads": pool["num_threads"],
            }
            for pool in sorted(threadpoolctl.threadpool_info(), key=lambda pool: pool["filepath"])
        ],
    }


def _cpu_name() -> str:
    from llvmlite import binding

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()} ({binding.get_host_cpu_name()})"


def _gpu_name() -> str:
    import cupy

    runtime = cupy.cuda.runtime
    name = runtime.getDeviceProperties(0)["name"].decode()
    return f"{name}, CUDA driver {runtime.driverGetVersion()}"
