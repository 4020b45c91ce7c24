"""Compiled kernels on disk. A file that can't be read or written only costs a compilation.

Numba's own cache ignores folders that it can't write to, misses a change to a routine in another
file, and keeps an index that a full disk leaves pointing at the wrong code. Here each file stands
alone: its name says what was compiled, and it starts with a checksum.
"""

import inspect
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
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    *sorted(_PACKAGE.glob("engines/jit/*.py")),
    *sorted(_PACKAGE.glob("engines/cpu/kernels/*.py")),
    _PACKAGE / "core/formulas.py",
    _PACKAGE / "core/sparse/pairs.py",
)
"""What kernels use beyond their own files. A test checks this against their imports."""
_DIGEST = sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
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
        """In the folders that Numba would try, up to the first that can be written to."""
        key = _DIGEST, _VERSIONS, self._source, signature, codegen.magic_tuple()
        name = f"{self._name}-{sha256(repr(key).encode()).hexdigest()[:24]}.nbc"
        folders = [
            self._file.parent / "__pycache__",
            Path(user_cache_dir("numba", False), "gpukmeans"),
        ]
        if numba.config.CACHE_DIR:
            folders.insert(0, Path(numba.config.CACHE_DIR, "gpukmeans"))
        for folder in folders:
            yield folder / name
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                probe = folder / uuid.uuid4().hex  # os.access is blind to Windows's permissions
                probe.touch()
                probe.unlink()
                return

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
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
