"""The races that several suites run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks import exact
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.jobs import Job
from benchmarks.suite import Options, Race
from benchmarks.timing import race


def _judge(job: Job, model: Any) -> dict[str, float]:
    quality = exact.judge(job.X, model.cluster_centers_, model.labels_, job.weights)
    return quality if model.n_iter_ is None else quality | {"iterations": int(model.n_iter_)}


def race_lloyd(title: str, names: Sequence[str], options: Options, job: Job) -> Race:
    """The job's iterations, or as many as the first contender takes to converge.

    A peer that stops even sooner keeps its shorter time, and the table shows its count.
    """
    names = options.entrants(names, job)
    if names and CONTENDERS[names[0]].is_ours:
        job = job.but(max_iter=CONTENDERS[names[0]].fit(job).n_iter_)

    def warm_up(contender: Contender) -> None:
        # Our later iterations on a GPU may need kernels that the first doesn't.
        contender.fit(job if contender.name == "cuda" else job.but(max_iter=1))

    return race(title, names, options, lambda one: one.fit(job), partial(_judge, job), warm_up)


def race_fits(
    title: str, names: Sequence[str], options: Options, jobs: list[Job], brief: tuple[int, int]
) -> Race:
    """Times and qualities are means over the jobs. Peers warm up on `brief` rows and iterations."""
    n_rows, n_iter = brief

    def fit(contender: Contender) -> list[Any]:
        return [contender.fit(job) for job in jobs]

    def judge(models: list[Any]) -> dict[str, float]:
        found = list(map(_judge, jobs, models))
        return {measure: fmean(one[measure] for one in found) for measure in found[0]}

    def warm_up(contender: Contender) -> None:
        for job in jobs:
            contender.fit(job._replace(X=job.X[:n_rows]).but(max_iter=n_iter))

    names = options.entrants(names, jobs[0])
    result = race(title, names, options, fit, judge, peer_warm_up=warm_up)
    for entry in result.entries.values():
        entry.runs = [seconds / len(jobs) for seconds in entry.runs]
    return result


def race_default_fit(
    title: str, names: Sequence[str], options: Options, X: np.ndarray, k: int, n_seeds: int = 1
) -> Race:
    jobs = [Job(X, k, {"random_state": seed}) for seed in range(n_seeds)]
    return race_fits(title, names, options, jobs, brief=(max(4 * k, 2000), 2))


def race_new_seeds(
    title: str,
    names: Sequence[str],
    options: Options,
    find_centers: Callable[[Contender, np.ndarray, int], np.ndarray],
    X: np.ndarray,
    few_rows: np.ndarray,
) -> Race:
    """Each run has the next seed. The inertia is the centres' potential, averaged over the runs.

    Peers warm up on `few_rows`.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)

    def call(contender: Contender) -> None:
        earlier = found[contender.name]
        earlier.append(find_centers(contender, X, len(earlier)))

    def warm_up(contender: Contender) -> None:
        find_centers(contender, X if contender.is_ours else few_rows, 0)

    result = race(title, names, options, call, warm_up=warm_up)
    for name, entry in result.finishers.items():
        drawn = found[name][: options.repeats]
        entry.quality["inertia"] = fmean(exact.potential(X, centers) for centers in drawn)
    return result
