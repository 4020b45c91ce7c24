"""Shards on the workers of a Dask cluster.

Each shard is the result of a task, so its state goes when its future does, and the scheduler
makes it again if its worker is lost. Requests go straight to the workers, in one broadcast: a task
for each would cost a late pass of Lloyd's loop several times its own work.
"""

import asyncio
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import distributed

from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Array, Floats
from gpukmeans.engines.sharded.dataset import ShardedDataset
from gpukmeans.engines.sharded.shard import Request, Shard, ask_here

_SECONDS_TO_RECOVER = 120
"""For the scheduler to notice that a worker is gone. Making its shards again isn't counted."""

Placer = Callable[[list[Shard]], AbstractContextManager[None]]
"""Runs on a worker, around each request, and places those of its shards that are new."""


class _Failure:
    """A request's own error, as opposed to a connection's. Its frames would keep shards alive."""

    def __init__(self, error: Exception, address: str) -> None:
        frames = "".join(traceback.format_tb(error.__traceback__))
        error.add_note(f"On the worker {address}:\n{frames}")
        error.__cause__ = error.__context__ = None
        self.error = error.with_traceback(None)


class WorkerShards(ShardedDataset):
    is_remote = True

    def __init__(
        self,
        futures: list[Any],
        place: Placer,
        open_small: Callable[[Array, Floats | None], Engine],
        *description: Any,
    ) -> None:
        self._futures, self._place, self._open_small = futures, place, open_small
        self._client = futures[0].client
        self._locate()
        super().__init__(*description)

    def _locate(self) -> None:
        """Wait for the shards, and choose one owner for each. Raises the first one's error."""
        distributed.wait(self._futures)
        for future in self._futures:
            if future.status == "error":
                future.result()
        holders = self._client.who_has(self._futures)
        self._owned: dict[str, dict[int, Any]] = {}
        for index, future in enumerate(self._futures):
            # A shard that has just been lost has no holder, and so nobody will answer for it.
            owner = min(holders.get(future.key, ()), default="")
            self._owned.setdefault(owner, {})[index] = future.key

    def send(self, request: Request) -> dict[int, Any]:
        waited = 0.0
        while True:
            # To all workers, since a connection to one that has left would be retried at length.
            replies = self._client.run(
                _answer, self._owned, request, self._place, on_error="return"
            )
            outcomes = [replies.get(owner) for owner in self._owned]
            failures = [outcome for outcome in outcomes if not isinstance(outcome, dict)]
            if not failures:
                return {index: answer for found in outcomes for index, answer in found.items()}
            for failure in failures:
                if isinstance(failure, _Failure):
                    raise failure.error
                if failure is not None and not isinstance(failure, OSError):
                    raise failure
            if waited > _SECONDS_TO_RECOVER:
                message = "A Dask worker that holds some of the rows doesn't answer."
                raise RuntimeError(message) from failures[0]
            pause = 0.05 + waited / 2
            time.sleep(pause)
            waited += pause
            self._locate()

    def small_engine(self, rows: Array, weights: Floats | None) -> Engine:
        return self._open_small(rows, weights)


async def _answer(
    owned: dict[str, dict[int, Any]],
    request: Request,
    place: Placer,
    dask_worker: Any,
) -> dict[int, Any] | _Failure | None:
    """For this worker's shards, off its event loop; None if any has moved away."""
    keys, n_threads = owned.get(dask_worker.address, {}), dask_worker.state.nthreads
    if not keys or not all(key in dask_worker.data for key in keys.values()):
        return None
    shards = {index: dask_worker.data[key] for index, key in keys.items()}

    def work() -> dict[int, Any]:
        with place(list(shards.values())):
            return ask()

    def ask() -> dict[int, Any]:
        if n_threads == 1 or any(shard.placement.gpu is not None for shard in shards.values()):
            return ask_here(shards, request)
        # Dask sets OMP_NUM_THREADS to 1 in its workers, so each engine takes one thread.
        with ThreadPoolExecutor(n_threads) as threads:
            return ask_here(shards, request, threads.map)

    try:
        return await asyncio.get_running_loop().run_in_executor(dask_worker.executor, work)
    except Exception as error:
        return _Failure(error, dask_worker.address)
