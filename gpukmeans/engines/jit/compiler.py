"""How kernels are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba

from gpukmeans.core.loading import shielded
from gpukmeans.engines.jit.cache import KernelCache
from gpukmeans.engines.jit.files import NotCompiledError, may_compile

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels can't run as Python")

# Kernels allocate nothing, so they need no reference counts, which threads would contend for.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

routine: Any = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
"""Decorates a function that only compiled code may call."""

inlined: Any = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
"""A `routine` that becomes part of its caller, as one that takes vectors must."""


def generic_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, once per install, without the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    # What a dispatcher calls when it meets new types.
    dispatcher._compile_for_args = partial(_load, dispatcher, dispatcher._compile_for_args)
    return dispatcher


def _load(dispatcher: Any, compile_for: Callable[..., Any], *arguments: Any) -> Any:
    if not may_compile.get():
        signature = tuple(map(dispatcher.typeof_pyval, arguments))
        if not dispatcher._cache.holds(signature, dispatcher.targetctx):
            raise NotCompiledError
    return shielded(compile_for, *arguments)


class Kernel:
    """A `generic_kernel` whose arguments always have the types of its first call.

    Numba would take longer to check them than a short pass takes to run.
    """

    def __init__(self, generic: Any) -> None:
        self.generic = generic
        self._entry: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self._entry is None:
            self._entry = self.generic._compile_for_args(*arguments)
        self._entry(*arguments)


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(generic_kernel(function))


def kernel_per_float(function: Callable[..., Any]) -> dict[int, Kernel]:
    """A `Kernel` for float32 and one for float64, by their item sizes."""
    generic = generic_kernel(function)
    return {4: Kernel(generic), 8: Kernel(generic)}
