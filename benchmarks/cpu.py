"""The suites on host data. With a GPU, `core` and `lloyd` also time it, upload included."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import sklearn.cluster

import gpukmeans
from benchmarks import exact
from benchmarks.contenders import Job, available, estimator, fit_estimator, race_lloyd, role_of
from benchmarks.suite import Figure, Options, Race, Row, step
from benchmarks.timing import Runner, median_seconds, race
from benchmarks.workloads import Workload, parse, starting_centers

PEERS = ["sklearn", "elkan", "intelex", "faiss", "superkmeans"]


@step("lloyd", parse("all"))
@step("core", parse("core"))
def lloyd(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float32 from the same random rows. FAISS and superkmeans are timed
    without a final assignment; superkmeans is approximate, and draws its own start."""
    ours = ["cpu", "cpu-array", "cuda", "cuda-array"]
    yield race_lloyd(str(workload), workload.rows(), workload.k, ours + PEERS, options)


@step("float64", parse("all"))
def float64(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float64 from the same random rows. FAISS has no float64."""
    X = workload.rows(np.float64)
    if workload.kind in ("mixture", "noise"):
        X *= 1 + np.pi / 1000  # Fills the low bits, which a widened float32 leaves at zero.
    yield race_lloyd(str(workload), X, workload.k, ["cpu", *PEERS], options)


@step("weighted", parse("all"))
def weighted(workload: Workload, options: Options) -> Iterator[Row]:
    """30 iterations in float32 from the same random rows, with log-normal weights."""
    weights = np.random.default_rng(3).lognormal(size=workload.n).astype(np.float32)
    yield race_lloyd(str(workload), workload.rows(), workload.k, ["cpu", *PEERS], options, weights)


def race_default_fit(
    name: str, X: np.ndarray, k: int, names: list[str], options: Options, n_seeds: int = 1
) -> Race:
    """Times and qualities are means over the seeds from 0 on."""

    def fit(name: str, rows: np.ndarray, **params: Any) -> list[Any]:
        return [estimator(name, k, random_state=s, **params).fit(rows) for s in range(n_seeds)]

    def judge(models: list[Any]) -> dict[str, float]:
        found = [exact.judge(X, model.cluster_centers_, model.labels_) for model in models]
        quality = {measure: fmean(one[measure] for one in found) for measure in found[0]}
        return quality | {"iterations": round(fmean(model.n_iter_ for model in models))}

    def runner(name: str) -> Runner:
        # We warm up on all the rows, since our choice of engine goes by their number.
        is_ours = role_of(name) == "ours"
        warm_up = None if is_ours else partial(fit, name, X[: max(4 * k, 2000)], max_iter=2)
        return Runner(name, role_of(name), partial(fit, name, X), judge, warm_up)

    result = race(name, map(runner, available(*names)), options)
    for entry in result.entries.values():
        entry.runs = [seconds / n_seeds for seconds in entry.runs]
    return result


@step("default", parse("all"))
def default(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k).fit(X)` in float32, as the mean over three seeds: each library seeds and stops
    its own way."""
    names = ["cpu-auto", "sklearn", "intelex"]
    yield race_default_fit(str(workload), workload.rows(), workload.k, names, options, 3)


@step("small", parse("mixture:100x2:k=3", "cancer:569x30:k=2", "mixture:5000x10:k=8"))
def small(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k).fit(X)` on small float64 tables, as the mean over 20 seeds."""
    names = ["auto", "sklearn", "intelex"]
    X = workload.rows(np.float64)
    yield race_default_fit(str(workload), X, workload.k, names, options, 20)


@step(
    "seeding",
    parse("mixture16", "pixels", "mixture64", "patches:30000x192:k=256", "mixture:30000x32:k=1024"),
)
def seeding(workload: Workload, options: Options) -> Iterator[Row]:
    """`kmeans_plusplus`, with a new seed in each run. The inertia is the seeds' potential,
    averaged over the runs."""
    X = workload.rows()

    def runner(name: str, choose: Any, warm_up_rows: np.ndarray) -> Runner:
        def call() -> None:
            seeds[name].append(choose(X, workload.k, random_state=len(seeds[name]))[0])

        seeds[name] = []
        return Runner(name, role_of(name), call, warm_up=partial(choose, warm_up_rows, workload.k))

    seeds: dict[str, list[np.ndarray]] = {}
    runners = [
        runner("cpu-auto", partial(gpukmeans.kmeans_plusplus, device="cpu"), X),
        runner("sklearn", sklearn.cluster.kmeans_plusplus, X[: 2 * workload.k]),
    ]
    result = race(str(workload), runners, options)
    for name, entry in result.entries.items():
        if entry.runs:
            drawn = seeds[name][: options.repeats]
            entry.quality["inertia"] = fmean(exact.potential(X, centers) for centers in drawn)
    yield result


@step("predict", parse("pixels:1000000x3:k=64", "mixture16", "mixture:1000000x128:k=64"))
def predict(workload: Workload, options: Options) -> Iterator[Row]:
    """`predict`, `score` and `transform` in float32, of models fitted from the same start."""
    X = workload.rows()
    start = starting_centers(X, workload.k)
    models = {
        name: estimator(name, workload.k, init=start, max_iter=1).fit(X[:: max(1, len(X) // 20000)])
        for name in available("cpu-auto", "sklearn", "intelex")
    }

    def runner(name: str, method: str, rows: np.ndarray) -> Runner:
        call = partial(getattr(models[name], method), rows)
        if method != "predict":
            return Runner(name, role_of(name), call)
        centers = models[name].cluster_centers_
        return Runner(name, role_of(name), call, partial(exact.judge, rows, centers))

    for method in "predict", "score", "transform":
        for n in sorted({1, min(1000, len(X)), len(X)}):
            runners = [runner(name, method, X[:n]) for name in models]
            yield race(f"{method}: {workload._replace(n=n)}", runners, options)


@step("formats", parse("pixels:1000000x3:k=64", "mixture16"))
def formats(workload: Workload, options: Options) -> Iterator[Row]:
    """Our time for 30 iterations on other forms of the data, over that on a float32 C array."""
    import pandas as pd

    X = workload.rows()
    forms = {}
    if workload.kind in ("pixels", "patches"):
        X = np.rint(X * 255)
        forms["uint8"] = X.astype(np.uint8)
    forms |= {"pandas": pd.DataFrame(X, copy=True), "Fortran order": np.asfortranarray(X)}
    start = starting_centers(X, workload.k)
    calls = [partial(fit_estimator, "cpu", Job(rows, start)) for rows in (X, *forms.values())]
    plain, *others = median_seconds(options, *calls)
    for form, seconds in zip(forms, others, strict=True):
        yield Figure(f"{form}: {workload}", seconds / plain, "×", at_most=1.3)
