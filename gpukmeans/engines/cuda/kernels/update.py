"""From new labels to means: exact sums that only changed rows touch, and the pass's signals."""

from types import FunctionType
from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpukmeans.core import formulas
from gpukmeans.engines.cuda.kernels import Block, Pointer, Scalar, passes
from gpukmeans.engines.cuda.kernels.blocks import count_true, span, write_list
from gpukmeans.engines.cuda.kernels.passes import HALTED, LAST, N_CHANGED, N_DONE, N_FILLED
from gpukmeans.engines.cuda.kernels.rows import Rows, load_centers, load_rows


def _jit(formula: Any) -> Any:
    """Triton looks up the names in annotations, and refuses `Any`."""
    scope = {"__name__": formula.__module__, "Any": tl.tensor}
    return triton.jit(FunctionType(formula.__code__, scope))


round_to_grid = _jit(formulas.round_to_grid)
sum_error = _jit(formulas.sum_error)
product_error = _jit(formulas.product_error)
corrected_mean = _jit(formulas.corrected_mean)

BLOCK = tl.constexpr(1024)
CLUSTERS = tl.constexpr(8)
_N_SIGNALS = tl.constexpr(3)


class Sums(NamedTuple):
    cells: Any  # (n_copies, n_bins, n_clusters, width): copies that add up to the sums, exactly
    rounders: Any  # the binning's, and a zero for the last bin
    unit: Any
    n_copies: Any
    n_bins: Any
    bin_stride: Any
    width: Any  # at least n_features + 1, in whole 32-byte sectors


class Progress(NamedTuple):
    """The stop test of `Assignment.step`, which the GPU makes."""

    report: Any  # the last pass's signals, and then a count of passes
    limits: Any
    is_done: Any  # whether a signal was at or below its limit


