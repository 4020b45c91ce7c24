"""The chunks of a Dask array or frame as they are, each beside its labels and weights."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpukmeans.core.types import Floats
from gpukmeans.inputs import cudf
from gpukmeans.inputs.dask_graphs import is_shuffled
from gpukmeans.inputs.labels import read_labels
from gpukmeans.inputs.weights import read_weights


def map_parts(function: Callable[..., Any], X: Any, labels: Any, weights: Any) -> list[Any]:
    """`function(rows, labels, weights_for)` of each chunk that has rows, run where the chunk lies.

    `weights_for(n_rows)` reads the chunk's weights.
    """
    if isinstance(X, da.Array):
        tasks = _by_position(X.rechunk({-1: -1}).to_delayed().ravel(), X, labels, weights)
    else:
        from gpukmeans.inputs.dask_frames import _aligned, must_travel, paired_partitions

        if must_travel(X, labels) and (weights is None or must_travel(X, weights)):
            weights = 1.0 if weights is None else _aligned(X, weights)
            both = _aligned(X, labels).to_frame("labels").assign(weights=weights)
            pairs = paired_partitions(X, both)
            tasks = [(pair[0], pair[1]["labels"], pair[1]["weights"]) for pair in pairs]
        else:
            tasks = _by_position(X.to_delayed(), X, labels, weights)
    results = dask.compute(*(dask.delayed(_call)(function, *task) for task in tasks))
    if not any(results):
        raise ValueError("X has no rows.")
    return list(filter(None, results))


def _by_position(parts: Any, X: Any, labels: Any, weights: Any) -> list[tuple[Any, ...]]:
    if any(map(is_shuffled, (X, labels, weights))):
        raise ValueError(
            "X can't be paired with labels or weights by position, since Dask orders rows anew "
            "each time it computes a shuffle, merge or set_index. Pass a Dask frame and series of "
            "it, or call persist() on the frame before taking arrays from it."
        )
    bounds = np.cumsum([0, *dask.compute(*(part.shape[0] for part in parts))]).tolist()
    labels, weights = dask.compute(labels, weights, traverse=False)
    labels, weights = read_labels(labels, "labels", bounds[-1]), read_weights(weights, bounds[-1])
    return [
        (part, labels[start:stop], 1.0 if weights is None else weights[start:stop])
        for part, (start, stop) in zip(parts, pairwise(bounds), strict=True)
    ]


def _call(function: Callable[..., Any], rows: Any, labels: Any, weights: Any) -> Any:
    def weights_for(n_rows: int) -> Floats | None:
        has_weight = np.any(cudf.to_pandas(weights) != 0)  # which only the whole must have
        return read_weights(weights, n_rows) if has_weight else np.zeros(n_rows)

    return function(rows, labels, weights_for) if rows.shape[0] else None
