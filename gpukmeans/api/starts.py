"""The parameters `init` and `n_init`."""

import warnings
from typing import Any, cast

import numpy as np

from gpukmeans.algorithms.restarts import Init
from gpukmeans.api.parameters import check_integer, check_option, refuse
from gpukmeans.core.arrays import to_host, to_module
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Matrix
from gpukmeans.inputs.data import Data, is_dask
from gpukmeans.inputs.matrix import read_dense
from gpukmeans.inputs.sparse import for_user
from gpukmeans.inputs.values import check_centers


def read_init(model: Any, engine: Engine, data: Data) -> Init:
    init, n_clusters, is_cosine = model.init, int(model.n_clusters), model.metric == "cosine"
    if isinstance(init, str):
        return cast(Init, check_option("init", init, ("auto", "k-means++", "random")))
    if init is None or np.isscalar(init):
        refuse("init", "'auto', 'k-means++', 'random', an array of centres or a callable", init)

    def give_centers(rng: np.random.RandomState) -> Matrix:
        if not callable(init):
            return _read_centers(init, n_clusters, engine, is_cosine)
        X = data.source if is_dask(data.source) else for_user(data.rows)
        centers = init(X, n_clusters, random_state=rng)
        return _read_centers(centers, n_clusters, engine, is_cosine)

    return give_centers


def _read_centers(centers: Any, n_clusters: int, engine: Engine, is_cosine: bool) -> Matrix:
    """Starting centres as a new array in the engine's module and type."""
    given = to_host(read_dense(centers, "init"))
    for axis, size, what in (0, n_clusters, "clusters"), (1, engine.data.n_features, "features"):
        if given.shape[axis] != size:
            raise ValueError(
                f"The shape of the initial centers {given.shape} does not match the number of "
                f"{what}{' of the data' * axis} {size}."
            )
    with np.errstate(over="ignore"):
        rounded = given.astype(engine.dtype, order="C")
    check_centers(rounded, centers, "init", is_cosine=is_cosine)
    return to_module(rounded, engine.xp)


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
