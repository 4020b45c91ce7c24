"""How workers share a kernel's items, without the GIL.

A short pass is over before a sleeping thread has woken. So helpers watch a *board* for a while
after each kernel, and worker 0, which Python calls, posts the kernel's own call there. The board
has a *seat* for each worker, with a range of items. Workers take their own range first, which
their caches may still hold, and then what is left of the others'.
"""

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from gpukmeans.engines.jit.compiler import kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at
from gpukmeans.engines.jit.simd import I8, I32, I64, IS_ARM, call, emits, primitive

SEAT = 32
"""The int64 cells of a seat. What is watched and what is counted lie on different cache lines."""
TICKET, _STATE, _ENTRY, _ARGUMENTS, _NEXT, _END = 0, 1, 2, 3, 16, 17
_IDLE, _OFFERED, _BUSY = range(3)

_LAST_LOOKS = 2**10
"""A helper looks this often after giving notice, for a call that was already on its way."""
_LOOKS_PER_YIELD = 2**10
"""Some tens of microseconds. On a busy machine, each yield may give away a whole time slice."""

_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I64])

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("gpukmeans_yield", ctypes.cast(_yield, ctypes.c_void_p).value)


class Queue(NamedTuple):
    """A kernel's first argument: the items from `start` to `end`. Its second is its worker."""

    board: int
    """An address."""
    n_workers: int
    start: int
    end: int


