"""What the kernels of one pass share, and how a pass opens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.quantizer import BOX
from gpukmeans.engines.cuda.kernels.rows import load_centers

# Places in the status. Those before HALTED are zero between passes.
N_ACTIVE = tl.constexpr(0)  # tiles, or narrow rows, that the bounds left to screen
N_UNDECIDED = tl.constexpr(1)
N_CROWDED = tl.constexpr(2)
N_CHANGED = tl.constexpr(3)  # rows of positive weight that changed cluster
N_FILLED = tl.constexpr(4)  # clusters that have weight
N_DONE = tl.constexpr(5)  # programs that have written their means
SAW_CLIPPED = tl.constexpr(6)  # whether a row lay outside the quantizer's box, as NaN does
DRIFT = tl.constexpr(7)  # the bits of the farthest that a narrow centre has just moved
HALTED = tl.constexpr(8)  # whether this pass was queued after the last that is needed
REST = tl.constexpr(9)  # passes until the bounds are used; they are rebuilt when this is 1
LAST = tl.constexpr(16)  # where the copy of the last pass's status begins

_PASSES_OF_REST = tl.constexpr(3)


class PassState(NamedTuple):
    status: Any  # (2 LAST,)
    labels: Any  # (n_rows,)
    undecided: Any  # (n_rows,): a list of the wide rows whose label the screen could not prove
    crowded: Any  # (n_rows,): a list of the rows to measure exactly against every centre


@triton.jit
def is_halted(state: PassState) -> Scalar:
    return tl.load(state.status + HALTED) != 0


@triton.jit
def load_rest(state: PassState) -> Scalar:
    return tl.load(state.status + REST)


@triton.jit
def open_pass(halted: Pointer, state: PassState, max_active: Scalar) -> Scalar:
    """Tell later kernels whether the pass is halted, and whether the bounds rest.

    They do for a while after leaving more than `max_active`, with which they would still pay.
    """
    status, is_over = state.status, tl.load(halted) != 0
    if tl.program_id(0) == 0:
        tl.store(status + HALTED, is_over.to(tl.int64))
        pause = tl.where(tl.load(status + LAST + N_ACTIVE) > max_active, _PASSES_OF_REST, 0)
        rest = tl.load(status + REST)
        tl.debug_barrier()
        tl.store(status + REST, tl.where(rest > 0, rest - 1, pause), mask=~is_over)
    return is_over


@triton.jit
def hold_centers(
    centers: Pointer,
    held: Pointer,  # the last pass's centres, and then these
    n_features: Scalar,
    clusters: Block,
    is_center: Block,
    scale: Scalar,
    COLUMNS: tl.constexpr,
) -> Block:
    """Copy some centres. Returns upper bounds on how far they have moved, once quantized."""
    squares = tl.zeros((clusters.shape[0], COLUMNS), centers.dtype.element_ty)
    for start in range(0, n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = load_centers(centers, n_features, clusters[:, None], columns)
        cells = held + clusters[:, None].to(tl.int64) * n_features + columns
        is_cell = is_center[:, None] & (columns < n_features)
        steps = (values - tl.load(cells, mask=is_cell, other=0)) * scale.to(values.dtype)
        squares = tl.fma(steps, steps, squares)
        tl.debug_barrier()
        tl.store(cells, values, mask=is_cell)
    margin = 1 + (n_features + 64) * 2.0**-23
    drifts = tl.sqrt(tl.sum(squares, 1)).to(tl.float32) * margin + 2.0**-50
    return tl.where(is_center, drifts, 0.0)


@triton.jit
def report_clipped(state: PassState, lengths: Block) -> None:
    """Only rows that reach the box can hold a value that is out of range, or not a number."""
    cells = state.status + SAW_CLIPPED + tl.zeros(lengths.shape, tl.int32)
    tl.atomic_or(cells, 1, mask=~(lengths < 0.99 * BOX), sem="relaxed")
