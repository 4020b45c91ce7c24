"""Jobs on Dask input, whose shards stay with the workers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from gpukmeans.core.arrays import center_dtype, is_on_gpu, module_of, stored, to_module
from gpukmeans.core.chunk import Chunk
from gpukmeans.core.devices import beside
from gpukmeans.core.interfaces import BadValueError, Engine
from gpukmeans.core.types import Array, Floats
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.sharded.dataset import ShardedDataset
from gpukmeans.engines.sharded.engine import ShardedEngine
from gpukmeans.engines.sharded.local import LocalShards
from gpukmeans.engines.sharded.shard import Shard, ShardPlacement
from gpukmeans.engines.spherical import SphericalEngine
from gpukmeans.inputs.dask_graphs import find_client, is_view, release
from gpukmeans.inputs.dask_rereading import RereadRows
from gpukmeans.inputs.dask_rows import DaskRows, finished
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.values import bad_value_error, check_range, unit_rows
from gpukmeans.placement import choose
from gpukmeans.placement.cpu import choose_cpu_engine
from gpukmeans.placement.dask_results import labels_of_fit, without_data
from gpukmeans.placement.job import Job, Placement, Result, Work


def run(job: Job, work: Work[Result]) -> Result:
    """The workers' state lasts as long as the engine."""
    rows: DaskRows = job.data.rows
    len(rows)  # counts them
    bare, client, weights = without_data(job), find_client(), job.data.weights
    made = _make_shards(bare, rows, weights, client)
    timing = ExitStack()
    try:
        data: ShardedDataset
        if client is None:
            timing.enter_context(_placed(bare, made))
            data = LocalShards(made)
            data.is_remote = _are_reread(made)
        else:
            from gpukmeans.engines.sharded.workers import WorkerShards

            dtype = np.dtype(np.float64) if job.metric == "cosine" else rows.dtype
            shape = [length for length in rows.lengths if length], rows.n_features
            hooks = partial(_placed, bare), partial(_small_engine, bare)
            data = WorkerShards(made, *hooks, *shape, dtype, weights is not None)
        first = data.ask(attrgetter("placement"))[0]
        sharded = ShardedEngine(data, partial(labels_of_fit, job))
        check_range(sharded.value_range, is_training=job.is_training)
        is_cosine = job.metric == "cosine"
        engine = SphericalEngine(sharded, center_dtype(rows.dtype)) if is_cosine else sharded
        with timing:
            return work(engine, Placement(first.gpu, first.engine, is_chunked=True))
    except BaseException:
        release(made)
        raise


def _make_shards(job: Job, rows: DaskRows, weights: Floats | None, client: Any) -> list[Any]:
    """Of the chunks that have rows: shards, or their futures."""
    chunks, parts, starts = rows.load(), rows.split_weights(weights), np.cumsum([0, *rows.lengths])
    make = _make_shard if client is None else partial(client.submit, _make_shard, pure=False)
    is_weighted = weights is not None
    made = [
        make(job, chunks[i], rows.persisted[i], is_weighted, parts[i], int(starts[i]), length)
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
    kept = stored(chunk.rows)
    rows = np.asarray(kept) if isinstance(kept, RereadRows) else kept
    if is_weighted and weights is None:
        weights = chunk.weights
    if len(rows) != length:
        raise ValueError(f"A chunk of X has {len(rows)} rows, but X declares {length}.")
    with beside(rows):
        try:
            ArrayEngine(rows).check_values()
        except BadValueError:
            raise bad_value_error(job.data._replace(rows=rows, first_row=first_row)) from None
        weights = None if weights is None else to_module(finished(weights), module_of(rows))
        scaled: Any = kept
        if job.metric == "cosine":
            scaled = unit_rows(rows, "X", first_row, weights)[0]
            scaled.stored = kept
        return Shard(scaled, weights, is_borrowed=is_view(rows, persisted))


def _are_reread(shards: list[Shard]) -> bool:
    return any(isinstance(stored(shard.rows), RereadRows) for shard in shards)


@contextmanager
def _placed(job: Job, shards: list[Shard]) -> Iterator[None]:
    """Around this process's work on its shards, whose time counts towards its waits."""
    _place_shards(job, shards)
    start = perf_counter()
    yield
    first = shards[0].placement
    assert first is not None
    own = job._replace(data=Data(_stand_in(shards), None, None))
    choose.charge(own, Placement(first.gpu, first.engine), perf_counter() - start)


def _stand_in(shards: list[Shard]) -> Array:
    """Host rows of the type and shape of them all."""
    rows, n_rows = stored(shards[0].rows), sum(len(shard.rows) for shard in shards)
    return np.broadcast_to(np.zeros(1, rows.dtype), (n_rows, rows.shape[1]))


def _place_shards(job: Job, shards: list[Shard]) -> None:
    """Place this process's new shards, and those on the host as one job."""

    def place(rows: Array, weights: Floats | None) -> Placement:
        # The engine of a small chunk keeps more bounds for a row than one over all of them would.
        extra = 10 * min(job.n_clusters // 128, 32)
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
    lengths = [len(shard.rows) for shard in on_host]
    gpu, engine, partition, _ = place(_stand_in(on_host), on_host[0].weights)
    # Streaming takes two buffers and an engine as large as a chunk.
    room = sum(lengths)
    if partition:
        room = partition.n_resident - 3 * max(max(lengths) - partition.part_length, 0)
    if gpu is None and _are_reread(shards):  # engines would hold the rows, and add to them
        room = 0
    for shard, end in zip(on_host, np.cumsum(lengths), strict=True):
        shard.placement = ShardPlacement(gpu, engine, is_resident=bool(end <= room))


def _small_engine(job: Job, rows: Array, weights: Floats | None) -> Engine:
    """For work beside the passes, which `engine="compiled"` doesn't force onto Numba."""
    engine = "array" if job.engine == "array" else "auto"
    own = job._replace(data=Data(rows, weights, None), engine=engine)
    return choose_cpu_engine(own)(rows, weights)
