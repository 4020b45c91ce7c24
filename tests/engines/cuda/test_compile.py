"""The kernels as machine code, for GPUs that aren't here."""

import ast
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from itertools import product
from types import ModuleType

import pytest
import triton
import triton.language as tl

from gpukmeans.engines.cuda import compiler, kernels
from tests.engines.cuda.variants import SHARED_BYTES, Job, bound_variants, gpu_of, usage

pytest.importorskip("ml_dtypes")

SHAPES = [(1, 5), (3, 5), (4, 5), (8, 5), *product((32, 64, 128, 192), (5, 2000))]
"""Between them, every tile that the rules can choose."""

STORAGE = [
    Job("float16", 128, 200),
    Job("float64", 128, 200, is_weighted=True),
    Job("uint8", 128, 200),
    Job("bfloat16", 21, 5, order="F", center_dtype="float64"),
    Job("float16", 3, 5, is_weighted=True, is_scaled=True),
]
"""Other ways to store the rows: one for each architecture. The exhaustive test has them all."""

_ON_TENSOR_CORES = {"screen_groups", "screen_once", "recheck_undecided", "screen_candidates"}
_EXACT = {"recheck_crowded", "move_rows", "close_pass"}
_PTX_BITS = {"i32": "32", "fp32": "32", "i64": "64", "fp64": "64"}


def check_variant(variant, values, architecture):
    compiled = compiler.compile_variant(variant, gpu_of(architecture))
    ptx, needs = compiled.asm["ptx"], usage(compiled)
    assert needs.shared_bytes <= SHARED_BYTES[architecture]
    assert needs.spilled_bytes <= 1024
    assert compiled.metadata.global_scratch_size == compiled.metadata.profile_scratch_size == 0
    assert re.search(r"\.reqntid (\d+)", ptx)[1] == str(32 * variant.options.n_warps)

    passed = [leaf for _, leaf in compiler.flatten(variant.parameters) if leaf.type != "constexpr"]
    widths = re.findall(rf"\.param \.[a-z](\d+) [^\n]*{variant.name}_param_\d+", ptx)
    assert widths == [_PTX_BITS.get(leaf.type, "64") for leaf in passed] + ["64", "64"]
    assert widths == [str(8 * value.itemsize) for value in values]
    # Each alignment claim must land on the parameter that it was made for.
    header = re.search(r"tt\.func public .*", compiled.asm["ttgir"])[0]
    claims = [re.search(r"divisibility = (\d+)", part) for part in header.split("%")[1:]]
    assert [int(claim[1]) if claim else 1 for claim in claims] == [leaf.divisor for leaf in passed]

    assert bool(re.search(r"mma(_async)?\.sync", ptx)) == (variant.name in _ON_TENSOR_CORES)
    assert variant.options.has_products == (variant.name in _ON_TENSOR_CORES)
    assert re.search(r"\.target sm_(\d+)", ptx)[1] == str(architecture)
    if variant.name in ("screen_groups", "screen_once"):
        assert ("wgmma.mma_async" in ptx) == (architecture == 90)
        assert ("mma.sync.aligned.m16n8k8." in ptx) == (architecture == 75)
    if variant.name in _EXACT:  # without .rn, the assembler could fuse what it finds
        assert not re.search(r"\s(fma\.|(add|sub|mul)\.f64|div\.(full|approx))", ptx)
    assert "tf32" not in ptx
    # Roots have absolute margins. Anything else would lose subnormal values.
    assert set(re.findall(r"(\w+)[\w.]*\.ftz", ptx)) <= {"sqrt"}


def check_jobs(jobs, architecture):
    variants = {}
    for job in jobs:
        variants |= bound_variants(job, architecture)
    for variant, values in variants.items():
        try:
            check_variant(variant, values, architecture)
        except Exception as error:
            error.add_note(f"in {variant.name} {variant.parameters}")
            raise
    return variants


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_tile_compiles_and_fits(architecture):
    variants = check_jobs([Job("float32", *shape) for shape in SHAPES], architecture)
    assert sum(variant.name == "screen_groups" for variant in variants) == 8
    assert sum(variant.name == "screen_directly" for variant in variants) == 4


@pytest.mark.parametrize(("job", "architecture"), list(zip(STORAGE, SHARED_BYTES, strict=True)))
def test_other_storage_compiles_and_fits(job, architecture):
    check_jobs([job], architecture)


@pytest.mark.skipif("EXHAUSTIVE" not in os.environ, reason="slow; set EXHAUSTIVE=1")
@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "int16", "uint16", "int8", "uint8"]
)
def test_every_tile_compiles_for_every_storage(dtype):
    jobs = [Job(dtype, d, k, order=order) for d, k in SHAPES for order in "CF"]
    jobs += [Job(dtype, d - 1, k) for d, k in SHAPES[1:]]  # rows that aren't aligned
    jobs += [job._replace(is_weighted=True, center_dtype="float64") for job in jobs]
    jobs += [job._replace(is_scaled=True) for job in jobs]
    for architecture in SHARED_BYTES:
        check_jobs(jobs, architecture)


def test_a_build_of_triton_with_one_assembler_compiles_for_new_gpus_too(monkeypatch, tmp_path):
    """As conda's is."""
    second = vars(type(triton.knobs.nvidia))["ptxas_blackwell"]
    monkeypatch.setattr(second, "binary", "no-such-assembler")
    monkeypatch.setattr(second, "default_path", str(tmp_path / "no-such-assembler"))
    with pytest.raises(RuntimeError, match="Cannot find"):
        _ = triton.knobs.nvidia.ptxas_blackwell
    variant = next(iter(bound_variants(Job("float32", 3, 5), 80)))
    for architecture in 80, 120:
        assert compiler.compile_variant(variant, gpu_of(architecture)).kernel.startswith(b"\x7fELF")


def test_a_cuda_12_driver_gets_code_for_it_and_a_later_process_compiles_nothing(tmp_path):
    program = """
import triton
from gpukmeans.engines.cuda import compiler
from tests.engines.cuda.variants import Job, bound_variants, gpu_of
triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
for variant in bound_variants(Job("float32", 16, 5), 90):
    if variant.name in ("fill_rounded", "close_pass"):
        compiled = compiler.compile_variant(variant, gpu_of(90, driver=12))
        print(b"release 13." not in compiled.kernel)
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    for is_cached in "False", "True":
        output = subprocess.check_output(
            [sys.executable, "-c", program], env=environment, text=True
        )
        assert output.split() == [is_cached, "True"] * 2


def test_no_kernel_takes_a_constant_from_a_module_where_tritons_cache_would_miss_a_change():
    prefix, n_prefixed = f"{kernels.__name__}.", 0
    for found in pkgutil.iter_modules(kernels.__path__, prefix):
        scope = vars(importlib.import_module(found.name))
        for kernel in (value for value in scope.values() if isinstance(value, triton.JITFunction)):
            for owner, name in re.findall(r"(\w+)\.(\w+)", ast.unparse(kernel.parse())):
                module = kernel.fn.__globals__.get(owner)
                if isinstance(module, ModuleType) and module.__name__.startswith(prefix):
                    assert not isinstance(getattr(module, name), tl.constexpr), f"{owner}.{name}"
                    n_prefixed += 1
    assert n_prefixed > 0
