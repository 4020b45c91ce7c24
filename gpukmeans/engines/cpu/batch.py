"""Many small problems at once, shared out among the threads."""

from functools import cached_property

import numpy as np

from gpukmeans.core.batch import Batch
from gpukmeans.core.segments import TINY, bit_lengths
from gpukmeans.core.types import Array, Indices
from gpukmeans.engines.cpu.kernels.batch import LANES, average_problems, label_problems
from gpukmeans.engines.cpu.kernels.segments import fill_starts
from gpukmeans.engines.jit.allocation import empty, round_up, zeros
from gpukmeans.engines.jit.simd import DOUBLES
from gpukmeans.engines.jit.thread_pool import ThreadPool


class CpuBatch(Batch):
    def is_quicker(self, n_clusters: int) -> bool:
        return self.n_rows * (n_clusters + 16) * (self.n_features + 4) <= 2**20

    @cached_property
    def _spans(self) -> Array:
        n_spans = -(-self.n_rows // LANES)
        rows = self.rows.take(np.arange(n_spans * LANES), axis=1, mode="clip")
        spans = empty((self.n_problems, n_spans, self.n_features, LANES), np.float64)
        spans[:] = rows.reshape(self.n_problems, n_spans, LANES, -1).transpose(0, 1, 3, 2)
        return spans

    @cached_property
    def _terms(self) -> tuple[Array, Array, Array]:
        """The rows, weights and rounders that `average_problems` takes."""
        (binning, scales), (*shape, n_features) = self._bins, self.rows.shape
        rows = zeros((*shape, round_up(n_features + 1, DOUBLES)), np.float64)
        rows[..., :n_features] = self.rows
        rows[..., n_features] = binning.unit * scales[:, None]
        weights = np.ones(shape) if self.weights is None else np.array(self.weights, order="C")
        return rows, weights, np.outer(scales, binning.rounders)

    def nearest(self, problems: Indices, centers: Array) -> tuple[Array, Array]:
        shape = len(problems), self.n_rows
        labels, squares = np.empty(shape, np.int32), np.empty(shape)
        cycles = self.n_rows * (2 + centers[0].size / 8)
        arguments = self._spans, problems, centers.astype(np.float64, order="C"), labels, squares
        ThreadPool().run(label_problems, len(problems), cycles, *arguments)
        return labels, squares

    def means(self, problems: Indices, labels: Array, centers: Array) -> tuple[Array, Array]:
        binning, (rows, *rest) = self._bins[0], self._terms
        means, totals = centers.astype(np.float64, order="C"), np.empty(centers.shape[:2])
        pool = ThreadPool(centers.shape[1] * binning.n_bins * rows.shape[2])
        arguments = binning.exact_products, centers.itemsize, problems, labels, means, totals
        cycles = rows[0].size * binning.n_bins / 2
        pool.run(average_problems, len(problems), cycles, rows, *rest, *arguments)
        return means.astype(centers.dtype, copy=False), totals


def last_segments(values: Array, weights: Array, n_segments: int) -> Array:
    n_problems, n_values = values.shape
    starts = np.zeros((n_problems, n_segments, n_values + 1), np.int16)
    levels = bit_lengths(n_values)
    pool = ThreadPool((3 * int(levels[-1]) + 5) * (n_values + 1))
    cycles = 60 * n_segments * n_values
    pool.run(fill_starts, n_problems, cycles, values, weights, levels, TINY, starts)
    return starts
