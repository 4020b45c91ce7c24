"""Finding the right clusters: refinement, the elbow and its verdict, and the silhouette."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import sklearn.cluster

import gpukmeans
from benchmarks import datasets
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.jobs import Job
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds, race
from benchmarks.workloads import Workload

LABELLED = [
    f"blobs-{gap}:{150 * k}x{d}:k={k}"
    for d, k, gap in [(2, 12, 4), (2, 60, 5), (3, 25, 4), (10, 20, 5), (50, 30, 8)]
]


def _loop(peer: Contender, X: np.ndarray, ks: range, **params: int) -> np.ndarray:
    return np.array([peer.fit(Job(X, k, {"random_state": 0, **params})).inertia_ for k in ks])


@step("clusters", *LABELLED)
def refinement(workload: Workload, options: Options) -> Iterator[Row]:
    """A default fit succeeds if it ends within 0.5% of Lloyd's loop from the class means; seeds
    are 0 to 39. The sets are generated (in blobs-4 the closest two lie 4 σ apart), or each .npz
    (with X and y) in the folder --data."""
    if workload.k == 1:
        return
    X, y = workload.rows_and_classes()
    means = np.stack([X[y == label].mean(axis=0) for label in np.unique(y)])
    limit = 1.005 * sklearn.cluster.KMeans(workload.k, init=means, tol=0).fit(X).inertia_
    for refine, least in (True, 95), (False, None):
        models = (gpukmeans.KMeans(workload.k, refine=refine, random_state=s) for s in range(40))
        share = 100 * float(np.mean([model.fit(X).inertia_ <= limit for model in models]))
        yield Figure(f"success, refine={refine}: {workload}", share, "%", at_least=least)


@step("clusters", "pixels", "mixture16", "mixture64", "patches", "wide", "many")
def refinement_cost(workload: Workload, options: Options) -> Iterator[Row]:
    """Refinement's cost is a default fit against one with refine=False."""
    X = workload.rows()
    models = (gpukmeans.KMeans(workload.k, refine=flag, random_state=0) for flag in (True, False))
    refined, plain = median_seconds(options, *(partial(model.fit, X) for model in models))
    yield Figure(f"time with refinement: {workload}", refined / plain, "×")


@step("clusters", *LABELLED)
def choice_of_k(workload: Workload, options: Options) -> Iterator[Row]:
    """The elbow sweeps those sets from 1 to max(20, 1.5 k). It is right if it is clear at the
    number of classes, or unclear on a set of one class. Up to 10,000 rows, its inertias are
    compared with scikit-learn's at n_init=10."""
    X, _ = workload.rows_and_classes()
    ks = range(1, max(20, 3 * workload.k // 2) + 1)
    result = gpukmeans.elbow(X, ks)
    is_right = (result.k if result.is_clear else 1) == workload.k
    yield Figure(f"elbow is right: {workload}", float(is_right), at_least=1)
    if len(X) <= 10_000:
        excess = float((result.inertias / _loop(CONTENDERS["sklearn"], X, ks, n_init=10)).max()) - 1
        yield Figure(f"highest excess of inertia: {workload}", 100 * excess, "%", at_most=1)


@step("clusters")
def verdicts(options: Options) -> Iterator[Row]:
    """Verdicts are counted over k = 1 to 20 on 300 seeded sets of each kind, with 30 to 10,000
    rows in 1 to 30 columns: one Gaussian or uniform box, with equal or unequal sides; and 2 to 15
    blobs of 30 to 300 rows in 2 to 30 columns."""
    n_sets = max(round(300 * options.scale), 1)
    rng = np.random.default_rng(7)
    for kind, draw in ("Gaussian", rng.standard_normal), ("uniform", rng.random):
        n_clear = 0
        for index in range(n_sets):
            n, d = rng.choice([30, 100, 300, 1000, 3000, 10_000]), rng.choice([1, 2, 3, 4, 8, 30])
            X = draw((n, d)) * rng.lognormal(sigma=0.6 * (index % 2), size=d)
            n_clear += gpukmeans.elbow(X, range(1, 21)).is_clear
        yield Figure(f"wrongly clear: {kind}", 100 * n_clear / n_sets, "%")
    for gap in 4, 6:
        n_right = n_wrong = 0
        for seed in range(n_sets):
            k, n_each = int(rng.integers(2, 16)), int(rng.choice([30, 100, 300]))
            X, _ = datasets.blobs(n_each * k, rng.choice([2, 3, 4, 8, 30]), k, np, gap, seed)
            result = gpukmeans.elbow(X, range(1, 21))
            n_right += result.is_clear and result.k == k
            n_wrong += result.is_clear and result.k != k
        yield Figure(f"clear and right: blobs {gap} σ apart", 100 * n_right / n_sets, "%")
        yield Figure(f"clear at another k: blobs {gap} σ apart", 100 * n_wrong / n_sets, "%")


@step("clusters", "mixture:200000x32:k=20", "mixture:5000x10:k=20", "cancer:569x30:k=9")
def sweep(workload: Workload, options: Options) -> Iterator[Row]:
    """A sweep from 1 to k is timed against a loop of default scikit-learn fits."""
    X, ks = workload.rows(), range(1, workload.k + 1)

    def call(contender: Contender) -> object:
        return contender.call("elbow", X, ks) if contender.is_ours else _loop(contender, X, ks)

    yield race(f"elbow: {workload}", ["cpu-auto", "sklearn"], options, call)


@step("clusters", "mixture:30000x2:k=8", "mixture:30000x32:k=10", "mixture:30000x256:k=100")
def silhouette(workload: Workload, options: Options) -> Iterator[Row]:
    """The silhouette is of the labels of a default fit."""
    X = workload.rows()
    labels = gpukmeans.KMeans(workload.k, random_state=0).fit_predict(X)

    def score(contender: Contender, **params: int) -> float:
        return contender.call("silhouette_score", X, labels, **params)

    title, warm_up = f"silhouette: {workload}", partial(score, sample_size=2000, random_state=0)
    yield race(title, ["cpu-auto", "sklearn"], options, score, peer_warm_up=warm_up)
