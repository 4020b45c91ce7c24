"""A round of greedy k-means++: draw candidates, try them, choose one, and add it as a seed.

No kernel makes the host wait, and all add in a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import count_true, span, write_list
from gpukmeans.engines.cuda.kernels.quantizer import TABLE_DEPTH, Rounded, Table, may_be_clipped
from gpukmeans.engines.cuda.kernels.rows import Rows, as_rows, direct_distances, paired_distances
from gpukmeans.engines.cuda.kernels.scoring import load_margins, score_limit, score_tile

BLOCK = tl.constexpr(1024)
BATCH = tl.constexpr(16)  # candidates that are tried together
TRIED_ROWS = tl.constexpr(64)
_SHARES = tl.constexpr(256)


class Potentials(NamedTuple):
    closest: Any  # (n_rows,): the squared distance to the nearest seed
    weights: Any
    by_block: Any  # (n_blocks,): sums of the potentials
    mean: Any  # (1,): of the potentials, as of the last draw


class Trials(NamedTuple):
    n_candidates: Any
    flags: Any  # (n_batches, n_rows): a bit for each candidate that may gain the row
    gains: Any  # (n_candidates, n_shares): each share of the rows' part


@triton.jit
def _weighted(potentials: Potentials, values: Block, indices: Block) -> Block:
    if potentials.weights is not None:
        values *= tl.load(potentials.weights + indices)
    return values


@triton.jit
def _block_potentials(potentials: Potentials, n_rows: Scalar, block: Scalar) -> Block:
    indices, is_row = span(block * BLOCK, n_rows, BLOCK)
    closest = tl.load(potentials.closest + indices)
    return tl.where(is_row, _weighted(potentials, closest, indices), 0.0)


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
    potentials: Potentials,
    n_rows: Scalar,
) -> None:
    """Find one number's block by the blocks' sums, and then its row."""
    n_sums = tl.cdiv(n_rows, BLOCK)
    totals = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, n_sums, BLOCK):
        blocks = start + tl.arange(0, BLOCK)
        totals += tl.load(potentials.by_block + blocks, mask=blocks < n_sums, other=0)
    total = tl.sum(totals)
    tl.store(potentials.mean, total / n_rows.to(tl.float64), mask=tl.program_id(0) == 0)
    target = tl.load(uniforms + tl.load(round_) * tl.num_programs(0) + tl.program_id(0)) * total
    block, remainder = 0, target
    for start in range(0, n_sums, BLOCK):
        blocks = start + tl.arange(0, BLOCK)
        weights = tl.load(potentials.by_block + blocks, mask=blocks < n_sums, other=0)
        place, passed = _locate(weights, target)
        block = tl.where(place >= 0, start + place, block)
        remainder = tl.where(place >= 0, target - passed, remainder)
        target -= tl.sum(weights)
    row, _ = _locate(_block_potentials(potentials, n_rows, block), remainder)
    tl.store(drawn + tl.program_id(0), tl.where(row >= 0, block * BLOCK + row, n_rows))


@triton.jit
def _estimate(
    rounded: Rounded,
    table: Table,
    potentials: Potentials,
    indices: Block,
    slots: Block,
    closest: Block,
) -> tuple[Block, Block, Scalar]:
    """The screen's squared distances, which pairs may gain, and whether any is too rough."""
    scale = rounded.quantizer.scale
    scores = score_tile(rounded, table, indices, slots, TABLE_DEPTH)
    margins = load_margins(rounded, table, indices)
    reach = tl.sqrt((closest * (scale * scale)).to(tl.float32)) * (1 + 2.0**-20)
    limits, lengths = score_limit(reach, margins), margins.lengths
    may_gain = scores <= limits[:, None]
    farthest = lengths + reach
    slack = limits - reach * reach + rounded.inflation * (lengths * lengths + farthest * farthest)
    # Rough: at worst, off by a sixteenth of both the row's own potential and the mean.
    unscale = 1 / (scale * scale)
    weighed_slack = _weighted(potentials, slack.to(tl.float64) * (16 * unscale), indices)
    is_rough = (16 * slack > reach * reach) & (weighed_slack > tl.load(potentials.mean))
    is_rough |= may_be_clipped(lengths, reach)
    norms = (lengths * lengths)[:, None] + tl.load(table.norms + slots)[None, :]
    squares = tl.maximum(scores + norms * (rounded.inflation / 2), 0.0).to(tl.float64) * unscale
    return squares, may_gain, count_true(may_gain & is_rough[:, None]) > 0


@triton.jit
def _measure(
    rows: Rows, indices: Block, candidates: Pointer, slots: Block, closest: Block
) -> tuple[Block, Block]:
    """As `_estimate`, by direct differences. The arguments broadcast."""
    distances = direct_distances(rows, indices, as_rows(candidates, rows.n_features), slots)
    squares = distances.to(tl.float64) * distances.to(tl.float64)
    is_overflowed = distances > 2.0**127
    return squares, (squares <= closest * (1 + 2.0**-10)) | is_overflowed


