"""How kernels are compiled and cached."""

import contextlib
import gc
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

# Kernels allocate nothing, so they need no reference counts, which threads would contend for.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "formulas.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))

routine: Any = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
"""Decorates a function that only compiled code may call."""

inlined: Any = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
"""A `routine` that becomes part of its caller, as one that takes vectors must."""


def generic_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, once per install, without the GIL."""
    # Numba's cache would miss a change to a routine in another file.
    function.__qualname__ += f"_{_DIGEST:08x}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage collector would take an eighth of the compiler's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Kernel:
    """A `generic_kernel` whose arguments always have the types of its first call.

    Numba would take longer to check them than a short pass takes to run.
    """

    def __init__(self, generic: Any) -> None:
        self.generic = generic
        self._entry: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self._entry is None:
            with _collector_paused():
                self._entry = self.generic.compile(tuple(map(numba.typeof, arguments)))
        self._entry(*arguments)


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(generic_kernel(function))


def kernel_per_float(function: Callable[..., Any]) -> dict[int, Kernel]:
    """A `Kernel` for float32 and one for float64, by their item sizes."""
    generic = generic_kernel(function)
    return {4: Kernel(generic), 8: Kernel(generic)}