@primitive
def _pause(_: Any, n_looks: Any) -> Any:
    """Between looks: rest the core, and now and then let a thread that waits for it have it."""

    def emit(context: Any, builder: Any, count: Any) -> None:
        if IS_ARM:
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))
        elif binding.get_process_triple().startswith("x86"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        phase = builder.and_(count, I64(_LOOKS_PER_YIELD - 1))
        with builder.if_then(builder.icmp_signed("==", phase, I64(0))):
            call(builder, "gpukmeans_yield", I32)

    return emits(types.none, (types.int64,), emit)


@primitive
def _look(_: Any, cell: Any) -> Any:
    """Read a cell that other threads change."""

    def emit(context: Any, builder: Any, pointer: Any) -> Any:
        return builder.load_atomic(pointer, "acquire", 8, typ=I64)

    return emits(types.int64, (cell,), emit)


@primitive
def _count_off(_: Any, cell: Any) -> Any:
    """Add one atomically, and give the value before."""
    return emits(
        types.int64,
        (cell,),
        lambda _, builder, x: builder.atomic_rmw("add", x, I64(1), "monotonic"),
    )


@primitive
def _change(_: Any, cell: Any, old: Any, new: Any) -> Any:
    """Compare and swap. Whoever sees the new value also sees what was written before."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return emits(types.boolean, (cell, types.int64, types.int64), emit)


@primitive
def _enter(_: Any, entry: Any, arguments: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any, packed: Any, number: Any) -> None:
        function = builder.inttoptr(address, _ENTRY_TYPE.as_pointer())
        builder.call(function, [builder.inttoptr(packed, I8.as_pointer()), number])

    return emits(types.none, (types.int64,) * 3, emit)


@kernel
def watch(board: np.ndarray, worker: int, ticket: int, patience: int) -> None:
    """Run what is offered at a seat, until `patience` looks find nothing or the ticket is void."""
    seat, n_left = at(board, worker * SEAT), patience
    state = at(seat, _STATE)
    while n_left > 0:
        if _look(state) == _OFFERED and _change(state, _OFFERED, _BUSY):
            _enter(seat[_ENTRY], seat[_ARGUMENTS], worker)
            is_staying = n_left > _LAST_LOOKS and _look(at(seat, TICKET)) == ticket
            _change(state, _BUSY, _IDLE)
            n_left = patience if is_staying else 0
        n_left -= 1
        if n_left == _LAST_LOOKS:
            _change(at(seat, TICKET), ticket, 0)
        _pause(n_left)


@routine
def _post(queue: Queue, entry: int, arguments: int) -> None:
    board, n_items = as_pointer(queue.board, np.int64), queue.end - queue.start
    for worker in range(queue.n_workers):
        seat = at(board, worker * SEAT)
        seat[_NEXT] = queue.start + n_items * worker // queue.n_workers
        seat[_END] = queue.start + n_items * (worker + 1) // queue.n_workers
    for worker in range(1, queue.n_workers):
        seat = at(board, worker * SEAT)
        seat[_ENTRY], seat[_ARGUMENTS] = entry, arguments
        _change(at(seat, _STATE), _IDLE, _OFFERED)


@routine
def _claim(queue: Queue, worker: int, n_emptied: Ptr) -> int:
    """The worker's next item, or -1. Worker 0 gets -1 only once its helpers have returned."""
    board = as_pointer(queue.board, np.int64)
    while n_emptied[0] < queue.n_workers:
        owner = worker + n_emptied[0]
        seat = at(board, (owner - queue.n_workers * (owner >= queue.n_workers)) * SEAT)
        item = _count_off(at(seat, _NEXT))
        if item < seat[_END]:
            return item
        n_emptied[0] += 1
    for helper in range(1, queue.n_workers if worker == 0 else 0):
        state, n_looks = at(board, helper * SEAT + _STATE), 0
        _change(state, _OFFERED, _IDLE)
        while _look(state) != _IDLE:
            n_looks += 1
            _pause(n_looks)
    return -1


def _emit_entry(function: Any, packed_type: Any) -> Any:
    """A function that calls a kernel with its packed arguments, but as another worker."""
    entry = ir.Function(function.module, _ENTRY_TYPE, f"{function.name}.entry")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    packed = builder.load(builder.bitcast(entry.args[0], packed_type.as_pointer()))
    arguments = cgutils.unpack_tuple(builder, packed)
    arguments[len(Queue._fields)] = entry.args[1]
    # Numba's functions start with places for the result and for an exception.
    results = [builder.alloca(place.type.pointee) for place in function.args[:2]]
    builder.call(function, [*results, *arguments])
    builder.ret_void()
    return entry


_QUEUE = types.NamedUniTuple(types.int64, len(Queue._fields), Queue)
_CLAIM = _QUEUE, types.int64, types.CPointer(types.int64)


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> Any:
    signature = types.Dispatcher(function).get_call_type(context.typing_context, kinds, {})
    return context.get_function(types.Dispatcher(function), signature)(builder, values)


class _Claims(types.SimpleIteratorType):
    """The arguments of `_claim`."""


@register_model(_Claims)
class _ClaimsModel(models.StructModel):
    def __init__(self, manager: Any, claims: _Claims) -> None:
        super().__init__(
            manager, claims, list(zip(("queue", "worker", "n_emptied"), _CLAIM, strict=True))
        )


@primitive
def claimed(_: Any, queue: Any, worker: Any) -> Any:
    """Iterate over the items that this worker takes.

    A kernel uses it once, in its own body, and runs the loop to its end: until then, helpers
    read the arguments from worker 0's stack.
    """

    def emit(context: Any, builder: Any, items: Any, number: Any) -> Any:
        function = builder.function
        with builder.if_then(builder.icmp_signed("==", number, I64(0))):
            packed = cgutils.pack_struct(builder, function.args[2:])
            posted = _emit_entry(function, packed.type), cgutils.alloca_once_value(builder, packed)
            addresses = [builder.ptrtoint(pointer, I64) for pointer in posted]
            kinds = _QUEUE, types.int64, types.int64
            _emit_call(context, builder, _post, kinds, [items, *addresses])
        n_emptied = cgutils.alloca_once_value(builder, I64(0))
        return cgutils.pack_struct(builder, [items, number, n_emptied])

    return emits(_Claims("Claims", types.int64), (_QUEUE, types.int64), emit)


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim_next(context: Any, builder: Any, _: Any, values: Any, result: Any) -> None:
    item = _emit_call(context, builder, _claim, _CLAIM, cgutils.unpack_tuple(builder, values[0]))
    result.set_valid(builder.icmp_signed(">=", item, I64(0)))
    result.yield_(item)
