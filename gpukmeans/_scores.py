"""The silhouette score."""

from typing import Any

import numpy as np

from gpukmeans._inputs import read_data
from gpukmeans._labels import encode_labels, read_labels
from gpukmeans._parameters import RandomStateLike, check_integer, check_option, make_rng
from gpukmeans._placement import Job, run
from gpukmeans.algorithms.silhouette import mean_silhouette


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
    return run(
        job, lambda engine, _: mean_silhouette(engine, chosen[order], codes[order], is_cosine)
    )
