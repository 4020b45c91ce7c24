"""Saying what the clusters are: `describe_clusters` and `silhouette_samples`."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import gpukmeans
from benchmarks.contenders import Contender
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds, race
from benchmarks.workloads import Workload


def _by_pandas(table: pd.DataFrame, labels: np.ndarray) -> tuple[object, ...]:
    numbers, texts = table.select_dtypes("number"), table.select_dtypes(exclude="number")
    groups = numbers.groupby(labels)
    commonest = [texts[name].groupby(labels).agg(lambda part: part.mode()[0]) for name in texts]
    return groups.size(), groups.mean(), numbers.std(), commonest


@step("describe", "cancer:569x30:k=3", "mixture:1000000x20:k=8", "mixture:100000x384:k=256")
def description(workload: Workload, options: Options) -> Iterator[Row]:
    """A description is timed against pandas' sizes, means and commonest values by groupby, with
    the columns' standard deviations: for a table of numbers, and with three columns of text."""
    numbers, rng = pd.DataFrame(workload.rows()), np.random.default_rng(0)
    labels = rng.integers(workload.k, size=len(numbers))
    texts = {name: rng.choice(["north", "east", "south"], len(numbers)) for name in "abc"}
    for kind, table in ("numbers", numbers), ("with text", numbers.assign(**texts)):
        calls = (partial(call, table, labels) for call in (gpukmeans.describe_clusters, _by_pandas))
        ours, peer = median_seconds(options, *calls)
        yield Figure(f"speed against pandas, {kind}: {workload}", peer / ours, "×")


@step("describe", "cancer:569x30:k=3", "mixture:20000x32:k=10")
def silhouettes(workload: Workload, options: Options) -> Iterator[Row]:
    """The silhouettes are of the labels of a default fit."""
    X = workload.rows()
    labels = gpukmeans.KMeans(workload.k, random_state=0).fit_predict(X)

    def call(contender: Contender) -> np.ndarray:
        return contender.call("silhouette_samples", X, labels)

    yield race(f"silhouette_samples: {workload}", ["cpu-auto", "sklearn"], options, call)
