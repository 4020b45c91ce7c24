"""The interpreter's checks catch the faults that they are for."""

import numpy as np
import pytest
import triton
import triton.language as tl

from gpukmeans.engines.cuda.launcher import Launch, describe_gpu
from tests.support.interpreter import MemoryFault


@triton.jit
def reverse(values, SIZE: tl.constexpr, HAS_BARRIER: tl.constexpr):
    loaded = tl.load(values + tl.arange(0, SIZE))
    if HAS_BARRIER:
        tl.debug_barrier()
    tl.store(values + SIZE - 1 - tl.arange(0, SIZE), loaded)


@pytest.mark.parametrize(
    ("n_programs", "size", "has_barrier", "fault"),
    [(1, 8, True, "out of bounds"), (1, 4, False, "races"), (2, 4, True, "races")],
)
def test_faults_are_caught(interpreted, n_programs, size, has_barrier, fault):
    values, gpu = interpreted[0].asarray(np.arange(4)), describe_gpu(0)
    Launch(reverse, gpu, 1, values, SIZE=4, HAS_BARRIER=True)()
    assert values.tolist() == [3, 2, 1, 0]
    with pytest.raises(MemoryFault, match=fault):
        Launch(reverse, gpu, n_programs, values, SIZE=size, HAS_BARRIER=has_barrier)()
