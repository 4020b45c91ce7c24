"""Lists of rows that kernels hand to each other, and the counts that the host never waits for."""

import numpy as np
import triton
import triton.language as tl

from gpukmeans.core.types import Array, ArrayModule

# Places in a `status` array. Those before HALTED are zero between passes.
N_ACTIVE = tl.constexpr(0)  # tiles, or narrow rows, that the bounds left to screen
N_DOUBTFUL = tl.constexpr(1)  # rows for the second tier
N_CROWDED = tl.constexpr(2)  # rows to measure exactly against every centre
N_CHANGED = tl.constexpr(3)
N_FILLED = tl.constexpr(4)
N_DONE = tl.constexpr(5)  # programs that have written their means
SAW_CLIPPED = tl.constexpr(6)  # whether a row lay outside the frame's box, as NaN does
DRIFT = tl.constexpr(7)  # the bits of the farthest that a narrow centre has just moved
HALTED = tl.constexpr(8)
REST = tl.constexpr(9)  # passes until the bounds are used; they are rebuilt when this is 1
LAST = tl.constexpr(16)  # where the copy of the last pass's status begins


def new_status(xp: ArrayModule, *, uses_bounds: bool) -> Array:
    status = np.zeros(2 * LAST.value, np.int64)
    status[REST.value] = 2 if uses_bounds else 2**62  # each pass starts by counting down
    return xp.asarray(status)


@triton.jit
def count_true(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def write_list(entries: tl.tensor, values: tl.tensor, is_listed: tl.tensor) -> None:
    """Store the listed values side by side."""
    places = tl.cumsum(is_listed.to(tl.int32), 0) - 1
    tl.store(entries + places, values.to(entries.dtype.element_ty), mask=is_listed)


@triton.jit
def append(entries: tl.tensor, length: tl.tensor, values: tl.tensor, is_listed: tl.tensor) -> None:
    """Add to a list that all programs share. Its order differs from run to run."""
    count = count_true(is_listed)
    if count > 0:
        start = tl.atomic_add(length, count.to(tl.int64), sem="relaxed")
        write_list(entries + start, values, is_listed)


@triton.jit
def span(start: tl.tensor, stop: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SIZE indices from `start`, clamped below `stop`, and which of them were below it."""
    indices = start + tl.arange(0, SIZE)
    return tl.minimum(indices, stop - 1), indices < stop
