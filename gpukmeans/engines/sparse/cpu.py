"""The sparse engine on all cores: compiled quick passes, and a bound that skips rows."""

from functools import cached_property
from typing import Any

import numpy as np

from gpukmeans.engines.base import Pass
from gpukmeans.engines.cpu.memory import DOUBLES, round_up, zeros
from gpukmeans.engines.cpu.team import Team
from gpukmeans.engines.distances import summation_slack
from gpukmeans.engines.sparse import kernels
from gpukmeans.engines.sparse.array import SparseEngine
from gpukmeans.engines.sparse.pairs import TOLERANCE, Centers, slack
from gpukmeans.engines.sparse.rows import SparseRows

_LEAST_DRIFT = 2.0**-500
"""Covers movements whose squares underflow."""


class SparseCpuEngine(SparseEngine):
    """Multiplies each entry with up to 64 centres at once. Centres that stay put cost little."""

    name = "cpu"

    def __init__(self, rows: SparseRows, weights: np.ndarray | None = None) -> None:
        super().__init__(rows, weights)
        self._team = Team()

    def _run(self, kernel: Any, count: int, cycles_each: float, *arguments: Any) -> None:
        self._team.run(kernel, -(-count // kernels.BLOCK), kernels.BLOCK * cycles_each, *arguments)

    @cached_property
    def _arrays(self) -> kernels.Rows:
        return _arrays_of(self.rows, self.dtype)

    @cached_property
    def _narrow_arrays(self) -> kernels.Rows:
        return self._arrays._replace(columns=_frozen(self._narrowed[1].columns))

    @cached_property
    def _row_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Their squared norms and slacks."""
        origin, labels = np.zeros((1, self.n_features), self.dtype), np.zeros(self.n_rows, np.int32)
        norms = self.errors(origin, labels)
        return norms, slack(self.rows.lengths, norms)

    def _widened(self, points: np.ndarray) -> np.ndarray:
        return _frozen(points, np.promote_types(points.dtype, self.dtype))

    def _compare(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        found = np.empty((2, len(points)))
        arguments = _frozen(points), _frozen(others), found
        self._team.run(kernels.compare_centers, len(points), 20 + self.n_features, *arguments)
        return found

    def _measure(self, points: np.ndarray) -> Centers:
        points = self._widened(points)
        norms, lengths = self._compare(points, np.zeros((1, self.n_features), points.dtype))
        return Centers(points, norms, lengths, slack(lengths, norms))

    def _tabulate(self, points: np.ndarray) -> np.ndarray:
        points = self._widened(points)
        table = zeros((len(self._narrowed[0]), kernels.table_width(len(points))), points.dtype)
        self._fill(table, points, np.arange(len(points)))
        return table

    def _fill(self, table: np.ndarray, points: np.ndarray, clusters: np.ndarray) -> None:
        arguments = _frozen(points), clusters, self._narrowed[0], table
        self._run(kernels.fill_table, len(table), 1 + 3 * len(clusters), *arguments)

    def _multiply(self, kernel: Any, count: int, table: np.ndarray, *arguments: Any) -> None:
        buffers = zeros((self._team.size, table.shape[1] + 16), np.float64)
        cycles = (self.rows.mean_length + 10) * (3 + table.shape[1] / 8)
        self._run(kernel, count, cycles, self._narrow_arrays, table, buffers, *arguments)

    def _estimate_squares(
        self, chosen: slice | np.ndarray, centers: Centers, table: np.ndarray, tolerance: float
    ) -> np.ndarray:
        indices = np.arange(chosen.start, chosen.stop) if isinstance(chosen, slice) else chosen
        squares = np.empty((len(centers.points), len(indices)))
        arguments = indices, *self._row_sizes, centers, tolerance, squares
        self._multiply(kernels.estimate_squares, len(indices), table, *arguments)
        return squares

    def _estimate_errors(
        self, indices: np.ndarray, centers: Centers, clusters: np.ndarray
    ) -> np.ndarray:
        errors = np.empty(len(indices))
        pairs = _frozen(indices, np.int64), centers, _frozen(clusters, np.int32)
        arguments = self._arrays, *pairs, TOLERANCE, errors
        self._run(kernels.estimate_errors, len(errors), 20 + 5 * self.rows.mean_length, *arguments)
        return errors

    def _walk(
        self, rows: SparseRows, indices: np.ndarray, centers: SparseRows, clusters: np.ndarray
    ) -> np.ndarray:
        errors = np.empty(len(indices))
        pairs = _frozen(indices, np.int64), _arrays_of(centers, np.float64), _frozen(clusters)
        cycles = 20 + 8 * (rows.mean_length + centers.mean_length)
        self._run(kernels.exact_errors, len(errors), cycles, self._arrays, *pairs, errors)
        return errors

    def _assign(
        self,
        centers: Centers,
        table: np.ndarray,
        drifts: np.ndarray,
        leads: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        """Bring labels and leads up to date for centres that have moved by `drifts`."""
        rounding = summation_slack(self.n_features)
        # A row loses what its own centre moved, and the most that any other did.
        rivals = np.full(len(drifts), drifts.max())
        rivals[drifts.argmax()] = np.delete(drifts, drifts.argmax()).max(initial=0)
        losses = (drifts + rivals) * (1 + 3 * rounding) + _LEAST_DRIFT
        floors = np.full(table.shape[1], np.inf)
        floors[: len(drifts)] = centers.norms - centers.slacks
        arguments = *self._row_sizes, floors, centers.slacks, rounding, losses, leads, labels
        self._multiply(kernels.screen_rows, self.n_rows, table, *arguments)
        self._label(np.flatnonzero(labels < 0), centers, table, labels)

    def _nearest(self, centers: Centers) -> np.ndarray:
        drifts, leads = np.zeros(len(centers.points)), np.zeros(self.n_rows)
        labels = np.zeros(self.n_rows, np.int32)
        self._assign(centers, self._tabulate(centers.points), drifts, leads, labels)
        return labels

    def _start_afresh(self, centers: np.ndarray) -> None:
        for name in "_sums", "_limbs", "_table", "_means":  # freed before their successors are made
            vars(self).pop(name, None)
        n_clusters, n_used = len(centers), len(self._narrowed[0])
        width = round_up(n_used + DOUBLES, DOUBLES)
        self._limbs = zeros((n_clusters, self.grid.n_limbs, width), np.float64)
        self._sums = self._limbs[:, :, : n_used + 1].transpose(1, 0, 2)
        self.centers, self._means = centers.copy(), np.empty_like(centers)
        self._table = self._tabulate(centers)
        self.labels, self._leads = np.zeros(self.n_rows, np.int32), np.zeros(self.n_rows)
        self._outcomes = np.zeros((2, n_clusters))

    def reassign(self, centers: np.ndarray, halted: np.ndarray | None = None) -> Pass:
        if halted and self._last_pass is not None:
            return self._last_pass
        if self._last_pass is None or len(centers) != len(self.centers):
            self._start_afresh(centers)
            before, drifts, is_new = None, np.zeros(len(centers)), np.ones(len(centers), bool)
        else:
            squares, n_different = self._compare(centers, self.centers)
            before, drifts, is_new = self.labels.copy(), np.sqrt(squares), n_different > 0
            np.copyto(self.centers, centers, where=True if is_new.all() else is_new[:, None])
            self._fill(self._table, centers, np.flatnonzero(is_new))
        self._assign(self._measure(self.centers), self._table, drifts, self._leads, self.labels)
        moved = self._moved(self.labels, before)
        self._update(self._list_moves(moved, before), is_new)
        self._last_pass = Pass(self._means, np.array([len(moved), *self._outcomes.sum(axis=1)]))
        return self._last_pass

    def _list_moves(self, rows: np.ndarray, before: np.ndarray | None) -> kernels.Moves:
        clusters, n_clusters = self.labels[rows], len(self.centers)
        weights = np.ones(len(rows)) if self.weights is None else self.weights[rows]
        if before is not None:
            clusters = np.concatenate([before[rows], clusters])
            rows, weights = np.concatenate([rows, rows]), np.concatenate([-weights, weights])
        order = clusters.astype(np.min_scalar_type(n_clusters)).argsort(kind="stable")
        starts = np.bincount(clusters + 1, minlength=n_clusters + 1).cumsum()
        return kernels.Moves(rows[order], weights[order], starts)

    def _update(self, moves: kernels.Moves, is_new: np.ndarray) -> None:
        """Find the sums, mean and shift of each cluster whose rows or centre have changed."""
        grid, counts = self.grid, np.diff(moves.starts)
        clusters = np.flatnonzero(is_new | (counts > 0))
        rounders = np.array(grid.rounders, np.float64)
        sums = kernels.Sums(self._limbs, self._narrowed[0], rounders, *grid[1:])
        n_entries = len(moves.rows) * self.rows.mean_length / max(len(clusters), 1)
        cycles = 100 + self.n_features + grid.n_limbs * (self._limbs.shape[2] + 5 * n_entries)
        arguments = self._narrow_arrays, moves, sums, clusters, self.centers, self._means
        self._team.run(kernels.update_clusters, len(clusters), cycles, *arguments, self._outcomes)


def _frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Contiguous and read-only. Numba would compile again for every other kind of array."""
    array = np.ascontiguousarray(array, dtype)
    view = array.view() if array.flags.aligned else array.copy()
    view.flags.writeable = False
    return view


def _arrays_of(rows: SparseRows, dtype: Any) -> kernels.Rows:
    return kernels.Rows(_frozen(rows.entries, dtype), _frozen(rows.columns), _frozen(rows.starts))
