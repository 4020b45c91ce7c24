"""How each library is called."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from benchmarks import exact
from benchmarks.machine import has_gpu, import_with_current_blas
from benchmarks.suite import Options, Race, Role
from benchmarks.timing import Runner, race
from benchmarks.workloads import starting_centers
from gpukmeans import KMeans
from gpukmeans.core.arrays import is_on_gpu, to_host
from gpukmeans.core.types import Array

N_ITERATIONS = 30
_ELKAN_MAX_BOUNDS = 3e8
"""Elkan's algorithm stores n × k bounds."""


class Job(NamedTuple):
    X: Array
    start: Array
    n_iter: int = N_ITERATIONS
    weights: Array | None = None


class Fit(NamedTuple):
    centers: Any
    labels: Callable[[], Any]
    """Not timed: a peer whose fit leaves no labels for its final centres assigns the rows here."""
    n_iter: int


class Contender(NamedTuple):
    role: Role
    fit: Callable[[Job], Fit]
    can_run: Callable[[Job], bool]


OURS = {
    "cpu": {"device": "cpu", "engine": "compiled"},
    "cpu-auto": {"device": "cpu"},
    "cpu-array": {"device": "cpu", "engine": "array"},
    "cuda": {"device": "cuda", "engine": "compiled"},
    "cuda-array": {"device": "cuda", "engine": "array"},
    "auto": {},
}
_PEER_ESTIMATORS = {
    "sklearn": ("sklearn.cluster", {}),
    "elkan": ("sklearn.cluster", {"algorithm": "elkan"}),
    "intelex": ("sklearnex.cluster", {}),
    "cuml": ("cuml.cluster", {}),
}


@cache
def is_installed(module: str) -> bool:
    return find_spec(module.partition(".")[0]) is not None


def role_of(name: str) -> Role:
    return "ours" if name in OURS else "peer"


def estimator(name: str, n_clusters: int, **params: Any) -> Any:
    """The KMeans of a contender that has scikit-learn's API."""
    if name in OURS:
        return KMeans(n_clusters, **OURS[name], **params)
    module, fixed = _PEER_ESTIMATORS[name]
    return import_module(module).KMeans(n_clusters=n_clusters, **fixed, **params)


def available(*names: str) -> Iterator[str]:
    """Those of the named estimators that can run on this machine."""
    for name in names:
        if name in OURS:
            if OURS[name].get("device") != "cuda" or has_gpu():
                yield name
        elif is_installed(_PEER_ESTIMATORS[name][0]):
            yield name


def synchronize() -> None:
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def fit_estimator(name: str, job: Job) -> Fit:
    # cuML refuses a tolerance of zero.
    tol = 1e-30 if name == "cuml" else 0.0
    model = estimator(name, len(job.start), init=job.start, n_init=1, max_iter=job.n_iter, tol=tol)
    model.fit(job.X, sample_weight=job.weights)
    return Fit(model.cluster_centers_, lambda: model.labels_, int(model.n_iter_))


def _fit_faiss(job: Job, gpu: int = 0) -> Fit:
    faiss = import_with_current_blas("faiss")
    X, start = to_host(job.X), to_host(job.start)
    model = faiss.Kmeans(
        X.shape[1],
        len(start),
        niter=job.n_iter,
        gpu=gpu,
        min_points_per_centroid=1,
        max_points_per_centroid=len(X),
    )
    model.train(X, weights=job.weights, init_centroids=start)
    return Fit(model.centroids, lambda: model.assign(X)[1], len(model.obj))


def _fit_superkmeans(job: Job) -> Fit:
    """It takes no starting centres, and draws random rows of its own."""
    model = import_with_current_blas("superkmeans").SuperKMeans(
        *job.start.shape,
        hierarchical=False,
        iters=job.n_iter,
        sampling_fraction=1.0,
        max_points_per_cluster=len(job.X),
        early_termination=False,
    )
    centers = model.train(job.X)
    labels = partial(model.assign_training_points, job.X, centers)
    return Fit(centers, labels, len(model.iteration_stats))


