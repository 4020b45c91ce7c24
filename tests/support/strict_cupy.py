"""A stand-in for `cupy` on NumPy memory, at least as strict as the real one.

Its arrays refuse implicit conversion, mixing with host arrays, and use while another card is
current. It offers only the functions, methods and keywords that the installed CuPy has. It counts
operations, synchronisations and memory, and fills uninitialised memory with rubbish.
"""

import inspect
import re
import sys
import threading
import weakref
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from tests.support.strict_arithmetic import Arithmetic
from tests.support.strict_streams import Transfers

_SYNCHRONISING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "repeat"}
_SYNCHRONISING |= {"item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__format__"}
_VIEWS = {"reshape", "ravel", "view", "transpose", "squeeze", "swapaxes", "broadcast_to"}
_OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
]
_ALIGNMENT = 256


class Cards(threading.local):
    current = 0


class Machine:
    """The state of the pretended GPUs."""

    def __init__(self, real, n_cards):
        self.real, self.n_cards, self.cards = real, n_cards, Cards()
        self.synchronisations = self.operations = self.uploads = 0
        self.used_bytes = self.peak_bytes = 0
        self.capacity, self.pool_limit = 2**36, 0
        self._allocations = {}
        self.exported = weakref.WeakValueDictionary()
        self.busy_cards = set()
        """Those whose current stream has been given work since the host last waited for it."""
        self.transfers, self.arithmetic = Transfers(self), Arithmetic()
        self.compute_capability = "90"
        self.attributes = {"MaxSharedMemoryPerBlockOptin": 232448, "MultiProcessorCount": 1}

    def adopt(self, values):
        """A copy of `values` in new memory, aligned as CuPy's is, with their order of axes."""
        if self.used_bytes + values.nbytes > (self.pool_limit or self.capacity):
            raise self.real.cuda.memory.OutOfMemoryError(values.nbytes, self.used_bytes)
        block = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
        order = "F" if values.flags.f_contiguous and not values.flags.c_contiguous else "C"
        offset = -block.ctypes.data % _ALIGNMENT
        copy = np.ndarray(values.shape, values.dtype, block, offset, order=order)
        copy[...] = values
        self.busy_cards.add(self.cards.current)
        self.used_bytes += values.nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        self._allocations[block.ctypes.data + offset] = values.nbytes
        weakref.finalize(block, self._release, block.ctypes.data + offset)
        return ndarray(copy, self.cards.current)

    def _release(self, address):
        self.used_bytes -= self._allocations.pop(address)

    def allocation_at(self, address):
        """The start and size of the live allocation that holds `address`, as a dictionary."""
        live = {address: self._allocations[address]} if address in self._allocations else None
        live = live or self._allocations.copy()
        found = {start: size for start, size in live.items() if start <= address < start + size}
        assert found, "no array lies at this address"
        return found


machine: Machine


