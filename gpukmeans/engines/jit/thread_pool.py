"""Running a kernel on all cores. Results never depend on which thread takes which item."""

import os
import threading
import time
from typing import Any

import numpy as np

from gpukmeans.core.threads import count_threads, start_helper
from gpukmeans.engines.jit.allocation import zeros
from gpukmeans.engines.jit.slots import SLOT, TICKET, Queue, watch

_CYCLES_PER_THREAD = 20_000
"""Less work than this doesn't repay a helper."""
CYCLES_PER_WAVE = 200_000_000
"""The calling thread comes back to Python this often, so that Ctrl-C is seen."""
_PATIENCE = 2**14
"""How often a helper looks for more work before it sleeps: for some tenths of a millisecond."""
_TICKETS_PER_SECOND = 10
"""Helpers are sent anew this often. Once the main thread has ended none can be, so that a daemon
thread's calls don't keep the process alive."""


class _Slots:
    """Those of one calling thread and its helpers."""

    def __init__(self, size: int) -> None:
        self.size, self.process = size, os.getpid()
        self._memory = zeros((size * SLOT,), np.int64)
        self.address, self._cells = self._memory.ctypes.data, self._memory.data
        watch(self._memory, 0, 0, 0)  # compiled here, where a failure reaches the caller

    def send_helpers(self, n_workers: int) -> None:
        ticket = int(time.monotonic() * _TICKETS_PER_SECOND) + 1
        for worker in range(1, n_workers):
            if self._cells[worker * SLOT + TICKET] != ticket:
                self._cells[worker * SLOT + TICKET] = ticket
                start_helper(watch, self._memory, worker, ticket, _PATIENCE)


_own = threading.local()


class ThreadPool:
    """A fixed number of workers, numbered from 0, of which the calling thread is the first.

    Each has its `own_buffer` of float64, which starts as zeros.
    """

    def __init__(self, buffer_length: int = 0) -> None:
        self.size = count_threads()
        self._memory = zeros((self.size, buffer_length), np.float64)
        self._buffers = self._memory.ctypes.data, buffer_length

    def run(self, kernel: Any, n_items: int, cycles_per_item: float, *arguments: object) -> None:
        """Call `kernel(queue, *arguments)`, which loops over `claimed(queue)`."""
        slots = getattr(_own, "slots", None)
        if slots is None or slots.size < self.size or slots.process != os.getpid():
            slots = _own.slots = _Slots(self.size)
        n_repaid = int(n_items * cycles_per_item / _CYCLES_PER_THREAD)
        n_workers = min(self.size, n_items, n_repaid) or 1
        wave = n_workers * (int(CYCLES_PER_WAVE / cycles_per_item) or 1)
        for start in range(0, n_items, wave):
            slots.send_helpers(n_workers)
            end = min(start + wave, n_items)
            kernel(Queue(0, n_workers, start, end, slots.address, *self._buffers), *arguments)
