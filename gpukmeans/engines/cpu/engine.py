"""The cpu engine's host side: what to allocate, and which kernel to run."""

import math
from functools import cached_property

import numpy as np

from gpukmeans.engines.arrays import Array, ScaledRows, is_mapped
from gpukmeans.engines.base import Engine, Pass
from gpukmeans.engines.cpu.assign import State, allocate_state, assign_rows
from gpukmeans.engines.cpu.centers import Panels, allocate_panels, order_in_groups, update_panels
from gpukmeans.engines.cpu.codes import (
    Codes,
    Frame,
    allocate_codes,
    fit_frame,
    laid_out,
)
from gpukmeans.engines.cpu.measure import (
    PLAINLY_IN_RANGE,
    find_distances,
    find_errors,
    find_magnitudes,
)
from gpukmeans.engines.cpu.memory import (
    DOUBLES,
    MOST_COLUMNS_IN_LANES,
    MOST_NARROW_COLUMNS,
    Matrix,
    locate,
    round_up,
    zeros,
)
from gpukmeans.engines.cpu.seeds import allocate_seeding, draw_rows, score_candidates, take_seed
from gpukmeans.engines.cpu.team import CYCLES_PER_WAVE, Team
from gpukmeans.engines.cpu.tiles import PANEL
from gpukmeans.engines.cpu.update import (
    Moves,
    Sums,
    allocate_moves,
    allocate_sums,
    find_means,
    make_moves,
)
from gpukmeans.engines.sums import Grid, Magnitudes
from gpukmeans.engines.survey import spread_positions, take_survey

_MOST_WORK_IN_LANES = 900
"""Vector operations for 16 rows against all centres. Beyond this, bounds pay."""
_MOST_WIDE_WORK_IN_LANES = 500
"""The same for longer rows, whose bounds also spare reading them."""
_GROUP_WORK = 800
"""Centres × words that a group needs to outweigh the cost of its bound."""
_MOST_GROUPS = 256
_LEAST_ROWS_TO_GROUP = 5000
"""With fewer, finding nearby centres costs more than their tighter bounds save."""
NONE = np.empty(0)
"""Stands for an absent array, so that kernels need one compilation."""
NO_SUMS = allocate_sums(Grid((), 1.0, False), 0, 0, NONE, 1)
NO_MOVES = allocate_moves(0, 0, 0, np.empty(0, np.int32))


