"""Labels and distances of Dask input, which are computed chunk by chunk when they are asked for."""

import sys
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gpukmeans.core.arrays import center_dtype
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Matrix
from gpukmeans.engines.spherical import SphericalEngine
from gpukmeans.inputs.dask_graphs import is_shuffled
from gpukmeans.inputs.dask_rows import DaskRows, finished, in_chunk, read_chunk
from gpukmeans.inputs.data import Data
from gpukmeans.placement import local
from gpukmeans.placement.job import Job, Measure


def without_data(job: Job) -> Job:
    """Small enough to send. Of a frame it keeps the columns, to name them in messages."""
    columns = Data(None, None, job.data.rows.columns)
    return job._replace(data=columns, random_state=None, calls_nearest=True)


def labels_of_fit(job: Job, centers: Matrix) -> Array:
    """Those that the labels of a sharded engine stand for."""
    job = job._replace(n_passes=1, is_training=False, finds_labels=True, weighs_rows=False)
    return run_by_rows(job, _label_inside, centers)


def _label_inside(engine: Engine, centers: Matrix) -> Array:
    """Under cosine these centres are unit vectors already, and mustn't be rounded again."""
    if isinstance(engine, SphericalEngine):
        return engine.with_empty_rows(engine.inner.nearest(centers))
    return engine.nearest(centers)


def run_by_rows(job: Job, use: Measure, centers: Matrix) -> Array:
    if job.finds_labels:
        return _by_rows(job, use, centers, np.empty(0, np.int32))
    dtype = np.promote_types(center_dtype(job.data.rows.dtype), centers.dtype)
    return _by_rows(job, use, centers, np.empty((0, len(centers)), dtype))


def neighbors_by_rows(
    job: Job, use: Callable[..., tuple[Array, Array]], centers: Matrix, m: int
) -> tuple[Array, Array]:
    """Distances and indices are the halves of one result, so a chunk is measured once for both."""
    both: Any = _by_rows(job, partial(_side_by_side, use), centers, np.empty((0, 2 * m)))
    if isinstance(both, da.Array):
        return both[:, :m], both[:, m:].astype(np.int32)
    indices = both[list(range(m, 2 * m))].rename(columns={m + place: place for place in range(m)})
    return both[list(range(m))], indices.astype(np.int32)


def _side_by_side(
    use: Callable[..., tuple[Array, Array]], engine: Engine, centers: Matrix
) -> Array:
    return engine.xp.concatenate(use(engine, centers), axis=1)


def _by_rows(job: Job, use: Measure, centers: Matrix, empty: Array) -> Array:
    """An array in the chunks of X, or for a shuffled frame a series or frame with its index."""
    rows: DaskRows = job.data.rows
    if rows.is_on_gpu:
        empty = sys.modules["cupy"].empty(empty.shape, empty.dtype)
    read = partial(read_chunk, rows.n_features, rows.dtype)
    task = partial(_measure_chunk, without_data(job), use, centers.copy(), empty, read)
    if rows.columns is None:
        return _as_array(rows, task, empty)
    from gpukmeans.inputs.dask_frames import LabelArray, map_rows

    if is_shuffled(rows.source):
        return map_rows(rows.source, task, empty)
    array = _as_array(rows, task, empty)
    return array if empty.ndim == 2 else LabelArray.of(array, map_rows(rows.source, task, empty))


def _as_array(rows: DaskRows, task: Callable[..., Array], empty: Array) -> da.Array:
    name, pieces, width = f"kmeans-{uuid.uuid4().hex}", rows.pieces(), empty.shape[1:]
    lengths = rows.lengths if len(rows.lengths) == len(pieces) else [np.nan] * len(pieces)
    starts, column = np.cumsum([0, *lengths]).tolist(), (0,) * len(width)
    # Built by hand, because `concatenate` would drop empty chunks.
    layer = {
        (name, index, *column): (task, [piece.key for piece in row], index, starts[index])
        for index, row in enumerate(pieces)
    }
    graph = HighLevelGraph.from_collections(name, layer, dependencies=pieces[0][:1])
    return da.Array(graph, name, (tuple(lengths), *zip(width)), meta=empty)


def _measure_chunk(
    job: Job,
    use: Measure,
    centers: Matrix,
    empty: Array,
    read: Callable[..., Array],
    pieces: list[Any],
    index: int,
    first_row: float = np.nan,
) -> Array:
    is_counted = not np.isnan(first_row)
    with in_chunk(None if is_counted else index):
        if not len(rows := read(*pieces)):
            return empty
        data = job.data._replace(rows=rows, first_row=int(first_row) if is_counted else 0)
        return finished(local.run_by_rows(job._replace(data=data), use, centers))
