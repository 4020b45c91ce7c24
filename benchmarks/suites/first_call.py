"""What a new process waits for: its first call, with the compilers' caches empty and filled."""

import pickle
import time
from collections.abc import Iterator
from functools import cache
from tempfile import TemporaryDirectory

from sklearn import cluster

import gpukmeans
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.suites.limits import caches_in, in_fresh_process
from benchmarks.workloads import Rows, Workload

TINY, TEXTS = "mixture:1000x10:k=8", "tf-idf:20_000x30_000:k=20"
TALL, WIDE = "mixture:1_000_000x16:k=10", "mixture:30_000x384:k=64"
CATEGORIES = "one-hot:200_000x2000:k=20"


def _first_seconds(is_ours: bool, call: str, X: Rows, k: int, stored: bytes | None) -> float:
    library = gpukmeans if is_ours else cluster
    start = time.perf_counter()
    if stored:
        pickle.loads(stored).predict(X)
    elif call != "elbow":
        getattr(library, call)(k, random_state=0).fit(X)
    elif is_ours:
        gpukmeans.elbow(X)
    else:
        for n_clusters in range(1, 10):
            cluster.KMeans(n_clusters, random_state=0).fit(X)
    return time.perf_counter() - start


@cache
def _filled_folder() -> TemporaryDirectory:
    folder = TemporaryDirectory()
    in_fresh_process(caches_in(folder.name), gpukmeans.precompile)
    return folder


def _compare(
    title: str, call: str, X: Rows, k: int, ours: bytes | None = None, theirs: bytes | None = None
) -> Iterator[Row]:
    peer = in_fresh_process({}, _first_seconds, False, call, X, k, theirs)
    yield Figure(f"{title}: scikit-learn", peer, "s")
    with TemporaryDirectory() as empty:
        for state, folder, target in (
            ("empty", empty, 1.5 * peer + 0.15),
            ("filled", _filled_folder().name, peer / 3 if peer >= 1 else peer + 0.05),
        ):
            seconds = in_fresh_process(caches_in(folder), _first_seconds, True, call, X, k, ours)
            yield Figure(f"{title}: {state} caches", seconds, "s", at_most=round(target, 3))


@step(
    "first_call",
    *(TINY, "mixture:30_000x10:k=8", "noise:20_000x128:k=20", "pixels", TALL, "mixture64", WIDE),
    *("tf-idf:1000x10_000:k=8", TEXTS, CATEGORIES, "titles:1_000_000x30_000:k=20"),
)
def fit(workload: Workload, options: Options) -> Iterator[Row]:
    """Each figure is one call with default parameters in a new process, timed after the imports.
    `precompile` filled the caches. The targets are 1.5 times scikit-learn's time plus 0.15 s with
    empty caches; with filled ones its time plus 0.05 s, or a third of it from 1 s on."""
    yield from _compare(f"fit, {workload}", "KMeans", workload.rows(), workload.k)


@step(
    "first_call",
    *("mixture:32x384:k=1024", TINY, TALL, "mixture384", "mixture:1_000_000x64:k=1024"),
    *("tf-idf:32x30_000:k=20", "tf-idf:100_000x50_000:k=50"),
)
def predict(workload: Workload, options: Options) -> Iterator[Row]:
    """`predict` includes loading a pickled model, which was fitted on other rows."""
    n_training = 4 * workload.k
    rows = workload._replace(n=workload.n + n_training).rows()
    models = (
        library.KMeans(workload.k, init="random", n_init=1, max_iter=2, random_state=0)
        for library in (gpukmeans, cluster)
    )
    stored = [pickle.dumps(model.fit(rows[:n_training])) for model in models]
    yield from _compare(f"predict, {workload}", "predict", rows[n_training:], workload.k, *stored)


@step(
    "first_call",
    *(TINY, "mixture:100_000x16:k=8", "mixture:1_000_000x4:k=8", "tf-idf:10_000x30_000:k=8"),
)
def elbow(workload: Workload, options: Options) -> Iterator[Row]:
    """For `elbow`, scikit-learn makes a default fit for each k from 1 to 9."""
    yield from _compare(f"elbow, {workload}", "elbow", workload.rows(), workload.k)


@step("first_call", TINY, "pixels", TALL, WIDE, TEXTS, CATEGORIES)
def minibatch(workload: Workload, options: Options) -> Iterator[Row]:
    """`MiniBatchKMeans` starts and stops in each library's own way."""
    title = f"mini-batch fit, {workload}"
    yield from _compare(title, "MiniBatchKMeans", workload.rows(), workload.k)