class CpuEngine(Engine):
    """Screens 16-bit codes of the rows in vector tiles, skipping what group bounds rule out."""

    name = "cpu"
    sees_bad_values = True

    def __init__(self, rows: Array, weights: np.ndarray | None = None) -> None:
        super().__init__(rows, weights)
        self._matrix = locate(rows)
        self._n_blocks = -(-self.n_rows // self._matrix.block)
        self._n_words = (self.n_features + 1) // 2
        self._weights = NONE if self.weights is None else self.weights
        self._team = Team()
        self._buffers = self._allocate_buffers(self._matrix)
        self._last_pass: Pass | None = None

    def _allocate_buffers(self, rows: Matrix) -> np.ndarray:
        return zeros((self._team.size, round_up(rows.batch, 4) * rows.pitch), np.float64)

    def _run_on_blocks(
        self, kernel: object, cycles_per_row: float, *arguments: object, rows: Matrix | None = None
    ) -> None:
        """Run a kernel that starts with the rows, or another view of them, and read buffers."""
        buffers = self._buffers if rows is None else self._allocate_buffers(rows)
        rows = rows or self._matrix
        n_blocks = -(-rows.n_rows // rows.block)
        self._team.run(kernel, n_blocks, rows.block * cycles_per_row, rows, buffers, *arguments)

    @cached_property
    def magnitudes(self) -> Magnitudes:
        extremes = np.zeros((self._team.size, 2, DOUBLES), np.uint64)
        extremes[:, 0] = np.float64(np.inf).view(np.uint64) - 1
        for part in _as_long_rows(self.rows):
            self._run_on_blocks(find_magnitudes, part.shape[1] / 3, extremes, rows=locate(part))
        smallest, largest = extremes[:, 0].min() + 1, extremes[:, 1].max()
        return Magnitudes(float(smallest.view(np.float64)), float(largest.view(np.float64)))

    def take(self, indices: np.ndarray) -> np.ndarray:
        # Thrice as quick as indexing on short rows, but it would first copy any other layout.
        if (
            type(self.rows) is np.ndarray
            and self.rows.flags.c_contiguous
            and self.rows.flags.aligned
        ):
            return self.rows.take(indices, axis=0).astype(self.dtype, copy=False)
        return super().take(indices)

    @cached_property
    def _frame(self) -> Frame:
        return fit_frame(self.survey, self._matrix.pitch)

    def _frame_for_one_pass(self) -> Frame:
        """From fewer rows than the survey takes."""
        sample = self.take(spread_positions(self.n_rows, min(32 + self.n_rows // 256, 256)))
        if not float(np.abs(sample).max()) * self.n_features < PLAINLY_IN_RANGE:
            self._pending_check(self)
        return fit_frame(take_survey(sample), self._matrix.pitch)

    @cached_property
    def _codes(self) -> Codes:
        """Kept between passes, unless they would widen long rows, or pull a file into memory."""
        stored = self.rows.stored if isinstance(self.rows, ScaledRows) else self.rows
        is_light = self._n_blocks * self._matrix.block * 4 * self._n_words <= 2**28
        if (stored.itemsize > 1 or self.n_features <= 16) and (is_light or not is_mapped(stored)):
            return allocate_codes(self._n_blocks, self._matrix, is_kept=True)
        return allocate_codes(self._team.size, self._matrix, is_kept=False)

    def _note_codes_filled(self) -> None:
        if self._codes.is_kept and not self._codes.is_ready:
            self._codes = self._codes._replace(is_ready=True)

    def _padded(self, centers: np.ndarray) -> np.ndarray:
        padded = zeros((len(centers), self._matrix.pitch), np.float64)
        padded[:, : self.n_features] = centers
        return padded

    def _is_screened_in_lanes(self, n_clusters: int) -> bool:
        work = n_clusters * (self._n_words + 5)
        if self.n_features <= MOST_NARROW_COLUMNS:
            return work <= _MOST_WORK_IN_LANES
        return self.n_features <= MOST_COLUMNS_IN_LANES and work <= _MOST_WIDE_WORK_IN_LANES

    def _update_panels(self, panels: Panels, centers: Matrix, frame: Frame) -> None:
        cycles = min(centers.n_rows, 1 << panels.group_bits) * (60 + 2 * self.n_features)
        arguments = centers, self._buffers, frame, panels
        self._team.run(update_panels, len(panels.group_drifts), cycles, *arguments)

    def _assign(
        self,
        frame: Frame,
        codes: Codes,
        panels: Panels,
        state: State,
        is_fresh: bool,
        moves: Moves,
        sums: Sums,
    ) -> None:
        cycles = 2 + len(panels.labels) * (self._n_words + 5) / 40 + self._n_words / 2
        cycles += 0 if codes.is_ready else 20 + self.n_features
        self._run_on_blocks(assign_rows, cycles, frame, codes, panels, state, is_fresh, moves, sums)

    def nearest(self, centers: np.ndarray) -> np.ndarray:
        n_clusters, n_workers = len(centers), self._team.size
        is_in_lanes = self._is_screened_in_lanes(n_clusters)
        # Without bounds to keep, a group is as many centres as the first-level cache holds.
        group_size = n_clusters if is_in_lanes else min(n_clusters, 2**13 // self._n_words, 256)
        group_bits = _bits_for(max(group_size, n_clusters / _MOST_GROUPS))
        panels = allocate_panels(
            np.arange(n_clusters), group_bits, self._matrix, is_fine=not is_in_lanes
        )
        frame = vars(self).get("_frame") or self._frame_for_one_pass()
        self._update_panels(panels, locate(centers), frame)
        n_groups = 0 if is_in_lanes else len(panels.group_drifts)
        state = allocate_state(self._matrix, n_workers, n_groups, is_kept=False)
        codes = vars(self).get("_codes")
        if codes is None or laid_out(codes, self._matrix, is_in_lanes=is_in_lanes) is not codes:
            codes = allocate_codes(n_workers, self._matrix, is_kept=False, is_in_lanes=is_in_lanes)
        self._assign(frame, codes, panels, state, True, NO_MOVES, NO_SUMS)
        if frame.alarm[0]:
            self._pending_check(self)
        return state.labels

    def _total_errors(
        self,
        centers: np.ndarray,
        labels: np.ndarray = NONE,
        errors: np.ndarray = NONE,
        limit: float = -1.0,
    ) -> list[float]:
        totals = np.zeros((3, self._n_blocks))
        labels = np.require(labels, np.int32, ["C", "A", "W"])
        arguments = self._weights, self._padded(centers), labels, limit, errors, totals
        self._run_on_blocks(find_errors, 8 + self.n_features / 2, *arguments)
        return totals.sum(axis=1).tolist()

    def errors(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        errors = np.empty(self.n_rows)
        self._total_errors(centers, labels, errors)
        return errors

    def inertia(self, centers: np.ndarray, labels: np.ndarray) -> float:
        return self._total_errors(centers, labels)[0] * self.weight_scale

    def errors_within(self, center: np.ndarray, limit: float) -> tuple[float, int]:
        _, total, count = self._total_errors(center[None], limit=limit)
        return total, int(count)

    def distances(self, centers: np.ndarray) -> np.ndarray:
        n_clusters = len(centers)
        result = np.empty((self.n_rows, n_clusters), np.promote_types(self.dtype, centers.dtype))
        padded = np.zeros((round_up(n_clusters, PANEL), self.n_features))
        padded[:n_clusters] = centers
        panels = zeros((len(padded) // PANEL, self.n_features, PANEL), np.float64)
        panels[:] = padded.reshape(-1, PANEL, self.n_features).transpose(0, 2, 1)
        cycles = len(padded) * (1.5 + self.n_features / 12)
        rows = locate(self.rows, least_batch=16)
        self._run_on_blocks(find_distances, cycles, panels, locate(result), rows=rows)
        return result

    def forget_labels(self) -> None:
        self._last_pass = None

    def _start_screening(self, centers: np.ndarray) -> np.ndarray:
        """Allocate `labels` and what `_screen` keeps. Gives the label at each position."""
        n_clusters = len(centers)
        is_in_lanes = self._is_screened_in_lanes(n_clusters)
        self._codes = laid_out(self._codes, self._matrix, is_in_lanes=is_in_lanes)
        # Bounds may take 24 bytes a row and 32 MB, and what codes that aren't kept would take.
        affordable = 12 + 2**24 // self.n_rows + (0 if self._codes.is_kept else self._n_words // 4)
        group_size = max(
            n_clusters / min(affordable, _MOST_GROUPS), _GROUP_WORK / (self._n_words + 6)
        )
        group_bits = _bits_for(n_clusters if is_in_lanes else group_size)
        order = np.arange(n_clusters)
        if self.n_rows >= _LEAST_ROWS_TO_GROUP:
            order = order_in_groups(centers, 1 << group_bits)
        self._panels = allocate_panels(order, group_bits, self._matrix, is_fine=not is_in_lanes)
        n_groups = 0 if is_in_lanes else len(self._panels.group_drifts)
        self._state = allocate_state(self._matrix, self._n_blocks, n_groups, is_kept=True)
        self.labels = self._state.labels
        return self._panels.labels

    def _screen(self, is_fresh: bool) -> None:
        """Label the rows by `centers`, and record their moves."""
        self._update_panels(self._panels, self._center_matrix, self._frame)
        screening = self._frame, self._codes, self._panels, self._state
        self._assign(*screening, is_fresh, self._moves, self._sums)
        self._note_codes_filled()

    def _start_afresh(self, centers: np.ndarray) -> None:
        n_clusters, n_workers = len(centers), self._team.size
        for name in "_seeding", "_seed_errors", "_state", "_sums":  # freed before their successors
            vars(self).pop(name, None)
        names = self._start_screening(centers)
        self._sums = allocate_sums(self.grid, n_clusters, self.n_features, self._weights, n_workers)
        n_slots = n_workers if self._sums.is_per_worker else self._n_blocks
        self._moves = allocate_moves(self._n_blocks, self._matrix.block, n_slots, names)
        self.centers, self._means = np.empty_like(centers), np.empty_like(centers)
        self._center_matrix, self._mean_matrix = locate(self.centers), locate(self._means)
        self._outcomes = np.zeros((3, n_clusters))

    def reassign(self, centers: np.ndarray, halted: np.ndarray | None = None) -> Pass:
        if halted and self._last_pass is not None:
            return self._last_pass
        n_clusters = len(centers)
        is_fresh = self._last_pass is None or n_clusters != len(self.centers)
        if is_fresh:
            self._start_afresh(centers)
        self.centers[:] = centers
        self._screen(is_fresh)
        n_changed = np.add.reduce(self._moves.counts)
        if not self._sums.is_per_worker:
            self._make_moves(n_changed)
        cycles = 60 + self._sums.limbs.size / (2 * n_clusters)
        results = self._sums, self._mean_matrix, self._outcomes[1:]
        self._team.run(find_means, n_clusters, cycles, self._center_matrix, self._buffers, *results)
        signals = np.add.reduce(self._outcomes, axis=1)
        signals[0] = n_changed
        self._last_pass = Pass(self._means, signals)
        return self._last_pass

    def relabel(self, centers: np.ndarray) -> np.ndarray:
        if self._last_pass is None or centers.dtype != self.dtype:
            return self.nearest(centers)
        self.reassign(centers)  # whose bounds skip most rows
        return self.labels.copy()

    def _make_moves(self, count: int) -> None:
        per_item = -(-len(self.centers) // self._team.size)
        n_items = -(-len(self.centers) // per_item)
        cycles = (count + 1) * (20 + self.n_features) / n_items
        step = -(-self._n_blocks // math.ceil(cycles / CYCLES_PER_WAVE))
        arguments = self._matrix, self._buffers, self._moves, self._sums, per_item
        for first in range(0, self._n_blocks, step):
            end = min(first + step, self._n_blocks)
            self._team.run(make_moves, n_items, cycles, *arguments, first, end)

    def sums(self) -> np.ndarray:
        return self._sums.limbs[0, :, :, : self.n_features + 1].transpose(1, 0, 2).copy()

    def start_seeding(self, seed: np.ndarray) -> None:
        self._seeding = allocate_seeding(self._matrix, self._weights)
        self._seed_errors, self._potentials = self._seeding.errors, self._seeding.potentials
        self._candidates: Panels | None = None
        self._take_seed(self._padded(seed)[0], -1, 10 + self.n_features / 2)

    def _take_seed(self, seed: np.ndarray, choice: int, cycles_per_row: float) -> None:
        arguments = self._frame, self._codes, seed, choice, self._seeding
        self._run_on_blocks(take_seed, cycles_per_row, *arguments)

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        drawn = np.empty(len(uniforms), np.int64)
        draw_rows(self._matrix, self._seed_errors, self._weights, self._potentials, uniforms, drawn)
        return drawn

    def gains(self, candidates: np.ndarray) -> np.ndarray:
        if self._candidates is None or len(self._candidates.labels) != len(candidates):
            labels = np.arange(len(candidates))
            self._candidates = allocate_panels(
                labels, _bits_for(PANEL), self._matrix, is_fine=False
            )
            shape = len(self._candidates.words), len(self._seeding.errors)
            self._seeding = self._seeding._replace(openings=zeros(shape, np.uint16))
        self._update_panels(self._candidates, locate(candidates), self._frame)
        gains = np.empty((len(self._candidates.words), self._n_blocks, PANEL))
        for panel, block_gains in enumerate(gains):
            arguments = self._frame, self._codes, self._candidates, panel, self._seeding
            self._run_on_blocks(score_candidates, 4 + self._n_words, *arguments, block_gains)
            self._note_codes_filled()
        return gains.sum(axis=1).reshape(-1)[: len(candidates)]

    def add_seed(self, candidates: np.ndarray, choice: np.ndarray) -> None:
        assert self._candidates is not None
        self._take_seed(self._candidates.points[choice], int(choice), 1 + self.n_features / 32)


def _bits_for(group_size: float) -> int:
    """Of the smallest group that is a power of two, at least a panel, and at least this size."""
    return (max(math.ceil(group_size), PANEL) - 1).bit_length()


def _as_long_rows(rows: Array, length: int = 120) -> list[Array]:
    """The same values in any order, as matrices whose rows fill whole vectors if possible."""
    if isinstance(rows, ScaledRows) or not rows.flags.forc:
        return [rows]
    values = rows.ravel("K")
    whole = len(values) - len(values) % length
    parts = values[:whole].reshape(-1, length), values[whole:].reshape(1, -1)
    return [part for part in parts if part.size]
