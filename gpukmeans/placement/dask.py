"""Jobs on Dask input: fits on shards that stay with the workers, and lazy results."""

import sys
import uuid
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gpukmeans.core.arrays import ScaledRows, center_dtype, is_on_gpu, module_of, stored, to_module
from gpukmeans.core.chunk import Chunk
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import BadValueError, Engine
from gpukmeans.core.types import Array, Floats, Matrix
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalEngine
from gpukmeans.engines.sharded.dataset import ShardedDataset
from gpukmeans.engines.sharded.engine import ShardedEngine
from gpukmeans.engines.sharded.local import LocalShards
from gpukmeans.engines.sharded.shard import Shard, ShardPlacement
from gpukmeans.engines.spherical import SphericalEngine
from gpukmeans.inputs.dask_graphs import find_client, is_shuffled, is_view, release
from gpukmeans.inputs.dask_rows import DaskRows, finished, in_chunk, read_chunk
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.values import bad_value_error, check_range, unit_rows
from gpukmeans.placement import choose, local
from gpukmeans.placement.cpu import choose_cpu_engine
from gpukmeans.placement.job import Job, Placement, Result, Work


def run(job: Job, work: Work[Result]) -> Result:
    """The workers' state lasts as long as the engine."""
    rows: DaskRows = job.data.rows
    len(rows)  # counts them
    bare, client, weights = _without_data(job), find_client(), job.data.weights
    made = _make_shards(bare, rows, weights, client)
    try:
        data: ShardedDataset
        if client is None:
            _place_shards(bare, made)
            data = LocalShards(made)
        else:
            from gpukmeans.engines.sharded.workers import WorkerShards

            dtype = np.dtype(np.float64) if job.metric == "cosine" else rows.dtype
            shape = [length for length in rows.lengths if length], rows.n_features
            hooks = partial(_place_shards, bare), partial(_small_engine, bare)
            data = WorkerShards(made, *hooks, *shape, dtype, weights is not None)
        first = data.ask(attrgetter("placement"))[0]
        sharded = ShardedEngine(data, partial(_lazy_labels, bare, rows))
        check_range(sharded.value_range, is_training=job.is_training)
        is_cosine = job.metric == "cosine"
        engine = SphericalEngine(sharded, center_dtype(rows.dtype)) if is_cosine else sharded
        return work(engine, Placement(first.gpu, first.engine, is_chunked=True))
    except BaseException:
        release(made)
        raise


def _without_data(job: Job) -> Job:
    """Small enough to send. Of a frame it keeps the columns, to name them in messages."""
    return job._replace(
        data=Data(None, None, job.data.rows.columns), random_state=None, calls_nearest=True
    )


def _make_shards(job: Job, rows: DaskRows, weights: Floats | None, client: Any) -> list[Any]:
    """Of the chunks that have rows: shards, or their futures."""
    chunks, parts, starts = rows.load(), rows.split_weights(weights), np.cumsum([0, *rows.lengths])
    make = _make_shard if client is None else partial(client.submit, _make_shard, pure=False)
    made = [
        make(
            job, chunks[i], rows.persisted[i], weights is not None, parts[i], int(starts[i]), length
        )
        for i, length in enumerate(rows.lengths)
        if length
    ]
    release(chunks + parts)
    return made


def _make_shard(
    job: Job,
    chunk: Chunk,
    persisted: Any,
    is_weighted: bool,
    weights: Floats | None,
    first_row: int,
    length: int,
) -> Shard:
    """As an argument, `persisted` also keeps this task on the worker that holds those rows."""
    rows = stored(chunk.rows)
    if is_weighted and weights is None:
        weights = chunk.weights
    if len(rows) != length:
        raise ValueError(f"A chunk of X has {len(rows)} rows, but X declares {length}.")
    with beside(rows):
        reader = ArrayEngine if is_on_gpu(rows) else _cpu_engine(job, rows.shape, 1)
        try:
            reader(rows).check_values()
        except BadValueError:
            raise bad_value_error(job.data._replace(rows=rows, first_row=first_row)) from None
        weights = None if weights is None else to_module(finished(weights), module_of(rows))
        scaled = unit_rows(rows, "X", first_row, weights)[0] if job.metric == "cosine" else rows
        return Shard(
            cast(Array | ScaledRows, scaled), weights, is_borrowed=is_view(rows, persisted)
        )