def _flashlib(x: Any, start: Any, n_iter: int) -> tuple[Any, Any, int]:
    from flashlib import flash_kmeans

    # It overwrites its start.
    return flash_kmeans(
        x, len(start), max_iters=n_iter, tol=0.0, init_centroids=start.clone(), backend="triton"
    )


def _flash_kmeans(x: Any, start: Any, n_iter: int) -> tuple[Any, Any, int]:
    from flash_kmeans import batch_kmeans_Euclid

    labels, centers, n_run = batch_kmeans_Euclid(
        x[None], len(start), max_iters=n_iter, tol=0.0, init_centroids=start[None]
    )
    return labels[0], centers[0], n_run


def _fit_on_torch(call: Callable[[Any, Any, int], tuple[Any, Any, int]], job: Job) -> Fit:
    import cupy
    import torch

    x = torch.from_dlpack(job.X)
    _, centers, n_run = call(x, torch.from_dlpack(job.start), job.n_iter)
    # Their labels belong to the centres before the last move, so assign once more to judge them.
    return Fit(
        cupy.from_dlpack(centers),
        lambda: cupy.from_dlpack(call(x, centers.to(x.dtype), 1)[0]),
        n_run,
    )


def _is_float32(job: Job) -> bool:
    return job.X.dtype == np.float32


def _has_faiss_gpu() -> bool:
    return is_installed("faiss") and import_with_current_blas("faiss").get_num_gpus() > 0


def _with_sklearn_api(name: str, takes: Callable[[Job], bool] = lambda job: True) -> Contender:
    return Contender(
        role_of(name), partial(fit_estimator, name), lambda job: any(available(name)) and takes(job)
    )


CONTENDERS = {
    **{name: _with_sklearn_api(name) for name in [*OURS, "sklearn"]},
    "elkan": _with_sklearn_api(
        "elkan", lambda job: len(job.X) * len(job.start) <= _ELKAN_MAX_BOUNDS
    ),
    # With weights it hands the job to scikit-learn.
    "intelex": _with_sklearn_api("intelex", lambda job: job.weights is None),
    "faiss": Contender("peer", _fit_faiss, lambda job: is_installed("faiss") and _is_float32(job)),
    "superkmeans": Contender(
        "approximate",
        _fit_superkmeans,
        lambda job: is_installed("superkmeans") and _is_float32(job) and job.weights is None,
    ),
    "flashlib": Contender(
        "peer", partial(_fit_on_torch, _flashlib), lambda job: is_installed("flashlib")
    ),
    "flash-kmeans": Contender(
        "peer", partial(_fit_on_torch, _flash_kmeans), lambda job: is_installed("flash_kmeans")
    ),
    "cuml": _with_sklearn_api("cuml", lambda job: job.X.dtype != np.float16),
    "faiss-gpu": Contender(
        "peer", partial(_fit_faiss, gpu=1), lambda job: _is_float32(job) and _has_faiss_gpu()
    ),
}


def race_lloyd(
    title: str, X: Array, k: int, names: list[str], options: Options, weights: Array | None = None
) -> Race:
    """30 iterations from the same centres, or as many as the first contender takes to converge.

    A peer that stops even sooner keeps its shorter time, and the table shows its count.
    """
    job = Job(X, starting_centers(X, k), weights=weights)
    names = [name for name in names if options.wants(name) and CONTENDERS[name].can_run(job)]

    def fit(name: str, job: Job) -> Fit:
        result = CONTENDERS[name].fit(job)
        if is_on_gpu(X):
            synchronize()
        return result

    def judge(result: Fit) -> dict[str, float]:
        quality = exact.judge(X, result.centers, result.labels(), weights)
        return quality | {"iterations": result.n_iter}

    def runner(name: str) -> Runner:
        # Our later iterations on a GPU may need kernels that the first doesn't.
        warm_up = partial(fit, name, job if name == "cuda" else job._replace(n_iter=1))
        return Runner(name, CONTENDERS[name].role, partial(fit, name, job), judge, warm_up)

    if names and names[0] in OURS:
        job = job._replace(n_iter=fit(names[0], job).n_iter)
    return race(title, map(runner, names), options)
