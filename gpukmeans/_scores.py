"""The silhouette score."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from gpukmeans._inputs import is_dask, read_data
from gpukmeans._labels import encode_labels, read_labels
from gpukmeans._parameters import RandomStateLike, check_integer, check_option, make_rng
from gpukmeans._placement import Job, Placement, run
from gpukmeans.algorithms.silhouette import MapTiles, mean_silhouette
from gpukmeans.engines.base import Engine
from gpukmeans.engines.threads import map_on_threads

_LEAST_ROWS_FOR_THREADS = 3000
_blas_locks: dict[int, threading.Lock] = {}
"""Limits that overlapped would restore each other's values. By process, since a fork may inherit a
lock that is held."""


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    sample_size: int | None = None,
    random_state: RandomStateLike = None,
    device: str = "auto",
) -> float:
    """Give the mean silhouette, from -1 (rows lie nearer other clusters) to 1 (far apart).

    Every pair of rows is measured, so the time grows with the square of their number. The memory
    grows only with their number.

    Parameters
    ----------
    X : array or table of shape (n_samples, n_features)
    labels : array of shape (n_samples,)
        Numbers or text.
    metric : {"euclidean", "cosine"}, default="euclidean"
    sample_size : int, optional
        Score a random subset of this size: for one seed, the same as scikit-learn's.
    random_state, device
        As for `KMeans`.
    """
    is_cosine = check_option("metric", metric, ("euclidean", "cosine")) == "cosine"
    data = read_data(X)
    if is_dask(X):
        labels = data.rows.line_up(labels, "labels")
    values = read_labels(labels, "labels", len(data.rows))
    chosen = np.arange(len(values))
    if sample_size is not None:
        size = check_integer("sample_size", sample_size)
        chosen = make_rng(random_state).permutation(len(values))[:size]
    classes, codes = encode_labels(values[chosen], "labels")
    if not 1 < len(classes) < len(chosen):
        raise ValueError(
            f"Number of labels is {len(classes)}. Valid values are 2 to n_samples - 1 (inclusive)"
        )
    order = codes.argsort(kind="stable")
    # Weighed against an upload as passes with 256 centres.
    n_passes = len(chosen) ** 2 // (512 * len(values)) + 1
    job = Job(data, min(len(chosen), 256), n_passes, device, "array", is_training=True)

    def score(engine: Engine, placement: Placement) -> float:
        is_threaded = placement.gpu is None and len(chosen) >= _LEAST_ROWS_FOR_THREADS
        with _map_on_threads() if is_threaded else nullcontext(map) as map_tiles:
            return mean_silhouette(engine, chosen[order], codes[order], is_cosine, map_tiles)

    return run(job, score)


@contextmanager
def _map_on_threads() -> Iterator[MapTiles]:
    """Give whole tiles to as many threads as BLAS has, since it would share only their products."""
    blas = ThreadpoolController().select(user_api="blas")
    with _blas_locks.setdefault(os.getpid(), threading.Lock()):
        n_threads = max((library["num_threads"] for library in blas.info()), default=1)
        with blas.limit(limits=1):
            yield partial(map_on_threads, most_threads=n_threads)
