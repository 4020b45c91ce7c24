"""Paying the first call's waits in advance."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpukmeans.api.batch import batch_k_means
from gpukmeans.api.kmeans import KMeans
from gpukmeans.api.parameters import checked
from gpukmeans.inputs.read import read_data
from gpukmeans.placement.choose import requested_gpu
from gpukmeans.placement.gpu import find_engine_problem, find_problem
from gpukmeans.placement.job import Job

_SHAPES = (2, 3), (64, 20)
"""Features and clusters: for direct differences, and for codes."""
_LONG_ROW = 2**16
"""With so many features, 32 clusters have more sums than each thread may keep a copy of."""


def precompile(device: str = "auto") -> None:
    """Compile or load the kernels now, so that no later call of this process waits for them.

    Without it, "auto" keeps to the array engine until the wait would have paid. Call it when a
    service starts, before a loop of small fits, or while an image is built. The first time after
    an install takes about 15 s, and later processes take under a second. It changes no result.

    Parameters
    ----------
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The CPU's kernels are always prepared, for dense and sparse rows of any type and shape.
        "auto" also starts a GPU if there is one that works, and "cuda" raises if there isn't.
        Some of a GPU's kernels depend on the numbers of features and clusters, so call a model
        once with `engine="compiled"` to prepare those.

    Raises
    ------
    RuntimeError
        If the CPU's kernels can't be compiled.
    """
    job = checked(Job(read_data(np.zeros((1, 128), np.float32)), 256, 1, device))
    rng = np.random.default_rng(0)
    _exercise_dense(rng, device="cpu", engine="compiled")
    batch_k_means(rng.random((2, 8, 1)), 2, device="cpu", engine="compiled")
    wide = rng.integers(2, size=(32, _LONG_ROW), dtype=np.uint8)
    KMeans(len(wide), init=wide, max_iter=1, tol=0, device="cpu", engine="compiled").fit(wide)
    for dtype in np.float32, np.float64:
        # Whole numbers tie, which takes a kernel of its own. Narrow rows would be made dense.
        rows = csr_array(rng.integers(2, size=(64, 6)).astype(dtype))
        rows.resize(64, 4096)
        _exercise(rows, 8, device="cpu", engine="compiled")
    if device == "cpu":
        return
    gpu = requested_gpu(device, None)
    if device != "auto" or not find_problem(gpu):
        _exercise_dense(rng, device=f"cuda:{gpu}", engine="array")
        find_engine_problem(job, gpu)  # whose self-check compiles the cuda engine


def _exercise_dense(rng: np.random.Generator, **params: Any) -> None:
    for dtype in np.float32, np.float64:
        for n_features, n_clusters in _SHAPES:
            _exercise(rng.random((100, n_features)).astype(dtype), n_clusters, **params)


def _exercise(rows: np.ndarray | csr_array, n_clusters: int, **params: Any) -> None:
    model = KMeans(n_clusters, max_iter=2, random_state=0, **params).fit(rows)
    for dtype in np.float32, np.float64:
        model.predict(rows.astype(dtype))
        model.transform(rows.astype(dtype))
        model.score(rows.astype(dtype))
        model.kneighbors(rows.astype(dtype), 2)
