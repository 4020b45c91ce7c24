"""The suites for spherical and mini-batch k-means."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import sklearn.cluster

import gpukmeans
from benchmarks import exact
from benchmarks.contenders import N_ITERATIONS, OURS, available, estimator, is_installed, role_of
from benchmarks.machine import import_with_current_blas
from benchmarks.suite import Options, Row, step
from benchmarks.timing import Runner, race
from benchmarks.workloads import Workload, parse, starting_centers


def _unit(rows: np.ndarray) -> np.ndarray:
    wide = rows.astype(np.float64)
    return wide / np.linalg.norm(wide, axis=1, keepdims=True)


@step("cosine", parse("embeddings:2000x384:k=16", "embeddings", "mixture:300000x96:k=100"))
def cosine(workload: Workload, options: Options) -> Iterator[Row]:
    """Up to 30 iterations of spherical k-means in float32, from the same random rows. FAISS is
    given rows that are already normalised, and is timed without a final assignment."""
    X = workload.rows()
    start, directions = starting_centers(X, workload.k), _unit(X)

    def judge(centers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        quality = exact.judge(directions, _unit(centers), labels)
        return quality | {"inertia": quality["inertia"] / 2}

    def fit(name: str) -> Any:
        params = {"init": start, "max_iter": N_ITERATIONS, "tol": 0, "metric": "cosine"}
        return estimator(name, workload.k, **params).fit(X)

    runners = [
        Runner(name, "ours", partial(fit, name), lambda m: judge(m.cluster_centers_, m.labels_))
        for name in available("cpu-auto", "cuda")
    ]
    if is_installed("faiss"):
        rows, n_iter = directions.astype(np.float32), fit("cpu-auto").n_iter_

        def train(n_iter: int) -> Any:
            sizes = {"min_points_per_centroid": 1, "max_points_per_centroid": len(X)}
            faiss = import_with_current_blas("faiss")
            model = faiss.Kmeans(workload.d, workload.k, niter=n_iter, spherical=True, **sizes)
            model.train(rows, init_centroids=_unit(start).astype(np.float32))
            return model

        def judge_faiss(model: Any) -> dict[str, float]:
            return judge(model.centroids, model.assign(rows)[1])

        runners.append(
            Runner("faiss", "peer", partial(train, n_iter), judge_faiss, partial(train, 1))
        )
    yield race(str(workload), runners, options)


@step(
    "minibatch",
    parse(
        "mixture:1000000x64:k=256", "pixels", "embeddings:30522x384:k=100", "mixture:10000x10:k=8"
    ),
)
def minibatch(workload: Workload, options: Options) -> Iterator[Row]:
    """`MiniBatchKMeans(k).fit(X)` in float32, with a new seed in each run, and `partial_fit` on up
    to 100 batches of 1,024 rows. The inertia is of all rows, averaged over the runs."""
    X = workload.rows()
    shuffled = X[np.random.default_rng(0).permutation(len(X))[: 100 * 1024]]
    batches = np.array_split(shuffled, max(len(shuffled) // max(1024, workload.k), 1))

    def learn(name: str, method: str, rows: np.ndarray, found: list[np.ndarray]) -> None:
        library = gpukmeans if name in OURS else sklearn.cluster
        model = library.MiniBatchKMeans(workload.k, random_state=len(found), **OURS.get(name, {}))
        for part in [rows] if method == "fit" else batches:
            getattr(model, method)(part)
        found.append(model.cluster_centers_)

    for method in "fit", "partial_fit":
        centers: dict[str, list[np.ndarray]] = {
            n: [] for n in available("cpu-auto", "cuda", "sklearn")
        }
        runners = [
            Runner(
                name,
                role_of(name),
                partial(learn, name, method, X, found),
                warm_up=partial(learn, name, method, X if name in OURS else batches[0], []),
            )
            for name, found in centers.items()
        ]
        result = race(f"{method}: {workload}", runners, options)
        for name, entry in result.entries.items():
            if entry.runs:
                found = centers[name][: options.repeats]
                entry.quality["inertia"] = fmean(exact.potential(X, each) for each in found)
        yield result
