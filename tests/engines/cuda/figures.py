"""Prints the kernels' registers and the work they skip: `python -m tests.engines.cuda.figures`."""

import tempfile
import time
from itertools import product

import numpy as np
import triton

from benchmarks.workloads import parse, starting_centers
from gpukmeans.engines.cuda import compiler, launcher
from gpukmeans.engines.cuda.engine import CudaEngine
from gpukmeans.engines.cuda.tiles import plan_tiles
from tests.engines.cuda.variants import Job, bound_variants, gpu_of, usage
from tests.engines.cuda.work import last_work
from tests.support.backends import interpreted_gpu

_MAIN_KERNELS = "screen_directly", "screen_groups", "screen_once", "recheck_undecided", "move_rows"


def print_machine_code(job, architecture):
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache
        variants, start = bound_variants(job, architecture), time.perf_counter()
        compiled = [compiler.compile_variant(variant, gpu_of(architecture)) for variant in variants]
        seconds = time.perf_counter() - start
        print(f"sm_{architecture}, {job[:3]}: {len(compiled)} kernels in {seconds:.1f} s")
        for kernel in compiled:
            if kernel.metadata.name in _MAIN_KERNELS:
                print(f"  {kernel.metadata.name}: {usage(kernel)}")


def print_work(workload, n_passes=10):
    X = workload.rows()
    with interpreted_gpu() as (cupy, _):
        engine, centers = CudaEngine(cupy.asarray(X)), cupy.asarray(starting_centers(X, workload.k))
        assignment, work = engine.assignment(centers), []
        for _ in range(n_passes):
            centers = assignment.step(centers).means
            work.append(last_work(assignment))
        tiling = plan_tiles(workload.d, workload.k, 32, launcher.describe_gpu(0))
    is_narrow = engine.data.is_narrow
    all_tiles = workload.n if is_narrow else -(-workload.n // tiling.rows) * tiling.n_groups
    tiles = [all_tiles if done.n_active is None else done.n_active for done in work]
    print(f"{workload}: {1 - np.mean(tiles) / all_tiles:.0%} of tiles or narrow rows skipped")
    for kind, counts in zip(("undecided", "crowded"), np.array(work)[:, 1:].T, strict=True):
        print(f"  {counts.mean() / workload.n:.1%} of rows {kind}")


if __name__ == "__main__":
    for architecture, shape in product((90, 75), [(128, 1024), (768, 4096), (3, 64)]):
        print_machine_code(Job("float32", *shape), architecture)
    for workload in parse("patches:4096x48:k=512", "mixture:4096x48:k=512", "pixels:4096x3:k=64"):
        print_work(workload)
