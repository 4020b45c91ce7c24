"""Streams, events and pinned memory for `strict_cupy`.

A copy on a stream spoils its target at once and lands only when the host waits for it, so a read
that comes too early sees rubbish. A source that changes in between, or a copy that hasn't been
made to wait for the work before it, is an error. A copy between cards runs on the target's
stream, which waits for nothing on the source's card.
"""

import weakref

import numpy as np


class StreamFault(AssertionError):
    pass


class Event:
    def __init__(self, stream):
        self._stream, self._n_copies = stream, stream.n_copies
        self.operations = stream.machine.operations if stream.is_current else -1

    def synchronize(self):
        self._stream.land(self._n_copies)


class Stream:
    def __init__(self, machine, is_current):
        self.machine, self.is_current = machine, is_current
        self.in_flight, self.n_copies, self.waited_for = [], 0, -1

    def record(self):
        return Event(self)

    def wait_event(self, event):
        self.waited_for = max(self.waited_for, event.operations)

    def synchronize(self):
        if self.is_current:
            self.machine.busy_cards.discard(self.machine.cards.current)
        self.land(self.n_copies)

    def start_copy(self, target, source):
        target.reshape(-1, order="A").view(np.uint8).fill(0xFF)
        self.in_flight.append((target, source, source.tobytes()))
        self.n_copies += 1

    def land(self, count):
        self.machine.synchronisations += 1
        while len(self.in_flight) > self.n_copies - count:
            target, source, as_it_was = self.in_flight.pop(0)
            if source.tobytes() != as_it_was:
                raise StreamFault("memory was written to while it was being copied")
            target[...] = source


class Transfers:
    def __init__(self, machine):
        self._machine, self._pinned = machine, weakref.WeakValueDictionary()
        self.current_stream, self.streams = Stream(machine, is_current=True), []
        self.streamed_bytes = self.max_in_flight = 0

    def new_stream(self, *, non_blocking):
        if not non_blocking:
            raise StreamFault("a blocking stream would wait for every kernel on the default one")
        self.streams.append(Stream(self._machine, is_current=False))
        return self.streams[-1]

    def pin(self, size):
        block = np.full(1 << (size - 1).bit_length(), 0xFB, np.uint8)  # rounded up, as CuPy does
        self._pinned[block.ctypes.data] = block
        return memoryview(block)

    def fetch(self, source, card):
        """From another card to the current one."""
        if not (source.flags.c_contiguous or source.flags.f_contiguous):
            raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
        if card in self._machine.busy_cards:
            raise StreamFault("a copy between cards may overtake work on its source")
        target = self._machine.adopt(source)
        self.current_stream.start_copy(target._values, source)
        return target

    def copy(self, target, source, stream):
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise ValueError("Shape or type mismatch")
        if not (target.flags.c_contiguous and source.flags.c_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        if stream is None:
            self._machine.uploads += 1
            self.current_stream.start_copy(target, source)
            return
        if not any(np.may_share_memory(source, block) for block in self._pinned.values()):
            raise StreamFault("a copy from pageable memory overlaps nothing")
        if stream.waited_for < self._machine.operations:
            raise StreamFault("a copy may overtake work that still reads its target")
        stream.start_copy(target, source)
        self.streamed_bytes += source.nbytes
        self.max_in_flight = max(self.max_in_flight, len(stream.in_flight))