class Device:
    def __init__(self, device=None):
        self.id = machine.cards.current if device is None else int(device)
        self._outer = []

    def __enter__(self):
        if self.id >= machine.n_cards:
            raise RuntimeError("cudaErrorInvalidDevice")
        self._outer.append(machine.cards.current)
        machine.cards.current = self.id
        return self

    def __exit__(self, *_):
        machine.cards.current = self._outer.pop()

    def __eq__(self, other):
        return self.id == other.id

    def synchronize(self):
        with self:
            machine.transfers.current_stream.synchronize()

    attributes = property(lambda _: machine.attributes)
    compute_capability = property(lambda _: machine.compute_capability)
    mem_info = property(lambda _: (machine.capacity - machine.used_bytes, machine.capacity))


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values, card):
        self._values, self._card = values, card

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(machine.real.ndarray, name):
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        member = getattr(self._values, name)
        if callable(member):
            real = getattr(machine.real.ndarray, name)
            method = getattr(np.ndarray, name)
            return lambda *args, **kwargs: _call(name, real, method, (self, *args), kwargs)
        return ndarray(member, self._card) if isinstance(member, np.ndarray) else member

    device = property(lambda self: Device(self._card))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))

    def get(self, stream=None, order="C"):
        values = _unwrap(self)  # CuPy would queue the copy on the current card's stream
        machine.transfers.current_stream.synchronize()
        return values.copy(order)

    def set(self, arr, stream=None):
        machine.transfers.copy(_unwrap(self), arr, stream)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        function = _function(ufunc.__name__)
        return (function if method == "__call__" else getattr(function, method))(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _function(function.__name__)(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        machine.exported[self._values.ctypes.data] = self
        return self._values.__array_interface__

    def __dlpack_device__(self):
        return 2, self._card

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key, is_basic = _read_key(key)
        if is_basic:
            has_ellipsis = any(part is ... for part in key)
            return ndarray(self._values[key if has_ellipsis else (*key, ...)], self._card)
        machine.operations += 1
        return machine.adopt(np.asarray(_unwrap(self)[key]))

    def __setitem__(self, key, value):
        machine.operations += 1
        _unwrap(self)[_read_key(key)[0]] = machine.arithmetic.stored(_unwrap(value), self.dtype)

    def __reduce__(self):
        return _unpickle, (self._values.copy(),)

    def __repr__(self):
        return f"strict {self._values!r}"


def _unpickle(values):
    return sys.modules["cupy"].asarray(values)


def _add_operator(name):
    def operator(*args):
        if any(arg is None or isinstance(arg, str) for arg in args[1:]) and name != "__format__":
            return NotImplemented
        return _call(name, None, getattr(np.ndarray, name), args, {})

    setattr(ndarray, name, operator)


for _name in [prefix + name for name in _OPERATORS for prefix in ("", "r", "i")]:
    _add_operator(f"__{_name}__")
for _name in [
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "neg",
    "pos",
    "abs",
    "invert",
    "divmod",
    "bool",
    "int",
    "float",
    "format",
]:
    _add_operator(f"__{_name}__")


def _read_key(key):
    """As in CuPy, an index may lie on the host, and a mask makes the host wait."""
    parts = key if isinstance(key, tuple) else (key,)
    parts = tuple(_unwrap(part) if isinstance(part, ndarray) else part for part in parts)
    arrays = [np.asarray(part) for part in parts if isinstance(part, np.ndarray | list)]
    machine.synchronisations += any(array.dtype == bool for array in arrays)
    return parts, not arrays


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        if value._card != machine.cards.current:
            raise ValueError(f"The array is on card {value._card}, which is not the current one")
        machine.busy_cards.add(value._card)
        return value._values
    return type(value)(map(_unwrap, value)) if type(value) in (list, tuple) else value


def _wrap(result, given):
    if type(result) in (list, tuple):
        return type(result)(_wrap(part, given) for part in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    for array in given:
        if result is array._values:
            return array
        if getattr(result, "base", None) is array._values.base:
            return ndarray(result, array._card)
    if result.dtype.kind in "OSUMm" or result.dtype == np.longdouble:
        raise ValueError(f"Unsupported dtype {result.dtype}")
    return machine.adopt(np.asarray(result))


@cache
def _keywords(real):
    if isinstance(real, machine.real.ufunc):
        return {"out", "dtype", "casting"}
    try:
        return set(inspect.signature(real).parameters)
    except ValueError:  # compiled, with the signature at the top of its docstring
        return set(re.findall(r"\w+", real.__doc__.partition("\n")[0]))


def _call(name, real, function, args, kwargs):
    if unknown := kwargs and kwargs.keys() - _keywords(real):
        raise TypeError(f"CuPy's {name} takes no {unknown}")
    given = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, ndarray)]
    if name in _SYNCHRONISING and name.strip("_") in ("item", "tolist", "bool", "int", "float"):
        machine.synchronisations += 1
        return function(args[0]._values, *args[1:])  # reading back works from any card
    is_elementwise = real is None or isinstance(real, machine.real.ufunc)
    if is_elementwise and any(isinstance(arg, list | tuple) for arg in args):
        raise TypeError(f"Unsupported type of argument for {name}")
    machine.synchronisations += name in _SYNCHRONISING or (name == "where" and len(args) == 1)
    keywords = {key: _unwrap(kwargs[key]) for key in kwargs}
    result = machine.arithmetic.apply(name, function, _unwrap(args), keywords)
    is_unchanged = not name.startswith("__i") and any(result is arg._values for arg in given[:1])
    machine.operations += not (name in _VIEWS or name.startswith("empty") or is_unchanged)
    if name.startswith("empty"):
        result.reshape(-1, order="A").view(np.uint8).fill(0xFB)
    return _wrap(result, given)


def _converter(name):
    def convert(a, dtype=None, **kwargs):
        real = getattr(machine.real, name)
        if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
            a = machine.exported[a.__cuda_array_interface__["data"][0]]
        if isinstance(a, ndarray) and a._card == machine.cards.current:
            return _call(name, real, getattr(np, name), (a,), {"dtype": dtype, **kwargs})
        machine.uploads += 1
        if isinstance(a, ndarray):
            return machine.transfers.fetch(a._values.astype(dtype or a.dtype, copy=False), a._card)
        return machine.adopt(np.asarray(a, dtype))

    return convert


def _allocate(size):
    return machine.adopt(np.broadcast_to(np.uint8(0), size))


def _from_dlpack(producer):
    """Producers that tests make hand over a strict array in place of a capsule."""
    return producer.__dlpack__(stream=1)


def _fuse(kernel_name):
    """One operation without temporaries, for a `partial` whose first argument is the module."""
    return lambda steps: lambda *args: _call("fuse", None, partial(steps.func, np), args, {})


def _function(name):
    real = getattr(machine.real, name)
    if real is getattr(np, name, None) or not callable(real):
        return real
    if name in ("array", "asarray"):
        return _converter(name)

    def function(*args, **kwargs):
        return _call(name, real, getattr(np, name), args, kwargs)

    if name in ("add", "subtract", "maximum", "minimum"):

        def at(target, indices, values):
            if name.endswith("imum") and target.dtype == np.int64:
                raise TypeError(f"CuPy 14.0 has no {name}.at for int64")
            getattr(np, name).at(target, indices, values)
            if name.endswith("imum") and target.dtype == np.float64:  # CuPy calls fminf and fmaxf
                target[indices] = target[indices].astype(np.float32)

        function.at = lambda *args: _call("at", real.at, at, args, {})
    return function


def _build_module(real):
    module = ModuleType("cupy")
    module.__spec__, module.__file__ = real.__spec__, real.__file__
    module.__getattr__ = _function
    module.ndarray, module.from_dlpack, module.machine = ndarray, _from_dlpack, machine
    module.fuse = _fuse
    module.asnumpy = lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a)
    module.get_default_memory_pool = lambda: SimpleNamespace(
        malloc=_allocate,
        free_all_blocks=lambda: None,
        free_bytes=lambda: 0,
        used_bytes=lambda: machine.used_bytes,
        get_limit=lambda: machine.pool_limit,
    )
    module.cuda = SimpleNamespace(
        Device=Device,
        Stream=machine.transfers.new_stream,
        get_current_stream=lambda: machine.transfers.current_stream,
        alloc=_allocate,
        get_allocator=lambda: _allocate,
        alloc_pinned_memory=machine.transfers.pin,
        memory=SimpleNamespace(OutOfMemoryError=real.cuda.memory.OutOfMemoryError),
        runtime=SimpleNamespace(
            getDeviceCount=lambda: machine.n_cards,
            getDevice=lambda: machine.cards.current,
            pointerGetAttributes=lambda ptr: SimpleNamespace(device=machine.exported[ptr]._card),
            driverGetVersion=lambda: 12080,
            getDeviceProperties=lambda _: {"name": b"Strict GPU"},
        ),
    )
    return module


@contextmanager
def installed(n_cards=1):
    """Make `import cupy` give the stand-in. Its attribute `machine` has the counts."""
    global machine
    outer = pytest.importorskip("cupy")
    pytest.importorskip("cupyx")  # while it still finds the real CuPy
    outer_machine = vars(outer).get("machine")
    machine = Machine(outer_machine.real if outer_machine else outer, n_cards)
    sys.modules["cupy"] = module = _build_module(machine.real)
    try:
        yield module
    finally:
        sys.modules["cupy"] = outer
        machine = outer_machine or machine
