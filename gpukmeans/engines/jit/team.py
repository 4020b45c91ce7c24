"""Running a kernel on all cores. Results never depend on which thread takes which item."""

import os
import threading
import time
from typing import Any

import numpy as np

from gpukmeans.core.threads import count_threads, start_helper
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.jit.board import SEAT, TICKET, Queue, watch

_CYCLES_PER_THREAD = 20_000
"""Less work than this doesn't repay a helper."""
CYCLES_PER_WAVE = 200_000_000
"""The calling thread comes back to Python this often, so that Ctrl-C is seen."""
_PATIENCE = 2**14
"""How often a helper looks for more work before it sleeps: for some tenths of a millisecond."""
_TICKETS_PER_SECOND = 10
"""Helpers are sent anew this often. Once the main thread has ended none can be, so that a daemon
thread's calls don't keep the process alive."""


class _Crew:
    """A calling thread's board."""

    def __init__(self, size: int) -> None:
        self.size, self.process = size, os.getpid()
        self._board = zeros((size * SEAT,), np.int64)
        self.address = self._board.ctypes.data
        self._cells = self._board.data
        watch(self._board, 0, 0, 0)  # compiled here, where a failure reaches the caller

    def gather(self, n_workers: int) -> None:
        ticket = int(time.monotonic() * _TICKETS_PER_SECOND) + 1
        for worker in range(1, n_workers):
            if self._cells[worker * SEAT + TICKET] != ticket:
                self._cells[worker * SEAT + TICKET] = ticket
                start_helper(watch, self._board, worker, ticket, _PATIENCE)


_own = threading.local()


class Team:
    """A fixed number of workers, numbered from 0, of which the calling thread is the first."""

    def __init__(self) -> None:
        self.size = count_threads()

    def run(self, kernel: Any, n_items: int, cycles_per_item: float, *arguments: Any) -> None:
        """Call `kernel(queue, worker, *arguments)`, which loops over `claimed(queue, worker)`."""
        crew = getattr(_own, "crew", None)
        if crew is None or crew.size < self.size or crew.process != os.getpid():
            crew = _own.crew = _Crew(self.size)
        n_repaid = int(n_items * cycles_per_item / _CYCLES_PER_THREAD)
        n_workers = min(self.size, n_items, n_repaid) or 1
        wave = n_workers * (int(CYCLES_PER_WAVE / cycles_per_item) or 1)
        for start in range(0, n_items, wave):
            crew.gather(n_workers)
            kernel(Queue(crew.address, n_workers, start, min(start + wave, n_items)), 0, *arguments)
