"""The parameters `init` and `n_init`."""

import warnings
from typing import Any

import numpy as np

from gpukmeans._inputs import Data, is_dask, read_centers
from gpukmeans._parameters import check_integer, check_option, refuse
from gpukmeans._sparse import for_user
from gpukmeans.algorithms.restarts import Init
from gpukmeans.engines.arrays import Array
from gpukmeans.engines.base import Engine


def read_init(init: Any, n_clusters: int, engine: Engine, data: Data) -> Init:
    if isinstance(init, str):
        is_random = check_option("init", init, ("k-means++", "random")) == "random"
        return "random" if is_random else "k-means++"
    if init is None or np.isscalar(init):
        refuse("init", "'k-means++', 'random', an array of centres or a callable", init)

    def give_centers(rng: np.random.RandomState) -> Array:
        if not callable(init):
            return read_centers(init, n_clusters, engine)
        X = data.source if is_dask(data.source) else for_user(data.rows)
        centers = init(X, n_clusters, random_state=rng)
        return read_centers(centers, n_clusters, engine)

    return give_centers


def count_starts(model: Any, n_random_starts: int) -> int:
    """A model's `n_init`. "auto" is `n_random_starts` for "random" or a callable, else 1."""
    init, is_named = model.init, isinstance(model.init, str)
    if isinstance(model.n_init, str):
        check_option("n_init", model.n_init, ("auto",))
        return n_random_starts if callable(init) or (is_named and init == "random") else 1
    n_init = check_integer("n_init", model.n_init)
    if n_init > 1 and not is_named and not callable(init):
        warnings.warn(
            "Explicit initial center position passed: performing only one init in "
            f"{type(model).__name__} instead of n_init={n_init}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return 1
    return n_init
