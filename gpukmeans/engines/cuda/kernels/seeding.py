"""The rest of a round of greedy k-means++, as `engines.seeder` defines it: bound the candidates'
gains, measure them if that leaves several contenders, choose one, and add it as a seed.

No kernel makes the host wait.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar
from gpukmeans.engines.cuda.kernels.blocks import INFINITY, count_true, span, write_list
from gpukmeans.engines.cuda.kernels.drawing import (
    BLOCK,
    Potentials,
    Rules,
    block_potentials,
    weighted,
)
from gpukmeans.engines.cuda.kernels.quantizer import TABLE_DEPTH, Rounded, Table
from gpukmeans.engines.cuda.kernels.rows import Rows, as_rows, direct_distances, paired_distances
from gpukmeans.engines.cuda.kernels.scoring import (
    load_margins,
    lower_bound,
    score_tile,
    upper_bound,
)

BATCH = tl.constexpr(16)  # candidates that are screened together
TRIED_ROWS = tl.constexpr(64)
_SHARES = tl.constexpr(256)
_MARGIN = tl.constexpr(2.0**-18)  # for a few roundings in float32


class Trials(NamedTuple):
    n_candidates: Any
    flags: Any  # (n_batches, n_rows): a bit for each candidate that may win the row
    lows: Any  # (n_candidates, n_shares): bounds on the gain over each share of the rows
    highs: Any
    n_shares: Any
    gains: Any  # (n_candidates, n_blocks): of those that were measured
    n_blocks: Any


@triton.jit
def screen_candidates(
    rows: Rows, potentials: Potentials, trials: Trials, rounded: Rounded, table: Table
) -> None:
    """Bound what each of a batch of candidates would gain over one share of the rows."""
    n_batches, unit = tl.cdiv(trials.n_candidates, BATCH), rounded.quantizer.scale
    share, batch = tl.program_id(0) // n_batches, tl.program_id(0) % n_batches
    slots, is_candidate = span(batch * BATCH, trials.n_candidates, BATCH)
    lows = tl.zeros((TRIED_ROWS, BATCH), tl.float64)
    highs = tl.zeros((TRIED_ROWS, BATCH), tl.float64)
    for tile in range(share, tl.cdiv(rows.n_rows, TRIED_ROWS), trials.n_shares):
        indices, is_row = span(tile * TRIED_ROWS, rows.n_rows, TRIED_ROWS)
        scores, own = score_tile(rounded, table, indices, slots, TABLE_DEPTH), indices[:, None]
        margins = load_margins(rounded, table, own)
        nearest = tl.maximum(lower_bound(scores, margins), 0.0)
        farthest = upper_bound(scores, tl.load(table.norms + slots)[None, :], margins)
        closest = tl.where(is_row[:, None], tl.load(potentials.closest + own), 0.0)
        # Held within float32's range, each way.
        scaled = (closest * (unit * unit)).to(tl.float32)
        most = tl.where(closest > 0, scaled * (1 + _MARGIN) + 2.0**-120, 0.0) - nearest * nearest
        least = tl.minimum(scaled, 2.0**120) * (1 - _MARGIN) - farthest * farthest
        lows += weighted(potentials, tl.maximum(least, 0.0).to(tl.float64), own)
        highs += weighted(potentials, tl.maximum(most, 0.0).to(tl.float64), own)
        bits = tl.sum((most > 0).to(tl.int32) << tl.arange(0, BATCH)[None, :], 1)
        flags = trials.flags + (batch.to(tl.int64) * rows.n_rows + indices)
        tl.store(flags, bits.to(tl.int16), is_row)
    cells = slots.to(tl.int64) * trials.n_shares + share
    tl.store(trials.lows + cells, tl.sum(lows, 0) / (unit * unit), mask=is_candidate)
    tl.store(trials.highs + cells, tl.sum(highs, 0) / (unit * unit), mask=is_candidate)


@triton.jit
def screen_narrow_candidates(
    candidates: Pointer, rows: Rows, potentials: Potentials, trials: Trials
) -> None:
    """As `screen_candidates`, by direct differences, with a block of rows for each share."""
    share, points = tl.program_id(0), as_rows(candidates, rows.n_features)
    indices, is_row = span(share * BLOCK, rows.n_rows, BLOCK)
    closest = tl.where(is_row, tl.load(potentials.closest + indices), 0.0)
    for batch in range(tl.cdiv(trials.n_candidates, BATCH)):
        bits = tl.zeros((BLOCK,), tl.int32)
        for lane in range(tl.minimum(trials.n_candidates - batch * BATCH, BATCH)):
            slot = batch * BATCH + lane
            # A distance in float32 may have overflowed or underflowed.
            distances = direct_distances(rows, indices, points, slot)
            nearest = tl.maximum(tl.minimum(distances, 2.0**127) - 2.0**-125, 0.0).to(tl.float64)
            farthest = (distances + 2.0**-125).to(tl.float64)
            most = closest - nearest * nearest * (1 - _MARGIN)
            least = closest - farthest * farthest * (1 + _MARGIN)
            low = tl.sum(weighted(potentials, tl.maximum(least, 0.0), indices))
            high = tl.sum(weighted(potentials, tl.maximum(most, 0.0), indices))
            cell = slot * trials.n_shares.to(tl.int64) + share
            tl.store(trials.lows + cell, low)
            tl.store(trials.highs + cell, high)
            bits |= (most > 0).to(tl.int32) << lane
        flags = trials.flags + (rows.n_rows.to(tl.int64) * batch + indices)
        tl.store(flags, bits.to(tl.int16), is_row)


@triton.jit
def _totals(parts: Pointer, n_parts: Scalar, slots: Block) -> Block:
    sums = tl.zeros((BATCH, _SHARES), tl.float64)
    for start in range(0, n_parts, _SHARES):
        places = start + tl.arange(0, _SHARES)[None, :]
        cells = parts + slots[:, None].to(tl.int64) * n_parts + places
        sums += tl.load(cells, mask=places < n_parts, other=0)
    return tl.sum(sums, 1)


@triton.jit
def list_contenders(
    listed: Pointer,  # (n_candidates,): whether each is to be measured
    choice: Pointer,  # (1,): the only contender, or -1
    trials: Trials,
    potentials: Potentials,
    rules: Rules,
) -> None:
    """The contenders are the candidates whose bounds let them tie with the best."""
    n_candidates, cutoff = trials.n_candidates, tl.full((), 0, tl.float64)
    for first in range(0, n_candidates, BATCH):
        slots, _ = span(first, n_candidates, BATCH)
        cutoff = tl.maximum(cutoff, tl.max(_totals(trials.lows, trials.n_shares, slots)))
    cutoff = cutoff * (1 - _MARGIN) - 2 * rules.tie * tl.load(potentials.total)
    count, last = 0, 0
    for first in range(0, n_candidates, BATCH):
        slots, is_candidate = span(first, n_candidates, BATCH)
        contends = is_candidate & ~(_totals(trials.highs, trials.n_shares, slots) < cutoff)
        tl.store(listed + slots, contends.to(tl.int64), mask=is_candidate)
        count += count_true(contends)
        last = tl.maximum(last, tl.max(tl.where(contends, slots, 0)))
    tl.debug_barrier()
    tl.store(listed + last, 0, mask=count == 1)
    tl.store(choice, tl.where(count == 1, last, -1))


@triton.jit
def _measure_block(
    candidates: Pointer,
    slot: Scalar,
    rows: Rows,
    potentials: Potentials,
    flags: Pointer,
    lists: Pointer,  # (n_programs, BLOCK)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_ADDED: tl.constexpr,
) -> tuple[Scalar, Scalar]:
    """Measure a block's flagged rows to one candidate in float64. Gives their number and gain."""
    first = tl.program_id(0) * BLOCK
    block, is_flagged = span(first, rows.n_rows, BLOCK)
    bits = tl.load(flags + slot // BATCH * rows.n_rows + block).to(tl.int32)
    is_flagged &= (bits >> (slot % BATCH).to(tl.int32)) & 1 != 0
    n_flagged, savings = count_true(is_flagged), tl.zeros((ROWS,), tl.float64)
    if n_flagged > 0:
        write_list(lists + first, tl.arange(0, BLOCK), is_flagged)
        tl.debug_barrier()
        slots = tl.zeros((ROWS,), tl.int64) + slot
        for start in range(0, n_flagged, ROWS):
            places, is_row = span(start, n_flagged, ROWS)
            indices = first + tl.load(lists + first + places).to(tl.int32)
            squares = paired_distances(rows, indices, candidates, slots, None, tl.float64, COLUMNS)
            closest = tl.load(potentials.closest + indices)
            if IS_ADDED:
                tl.debug_barrier()
                tl.store(potentials.closest + indices, tl.minimum(squares, closest), mask=is_row)
            else:
                saved = tl.where(is_row, tl.maximum(closest - squares, 0.0), 0.0)
                savings += weighted(potentials, saved, indices)
        tl.debug_barrier()
    return n_flagged, tl.sum(savings)


@triton.jit
def measure_candidates(
    candidates: Pointer,
    listed: Pointer,
    rows: Rows,
    potentials: Potentials,
    trials: Trials,
    lists: Pointer,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """What each listed candidate gains over one block."""
    for number in range(trials.n_candidates):
        slot = tl.cast(number, tl.int64)
        if tl.load(listed + slot) != 0:
            _, gain = _measure_block(
                candidates, slot, rows, potentials, trials.flags, lists, ROWS, COLUMNS, False
            )
            tl.store(trials.gains + slot * trials.n_blocks + tl.program_id(0), gain)


@triton.jit
def _measured_gains(listed: Pointer, trials: Trials, slots: Block) -> Block:
    gains = _totals(trials.gains, trials.n_blocks, slots)
    return tl.where(tl.load(listed + slots) != 0, gains, -INFINITY)


@triton.jit
def choose_candidate(
    seeds: Pointer,
    round_: Pointer,  # (1,): how many seeds have followed the first
    drawn: Pointer,
    choice: Pointer,
    doubts: Pointer,  # (n_rounds,): set if a gain lies too near the edge of a tie
    listed: Pointer,
    trials: Trials,
    potentials: Potentials,
    rules: Rules,
) -> None:
    """Make the first of the candidates that gain most the next seed, and end the round."""
    n_candidates, total, number = trials.n_candidates, tl.load(potentials.total), tl.load(round_)
    chosen = tl.load(choice).to(tl.int32)
    if chosen < 0:
        cutoff, doubt = tl.full((), 0, tl.float64), 4 * rules.slack * total
        for first in range(0, n_candidates, BATCH):
            slots, _is_candidate = span(first, n_candidates, BATCH)
            cutoff = tl.maximum(cutoff, tl.max(_measured_gains(listed, trials, slots)))
        cutoff -= rules.tie * total
        chosen, surely = n_candidates, n_candidates
        for first in range(0, n_candidates, BATCH):
            slots, _is_candidate = span(first, n_candidates, BATCH)
            gains = _measured_gains(listed, trials, slots)
            chosen = tl.minimum(chosen, tl.min(tl.where(gains >= cutoff - doubt, slots, chosen)))
            surely = tl.minimum(surely, tl.min(tl.where(gains >= cutoff + doubt, slots, surely)))
        tl.store(doubts + number, 1, mask=(chosen != surely) & (total >= rules.smallest_total))
    row = tl.where(total < rules.smallest_total, tl.load(seeds), tl.load(drawn + chosen))
    tl.debug_barrier()
    tl.store(seeds + number + 1, row)
    tl.store(choice, chosen)
    tl.store(round_, number + 1)


@triton.jit
def add_candidate(
    candidates: Pointer,
    choice: Pointer,
    rows: Rows,
    potentials: Potentials,
    trials: Trials,
    lists: Pointer,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Bring one block's distances and sum up to date with the new seed."""
    n_flagged, _ = _measure_block(
        candidates, tl.load(choice), rows, potentials, trials.flags, lists, ROWS, COLUMNS, True
    )
    if n_flagged > 0:
        total = tl.sum(block_potentials(potentials, rows.n_rows, tl.program_id(0)))
        tl.store(potentials.by_block + tl.program_id(0), total)
