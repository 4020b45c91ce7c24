"""Blocks of indices, and lists of those that pass a test."""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def count_true(flags: Block) -> Scalar:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def write_list(entries: Pointer, values: Block, is_listed: Block) -> None:
    """Store the listed values side by side."""
    places = tl.cumsum(is_listed.to(tl.int32), 0) - 1
    tl.store(entries + places, values.to(entries.dtype.element_ty), mask=is_listed)


@triton.jit
def append(entries: Pointer, length: Pointer, values: Block, is_listed: Block) -> None:
    """Add to a list that all programs share. Its order differs from run to run."""
    count = count_true(is_listed)
    if count > 0:
        start = tl.atomic_add(length, count.to(tl.int64), sem="relaxed")
        write_list(entries + start, values, is_listed)


@triton.jit
def span(start: Scalar, stop: Scalar, SIZE: tl.constexpr) -> tuple[Block, Block]:
    """SIZE indices from `start`, clamped below `stop`, and which of them were below it."""
    indices = start + tl.arange(0, SIZE)
    return tl.minimum(indices, stop - 1), indices < stop
