"""The passes of `core.batch`. Each thread takes whole problems, and all is in float64."""

import numpy as np

from gpukmeans.core.types import Array, Indices, Matrix
from gpukmeans.engines.jit import bins, simd
from gpukmeans.engines.jit.compiler import inlined, kernel
from gpukmeans.engines.jit.pointers import Ptr, at, load, row_at, store, store_first
from gpukmeans.engines.jit.simd import DOUBLES, Vec
from gpukmeans.engines.jit.slots import Queue, claimed, own_buffer

LANES = 4 * DOUBLES


@kernel
def label_problems(
    queue: Queue, spans: Array, problems: Indices, centers: Array, labels: Array, squares: Matrix
) -> None:
    """`spans` has the shape (n_problems, n_spans, n_features, LANES), with a row in each lane."""
    _, n_clusters, n_features = centers.shape
    for item in claimed(queue):
        for row in range(0, labels.shape[1], LANES):
            columns = at(row_at(spans, at(problems, item)[0]), row * n_features)
            best, nearest = simd.full(LANES, np.inf, np.float64), simd.full(LANES, 0, np.int32)
            for cluster in range(n_clusters):
                center = at(row_at(centers, item), cluster * n_features)
                total = simd.full(LANES, 0, np.float64)
                for column in range(n_features):
                    difference = load(columns, column * LANES, LANES) - center[column]
                    total = total + difference * difference
                nearest = simd.where(total < best, simd.full(LANES, cluster, np.int32), nearest)
                best = simd.minimum(total, best)
            store_first(row_at(labels, item), row, nearest, labels.shape[1] - row)
            store_first(row_at(squares, item), row, best, labels.shape[1] - row)


@inlined
def _add(terms: Vec, rounders: Ptr, n_rounders: int, cells: Ptr, pitch: int) -> None:
    for index in range(n_rounders):
        part = bins.round_to_grid(terms, rounders[index])
        store(cells, index * pitch, load(cells, index * pitch, DOUBLES) + part)
        terms = terms - part
    store(cells, n_rounders * pitch, load(cells, n_rounders * pitch, DOUBLES) + terms)


@kernel
def average_problems(
    queue: Queue,
    rows: Array,
    weights: Matrix,
    rounders: Matrix,
    has_exact_products: bool,
    size: int,
    problems: Indices,
    labels: Array,
    means: Array,
    totals: Matrix,
) -> None:
    """`rows` are padded to whole vectors, after a column of `Binning.unit`. The `means`, of floats
    of this `size`, are written only for clusters that have weight."""
    (_, n_clusters, n_features), (_, n_rows, pitch) = means.shape, rows.shape
    n_bins = rounders.shape[1] + 1
    for item in claimed(queue):
        problem = at(problems, item)[0]
        own_rows, own_rounders = row_at(rows, problem), row_at(rounders, problem)
        for cell in range(0, n_clusters * n_bins * pitch, DOUBLES):
            store(own_buffer(queue), cell, simd.full(DOUBLES, 0, np.float64))
        for column in range(0, pitch, DOUBLES):
            for row in range(n_rows):
                cells = at(own_buffer(queue), row_at(labels, item)[row] * n_bins * pitch + column)
                values = load(own_rows, row * pitch + column, DOUBLES)
                weight = simd.full(DOUBLES, row_at(weights, problem)[row], np.float64)
                _add(values * weight, own_rounders, n_bins - 1, cells, pitch)
                if has_exact_products:
                    _add(bins.product_error(values, weight), own_rounders, n_bins - 1, cells, pitch)
        for cluster in range(n_clusters):
            cells = at(own_buffer(queue), cluster * n_bins * pitch)
            total = bins.weight_in(cells, n_features, n_bins, pitch, own_rows[n_features])
            row_at(totals, item)[cluster] = total[0]
            for column in range(0, n_features if total[0] > 0 else 0, DOUBLES):
                mean = bins.means_in(at(cells, column), n_bins, pitch, total, size)
                place = cluster * n_features + column
                store_first(row_at(means, item), place, mean, n_features - column)
