"""How workers share a kernel's items, without the GIL.

A short pass is over before a sleeping thread has woken. So after each kernel a helper watches its
*slot* for a while, and worker 0, which Python calls, posts the kernel's own call there. Each slot
also has a range of items. Workers take their own range first, which their caches may still hold,
and then steal what is left of the others'.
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

from gpukmeans.core.types import Array
from gpukmeans.engines.jit.codegen import I8, I32, I64, IS_ARM, Builder, Int64, Value, primitive
from gpukmeans.engines.jit.compiler import inlined, kernel, routine
from gpukmeans.engines.jit.pointers import Ptr, as_pointer, at

SLOT = 32
"""The int64 cells of a slot. What is watched and what is counted lie on different cache lines."""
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
    """A kernel's first argument: the items from `start` to `end`, as one worker sees them."""

    worker: int
    n_workers: int
    start: int
    end: int
    slots: int
    buffers: int
    """Like `slots`, an address."""
    buffer_length: int


@inlined
def own_buffer(queue: Queue) -> Ptr:
    return at(as_pointer(queue.buffers, np.float64), queue.worker * queue.buffer_length)


@primitive(types.none)
def _pause(builder: Builder, n_looks: Int64) -> None:
    """Between looks: rest the core, and now and then let a thread that waits for it have it."""
    if IS_ARM:
        builder.call_named("llvm.aarch64.isb", ir.VoidType(), I32(15))
    elif binding.get_process_triple().startswith("x86"):
        builder.call_named("llvm.x86.sse2.pause", ir.VoidType())
    phase = builder.and_(n_looks, I64(_LOOKS_PER_YIELD - 1))
    with builder.if_then(builder.icmp_signed("==", phase, I64(0))):
        builder.call_named("gpukmeans_yield", I32)


@primitive(types.int64)
def _atomic_load(builder: Builder, cell: Value) -> Value:
    return builder.load_atomic(cell, "acquire", 8, typ=I64)


@primitive(types.int64)
def _fetch_and_increment(builder: Builder, cell: Value) -> Value:
    return builder.atomic_rmw("add", cell, I64(1), "monotonic")


@primitive(types.boolean)
def _compare_and_swap(builder: Builder, cell: Value, old: Int64, new: Int64) -> Value:
    """Whoever sees the new value also sees what was written before."""
    return builder.extract_value(builder.cmpxchg(cell, old, new, "acq_rel", "acquire"), 1)


@primitive(types.none)
def _enter(builder: Builder, entry: Int64, arguments: Int64, worker: Int64) -> None:
    builder.call(
        builder.pointer_to(_ENTRY_TYPE, entry), [builder.pointer_to(I8, arguments), worker]
    )


@kernel
def watch(slots: Array, worker: int, ticket: int, patience: int) -> None:
    """Run what is offered in a slot, until `patience` looks find nothing or the ticket is void."""
    slot, n_left = at(slots, worker * SLOT), patience
    state = at(slot, _STATE)
    while n_left > 0:
        if _atomic_load(state) == _OFFERED and _compare_and_swap(state, _OFFERED, _BUSY):
            _enter(slot[_ENTRY], slot[_ARGUMENTS], worker)
            is_staying = n_left > _LAST_LOOKS and _atomic_load(at(slot, TICKET)) == ticket
            _compare_and_swap(state, _BUSY, _IDLE)
            n_left = patience if is_staying else 0
        n_left -= 1
        if n_left == _LAST_LOOKS:
            _compare_and_swap(at(slot, TICKET), ticket, 0)
        _pause(n_left)


@routine
def _post(queue: Queue, entry: int, arguments: int) -> None:
    slots, n_items = as_pointer(queue.slots, np.int64), queue.end - queue.start
    for worker in range(queue.n_workers):
        slot = at(slots, worker * SLOT)
        slot[_NEXT] = queue.start + n_items * worker // queue.n_workers
        slot[_END] = queue.start + n_items * (worker + 1) // queue.n_workers
    for worker in range(1, queue.n_workers):
        slot = at(slots, worker * SLOT)
        slot[_ENTRY], slot[_ARGUMENTS] = entry, arguments
        _compare_and_swap(at(slot, _STATE), _IDLE, _OFFERED)


@routine
def _claim(queue: Queue, n_emptied: Ptr) -> int:
    """The worker's next item, or -1. Worker 0 gets -1 only once its helpers have returned."""
    slots = as_pointer(queue.slots, np.int64)
    while n_emptied[0] < queue.n_workers:
        owner = queue.worker + n_emptied[0]
        slot = at(slots, (owner - queue.n_workers * (owner >= queue.n_workers)) * SLOT)
        item = _fetch_and_increment(at(slot, _NEXT))
        if item < slot[_END]:
            return item
        n_emptied[0] += 1
    for helper in range(1, queue.n_workers if queue.worker == 0 else 0):
        state, n_looks = at(slots, helper * SLOT + _STATE), 0
        _compare_and_swap(state, _OFFERED, _IDLE)
        while _atomic_load(state) != _IDLE:
            n_looks += 1
            _pause(n_looks)
    return -1


def _emit_entry(function: ir.Function, packed_type: ir.Type) -> ir.Function:
    """A function that calls a kernel with its packed arguments, but as another worker."""
    entry = ir.Function(function.module, _ENTRY_TYPE, f"{function.name}.entry")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    packed = builder.load(builder.bitcast(entry.args[0], packed_type.as_pointer()))
    # Numba's functions start with places for the result and an exception. `Queue.worker` is next.
    results = [builder.alloca(place.type.pointee) for place in function.args[:2]]
    builder.call(function, [*results, entry.args[1], *cgutils.unpack_tuple(builder, packed)])
    builder.ret_void()
    return entry


_QUEUE = types.NamedUniTuple(types.int64, len(Queue._fields), Queue)
_CLAIM = _QUEUE, types.CPointer(types.int64)


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> Value:
    signature = types.Dispatcher(function).get_call_type(context.typing_context, kinds, {})
    return context.get_function(types.Dispatcher(function), signature)(builder, values)


class _Claims(types.SimpleIteratorType):
    """The arguments of `_claim`."""


@register_model(_Claims)
class _ClaimsModel(models.StructModel):
    def __init__(self, manager: Any, claims: _Claims) -> None:
        super().__init__(manager, claims, [("queue", _CLAIM[0]), ("n_emptied", _CLAIM[1])])


@primitive(_Claims("Claims", types.int64))
def claimed(builder: Builder, queue: Value) -> Value:
    """Iterate over the items that this worker takes.

    A kernel uses it once, in its own body, and runs the loop to its end: until then, helpers
    read the arguments from worker 0's stack.
    """
    function = builder.function
    with builder.if_then(builder.icmp_signed("==", builder.extract_value(queue, 0), I64(0))):
        packed = cgutils.pack_struct(builder, function.args[3:])
        posted = _emit_entry(function, packed.type), cgutils.alloca_once_value(builder, packed)
        addresses = [builder.ptrtoint(pointer, I64) for pointer in posted]
        kinds = _QUEUE, types.int64, types.int64
        _emit_call(builder.context, builder, _post, kinds, [queue, *addresses])
    return cgutils.pack_struct(builder, [queue, cgutils.alloca_once_value(builder, I64(0))])


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim_next(context: Any, builder: ir.IRBuilder, _: Any, values: Any, result: Any) -> None:
    item = _emit_call(context, builder, _claim, _CLAIM, cgutils.unpack_tuple(builder, values[0]))
    result.set_valid(builder.icmp_signed(">=", item, I64(0)))
    result.yield_(item)
