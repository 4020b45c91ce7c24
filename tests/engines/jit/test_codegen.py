"""Which kernels' loops LLVM may unroll."""

import numba

from gpukmeans.engines.cpu.kernels import measure
from gpukmeans.engines.sparse import kernels


def _is_left_rolled(routine):
    """Compiles it anew, since code from the cache can't be inspected."""
    pointer = numba.types.CPointer(numba.float64)
    compiled = numba.njit((pointer, pointer, numba.int64))(routine.py_func)
    [code] = compiled.inspect_llvm().values()
    return "optsize" in code


def test_only_the_sparse_kernels_are_unrolled():
    assert _is_left_rolled(measure.squared_distance)
    assert not _is_left_rolled(kernels._compare)
