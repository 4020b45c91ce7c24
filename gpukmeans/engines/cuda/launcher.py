"""Compiles kernels with Triton, which caches them on disk, and launches them with CuPy.

Triton's own launcher needs PyTorch and a C compiler. Its calling convention is followed here:
the arguments that aren't constants, with tuples flattened, and then two scratch pointers.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpukmeans.engines.arrays import Array
from gpukmeans.engines.cuda import KernelError

ALIGNMENT = 16
"""Bytes in the widest load."""

_NO_SCRATCH = (np.uint64(0), np.uint64(0))
_TYPE_NAMES = {
    "?": "u8",
    "B": "u8",
    "b": "i8",
    "H": "u16",
    "h": "i16",
    "i": "i32",
    "l": "i64",
    "q": "i64",
    "e": "fp16",
    "E": "bf16",
    "f": "fp32",
    "d": "fp64",
}
_compiling = threading.Lock()


class Card(NamedTuple):
    number: int
    architecture: int
    """90 for sm_90."""
    shared_bytes: int
    """The most shared memory that one program can have."""
    n_processors: int
    driver: int
    """The newest major version of CUDA that the driver runs."""


@cache
def describe_card(number: int) -> Card:
    import cupy

    device = cupy.cuda.Device(number)
    attributes = device.attributes
    return Card(
        number,
        int(device.compute_capability),
        attributes["MaxSharedMemoryPerBlockOptin"],
        attributes["MultiProcessorCount"],
        cupy.cuda.runtime.driverGetVersion() // 1000,
    )


class Constant(NamedTuple):
    """An argument that is compiled in, as `None` is. Triton 3.6 loses those in nested tuples."""

    value: Any


class Multiple(NamedTuple):
    """An integer argument that the compiler may take for a multiple of `divisor`."""

    value: Any
    divisor: int


class Later(NamedTuple):
    """Stands for a contiguous array that is given at each launch. These arguments come first."""

    dtype: Any


class Parameter(NamedTuple):
    """What the compiler knows of one argument."""

    type: str
    divisor: int = 1
    value: Any = None


@dataclass(frozen=True)
class Variant:
    """A kernel with everything that decides its machine code, but for the card."""

    kernel: Any = field(compare=False)
    name: str
    parameters: tuple[Any, ...]
    """A `Parameter` for each argument, nested in tuples as the arguments are."""
    n_warps: int
    n_stages: int
    max_registers: int | None


class Launch:
    """A kernel bound to its arguments once, and started on the current stream by each call.

    Arguments are CuPy arrays, NumPy scalars, `int` (32-bit), `float` (64-bit), the markers above,
    and tuples of these. Keywords are the kernel's trailing constants.
    """

    def __init__(
        self,
        kernel: Any,
        card: Card,
        n_programs: int,
        *arguments: Any,
        n_warps: int = 4,
        n_stages: int = 1,
        max_registers: int | None = None,
        **constants: Any,
    ) -> None:
        arguments += tuple(Constant(constants[name]) for name in kernel.arg_names[len(arguments) :])
        values: list[Any] = []
        parameters = tuple(_describe(argument, values) for argument in arguments)
        self._name = kernel.__name__
        variant = Variant(kernel, self._name, parameters, n_warps, n_stages, max_registers)
        self._function, self._shared_bytes = load(variant, card)
        self._grid, self._block = (n_programs,), (32 * n_warps,)
        self._values = (*values, *_NO_SCRATCH)
        self._arguments = arguments  # keeps the arrays alive

    def __call__(self, *later: Array) -> None:
        values = self._values
        if later:
            values = (*[np.uint64(array.data.ptr) for array in later], *values)
        try:
            self._function(self._grid, self._block, values, shared_mem=self._shared_bytes)
        except RuntimeError as error:
            raise KernelError(f"kernel {self._name} did not start: {error}") from error


def _describe(argument: Any, values: list[Any]) -> Any:
    """The `Parameter` of an argument. What CuPy is to pass for it is added to `values`."""
    kind = type(argument)
    if argument is None or kind is Constant:
        return Parameter("constexpr", value=argument and argument.value)
    if kind is Later:
        return Parameter("*" + _TYPE_NAMES[np.dtype(argument.dtype).char])
    if kind is Multiple:
        assert argument.value % argument.divisor == 0
        return Parameter(_describe(argument.value, values).type, argument.divisor)
    if isinstance(argument, tuple):
        return _like(argument, [_describe(part, values) for part in argument])
    if kind is int or kind is float:
        argument = np.int32(argument) if kind is int else np.float64(argument)
    if isinstance(argument, np.generic):
        values.append(argument)
        return Parameter(_TYPE_NAMES[argument.dtype.char])
    address = argument.data.ptr
    values.append(np.uint64(address))
    divisor = 1 if address % ALIGNMENT else ALIGNMENT
    return Parameter("*" + _TYPE_NAMES[argument.dtype.char], divisor)


def _like(model: Any, parts: list[Any]) -> tuple[Any, ...]:
    return tuple(parts) if type(model) is tuple else model._make(parts)


def flatten(nested: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Parameter]]:
    """Each parameter, with the indices that lead to it."""
    if isinstance(nested, Parameter):
        yield path, nested
    else:
        for index, part in enumerate(nested):
            yield from flatten(part, (*path, index))


def map_parameters(function: Callable[[Parameter], Any], nested: Any) -> Any:
    if isinstance(nested, Parameter):
        return function(nested)
    return _like(nested, [map_parameters(function, part) for part in nested])


def compile_variant(variant: Variant, card: Card) -> Any:
    leaves = list(flatten(variant.parameters))
    types = [map_parameters(lambda leaf: leaf.type, part) for part in variant.parameters]
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, types, strict=True)),
        {path: leaf.value for path, leaf in leaves if leaf.type == "constexpr"},
        {path: [["tt.divisibility", leaf.divisor]] for path, leaf in leaves if leaf.divisor > 1},
    )
    options = {
        "num_warps": variant.n_warps,
        "num_stages": variant.n_stages,
        "maxnreg": variant.max_registers,
        "enable_fp_fusion": False,
    }
    tools = triton.knobs.nvidia
    with _compiling, tools.scope():
        # Triton 3.9 assembles for new cards with CUDA 13, whose code an older driver refuses.
        if int(tools.ptxas_blackwell.version.partition(".")[0]) > card.driver:
            tools.ptxas_blackwell = tools.ptxas.path
        return triton.compile(source, GPUTarget("cuda", card.architecture, 32), options)


@cache
def load(variant: Variant, card: Card) -> tuple[Any, int]:
    """The kernel on the card, which must be current, and the shared memory that it needs."""
    import cupy

    try:
        compiled = compile_variant(variant, card)
        needs = compiled.metadata
        if needs.global_scratch_size or needs.profile_scratch_size:
            raise ValueError("it asks for scratch memory")
        module = cupy.RawModule(path=compiled.metadata_group[f"{variant.name}.cubin"])
        function = module.get_function(needs.name)
        function.max_dynamic_shared_size_bytes = needs.shared
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise KernelError(f"kernel {variant.name} did not compile or load: {reason}") from error
    return function, needs.shared
