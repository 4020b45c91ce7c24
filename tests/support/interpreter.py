"""Runs the cuda engine's launches in Triton's interpreter, on the memory of `strict_cupy`.

The interpreter runs programs one after another and a program's threads in step, which hides
races. So every access is checked: it must lie in an argument's allocation, and must not depend on
an order that a GPU doesn't keep.
"""

import bisect
import dataclasses
import threading
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from gpukmeans.engines.cuda import compiler, launcher

_builder = interpreter.interpreter_builder
_running = threading.Lock()


class MemoryFault(AssertionError):
    pass


class Watch:
    """The accesses of one launch. An *epoch* is a stretch of one program between barriers."""

    def __init__(self, allocations):
        self._starts, self._sizes = sorted(allocations), allocations
        self._shadows = {}
        self.epoch = self.first_epoch = 0

    def start_program(self):
        self.first_epoch = self.epoch = self.epoch + 1

    def barrier(self):
        self.epoch += 1

    def check(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        itemsize = pointers.get_element_ty().primitive_bitwidth // 8
        lowest = int(addresses.min())
        start = self._starts[bisect.bisect(self._starts, lowest) - 1]
        if not start <= lowest <= int(addresses.max()) <= start + self._sizes[start] - itemsize:
            raise MemoryFault(f"{kind} out of bounds")
        if start not in self._shadows:
            self._shadows[start] = np.zeros((4, self._sizes[start] // itemsize), np.int32)
        first_use, loaded, stored, updated = self._shadows[start]
        cells = ((addresses - np.uint64(start)) // np.uint64(itemsize)).astype(np.intp)
        rivals = {"load": [stored, updated], "store": [stored, updated, loaded]}
        for shadow in rivals.get(kind, [stored, loaded]):
            epochs = shadow[cells]
            if epochs.any() and (self._is_foreign(epochs) or (epochs == self.epoch).any()):
                raise MemoryFault(f"a {kind} races with an earlier access")
        uses = first_use[cells]
        if kind == "store" and (self._is_foreign(uses) or len(np.unique(cells)) < len(cells)):
            raise MemoryFault("a store races with another thread or program")
        first_use[cells] = np.where(uses, uses, self.epoch)
        {"load": loaded, "store": stored, "atomic": updated}[kind][cells] = self.epoch

    def _is_foreign(self, epochs):
        return ((epochs > 0) & (epochs < self.first_epoch)).any()


class _Capture(threading.local):
    current = launches = None


class Interpreter:
    """Stands in for Triton's compiler and CuPy's loader, and counts launches by kernel."""

    def __init__(self, machine):
        self.machine, self.launches, self.variants = machine, Counter(), {}
        self.is_dry = False  # whether launches are only counted
        self.n_host_launches = 0  # a graph's are counted as it is captured, and its replays as one
        self._watch, self._capture = None, _Capture()

    def compile(self, variant, gpu):
        path = f"{variant.name}-{len(self.variants)}.cubin"
        self.variants[path] = variant
        metadata = SimpleNamespace(
            name=variant.name, shared=0, global_scratch_size=0, profile_scratch_size=0
        )
        return SimpleNamespace(metadata=metadata, metadata_group={f"{variant.name}.cubin": path})

    def raw_module(self, *, path):
        def function(grid, block, args, *, shared_mem):
            def launch():
                with _running, np.errstate(all="ignore"):
                    self._run(self.variants[path], grid[0], iter(args))

            self.n_host_launches += 1
            if self._capture.launches is None:
                launch()
            else:
                self._capture.launches.append(launch)

        return SimpleNamespace(get_function=lambda name: function)

    def stream_type(self, plain):
        """`cupy.cuda.Stream`, whose streams can also be made current and captured."""
        session, machine, capture = self, self.machine, self._capture

        def state():
            return machine.operations, machine.uploads, machine.synchronisations

        class Stream:
            def __init__(self, **options):
                self._plain = plain(**options)

            def __getattr__(self, name):
                return getattr(self._plain, name)

            def __enter__(self):
                capture.current = self
                return self

            def __exit__(self, *_):
                capture.current = None

            def begin_capture(self):
                assert capture.current is self, "launches would run on another stream"
                capture.launches, self._before = [], state()

            def end_capture(self):
                launches, capture.launches = capture.launches, None
                is_alone = threading.active_count() == 1
                assert not is_alone or state() == self._before, "only kernels may be captured"
                return SimpleNamespace(launch=lambda: session.replay(launches))

        return Stream

    def replay(self, launches):
        assert self._capture.current is None, "the graph would run beside the caller's stream"
        self.n_host_launches += 1
        for launch in launches:
            launch()

    def _run(self, variant, n_programs, values):
        allocations = {}

        def convert(parameter):
            if parameter.type == "constexpr":
                return parameter.value
            value = next(values)
            assert parameter.divisor == 1 or value % parameter.divisor == 0
            if parameter.type.startswith("*"):
                allocations.update(self.machine.allocation_at(int(value)))
            kind = tl.str_to_ty(parameter.type, None)
            return tl.tensor(interpreter.TensorHandle(np.array([value]), kind), kind)

        arguments = [compiler.map_parameters(convert, part) for part in variant.parameters]
        assert list(values) == [0, 0]
        assert 0 < n_programs < 2**31
        self.launches[variant.name] += 1
        if self.is_dry:
            return
        self._watch, self._order_seed = Watch(allocations), zlib.crc32(repr(variant).encode())
        _builder.set_grid_dim(n_programs, 1, 1)
        for program in range(n_programs):
            _builder.set_grid_idx(program, 0, 0)
            self._watch.start_program()
            variant.kernel(*arguments)

    def unordered_sum(self):
        """`tl.sum` adds in an order that follows the layouts, which differ between variants."""

        def sum_(reduction, terms):
            values, axis = terms.handle.data, reduction.axis or 0
            order = _permutation(self._order_seed, values.shape[axis])
            total = values.take(order, axis).sum(reduction.axis, keepdims=reduction.keep_dims)
            return reduction.to_tensor(total, terms.dtype)

        return sum_

    def watched_methods(self):
        """Replacements for the interpreter's own."""
        own = type(_builder)

        def masked_load(pointers, mask, *rest):
            if rest[-1] is not True:  # volatile
                self._watch.check("load", pointers, mask)
            return own.create_masked_load(_builder, pointers, mask, *rest)

        def masked_store(pointers, values, mask, *rest):
            self._watch.check("store", pointers, mask)
            return own.create_masked_store(_builder, pointers, values, mask, *rest)

        def atomic(operation, pointers, values, mask, order, *rest):
            self._watch.check("atomic", pointers, mask)
            if order.name == "ACQUIRE_RELEASE":  # what follows comes after the earlier programs
                self._watch.first_epoch = 0
            return own.create_atomic_rmw(_builder, operation, pointers, values, mask, order, *rest)

        def binary_op(*operands):
            result = own.binary_op(_builder, *operands)
            if result.data.dtype == bool:  # the interpreter gives comparisons their operands' type
                result.dtype = tl.int1
            return result

        def inline_asm(code, constraints, operands, *_):
            assert code == "lop3.b32 $0, $1, $2, $3, 0xEA;"
            bits, mask, places = (operand.data for operand in operands)
            result = interpreter.TensorHandle(bits & mask | places, tl.int32)
            return SimpleNamespace(get_result=lambda _: result)

        return {
            "create_inline_asm": inline_asm,
            "binary_op": binary_op,
            "create_load": lambda pointers, *rest: masked_load(
                pointers, _all_of(pointers), None, *rest
            ),
            "create_masked_load": masked_load,
            "create_masked_store": masked_store,
            "create_atomic_rmw": atomic,
            "create_barrier": lambda *_: self._watch.barrier(),
            "options": dataclasses.replace(_builder.options, sanitize_overflow=False),
        }


@cache
def _permutation(seed, size):
    return np.random.default_rng(seed).permutation(size)


def _all_of(pointers):
    return interpreter.TensorHandle(np.ones(pointers.data.shape, bool), tl.int1)


def _shortcuts():
    """Most of the interpreter's time goes into describing the same few types again and again."""
    init_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type_of, broadcast = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value
    types, tensors, numpy_types = {}, {}, {}

    def quick_type(self, element_ty, shape):
        key = element_ty.name, *getattr(shape, "values", shape)
        if key not in types:
            init_type(self, element_ty, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def quick_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        self.__dict__ = tensors[type.name] | {"handle": handle}

    def quick_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type_of(kind)
        return numpy_types[kind.name]

    def quick_broadcast(self, lhs, rhs):
        left, right = lhs.type, rhs.type
        is_alike = left.is_block() and right.is_block() and left.shape.values == right.shape.values
        return (lhs, rhs) if is_alike else broadcast(self, lhs, rhs)

    return [
        (TritonSemantic, {"broadcast_impl_value": quick_broadcast}),
        (tl.block_type, {"__init__": quick_type, "to_ir": lambda self, _: self}),
        (tl.tensor, {"__init__": quick_tensor}),
        (interpreter, {"_get_np_dtype": quick_numpy_type}),
    ]


def _call_as_python(function, *args, **kwargs):
    if "interpreted" not in vars(function):
        function.interpreted = interpreter.InterpretedFunction(function.fn).rewrite()
    return function.interpreted(*args, **kwargs)


@contextmanager
def interpreting(cupy):
    """Within this, nothing can be compiled. `cupy` is the strict stand-in."""
    session = Interpreter(cupy.machine)
    with ExitStack() as stack:
        for function in _call_as_python, tl.zeros.fn:  # whose modules import tl and tl.core
            stack.callback(interpreter._patch_lang(function).restore)
        for owner, members in (
            (triton.JITFunction, {"__call__": _call_as_python}),
            # Triton 3.6 converts a one-element array to int, which NumPy 2.4 refuses.
            (tl.tensor, {"__index__": lambda tensor: int(tensor.handle.data.item())}),
            *_shortcuts(),
            (_builder, session.watched_methods()),
            (interpreter.ReduceOps, {"sum": session.unordered_sum()}),
            (launcher, {"compile_variant": session.compile}),
            (cupy, {"RawModule": session.raw_module}),
            (cupy.cuda, {"Stream": session.stream_type(cupy.cuda.Stream)}),
        ):
            stack.enter_context(mock.patch.multiple(owner, **members))
        for cached in launcher.load, launcher.describe_gpu:
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield session
