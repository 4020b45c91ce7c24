"""Who takes part. A new contender is a line below, and an adapter in `jobs` if it needs one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks import jobs
from benchmarks.jobs import Fit, Job
from benchmarks.machine import has_gpu, import_with_current_blas, synchronize
from gpukmeans.core.arrays import is_on_gpu

Role = Literal["ours", "peer", "approximate"]


class Contender(NamedTuple):
    name: str
    role: Role
    modules: Sequence[str]
    """Where it keeps `KMeans`, `kmeans_plusplus` and whatever else of scikit-learn's API it has."""
    adapter: Callable[[Job], Fit] | None = None
    takes: Callable[[Job], bool] = lambda job: True
    params: Mapping[str, Any] = {}
    """For every call. They override a job's."""

    @property
    def is_ours(self) -> bool:
        return self.role == "ours"

    @property
    def is_available(self) -> bool:
        is_installed = find_spec(self.modules[0].partition(".")[0]) is not None
        return is_installed and (self.params.get("device") != "cuda" or has_gpu())

    def call(self, name: str, *args: Any, **params: Any) -> Any:
        """Call its class or function of this name."""
        for module in self.modules:
            if function := getattr(import_module(module), name, None):
                return function(*args, **{**params, **self.params})
        raise AttributeError(f"there is no {name} in {', '.join(self.modules)}")

    def fit(self, job: Job) -> Any:
        """The fitted model, once the device has finished."""
        if self.adapter:
            model = self.adapter(job)
        else:
            weights = {} if job.weights is None else {"sample_weight": job.weights}
            model = self.call("KMeans", n_clusters=job.k, **job.params).fit(job.X, **weights)
        if is_on_gpu(job.X):
            synchronize()
        return model


def _ours(name: str, **params: str) -> Contender:
    return Contender(name, "ours", ["gpukmeans"], params=params)


def _is_float32(job: Job) -> bool:
    return job.X.dtype == np.float32


def _is_plain(job: Job) -> bool:
    return _is_float32(job) and job.weights is None


_ALL = [
    _ours("cpu", device="cpu", engine="compiled"),
    _ours("cpu-auto", device="cpu"),
    _ours("cpu-array", device="cpu", engine="array"),
    _ours("cuda", device="cuda", engine="compiled"),
    _ours("cuda-array", device="cuda", engine="array"),
    _ours("auto"),
    Contender("sklearn", "peer", ["sklearn.cluster", "sklearn.metrics"]),
    Contender(
        "elkan",
        "peer",
        ["sklearn.cluster"],
        params={"algorithm": "elkan"},
        takes=lambda job: len(job.X) * job.k <= 3e8,  # It stores n × k bounds.
    ),
    Contender(
        "intelex",
        "peer",
        ["sklearnex.cluster", "onedal.cluster"],
        takes=lambda job: job.weights is None,  # With weights it hands the job to scikit-learn.
    ),
    Contender("faiss", "peer", ["faiss"], jobs.faiss, _is_float32),
    Contender("faiss-default", "approximate", ["faiss"], jobs.faiss_default, _is_plain),
    Contender("superkmeans", "approximate", ["superkmeans"], jobs.superkmeans, _is_plain),
    Contender(
        "superkmeans-default", "approximate", ["superkmeans"], jobs.superkmeans_default, _is_plain
    ),
    Contender("ckmeans", "peer", ["ckmeans_1d_dp"], takes=lambda job: False),  # one column only
    Contender("k-means-constrained", "peer", ["k_means_constrained"]),
    Contender("dask-ml", "peer", ["dask_ml.cluster"]),
    Contender("flashlib", "peer", ["flashlib"], jobs.flashlib),
    Contender("flash-kmeans", "peer", ["flash_kmeans"], jobs.flash_kmeans),
    Contender(
        "cuml",
        "peer",
        ["cuml.cluster"],
        params={"tol": 1e-30},  # It refuses a tolerance of zero.
        takes=lambda job: job.X.dtype != np.float16,
    ),
    Contender(
        "faiss-gpu",
        "peer",
        ["faiss"],
        partial(jobs.faiss, gpu=1),
        takes=lambda job: _is_float32(job) and import_with_current_blas("faiss").get_num_gpus() > 0,
    ),
]
CONTENDERS = {contender.name: contender for contender in _ALL}
