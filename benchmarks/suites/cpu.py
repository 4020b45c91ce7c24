"""The suites on host data. With a GPU, `core` and `lloyd` also time it, upload included."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from benchmarks import exact
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.jobs import Job, lloyd_job
from benchmarks.races import race_default_fit, race_lloyd, race_new_seeds
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds, race
from benchmarks.workloads import Workload, starting_centers, with_low_bits
from gpukmeans import KMeans

PEERS = ["sklearn", "elkan", "intelex", "faiss", "superkmeans"]


@step("lloyd", "all")
@step("core", "core")
def lloyd(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float32 from the same random rows. FAISS and superkmeans are timed
    without a final assignment; superkmeans is approximate, and draws its own start."""
    ours = ["cpu", "cpu-array", "cuda", "cuda-array"]
    yield race_lloyd(str(workload), ours + PEERS, options, lloyd_job(workload.rows(), workload.k))


@step("float64", "all")
def float64(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float64 from the same random rows. FAISS has no float64."""
    X = workload.rows(np.float64)
    if workload.kind.name in ("mixture", "noise"):
        X = with_low_bits(X)
    yield race_lloyd(str(workload), ["cpu", *PEERS], options, lloyd_job(X, workload.k))


@step("weighted", "all")
def weighted(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float32 from the same random rows, with log-normal weights."""
    weights = np.random.default_rng(3).lognormal(size=workload.n).astype(np.float32)
    job = lloyd_job(workload.rows(), workload.k, weights=weights)
    yield race_lloyd(str(workload), ["cpu", *PEERS], options, job)


@step("default", "all")
def default(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k).fit(X)` in float32, as the mean over three seeds: each library seeds and stops
    its own way. By default FAISS and superkmeans start from random rows, and train on a sample or
    in a hierarchy; their times include `assign` on all rows."""
    names = ["cpu-auto", "sklearn", "intelex", "faiss-default", "superkmeans-default"]
    yield race_default_fit(str(workload), names, options, workload.rows(), workload.k, n_seeds=3)


@step("small", "mixture:100x2:k=3", "cancer:569x30:k=2", "mixture:5000x10:k=8")
def small(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k).fit(X)` on small float64 tables, as the mean over 20 seeds."""
    X, names = workload.rows(np.float64), ["auto", "sklearn", "intelex"]
    yield race_default_fit(str(workload), names, options, X, workload.k, n_seeds=20)


@step(
    "seeding",
    "mixture16",
    "pixels",
    "mixture64",
    "patches:30000x192:k=256",
    "mixture:30000x32:k=1024",
)
def seeding(workload: Workload, options: Options) -> Iterator[Row]:
    """`kmeans_plusplus` (intelex's is in its `onedal` package), with a new seed in each run. The
    inertia is the seeds' potential, averaged over the runs."""

    def choose(contender: Contender, rows: np.ndarray, seed: int) -> np.ndarray:
        return contender.call("kmeans_plusplus", rows, workload.k, random_state=seed)[0]

    X, names = workload.rows(), ["cpu-auto", "sklearn", "intelex"]
    yield race_new_seeds(str(workload), names, options, choose, X, X[: 2 * workload.k])


@step("predict", "pixels:1000000x3:k=64", "mixture16", "mixture:1000000x128:k=64")
def predict(workload: Workload, options: Options) -> Iterator[Row]:
    """`predict`, `score` and `transform` in float32, of models fitted from the same start."""
    X = workload.rows()
    params = {"init": starting_centers(X, workload.k), "max_iter": 1}
    job = Job(X[:: max(1, len(X) // 20000)], workload.k, params)
    names = options.entrants(["cpu-auto", "sklearn", "intelex"])
    models = {name: CONTENDERS[name].fit(job) for name in names}

    def use(method: str, rows: np.ndarray, contender: Contender) -> tuple[Any, Any]:
        model = models[contender.name]
        return model, getattr(model, method)(rows)

    def judge(used: tuple[Any, np.ndarray]) -> dict[str, float]:
        model, labels = used
        return exact.judge(X[: len(labels)], model.cluster_centers_, labels)

    for method, its_judge in ("predict", judge), ("score", None), ("transform", None):
        for n in sorted({1, min(1000, len(X)), len(X)}):
            title = f"{method}: {workload._replace(n=n)}"
            yield race(title, names, options, partial(use, method, X[:n]), its_judge)


@step(
    "serving",
    "mixture:20000x16:k=1024",
    "mixture:40000x16:k=16384",
    "patches:20000x192:k=4096",
    "mixture:20000x384:k=4096",
    "mixture:20000x768:k=1024",
    "mixture:20000x768:k=8192",
)
def serving(workload: Workload, options: Options) -> Iterator[Row]:
    """`predict` of a few rows, against the centres after one iteration from random rows.
    scikit-learn has no cosine, so there it gets unit rows and centres."""
    X, names = workload.rows(), options.entrants(["auto", "sklearn"])
    fitted = KMeans(workload.k, init=starting_centers(X, workload.k), max_iter=1).fit(X)
    for dtype, metric in product((np.float32, np.float64), ("euclidean", "cosine")):
        points, centers = X[:100].astype(dtype), fitted.cluster_centers_.astype(dtype)
        if metric == "cosine":
            points, centers = normalize(points), normalize(centers)
        models = {name: _model_of(CONTENDERS[name], centers, metric) for name in names}
        for n in 1, 10, 100:
            title = f"{dtype.__name__}, {metric}: {workload._replace(n=n)}"
            yield race(title, names, options, partial(_predict, models, points[:n]))


def _model_of(contender: Contender, centers: np.ndarray, metric: str) -> Any:
    if contender.is_ours:
        return KMeans.from_centers(centers, metric=metric, **contender.params)
    # A peer has no other way to take centres. Each is a cluster by itself, so none moves.
    return contender.fit(Job(centers, len(centers), {"init": centers, "max_iter": 1}))


def _predict(models: dict[str, Any], rows: np.ndarray, contender: Contender) -> np.ndarray:
    return models[contender.name].predict(rows)


@step("formats", "pixels:1000000x3:k=64", "mixture16")
def formats(workload: Workload, options: Options) -> Iterator[Row]:
    """Our time for 30 iterations on other forms of the data, over that on a float32 C array."""
    import pandas as pd

    X = workload.rows()
    forms = {}
    if workload.kind.name in ("pixels", "patches"):
        X = np.rint(X * 255)
        forms["uint8"] = X.astype(np.uint8)
    forms |= {"pandas": pd.DataFrame(X, copy=True), "Fortran order": np.asfortranarray(X)}
    job = lloyd_job(X, workload.k)
    calls = [partial(CONTENDERS["cpu"].fit, job._replace(X=rows)) for rows in (X, *forms.values())]
    plain, *others = median_seconds(options, *calls)
    for form, seconds in zip(forms, others, strict=True):
        yield Figure(f"{form}: {workload}", seconds / plain, "×", at_most=1.3)
