"""A fit in scikit-learn's terms, and the adapters that run it on libraries with another API."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks.machine import import_with_current_blas
from benchmarks.workloads import Rows, starting_centers
from gpukmeans.core.arrays import to_host


class Job(NamedTuple):
    X: Rows
    k: int
    params: dict[str, Any]
    """Those of scikit-learn's `KMeans`."""
    weights: np.ndarray | None = None

    def but(self, **params: Any) -> Self:
        return self._replace(params=self.params | params)


def lloyd_job(X: Rows, k: int, n_iter: int = 30, weights: np.ndarray | None = None) -> Job:
    """Iterations from random rows, which are the same for every contender."""
    params = {"init": starting_centers(X, k), "n_init": 1, "max_iter": n_iter, "tol": 0.0}
    return Job(X, k, params, weights)


class Fit(NamedTuple):
    """What an adapter returns. It reads as a fitted `KMeans` does."""

    cluster_centers_: np.ndarray
    assign: Callable[[], np.ndarray]
    """Not timed: a peer whose fit leaves no labels for its final centres assigns the rows here."""
    n_iter_: int | None = None

    @property
    def labels_(self) -> np.ndarray:
        return self.assign()


def faiss(job: Job, gpu: int = 0) -> Fit:
    X = to_host(job.X)
    model = import_with_current_blas("faiss").Kmeans(
        X.shape[1],
        job.k,
        niter=job.params["max_iter"],
        spherical=job.params.get("metric") == "cosine",
        gpu=gpu,
        min_points_per_centroid=1,
        max_points_per_centroid=len(X),
    )
    model.train(X, weights=job.weights, init_centroids=to_host(job.params["init"]))
    return Fit(model.centroids, lambda: model.assign(X)[1], len(model.obj))


def faiss_default(job: Job) -> Fit:
    library = import_with_current_blas("faiss")
    model = library.Kmeans(job.X.shape[1], job.k, seed=job.params["random_state"])
    model.train(job.X)
    labels = model.assign(job.X)[1]
    return Fit(model.centroids, lambda: labels, len(model.obj))


def superkmeans(job: Job) -> Fit:
    """It takes no starting centres, and draws random rows of its own."""
    model = import_with_current_blas("superkmeans").SuperKMeans(
        job.k,
        job.X.shape[1],
        hierarchical=False,
        iters=job.params["max_iter"],
        sampling_fraction=1.0,
        max_points_per_cluster=len(job.X),
        early_termination=False,
    )
    centers = model.train(job.X)
    assign = partial(model.assign_training_points, job.X, centers)
    return Fit(centers, assign, len(model.iteration_stats))


def superkmeans_default(job: Job) -> Fit:
    """Its hierarchy has no one count of iterations."""
    library = import_with_current_blas("superkmeans")
    model = library.SuperKMeans(job.k, job.X.shape[1], seed=job.params["random_state"])
    centers = model.train(job.X)
    labels = model.assign(job.X, centers)
    return Fit(centers, lambda: labels)


def flashlib(job: Job) -> Fit:
    from flashlib import flash_kmeans

    def run(x: Any, start: Any, n_iter: int) -> tuple[Any, Any, int]:
        # It overwrites its start.
        return flash_kmeans(
            x, job.k, max_iters=n_iter, tol=0.0, init_centroids=start.clone(), backend="triton"
        )

    return _on_torch(run, job)


def flash_kmeans(job: Job) -> Fit:
    from flash_kmeans import batch_kmeans_Euclid

    def run(x: Any, start: Any, n_iter: int) -> tuple[Any, Any, int]:
        labels, centers, n_run = batch_kmeans_Euclid(
            x[None], job.k, max_iters=n_iter, tol=0.0, init_centroids=start[None]
        )
        return labels[0], centers[0], n_run

    return _on_torch(run, job)


def _on_torch(run: Callable[[Any, Any, int], tuple[Any, Any, int]], job: Job) -> Fit:
    import cupy
    import torch

    x = torch.from_dlpack(job.X)
    _, centers, n_run = run(x, torch.from_dlpack(job.params["init"]), job.params["max_iter"])
    # Their labels belong to the centres before the last move, so assign once more to judge them.
    return Fit(
        cupy.from_dlpack(centers),
        lambda: cupy.from_dlpack(run(x, centers.to(x.dtype), 1)[0]),
        n_run,
    )
