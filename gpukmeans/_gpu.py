"""Finding GPUs and their arrays, and remembering which don't work. CuPy loads on first use."""

import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpukmeans import _cudf
from gpukmeans.engines.arrays import Array, is_on_gpu
from gpukmeans.engines.cuda import wait_for_card
from gpukmeans.engines.loading import LoadError, preload, shielded
from gpukmeans.engines.sharded.transfer import NUMPY_ALLOWS_BFLOAT16, on_card

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_INTERFACE = "__cuda_array_interface__"
_OLDEST_ARCHITECTURE = 75
# CuPy's errors start with their status, which the runtime and the driver spell differently.
# cuBLAS is "not initialized" when it has no room for its handle.
_SHORTAGE = re.compile(
    "cudaErrorMemoryAllocation|_OUT_OF_MEMORY|_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED"
)
_BREAKAGE = re.compile(
    "(cudaError|CUDA_ERROR_)(Illegal_?(Address|Instruction)|Misaligned|Launch_?(Fail|Timeout)"
    "|Invalid_?(Pc|Address_?Space)|Hardware_?Stack|Assert|ECC_?Uncorrectable)",
    re.IGNORECASE,
)


class Problem(NamedTuple):
    """Why a GPU, or the cuda engine on it, can't be used."""

    reason: str
    is_surprising: bool
    """Whether the user has cause to expect that it can, and so should be told."""
    is_shortage: bool = False
    """Of memory, which may pass, and so isn't remembered."""


class Findings:
    """What this process has learnt about its GPUs."""

    def __init__(self) -> None:
        self.cards: dict[int, Problem | None] = {}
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


def as_gpu_array(value: Any) -> Array | None:
    """`value` for CuPy if it lies on a GPU, safe to read on its card's current stream.

    This is a view, but for cuDF's frames.
    """
    if is_on_gpu(value):
        check_readable(value)
        return value
    if hasattr(type(value), "__dlpack_device__"):
        read = _from_dlpack if value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES else None
    elif _cudf.is_cudf(value):
        read = _cudf.to_cupy
    else:
        # cudf.pandas gives the interface to its proxies of NumPy's and pandas' objects.
        is_proxy = isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy")
        read = None if is_proxy or not hasattr(value, _INTERFACE) else _from_interface
    if read is None:
        return None
    if findings.breakage:
        _refuse_gpu_data()
    try:
        preload("cupy")
        import cupy  # noqa: F401
    except (ImportError, LoadError) as error:
        raise ImportError(
            "Data on a GPU needs CuPy: install gpukmeans[cuda12] or gpukmeans[cuda13]."
        ) from error
    return read(value)


def _from_dlpack(value: Any) -> Array:
    try:
        # PyTorch exports no tensor that tracks gradients.
        exported = value.detach() if getattr(value, "requires_grad", False) else value
        return sys.modules["cupy"].from_dlpack(exported)
    except NotImplementedError as error:
        if "bfloat16" in str(error) and not NUMPY_ALLOWS_BFLOAT16:  # CuPy would blame ml_dtypes
            reason = f"bfloat16 on a GPU needs NumPy 2.1.2 or later, not {np.__version__}."
            raise NotImplementedError(reason) from None
        raise


def _from_interface(value: Any) -> Array:
    """With its own card current, since CuPy would otherwise copy it to the current one."""
    cupy, address = sys.modules["cupy"], getattr(value, _INTERFACE)["data"][0]
    card = cupy.cuda.runtime.pointerGetAttributes(address).device if address else -1
    with on_card(card if card >= 0 else None):
        return cupy.asarray(value)


def check_readable(*arrays: Array) -> None:
    if findings.breakage and any(map(is_on_gpu, arrays)):
        _refuse_gpu_data()


def _refuse_gpu_data() -> NoReturn:
    raise RuntimeError(f"Data on a GPU can't be read any more: {findings.breakage}")


def beside(array: Array) -> AbstractContextManager[object]:
    """Make the card of `array`, if it has one, current. CuPy computes on the current card."""
    return array.device if is_on_gpu(array) else nullcontext()


def current_card() -> int:
    """CuPy's current card; 0 if CuPy isn't in use or doesn't work."""
    if sys.modules.get("cupy") is None or findings.is_forked_from_cuda:
        return 0
    try:
        return sys.modules["cupy"].cuda.runtime.getDevice()
    except Exception:  # find_problem gives the reason
        return 0


def find_problem(index: int) -> Problem | None:
    """Why CuPy can't compute on this card, if it can't."""
    if findings.is_forked_from_cuda:
        reason = "CUDA was started before this process was forked; use the 'spawn' start method"
        return Problem(reason, is_surprising=True)
    if findings.breakage:
        return Problem(findings.breakage, is_surprising=True)
    if index not in findings.cards:
        problem = _probe(index)
        if problem and problem.is_shortage:
            return problem
        findings.cards[index] = problem
    return findings.cards[index]


def _probe(index: int) -> Problem | None:
    """Compile one kernel and call cuBLAS, since CuPy's `is_available` tries neither."""
    try:
        preload("cupy")
    except LoadError as error:
        return Problem(str(error), is_surprising=False)
    try:
        import cupy

        n_cards = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        # A driver that is too old for this CuPy fails just as no driver does, but has a version.
        return Problem(_explain(error), is_surprising=_has_unusable_driver(error))
    findings.has_started_cuda = True
    if index >= n_cards:
        return Problem(f"there is no GPU {index}; CUDA sees {n_cards}", is_surprising=False)
    try:
        preload("cupyx")  # which CuPy would import in the middle of a job
        with cupy.cuda.Device(index):
            ones = cupy.asarray(np.ones((2, 2)))
            ((ones * ones) @ ones).get()  # jobs need this kernel anyway
    except Exception as error:
        return diagnose(error, index)
    return None


def diagnose(error: BaseException, index: int) -> Problem:
    """What an error from work on a card means. If it has broken CUDA, that is remembered."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    try:  # cuBLAS says only that it failed, but the card repeats a fatal error at every call
        wait_for_card(sys.modules["cupy"].cuda.Device(index))
    except RuntimeError as repeated:
        causes.append(repeated)
    for cause in reversed(causes):
        if _BREAKAGE.search(str(cause)):
            findings.breakage = f"an error has broken CUDA until this process ends ({cause})"
            return Problem(findings.breakage, is_surprising=True)
    is_shortage = any(isinstance(e, MemoryError) or _SHORTAGE.search(str(e)) for e in causes)
    return Problem(_explain(error), is_surprising=True, is_shortage=is_shortage)


def _has_unusable_driver(error: Exception) -> bool:
    cupy = sys.modules.get("cupy")
    if cupy is None or "InsufficientDriver" not in str(error):
        return False
    return cupy.cuda.runtime.driverGetVersion() > 0


def find_kernel_problem(index: int) -> Problem | None:
    """Why the cuda engine can't run on this working card, as far as is known."""
    if index not in findings.kernels:
        findings.kernels[index] = _probe_compiler(index)
    return findings.kernels[index]


def _probe_compiler(index: int) -> Problem | None:
    import cupy

    architecture = int(cupy.cuda.Device(index).compute_capability)
    if architecture < _OLDEST_ARCHITECTURE:
        reason = f"its kernels need sm_{_OLDEST_ARCHITECTURE} or later, not sm_{architecture}"
        return Problem(reason, is_surprising=False)
    try:
        for module in "engine", "self_check":
            shielded(import_module, f"gpukmeans.engines.cuda.{module}")
    except LoadError as error:
        return Problem(str(error), is_surprising=sys.platform in ("linux", "win32"))
    return None


def _explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
