"""The nearest few centres, and limits on the clusters' sizes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.machine import import_with_current_blas
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds, race
from benchmarks.workloads import Workload
from gpukmeans import BalancedKMeans, KMeans


@step("indexing", "mixture:50000x384:k=2048")
def nearest_centers(workload: Workload, options: Options) -> Iterator[Row]:
    """Each row's 8 nearest centres, by `kneighbors` and by FAISS's `IndexFlatL2.search`, which
    ranks them in float32. The target is 2×."""
    X = workload.rows()
    centers = KMeans(workload.k, max_iter=2, random_state=0).fit(X).cluster_centers_
    m = min(8, workload.k)

    def search(contender: Contender) -> Any:
        if contender.is_ours:
            return KMeans.from_centers(centers, **contender.params).kneighbors(X, m)
        index = import_with_current_blas("faiss").IndexFlatL2(workload.d)
        index.add(centers)
        return index.search(X, m)

    yield race(f"{m} nearest: {workload}", ["cpu-auto", "cuda", "faiss"], options, search)


@step("indexing", "mixture:10000x32:k=20")
def equal_sizes(workload: Workload, options: Options) -> Iterator[Row]:
    """Sizes differ by at most one, and all else is left at its default, which for
    k-means-constrained is 10 starts. The target is 20×, with an inertia within 0.5%."""
    X, k = workload.rows(np.float64), workload.k

    def fit(contender: Contender, rows: np.ndarray = X) -> Any:
        name = "BalancedKMeans" if contender.is_ours else "KMeansConstrained"
        limits = {"size_min": len(rows) // k, "size_max": -(-len(rows) // k)}
        return contender.call(name, k, **limits, random_state=0).fit(rows)

    def judge(model: Any) -> dict[str, float]:
        assert np.ptp(np.bincount(model.labels_)) <= 1
        return {"inertia": float(np.square(X - model.cluster_centers_[model.labels_]).sum())}

    names = ["cpu-auto", "k-means-constrained"]
    yield race(
        f"equal sizes: {workload}",
        names,
        options,
        fit,
        judge,
        peer_warm_up=lambda contender: fit(contender, X[: 4 * k]),
    )


@step("indexing", "mixture:1000000x64:k=1000")
def cost_of_limits(workload: Workload, options: Options) -> Iterator[Row]:
    """A default `BalancedKMeans` is timed against a default `KMeans`, once after a first call."""
    X = workload.rows()
    free, even = (kind(workload.k, random_state=0) for kind in (KMeans, BalancedKMeans))
    seconds = median_seconds(options._replace(repeats=1), lambda: free.fit(X), lambda: even.fit(X))
    yield Figure(f"time against a free fit: {workload}", seconds[1] / seconds[0], "×", at_most=5)
    yield Figure(f"inertia against a free fit: {workload}", even.inertia_ / free.inertia_, "×")
