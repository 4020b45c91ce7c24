"""The suites for spherical and mini-batch k-means."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import exact
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.jobs import lloyd_job
from benchmarks.races import race_new_seeds
from benchmarks.suite import Options, Row, step
from benchmarks.timing import race
from benchmarks.workloads import Rows, Workload


def _unit(rows: np.ndarray) -> np.ndarray:
    wide = rows.astype(np.float64)
    return wide / np.linalg.norm(wide, axis=1, keepdims=True)


def learn_in_parts(
    method: str, parts: list[Rows], k: int, contender: Contender, seed: int = 0
) -> Any:
    model = contender.call("MiniBatchKMeans", k, random_state=seed)
    for part in parts:
        getattr(model, method)(part)
    return model


@step("cosine", "embeddings:2000x384:k=16", "embeddings", "mixture:300000x96:k=100")
def cosine(workload: Workload, options: Options) -> Iterator[Row]:
    """Up to 30 iterations of spherical k-means in float32, from the same random rows. FAISS is
    given rows that are already normalised, and is timed without a final assignment."""
    ours = lloyd_job(workload.rows(), workload.k).but(metric="cosine")
    directions, start = _unit(ours.X), _unit(ours.params["init"]).astype(np.float32)
    n_iter = CONTENDERS["cpu-auto"].fit(ours).n_iter_
    theirs = ours._replace(X=directions.astype(np.float32)).but(init=start, max_iter=n_iter)

    def judge(model: Any) -> dict[str, float]:
        quality = exact.judge(directions, _unit(model.cluster_centers_), model.labels_)
        return quality | {"inertia": quality["inertia"] / 2}

    yield race(
        str(workload),
        ["cpu-auto", "cuda", "faiss"],
        options,
        call=lambda contender: contender.fit(ours if contender.is_ours else theirs),
        judge=judge,
        peer_warm_up=lambda contender: contender.fit(theirs.but(max_iter=1)),
    )


@step(
    "minibatch",
    "mixture:1000000x64:k=256",
    "pixels",
    "embeddings:30522x384:k=100",
    "mixture:10000x10:k=8",
)
def minibatch(workload: Workload, options: Options) -> Iterator[Row]:
    """`MiniBatchKMeans(k).fit(X)` in float32, with a new seed in each run, and `partial_fit` on up
    to 100 batches of 1,024 rows. The inertia is of all rows, averaged over the runs."""
    X = workload.rows()
    shuffled = X[np.random.default_rng(0).permutation(len(X))[: 100 * 1024]]
    batches = np.array_split(shuffled, max(len(shuffled) // max(1024, workload.k), 1))

    def learn(method: str, contender: Contender, rows: np.ndarray, seed: int) -> np.ndarray:
        parts = [rows] if method == "fit" else batches
        return learn_in_parts(method, parts, workload.k, contender, seed).cluster_centers_

    names = ["cpu-auto", "cuda", "sklearn"]
    for method in "fit", "partial_fit":
        title = f"{method}: {workload}"
        yield race_new_seeds(title, names, options, partial(learn, method), X, batches[0])
