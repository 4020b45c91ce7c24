"""How kernels are compiled and cached."""

import contextlib
import zlib
from collections.abc import Callable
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


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, once per install, without the GIL."""
    # Numba's cache would miss a change to a routine in another file.
    function.__qualname__ += f"_{_DIGEST:08x}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled
