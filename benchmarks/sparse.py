"""The suite on sparse matrices."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import sklearn.cluster
from sklearn.feature_extraction.text import TfidfTransformer

import gpukmeans
from benchmarks.contenders import N_ITERATIONS, OURS, available, estimator, role_of
from benchmarks.suite import Options, Race, Row, step
from benchmarks.timing import Runner, race
from benchmarks.workloads import Workload

WORKLOADS = [
    Workload("tf-idf", 100_000, 50_000, 50),
    Workload("tf-idf float64", 100_000, 50_000, 50),
    Workload("one-hot", 500_000, 2_000, 20),
    Workload("hashed", 20_000, 2**20, 20),
    Workload("titles", 200_000, 30_000, 100),
    Workload("tf-idf", 2_000, 10_000, 8),
    Workload("one-hot", 300, 60, 4),
]
_WORDS_PER_ROW = {"tf-idf": 112, "tf-idf float64": 112, "hashed": 112, "titles": 8}
"""112 words give about 100 distinct ones."""
_N_FIELDS = 12


def _draw_terms(workload: Workload, per_row: int, n_terms: int, topical: float) -> np.ndarray:
    """Terms by Zipf's law. The share `topical` follows a ranking of the row's topic's own."""
    rng = np.random.default_rng(0)
    n_topics = max(3 * workload.k // 4, 2)
    running = np.cumsum(1 / (np.arange(n_terms) + 2.7))
    terms = np.searchsorted(running, rng.random((workload.n, per_row)) * running[-1])
    rankings = np.stack([rng.permutation(n_terms) for _ in range(n_topics)])
    topics = rng.integers(n_topics, size=(workload.n, 1))
    return np.where(rng.random(terms.shape) < topical, rankings[topics, terms], terms)


def _count(terms: np.ndarray, n_columns: int) -> Any:
    starts = np.arange(0, terms.size + 1, terms.shape[1])
    ones = np.ones(terms.size)
    counts = scipy.sparse.csr_matrix((ones, terms.ravel(), starts), (len(terms), n_columns))
    counts.sum_duplicates()
    return counts


def make_matrix(workload: Workload) -> Any:
    if workload.kind == "one-hot":
        n_levels = workload.d // _N_FIELDS
        levels = _draw_terms(workload, _N_FIELDS, n_levels, topical=0.5)
        return _count(levels + n_levels * np.arange(_N_FIELDS), workload.d)
    if workload.kind not in _WORDS_PER_ROW:
        raise ValueError(f"the sparse suite has workloads of its own, and can't use {workload}")
    n_terms = min(workload.d, 200_000)
    terms = _draw_terms(workload, _WORDS_PER_ROW[workload.kind], n_terms, topical=0.2)
    columns = np.random.default_rng(1).choice(workload.d, n_terms, replace=n_terms < workload.d)
    X = TfidfTransformer().fit_transform(_count(columns[terms], workload.d))
    return X.astype(np.float32 if workload.kind == "tf-idf" else np.float64)


def _judge(X: Any, model: Any) -> dict[str, float]:
    """By float64 products. A label is wrong if another centre is nearer by more than rounding."""
    rows, centers = X.astype(np.float64), model.cluster_centers_.astype(np.float64)
    scores = np.square(centers).sum(axis=1) - 2 * (rows @ centers.T)
    own = scores[np.arange(len(scores)), model.labels_]
    return {
        "inertia": float(own.sum() + np.square(rows.data).sum()),
        "wrong": float(np.mean(own > scores.min(axis=1) + 1e-10)),
        "iterations": int(model.n_iter_),
    }


def _race_fits(title: str, X: Any, k: int, options: Options, **params: Any) -> Race:
    def runner(name: str) -> Runner:
        def fit(rows: Any = X, **changes: Any) -> Any:
            return estimator(name, k, **params | changes).fit(rows)

        # We warm up on all the rows, since our choice of engine goes by their number.
        warm_up = None if role_of(name) == "ours" else partial(fit, X[: 8 * k], max_iter=1)
        return Runner(name, role_of(name), fit, partial(_judge, X), warm_up)

    return race(title, map(runner, available("cpu-auto", "cuda-array", "sklearn")), options)


@step("sparse", WORKLOADS)
def lloyd(workload: Workload, options: Options) -> Iterator[Row]:
    """Up to 30 iterations from the same random rows of a CSR matrix: Zipf-distributed terms with
    topics, about 100 entries a row (titles 8, one-hot 12). tf-idf is float32, the rest float64."""
    X = make_matrix(workload)
    start = X[np.random.default_rng(2).choice(workload.n, workload.k, replace=False)].toarray()
    params = {"init": start, "n_init": 1, "max_iter": N_ITERATIONS, "tol": 0}
    yield _race_fits(f"lloyd: {workload}", X, workload.k, options, **params)


@step("sparse", WORKLOADS)
def default(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k, random_state=0).fit(X)` on the same matrices: each library seeds and stops its
    own way."""
    X = make_matrix(workload)
    yield _race_fits(f"default: {workload}", X, workload.k, options, random_state=0)


@step("sparse", [WORKLOADS[0], WORKLOADS[2], WORKLOADS[3], WORKLOADS[4]])
def minibatch(workload: Workload, options: Options) -> Iterator[Row]:
    """`MiniBatchKMeans(k, random_state=0)`: `fit`, and `partial_fit` on batches of 1,024 rows."""
    X = make_matrix(workload)

    def learn(name: str, method: str, parts: list[Any]) -> Any:
        library = gpukmeans if name in OURS else sklearn.cluster
        model = library.MiniBatchKMeans(workload.k, random_state=0, **OURS.get(name, {}))
        for part in parts:
            getattr(model, method)(part)
        return model

    batches = [X[start : start + 1024] for start in range(0, workload.n, 1024)]
    for method, parts in ("fit", [X]), ("partial_fit", batches):
        runners = [
            Runner(
                name,
                role_of(name),
                partial(learn, name, method, parts),
                lambda model: {"inertia": -model.score(X)},
                partial(learn, name, "partial_fit", batches[:2]),
            )
            for name in available("cpu-auto", "sklearn")
        ]
        yield race(f"minibatch {method}: {workload}", runners, options)
