"""The rows' potentials in k-means++, and drawing candidates by them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import span

BLOCK = tl.constexpr(1024)


class Potentials(NamedTuple):
    closest: Any  # (n_rows,): the squared distance to the nearest seed
    weights: Any
    by_block: Any  # (n_blocks,): sums of the potentials
    total: Any  # (1,): as of the last draw


class Rules(NamedTuple):
    """Those of `engines.seeder`."""

    slack: Any
    tie: Any
    smallest_total: Any


@triton.jit
def weighted(potentials: Potentials, values: Block, indices: Block) -> Block:
    if potentials.weights is not None:
        values *= tl.load(potentials.weights + indices)
    return values


@triton.jit
def block_potentials(potentials: Potentials, n_rows: Scalar, block: Scalar) -> Block:
    indices, is_row = span(block * BLOCK, n_rows, BLOCK)
    closest = tl.load(potentials.closest + indices)
    return tl.where(is_row, weighted(potentials, closest, indices), 0.0)


@triton.jit
def _locate(weights: Block, target: Scalar) -> tuple[Scalar, Scalar]:
    """The last place with weight that starts at or before `target`, or -1, and its start."""
    places, starts = tl.arange(0, BLOCK), tl.cumsum(weights, 0) - weights
    place = tl.max(tl.where((weights > 0) & (starts <= target), places, -1))
    return place, tl.sum(tl.where(places == place, starts, 0.0))


@triton.jit
def draw_rows(
    uniforms: Pointer,  # (n_rounds, n_programs)
    round_: Pointer,  # (1,)
    drawn: Pointer,
    doubts: Pointer,  # (n_rounds,): set if a number falls too near the end of its row's share
    potentials: Potentials,
    rules: Rules,
    n_rows: Scalar,
) -> None:
    """Find one number's block by the blocks' sums, and then its row."""
    n_sums, number = tl.cdiv(n_rows, BLOCK), tl.load(round_)
    totals = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, n_sums, BLOCK):
        blocks = start + tl.arange(0, BLOCK)
        totals += tl.load(potentials.by_block + blocks, mask=blocks < n_sums, other=0)
    total = tl.sum(totals)
    tl.store(potentials.total, total, mask=tl.program_id(0) == 0)
    target = tl.load(uniforms + number * tl.num_programs(0) + tl.program_id(0)) * total
    block, remainder = 0, target
    for start in range(0, n_sums, BLOCK):
        blocks = start + tl.arange(0, BLOCK)
        weights = tl.load(potentials.by_block + blocks, mask=blocks < n_sums, other=0)
        place, passed = _locate(weights, target)
        block = tl.where(place >= 0, start + place, block)
        remainder = tl.where(place >= 0, target - passed, remainder)
        target -= tl.sum(weights)
    place, passed = _locate(block_potentials(potentials, n_rows, block), remainder)
    row = block * BLOCK + tl.maximum(place, 0)
    tl.store(drawn + tl.program_id(0), row)
    own, offset = weighted(potentials, tl.load(potentials.closest + row), row), remainder - passed
    is_near_end = tl.minimum(offset, own - offset) <= 2 * rules.slack * total
    if is_near_end & (total >= rules.smallest_total):
        tl.atomic_xchg(doubts + number, 1, sem="relaxed")
