"""From a kernel and what is known of its arguments to machine code, which Triton keeps on disk."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

TURING = 75


class Gpu(NamedTuple):
    number: int
    architecture: int  # 90 for sm_90
    shared_bytes: int  # the most shared memory that one program can have
    n_processors: int
    driver: int  # the newest major version of CUDA that the driver runs

    def resident_programs(self, n_tiles: int, per_processor: int = 8) -> int:
        """How many programs to start for a kernel whose programs each loop over tiles."""
        return min(n_tiles, per_processor * self.n_processors)


class Parameter(NamedTuple):
    """What the compiler knows of one argument."""

    type: str
    divisor: int = 1
    value: Any = None


class Options(NamedTuple):
    n_warps: int = 4
    n_stages: int = 1
    max_registers: int | None = None
    has_products: bool = False  # whether the kernel multiplies matrices


@dataclass(frozen=True)
class Variant:
    """A kernel with everything that decides its machine code, but for the GPU."""

    kernel: Any = field(compare=False)
    name: str
    parameters: tuple[Any, ...]
    """A `Parameter` for each argument, nested in tuples as the arguments are."""
    options: Options


def tuple_like(model: Any, parts: list[Any]) -> tuple[Any, ...]:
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
    return tuple_like(nested, [map_parameters(function, part) for part in nested])


def compile_variant(variant: Variant, gpu: Gpu) -> Any:
    """For one thread at a time, since it sets Triton's global knobs."""
    leaves = list(flatten(variant.parameters))
    types = [map_parameters(lambda leaf: leaf.type, part) for part in variant.parameters]
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, types, strict=True)),
        {path: leaf.value for path, leaf in leaves if leaf.type == "constexpr"},
        {path: [["tt.divisibility", leaf.divisor]] for path, leaf in leaves if leaf.divisor > 1},
    )
    options = {
        "num_warps": variant.options.n_warps,
        "num_stages": variant.options.n_stages,
        "maxnreg": variant.options.max_registers,
        "enable_fp_fusion": False,
    }
    tools = triton.knobs.nvidia
    with tools.scope():
        if not _has_usable_assembler(gpu):
            tools.ptxas_blackwell = tools.ptxas.path
        if gpu.architecture == TURING and variant.options.has_products:
            return _compile_for_turing(source, options)
        return triton.compile(source, GPUTarget("cuda", gpu.architecture, 32), options)


def _has_usable_assembler(gpu: Gpu) -> bool:
    """For new GPUs, Triton takes a second `ptxas`. conda's build lacks it, and a CUDA 12 driver
    refuses the code of one from CUDA 13."""
    try:
        return int(get_ptxas(gpu.architecture).version.partition(".")[0]) <= gpu.driver
    except RuntimeError:
        return False


def _compile_for_turing(source: ASTSource, options: dict[str, Any]) -> Any:
    """Triton can still emit Turing's matrix instructions, but chooses tensor cores only from sm_80.

    So the kernel is laid out for sm_80, in one stage since Turing has no asynchronous copies, and
    that layout is lowered for sm_75.
    """
    options = options | {"num_stages": 1}
    unused_code = {"ptx_options": "--opt-level 0"}
    layout = triton.compile(source, GPUTarget("cuda", 80, 32), options | unused_code).asm["ttgir"]
    layout = layout.replace("Major = 2, versionMinor = 0", "Major = 2, versionMinor = 1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.ttgir")
        path.write_text(layout.replace('"cuda:80"', f'"cuda:{TURING}"'), "utf-8")
        return triton.compile(str(path), GPUTarget("cuda", TURING, 32), options)


def cubin_path(compiled: Any) -> str:
    return next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
