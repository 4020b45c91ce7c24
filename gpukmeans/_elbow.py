"""Inertia against the number of clusters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukmeans._inputs import read_data
from gpukmeans._kmeans import KMeans
from gpukmeans._parameters import check_n_clusters
from gpukmeans._placement import Placement, run
from gpukmeans.engines.base import Engine


@dataclass(frozen=True)
class Elbow:
    """The inertia for each number of clusters in `ks`."""

    ks: np.ndarray
    inertias: np.ndarray


def elbow(
    X: Any, ks: Iterable[int] = range(1, 10), *, sample_weight: Any = None, **kmeans_params: Any
) -> Elbow:
    """Fit `KMeans(k, **kmeans_params)` for each k, moving the data to its device once."""
    data = read_data(X, sample_weight)
    sorted_ks = sorted({check_n_clusters(k, len(data.rows)) for k in ks})
    if not sorted_ks:
        raise ValueError("ks must hold at least one number of clusters.")

    def sweep(engine: Engine, placement: Placement) -> Elbow:
        inertias = []
        for k in sorted_ks:
            model = KMeans(k, **kmeans_params)
            model._fit_on(engine, placement, data)
            inertias.append(model.inertia_)
        return Elbow(np.array(sorted_ks), np.array(inertias))

    return run(KMeans(sorted_ks[-1], **kmeans_params)._job(data), sweep)