@triton.jit
def move_rows(
    rows: Rows,
    weights: Pointer,
    summed: Pointer,  # (n_rows,): the cluster that holds each row in the sums, or -1
    lists: Pointer,  # (n_programs, BLOCK)
    sums: Sums,
    state: passes.PassState,
    EXACT_PRODUCTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Move one block's changed rows between sums. Exact bins make the atomics' order moot."""
    if passes.is_halted(state):
        return
    first = tl.program_id(0) * BLOCK
    block, is_changed = span(first, rows.n_rows, BLOCK)
    block_labels = tl.load(state.labels + block)
    is_changed &= block_labels != tl.load(summed + block)
    if weights is not None:
        is_changed &= tl.load(weights + block, mask=is_changed, other=0) > 0
    n_changed = count_true(is_changed)
    if n_changed == 0:
        return
    tl.atomic_add(state.status + N_CHANGED, n_changed.to(tl.int64), sem="relaxed")
    write_list(lists + first, tl.arange(0, BLOCK), is_changed)
    tl.debug_barrier()
    copy = sums.cells + tl.program_id(0) % sums.n_copies * sums.n_bins * sums.bin_stride
    for start in range(0, n_changed, ROWS):
        places, is_row = span(start, n_changed, ROWS)
        indices = (first + tl.load(lists + first + places).to(tl.int32))[:, None]
        new = tl.load(state.labels + indices).to(tl.int64)
        old = tl.load(summed + indices).to(tl.int64)
        for column in range(0, rows.n_features + 1, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)[None, :]
            values = load_rows(rows, indices, columns).to(tl.float64)
            terms = tl.where(columns == rows.n_features, sums.unit, values)
            if weights is not None:
                row_weights = tl.load(weights + indices)
                if EXACT_PRODUCTS:
                    residues = product_error(terms, row_weights)
                terms *= row_weights
            for bin_ in range(sums.n_bins):
                rounder = tl.load(sums.rounders + bin_)
                parts = round_to_grid(terms, rounder)
                terms -= parts
                if EXACT_PRODUCTS:
                    residue_parts = round_to_grid(residues, rounder)
                    residues -= residue_parts
                    parts += residue_parts
                # Most values fit one bin, and columns past the weights' are zero.
                is_term = is_row[:, None] & (parts != 0)
                cells = copy + bin_ * sums.bin_stride + columns
                tl.atomic_add(cells + new * sums.width, parts, is_term, sem="relaxed")
                tl.atomic_add(cells + old * sums.width, -parts, is_term & (old >= 0), sem="relaxed")
    tl.debug_barrier()
    tl.store(summed + block, block_labels, mask=is_changed)


@triton.jit
def _add_bins(
    sums: Sums, clusters: Block, columns: Block, COPIES: tl.constexpr
) -> tuple[Block, Block]:
    """The rounded totals of a tile of clusters by columns, and what rounding took from them."""
    offsets = clusters * sums.width + tl.minimum(columns, sums.width - 1)
    copies = tl.arange(0, COPIES)[:, None, None] * sums.n_bins * sums.bin_stride
    total = tl.zeros(offsets.shape, tl.float64)
    error = tl.zeros(offsets.shape, tl.float64)
    for bin_ in range(sums.n_bins):
        cells = sums.cells + bin_ * sums.bin_stride + copies + offsets[None, :, :]
        part = tl.sum(tl.load(cells), 0)
        error += sum_error(total, part)
        total += part
    return total, error


@triton.jit
def close_pass(
    sums: Sums,
    centers: Pointer,
    n_clusters: Scalar,
    n_features: Scalar,
    means: Pointer,
    shifts: Pointer,  # (n_programs,)
    progress: Progress,
    state: passes.PassState,
    COPIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A few means, as `sums.cluster_means` has them. The last to finish writes the signals."""
    if passes.is_halted(state):
        return
    clusters, is_cluster = span(tl.program_id(0) * CLUSTERS, n_clusters, CLUSTERS)
    clusters, is_cluster = clusters.to(tl.int64)[:, None], is_cluster[:, None]
    units, units_error = _add_bins(sums, clusters, n_features, COPIES)
    weight, weight_error = tl.where(units > 0, units / sums.unit, 1.0), units_error / sums.unit
    squares = tl.zeros((CLUSTERS, COLUMNS), tl.float64)
    for start in range(0, n_features, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        is_cell = is_cluster & (columns < n_features)
        total, error = _add_bins(sums, clusters, columns, COPIES)
        mean = total / weight
        if centers.dtype.element_ty == tl.float64:
            mean_error = product_error(mean, weight)
            mean = corrected_mean(mean, mean_error, total, error, weight, weight_error)
        center = load_centers(centers, n_features, clusters, columns)
        moved = tl.where(is_cell & (units > 0), mean.to(center.dtype), center)
        tl.store(means + clusters * n_features + columns, moved, mask=is_cell)
        steps = moved.to(tl.float64) - center.to(tl.float64)
        squares += steps * steps
    tl.store(shifts + tl.program_id(0), tl.sum(squares))
    n_filled = count_true(is_cluster & (units > 0))
    tl.atomic_add(state.status + N_FILLED, n_filled.to(tl.int64), sem="relaxed")
    tl.debug_barrier()
    if tl.atomic_add(state.status + N_DONE, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        _write_signals(shifts, progress, state.status)


@triton.jit
def _write_signals(shifts: Pointer, progress: Progress, status: Pointer) -> None:
    """Volatile loads pass by the L1 cache, which doesn't see other programs' stores."""
    shift = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, tl.num_programs(0), BLOCK):
        programs = start + tl.arange(0, BLOCK)
        shift += tl.load(shifts + programs, programs < tl.num_programs(0), other=0, volatile=True)
    signals = (
        tl.load(status + N_CHANGED, volatile=True).to(tl.float64),
        tl.load(status + N_FILLED, volatile=True).to(tl.float64),
        tl.sum(shift),
    )
    is_done = tl.full((), 0, tl.int1)
    for index in tl.static_range(_N_SIGNALS):
        tl.store(progress.report + index, signals[index])
        is_done |= signals[index] <= tl.load(progress.limits + index)
    tl.store(progress.is_done, is_done.to(tl.uint8))
    tl.atomic_add(progress.report + _N_SIGNALS, 1.0, sem="relaxed")
    places = tl.arange(0, LAST)
    tl.store(status + LAST + places, tl.load(status + places, volatile=True))
    tl.debug_barrier()
    tl.store(status + places, 0, mask=places < HALTED)