@triton.jit
def try_candidates(
    candidates: Pointer,
    rows: Rows,
    potentials: Potentials,
    trials: Trials,
    rounded: Rounded,
    table: Table,
) -> None:
    """Find what each of a batch of candidates would gain over one share of the rows."""
    n_candidates, flags, gains = trials
    n_batches = tl.cdiv(n_candidates, BATCH)
    n_shares = tl.num_programs(0) // n_batches
    share, batch = tl.program_id(0) // n_batches, tl.program_id(0) % n_batches
    slots, is_candidate = span(batch * BATCH, n_candidates, BATCH)
    savings = tl.zeros((TRIED_ROWS, BATCH), tl.float64)
    for tile in range(share, tl.cdiv(rows.n_rows, TRIED_ROWS), n_shares):
        indices, is_row = span(tile * TRIED_ROWS, rows.n_rows, TRIED_ROWS)
        closest = tl.load(potentials.closest + indices)
        squares, may_gain, is_rough = _estimate(rounded, table, potentials, indices, slots, closest)
        if is_rough:
            squares, may_gain = _measure(
                rows, indices[:, None], candidates, slots[None, :], closest[:, None]
            )
        is_saving = is_row[:, None] & may_gain
        saved = tl.where(is_saving, tl.maximum(closest[:, None] - squares, 0.0), 0.0)
        savings += _weighted(potentials, saved, indices[:, None])
        bits = tl.sum(may_gain.to(tl.int32) << tl.arange(0, BATCH)[None, :], 1)
        tl.store(flags + (batch.to(tl.int64) * rows.n_rows + indices), bits.to(tl.int16), is_row)
    tl.store(gains + slots.to(tl.int64) * n_shares + share, tl.sum(savings, 0), mask=is_candidate)


@triton.jit
def try_narrow_candidates(
    candidates: Pointer, rows: Rows, potentials: Potentials, trials: Trials
) -> None:
    """As `try_candidates`, with a block of rows for each share, and no screen."""
    n_candidates, flags, gains = trials
    share, n_shares = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    indices, is_row = span(share * BLOCK, rows.n_rows, BLOCK)
    closest = tl.load(potentials.closest + indices)
    for batch in range(tl.cdiv(n_candidates, BATCH)):
        bits = tl.zeros((BLOCK,), tl.int32)
        for lane in range(tl.minimum(n_candidates - batch * BATCH, BATCH)):
            slot = batch * BATCH + lane
            squares, may_gain = _measure(rows, indices, candidates, slot, closest)
            saved = tl.where(is_row, tl.maximum(closest - squares, 0.0), 0.0)
            tl.store(gains + slot * n_shares + share, tl.sum(_weighted(potentials, saved, indices)))
            bits |= may_gain.to(tl.int32) << lane
        tl.store(flags + (rows.n_rows.to(tl.int64) * batch + indices), bits.to(tl.int16), is_row)


@triton.jit
def choose_candidate(
    seeds: Pointer,
    round_: Pointer,  # (1,): how many seeds have followed the first
    drawn: Pointer,
    choice: Pointer,
    trials: Trials,
    n_shares: Scalar,
    n_rows: Scalar,
) -> None:
    """Make the first of the candidates that gain most the next seed, and end the round."""
    n_candidates, _flags, gains = trials
    most, chosen = tl.full((), -1, tl.float64), 0
    for first in range(0, n_candidates, BATCH):
        slots, _ = span(first, n_candidates, BATCH)
        parts = tl.zeros((BATCH, _SHARES), tl.float64)
        for start in range(0, n_shares, _SHARES):
            shares = start + tl.arange(0, _SHARES)[None, :]
            cells = gains + slots[:, None].to(tl.int64) * n_shares + shares
            parts += tl.load(cells, mask=shares < n_shares, other=0)
        totals = tl.sum(parts, 1)
        top = tl.max(totals)
        chosen = tl.where(top > most, tl.min(tl.where(totals == top, slots, n_candidates)), chosen)
        most = tl.maximum(most, top)
    row, count = tl.load(drawn + chosen), tl.load(round_) + 1
    row = tl.where(row < n_rows, row, tl.load(seeds))
    tl.debug_barrier()
    tl.store(seeds + count, row)
    tl.store(choice, chosen)
    tl.store(round_, count)


@triton.jit
def add_candidate(
    candidates: Pointer,
    choice: Pointer,
    flags: Pointer,
    rows: Rows,
    potentials: Potentials,
    lists: Pointer,  # (n_programs, BLOCK)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Measure one block's flagged rows to the new seed in float64, and renew the block's sum."""
    chosen, first = tl.load(choice), tl.program_id(0) * BLOCK
    block, is_flagged = span(first, rows.n_rows, BLOCK)
    bits = tl.load(flags + chosen // BATCH * rows.n_rows + block).to(tl.int32)
    is_flagged &= (bits >> (chosen % BATCH).to(tl.int32)) & 1 != 0
    n_flagged = count_true(is_flagged)
    if n_flagged == 0:
        return
    write_list(lists + first, tl.arange(0, BLOCK), is_flagged)
    tl.debug_barrier()
    seeds = tl.zeros((ROWS,), tl.int64) + chosen
    for start in range(0, n_flagged, ROWS):
        places, is_row = span(start, n_flagged, ROWS)
        indices = first + tl.load(lists + first + places).to(tl.int32)
        squares = paired_distances(rows, indices, candidates, seeds, None, tl.float64, COLUMNS)
        closest = tl.minimum(squares, tl.load(potentials.closest + indices))
        tl.debug_barrier()
        tl.store(potentials.closest + indices, closest, mask=is_row)
    tl.debug_barrier()
    total = tl.sum(_block_potentials(potentials, rows.n_rows, tl.program_id(0)))
    tl.store(potentials.by_block + tl.program_id(0), total)
