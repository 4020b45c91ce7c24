"""Where compiled kernels lie on disk. Finding that out doesn't load Numba."""

import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]

may_compile = ContextVar("may_compile", default=True)
"""While this is False, a kernel that is neither loaded nor on disk raises `NotCompiledError`."""


class NotCompiledError(Exception):
    """A kernel is missing, and the job would rather do without than wait."""


def shared_sources() -> list[Path]:
    """What kernels use beyond their own files. A test checks this against their imports."""
    return [
        *sorted(_PACKAGE.glob("engines/jit/*.py")),
        *sorted(_PACKAGE.glob("engines/cpu/kernels/*.py")),
        _PACKAGE / "core/formulas.py",
        _PACKAGE / "core/sparse/pairs.py",
    ]


def digest_sources() -> str:
    return sha256(b"".join(path.read_bytes() for path in shared_sources())).hexdigest()[:16]


def name_prefix(source_folder: Path, digest: str) -> str:
    """How the files of one folder's kernels start."""
    return f"{source_folder.name}-{digest}"


def cache_folders(source_folder: Path) -> Iterator[Path]:
    """In order of preference, up to the first that can be written to."""
    users_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [source_folder / "__pycache__", Path(users_cache, "gpukmeans")]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        folders.insert(0, Path(chosen, "gpukmeans"))
    for folder in folders:
        yield folder
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            probe = folder / uuid.uuid4().hex  # os.access is blind to Windows's permissions
            probe.touch()
            probe.unlink()
            return


def has_kernels(subfolder: str) -> bool:
    """Whether any kernel in this folder of `engines` is on disk, for whichever processor."""
    source_folder = _PACKAGE / "engines" / subfolder
    prefix = name_prefix(source_folder, digest_sources())
    for folder in cache_folders(source_folder):
        with suppress(OSError):
            if any(folder.glob(f"{prefix}-*.nbc")):
                return True
    return False
