"""The current GPU, and what this process has learnt about its GPUs. This never loads CuPy."""

import os
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

from gpukmeans.core.arrays import is_on_gpu

capturing = threading.Lock()
"""Held while a graph is captured: CUDA then fails any thread that waits for the whole GPU."""


class Problem(NamedTuple):
    """Why a GPU, or the cuda engine on it, can't be used."""

    reason: str
    is_surprising: bool
    """Whether the user has cause to expect that it can, and so should be told."""
    is_shortage: bool = False
    """Of memory, which may pass, and so isn't remembered."""


class Findings:
    def __init__(self) -> None:
        self.gpus: dict[int, Problem | None] = {}
        self.kernels: dict[int, Problem | None] = {}
        self.checked_cases: set[tuple[object, ...]] = set()
        self.warnings: set[str] = set()
        self.has_started_cuda = False
        self.is_forked_from_cuda = False
        self.breakage: str | None = None
        """Why no CUDA call can succeed any more."""


findings = Findings()


def _note_fork() -> None:
    findings.is_forked_from_cuda = findings.has_started_cuda


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


def gpu_of(array: Any) -> int | None:
    return array.device.id if is_on_gpu(array) else None


def using_gpu(gpu: int | None) -> AbstractContextManager[object]:
    """Make a GPU current, if one is given. CuPy computes on the current one."""
    return nullcontext() if gpu is None else sys.modules["cupy"].cuda.Device(gpu)


def beside(array: object) -> AbstractContextManager[object]:
    """Make the GPU of `array` current, if it has one."""
    return cast(Any, array).device if is_on_gpu(array) else nullcontext()


def wait_for_gpu(device: Any) -> None:
    with capturing:
        device.synchronize()


def check_readable(*arrays: object) -> None:
    if any(map(is_on_gpu, arrays)):
        check_cuda_works()


def check_cuda_works() -> None:
    if findings.breakage:
        raise RuntimeError(f"Data on a GPU can't be read any more: {findings.breakage}")