def _place_shards(job: Job, shards: list[Shard]) -> None:
    """Place this process's new shards, and those on the host as one job."""

    def place(rows: Array, weights: Floats | None) -> Placement:
        # The engine of a small chunk keeps more for a row than one over all of them would: bounds,
        # or the array engine's shifted copy.
        extra = 10 * min(job.n_clusters // 128, 32)
        extra += 8 * rows.shape[1] * all(shard.rows.size <= 2**20 for shard in shards)
        return choose.place(job._replace(data=Data(rows, weights, None), result_bytes=extra))

    on_host = []
    for shard in shards:
        if shard.placement is None and is_on_gpu(stored(shard.rows)):
            gpu, engine, *_ = place(stored(shard.rows), shard.weights)
            shard.placement = ShardPlacement(gpu, engine, is_resident=True)
        elif shard.placement is None:
            on_host.append(shard)
    if not on_host:
        return
    first, lengths = on_host[0], [len(shard.rows) for shard in on_host]
    stand_in = np.broadcast_to(stored(first.rows)[:1], (sum(lengths), first.rows.shape[1]))
    gpu, engine, partition, _ = place(stand_in, first.weights)
    # Streaming takes two buffers and an engine as large as a chunk.
    room = (
        np.inf
        if partition is None
        else partition.n_resident - 3 * max(max(lengths) - partition.part_length, 0)
    )
    for shard, end in zip(on_host, np.cumsum(lengths), strict=True):
        shard.placement = ShardPlacement(gpu, engine, is_resident=bool(end <= room))


def _small_engine(job: Job, rows: Array, weights: Floats | None) -> Engine:
    return _cpu_engine(job, rows.shape, job.n_clusters)(rows, weights)


def _cpu_engine(job: Job, shape: tuple[int, int], n_clusters: int) -> type[LocalEngine]:
    """For work beside the passes, which `engine="compiled"` doesn't force onto Numba."""
    return choose_cpu_engine("array" if job.engine == "array" else "auto", shape, n_clusters)


def _lazy_labels(job: Job, rows: DaskRows, centers: Matrix) -> Array:
    job = job._replace(n_passes=1, is_training=False, weighs_rows=False)
    return _map_chunks(job, rows, _label_inside, centers, (), np.dtype(np.int32))


def _label_inside(engine: Engine, centers: Matrix) -> Array:
    """Under cosine these centres are unit vectors already, and mustn't be rounded again."""
    if isinstance(engine, SphericalEngine):
        return engine.with_empty_rows(engine.inner.nearest(centers))
    return engine.nearest(centers)


def run_by_rows(job: Job, use: Callable[[Engine, Matrix], Array], centers: Matrix) -> Array:
    """Lazy labels if the job starts by labelling, and otherwise lazy distances."""
    rows = job.data.rows
    dtype = np.promote_types(center_dtype(rows.dtype), centers.dtype)
    width, dtype = ((), np.dtype(np.int32)) if job.starts_by_labelling else ((len(centers),), dtype)
    return _map_chunks(_without_data(job), rows, use, centers, width, dtype)


def _map_chunks(
    job: Job,
    rows: DaskRows,
    use: Callable[[Engine, Matrix], Array],
    centers: Matrix,
    width: tuple[int, ...],
    dtype: np.dtype,
) -> Array:
    """An array in the chunks of X, or for a shuffled frame a series or frame with its index."""
    xp = sys.modules["cupy"] if rows.is_on_gpu else np
    empty = xp.empty((0, *width), dtype)
    read = partial(read_chunk, rows.n_features, rows.dtype)
    task = partial(_measure_chunk, job, use, centers.copy(), empty, read)
    if rows.columns is None:
        return _as_array(rows, task, empty)
    from gpukmeans.inputs.dask_frames import LabelArray, map_rows

    if is_shuffled(rows.source):
        return map_rows(rows.source, task, empty)
    array = _as_array(rows, task, empty)
    return array if width else LabelArray.of(array, map_rows(rows.source, task, empty))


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
    use: Callable[[Engine, Matrix], Array],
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
