"""Judging a clustering: its silhouette, and how it matches known classes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from gpukmeans.algorithms.silhouette import MapTiles, silhouettes
from gpukmeans.api.parameters import RandomStateLike, check_integer, check_option, checked, make_rng
from gpukmeans.core.arrays import module_of, to_host
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.threads import count_threads, map_on_threads, one_blas_thread
from gpukmeans.core.types import Array, Floats
from gpukmeans.inputs.data import Data, is_dask
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.labels import encode_labels, in_one_order, read_labels
from gpukmeans.inputs.matrix import unwrap
from gpukmeans.inputs.read import read_data
from gpukmeans.placement.job import Job, Placement, like_input
from gpukmeans.placement.run import run

_MAX_PAIRS = 2**26
_MIN_ROWS_FOR_THREADS = 3000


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
    return float(
        _silhouettes(read_data(X), labels, metric, device, sample_size, random_state).mean()
    )


def silhouette_samples(
    X: Any, labels: Any, *, metric: str = "euclidean", device: str = "auto"
) -> Array:
    """Give each row's silhouette. Below 0, it lies nearer another cluster's rows than its own.

    Parameters
    ----------
    X, labels, metric, device
        As for `silhouette_score`, which is the mean of these.

    Returns
    -------
    silhouettes : float64 array of shape (n_samples,)
        On the GPU if `X` is, but NumPy's for Dask input. A row alone in its cluster has 0.

    Examples
    --------
    >>> silhouette_samples([[0], [1], [5]], ["a", "a", "b"]).tolist()
    [0.8, 0.75, 0.0]
    """
    data = read_data(X)
    if is_dask(X):
        from gpukmeans.inputs.dask_graphs import is_shuffled

        if is_shuffled(X):
            raise ValueError(
                "The silhouettes wouldn't line up with X, since Dask orders rows anew each time it "
                "computes a shuffle, merge or set_index. Call persist() on the frame first."
            )
    return like_input(_silhouettes(data, labels, metric, device), data)


def _silhouettes(
    data: Data,
    labels: Any,
    metric: str,
    device: str,
    sample_size: int | None = None,
    random_state: RandomStateLike = None,
) -> Floats:
    """On the host, in the order of the rows or of the sample."""
    is_cosine = check_option("metric", metric, ("euclidean", "cosine")) == "cosine"
    if data.is_chunked:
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
    job = Job(data, min(len(chosen), 256), n_passes, device, "array")

    def score(engine: Engine, placement: Placement) -> Floats:
        is_threaded = placement.gpu is None and len(chosen) >= _MIN_ROWS_FOR_THREADS
        rows = chosen[order]
        if engine.data.is_remote and len(rows) < len(values):  # or each tile would fetch its own
            engine, rows = engine.subset(rows), np.arange(len(rows))
        with _map_on_threads() if is_threaded else nullcontext(map) as map_tiles:
            return to_host(silhouettes(engine, rows, codes[order], is_cosine, map_tiles))

    scores = np.empty(len(chosen))
    scores[order] = run(checked(job), score)
    return scores


def match_labels(y_true: Any, labels: Any) -> Array:
    """Rename clusters to known classes, so that as many rows as possible agree.

    No two clusters get the same class while another class has none. With more clusters than
    classes, those left over get the class that is commonest in them.

    Parameters
    ----------
    y_true : array of shape (n_samples,)
        Numbers or text.
    labels : array of shape (n_samples,)

    Returns
    -------
    renamed : array of shape (n_samples,)
        Values of `y_true`. It is on the GPU if `labels` is and the classes are numbers.

    Examples
    --------
    >>> match_labels(["cat", "cat", "dog", "dog"], [1, 1, 1, 0]).tolist()
    ['cat', 'cat', 'cat', 'dog']
    """
    y_true, labels = in_one_order(y_true, labels)
    classes, truth = encode_labels(read_labels(y_true, "y_true"), "y_true")
    clusters, found = encode_labels(read_labels(labels, "labels", len(truth)), "labels")
    shape = len(clusters), len(classes)
    if shape[0] * shape[1] > _MAX_PAIRS:
        raise ValueError(
            f"{shape[0]:,} clusters and {shape[1]:,} classes make more than {_MAX_PAIRS:,} pairs "
            "to match. Does y_true hold measurements or ids rather than classes?"
        )
    counts = np.bincount(found * shape[1] + truth, minlength=shape[0] * shape[1]).reshape(shape)
    names = counts.argmax(axis=1)
    # The rows that a cluster loses by taking a class other than its commonest.
    matched, chosen = linear_sum_assignment(counts.max(axis=1, keepdims=True) - counts)
    names[matched] = chosen
    renamed = classes[names[found]]
    on_gpu = as_gpu_array(unwrap(labels, "labels"))
    if on_gpu is None or renamed.dtype.kind not in "biuf":
        return renamed
    with beside(on_gpu):
        return module_of(on_gpu).asarray(renamed)


@contextmanager
def _map_on_threads() -> Iterator[MapTiles]:
    """Give whole tiles to our threads, since BLAS's would share only their products."""
    with one_blas_thread():
        yield partial(map_on_threads, max_threads=count_threads())
