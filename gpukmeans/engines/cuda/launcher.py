"""Launches Triton's kernels with CuPy.

Triton's own launcher needs PyTorch and a C compiler. Its calling convention is followed here:
the arguments that aren't constants, with tuples flattened, and then two scratch pointers.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpukmeans.core.devices import capturing
from gpukmeans.core.loading import LoadError, shielded
from gpukmeans.engines.cuda import KernelError, compiler
from gpukmeans.engines.cuda.compiler import Gpu, Options, Parameter, Variant, compile_variant

ALIGNMENT = 16  # bytes in the widest load

_NO_SCRATCH = (np.uint64(0), np.uint64(0))
_TYPE_PREFIXES = {"b": "u", "u": "u", "i": "i", "f": "fp", "V": "bf"}


@cache
def describe_gpu(number: int) -> Gpu:
    import cupy

    device = cupy.cuda.Device(number)
    attributes = device.attributes
    return Gpu(
        number,
        int(device.compute_capability),
        attributes["MaxSharedMemoryPerBlockOptin"],
        attributes["MultiProcessorCount"],
        cupy.cuda.runtime.driverGetVersion() // 1000,
    )


class Multiple(NamedTuple):
    """An integer argument that the compiler may take for a multiple of `divisor`."""

    value: int | np.integer
    divisor: int


def later(dtype: DTypeLike) -> Parameter:
    """Stands for a contiguous array that is given at each launch. These arguments come first."""
    return Parameter("*" + _type_name(np.dtype(dtype)))


class Launch:
    """A kernel bound to its arguments once, and started on the current stream by each call.

    Arguments are CuPy arrays, NumPy scalars, `int` (32-bit), `float` (64-bit), `None`, the markers
    above, and tuples of these. Keywords are the kernel's trailing constants, and `Options`.
    """

    def __init__(
        self, kernel: Any, gpu: Gpu, n_programs: int, *arguments: Any, **keywords: Any
    ) -> None:
        constants = kernel.arg_names[len(arguments) :]
        arguments += tuple(Parameter("constexpr", value=keywords.pop(name)) for name in constants)
        values: list[Any] = []
        parameters = tuple(_describe(argument, values) for argument in arguments)
        self._name, options = kernel.__name__, Options(**keywords)
        variant = Variant(kernel, self._name, parameters, options)
        self._function, self._shared_bytes = load(variant, gpu)
        self._n_programs, self._block = n_programs, (32 * options.n_warps,)
        self._values = (*values, *_NO_SCRATCH)
        self._arguments = arguments  # keeps the arrays alive

    def __call__(self, *given: Any, n_programs: int | None = None) -> None:
        """`given` are the arrays that were left for `later`."""
        values, grid = self._values, (self._n_programs if n_programs is None else n_programs,)
        if given:
            values = (*[np.uint64(array.data.ptr) for array in given], *values)
        try:
            self._function(grid, self._block, values, shared_mem=self._shared_bytes)
        except RuntimeError as error:
            raise KernelError(f"kernel {self._name} did not start: {error}") from error


class Graph:
    """Launches that always follow each other. From the second call, they are one CUDA graph.

    The steps may only launch kernels, and must keep their arrays alive.
    """

    def __init__(self, *steps: Callable[[], None]) -> None:
        self._steps, self._n_calls = steps, 0
        self._captured: Any = None

    def __call__(self) -> None:
        self._n_calls += 1
        if self._n_calls == 2:
            self._captured = self._capture()
        if self._captured is None:
            self._launch_each()
        else:
            self._captured.launch()

    def _launch_each(self) -> None:
        for step in self._steps:
            step()

    def _capture(self) -> Any:
        import cupy

        # The default stream can't be captured, and a blocking one would forbid others to use it.
        with capturing, cupy.cuda.Stream(non_blocking=True) as stream:
            try:
                stream.begin_capture()
                try:
                    self._launch_each()
                finally:
                    captured = stream.end_capture()
            except RuntimeError:  # as when another library waits for the whole GPU meanwhile
                return None
        return captured


def _type_name(dtype: np.dtype) -> str:
    """By kind and size: the size of C's `long`, and so of NumPy's "l", depends on the system."""
    return f"{_TYPE_PREFIXES[dtype.kind]}{8 * dtype.itemsize}"


def _describe(argument: Any, values: list[Any]) -> Any:
    """The `Parameter` of an argument. What CuPy is to pass for it is added to `values`."""
    kind = type(argument)
    if kind is Parameter:
        return argument
    if argument is None:  # Triton 3.6 loses such a constant if it is in a nested tuple
        return Parameter("constexpr")
    if kind is Multiple:
        assert argument.value % argument.divisor == 0
        return Parameter(_describe(argument.value, values).type, argument.divisor)
    if isinstance(argument, tuple):
        return compiler.tuple_like(argument, [_describe(part, values) for part in argument])
    if kind is int or kind is float:
        argument = np.int32(argument) if kind is int else np.float64(argument)
    if isinstance(argument, np.generic):
        values.append(argument)
        return Parameter(_type_name(argument.dtype))
    address = argument.data.ptr
    values.append(np.uint64(address))
    divisor = 1 if address % ALIGNMENT else ALIGNMENT
    return Parameter("*" + _type_name(argument.dtype), divisor)


@cache
def load(variant: Variant, gpu: Gpu) -> tuple[Any, int]:
    """The kernel on the GPU, which must be current, and the shared memory that it needs."""
    import cupy

    try:
        compiled = shielded(compile_variant, variant, gpu)  # Triton imports as it compiles
        needs = compiled.metadata
        if needs.global_scratch_size or needs.profile_scratch_size:
            raise ValueError("it asks for scratch memory")
        function = cupy.RawModule(path=compiler.cubin_path(compiled)).get_function(needs.name)
        function.max_dynamic_shared_size_bytes = needs.shared
    except Exception as error:
        reason = error if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        raise KernelError(f"kernel {variant.name} did not compile or load: {reason}") from error
    return function, needs.shared
