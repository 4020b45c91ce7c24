"""Finding the right clusters: refinement, the elbow and its verdict, and the silhouette."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import sklearn.cluster
import sklearn.datasets
from sklearn.preprocessing import scale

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


def _correlated(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    rho = rng.uniform(0.3, 0.9)
    return rho**0.5 * rng.normal(size=(shape[0], 1)) + (1 - rho) ** 0.5 * rng.normal(size=shape)


WITHOUT_CLUSTERS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape) * rng.lognormal(0, 0.6, shape[1]),
    "uniform": lambda rng, shape: rng.random(shape) * rng.lognormal(0, 0.6, shape[1]),
    "skewed": lambda rng, shape: rng.lognormal(0, rng.uniform(0.5, 2), shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(rng.uniform(1, 4), shape),
    "correlated": _correlated,
    "correlated and skewed": lambda rng, shape: np.exp(_correlated(rng, shape) / 2),
    "counts": lambda rng, shape: rng.poisson(rng.lognormal(0.5), shape),
    "ratings": lambda rng, shape: (3.5 + _correlated(rng, shape)).round().clip(1, 5),
}


def _with_stray_row(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """It lies 4 to 100 times as far from the mean as the farthest other row."""
    mean, direction = X.mean(axis=0), rng.normal(size=X.shape[1])
    distance = 4 * 25 ** rng.random() * np.linalg.norm(X - mean, axis=1).max()
    return np.vstack([X, mean + distance * direction / np.linalg.norm(direction)])


def _percent(name: str, outcomes: list[bool], **target: float) -> Figure:
    return Figure(name, 100 * float(np.mean(outcomes)), "%", **target)


@step("clusters")
def verdicts(options: Options) -> Iterator[Row]:
    """Verdicts are counted over k = 1 to 12 on 400 seeded sets of each kind without clusters, of
    30 to 3,000 rows in 1 to 50 columns, every other one with a stray row; and over 1 to 20 on 200
    sets of 2 to 15 blobs of 30 to 300 rows in 2 to 30 columns. Those 6 σ apart are swept again
    with a stray row, which must be named and leave k as it is, but for a cluster of its own. An id
    numbers the rows of a Gaussian table in a few batches. scikit-learn's tables are standardised;
    they are also swept with a row of totals, added before or after that, and over every range
    from 1, 2 or k to k, 9 or 20."""
    rng, n_sets = np.random.default_rng(7), max(round(200 * options.scale), 1)
    yield from _verdicts_without_clusters(rng, 2 * n_sets)
    yield from _verdicts_on_blobs(rng, n_sets)
    yield from _verdicts_on_ids(rng, n_sets)
    yield from _verdicts_on_tables()


def _verdicts_without_clusters(rng: np.random.Generator, n_sets: int) -> Iterator[Row]:
    for kind, draw in WITHOUT_CLUSTERS.items():
        grades = []
        for index in range(n_sets):
            X = draw(rng, (rng.choice([30, 100, 300, 1000, 3000]), rng.choice([1, 2, 3, 8, 50])))
            X = _with_stray_row(X, rng) if index % 2 else X
            grades.append(gpukmeans.elbow(X, range(1, 13)).verdict)
        yield _percent(f"wrongly clear: {kind}", [g == "clear" for g in grades], at_most=1)
        yield _percent(f"rightly none: {kind}", [g == "none" for g in grades], at_least=85)


def _verdicts_on_blobs(rng: np.random.Generator, n_sets: int) -> Iterator[Row]:
    unmoved = []
    for gap in 4, 6:
        right, wrong = [], []
        for seed in range(n_sets):
            k, n_each = int(rng.integers(2, 16)), int(rng.choice([30, 100, 300]))
            X, _ = datasets.blobs(n_each * k, rng.choice([2, 3, 4, 8, 30]), k, np, gap, seed)
            result = gpukmeans.elbow(X, range(1, 21))
            right.append(result.is_clear and result.k == k)
            wrong.append(result.is_clear and result.k != k)
            if gap == 6:
                unmoved.append(_is_unmoved_by_last_row(_with_stray_row(X, rng), result.k))
        yield _percent(f"clear and right: blobs {gap} σ apart", right)
        yield _percent(f"clear at another k: blobs {gap} σ apart", wrong)
    yield _percent("same k, and the row is named: blobs with a stray row", unmoved)


def _is_unmoved_by_last_row(X: np.ndarray, k: int) -> bool:
    result = gpukmeans.elbow(X, range(1, 21))
    is_alone = result.smallest_sizes[result.k - 1] == 1
    return result.k - is_alone == k and f"Row {len(X) - 1} lies" in result.reason


def _verdicts_on_ids(rng: np.random.Generator, n_sets: int) -> Iterator[Row]:
    results = []
    for _ in range(n_sets):
        X = rng.normal(size=(rng.choice([100, 300, 1000]), rng.choice([2, 4, 10])))
        X[:, 0] = np.arange(len(X)) + 10_000 * np.sort(rng.integers(0, rng.integers(1, 6), len(X)))
        results.append(gpukmeans.elbow(X))
    yield _percent("wrongly clear: an id", [r.is_clear for r in results], at_most=0)
    yield _percent("named: an id", ["Column 0 holds" in r.reason for r in results], at_least=100)


def _verdicts_on_tables() -> Iterator[Row]:
    for name, right_ks, grades in [
        ("iris", {2, 3}, {"clear"}),
        ("wine", {3}, {"clear", "weak"}),
        ("breast_cancer", {2}, {"clear", "weak"}),
    ]:
        raw = getattr(sklearn.datasets, f"load_{name}")().data
        X = scale(raw)
        k = (result := gpukmeans.elbow(X)).k
        totals = (raw.sum(axis=0) - raw.mean(axis=0)) / raw.std(axis=0)
        scaled_with_totals = scale(np.vstack([raw, raw.sum(axis=0)]))
        ranges = [range(first, last + 1) for first in (1, 2, k) for last in (k, 9, 20)]
        for check, holds in [
            ("right k and verdict", k in right_ks and result.verdict in grades),
            ("same k with totals", _is_unmoved_by_last_row(np.vstack([X, totals]), k)),
            ("same k if scaled with totals", _is_unmoved_by_last_row(scaled_with_totals, k)),
            ("same k in any range", all(gpukmeans.elbow(X, ks).k == k for ks in ranges)),
        ]:
            yield Figure(f"{check}: {name.replace('_', ' ')}", float(holds), at_least=1)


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
