"""A piece of work on some data, and where it is to run."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

from gpukmeans.core.arrays import is_on_gpu, to_host, to_module
from gpukmeans.core.devices import beside, using_gpu
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.sharded.engine import ShardedLabels
from gpukmeans.inputs.data import Data
from gpukmeans.placement.partition import Partition

PASSES_PER_FIT = 30
"""What a fit is assumed to cost when it is weighed against an upload or a compilation."""

LABEL_BYTES = 4


class Job(NamedTuple):
    data: Data
    n_clusters: int
    n_passes: int
    device: str
    engine: str = "auto"
    metric: str = "euclidean"
    is_training: bool = True
    random_state: object = None
    """What the work draws from. A second attempt finds it as the first did."""
    result_bytes: int = 0
    """For each row, of the result that goes back to where the rows are."""
    finds_labels: bool = False
    """Whether the work is one pass for the nearest centres. That also checks the values."""
    calls_nearest: bool = True
    """Lloyd's loop does only on shards, so a plain fit needn't compile and check those kernels."""
    weighs_rows: bool = True
    """Whether the rows add up to centres or an inertia, rather than each get an answer."""


class Placement(NamedTuple):
    gpu: int | None
    engine: type[LocalEngine]
    partition: Partition | None = None
    """How host rows are parted, if they don't fit one engine."""
    is_chunked: bool = False
    """Whether the rows are Dask's chunks, and `gpu` and `engine` only those of the first."""

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def on_device(self) -> AbstractContextManager[object]:
        return using_gpu(None if self.is_chunked else self.gpu)


Result = TypeVar("Result")
Work = Callable[[Engine, Placement], Result]
Measure = Callable[[Engine, Matrix], Array]
"""Gives an answer for each row, from some centres."""


def like_input(result: Array, data: Data) -> Array:
    """Host data in, NumPy out; GPU data in, CuPy out on the same GPU; Dask in, lazy labels out."""
    if isinstance(result, ShardedLabels) and result.engine.lazy_labels:
        return result.engine.lazy_labels(result.centers)
    if not is_on_gpu(data.rows):
        return to_host(result)
    with beside(data.rows):
        return to_module(result, sys.modules["cupy"])
