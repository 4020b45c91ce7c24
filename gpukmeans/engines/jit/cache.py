"""Compiled kernels on disk. A file that can't be read or written only costs a compilation.

Numba's own cache ignores folders that it can't write to, misses a change to a routine in another
file, and keeps an index that a full disk leaves pointing at the wrong code. Here each file stands
alone: its name says what was compiled, and it starts with a checksum.
"""

import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from gpukmeans.engines.jit import files

_DIGEST = files.digest_sources()
_VERSIONS = (
    numba.__version__,
    llvmlite.__version__,
    sys.version_info[:2],
    getattr(sys, "abiflags", ""),
)
_CHECKSUM_BYTES = sha256().digest_size


class KernelCache(NullCache):
    """Takes the place of a Numba dispatcher's cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._file = function.__name__, Path(inspect.getfile(function))
        # Read now, since an upgrade may replace the file under a running process.
        self._source = function.__module__, sha256(self._file.read_bytes()).hexdigest()

    def _paths(self, signature: Any, codegen: Any) -> Iterator[Path]:
        key = _VERSIONS, self._source, signature, codegen.magic_tuple()
        prefix = files.name_prefix(self._file.parent, _DIGEST)
        name = f"{prefix}-{self._name}-{sha256(repr(key).encode()).hexdigest()[:24]}.nbc"
        return (folder / name for folder in files.cache_folders(self._file.parent))

    def holds(self, signature: Any, context: Any) -> bool:
        return any(map(os.path.exists, self._paths(signature, context.codegen())))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Wrappers link to the runtime. The rest of `context.refresh` is for compiling, and slow.
        rtsys.initialize(context)
        for path in self._paths(signature, context.codegen()):
            with suppress(OSError):
                stored = path.read_bytes()
                checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if sha256(payload).digest() == checksum:
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "it holds an address in this process"
        payload = dumps(compiled._reduce())
        *_, path = self._paths(signature, compiled.codegen)
        draft = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
        with suppress(OSError):
            try:
                draft.write_bytes(sha256(payload).digest() + payload)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
