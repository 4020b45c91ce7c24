"""Exact per-cluster sums, whose bits don't depend on the order of the rows.

This is binned reproducible summation (Demmel and Nguyen, 2015), with bins enough to lose nothing.
Each term, weight × value, is split over a few fixed ranges of exponents, the *bins*. Its part in
one bin has so few significant bits that those of all rows add up in float64 without rounding. Rows
can then enter and leave a cluster in any order, on any thread or by atomics.

Sums have the shape (n_bins, n_clusters, n_features + 1). The last column holds the clusters'
weights, as a feature whose value is `Binning.unit` in every row.
"""

import math
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import center_dtype, convert, module_of, widened_on_gpu
from gpukmeans.core.formulas import corrected_mean, product_error, round_to_grid, sum_error
from gpukmeans.core.types import Array, Floats, Matrix

_LOWEST_FLOAT64_BIT = -1074
_MAX_CLUSTERS_BY_PRODUCT = 32
"""For so few, a product with a matrix of signs is the quickest scatter-add."""
_SIGNIFICANT_BITS = {2: 11, 4: 24, 8: 53}  # by item size


class ValueRange(NamedTuple):
    """The range of some values' magnitudes."""

    smallest: float
    """The smallest that isn't zero; infinity if all are zero."""
    largest: float


class Binning(NamedTuple):
    """How terms are split into bins."""

    rounders: tuple[float, ...]
    """For `round_to_grid`, coarsest first. The last bin has none: it takes what remains."""
    unit: float
    """A power of two near the largest value, which puts weights on the values' bins."""
    exact_products: bool
    """Whether each product's rounding error is a term too, as float64 centres need."""

    @property
    def n_bins(self) -> int:
        return len(self.rounders) + 1


def plan_bins(
    n_rows: int, dtype: np.dtype, values: ValueRange, smallest_weight: float | None
) -> Binning:
    """The fewest bins that hold every term exactly. Weights, if any, must be below 2."""
    unit_bit = max(math.frexp(values.largest)[1] - 1, 0)
    smallest_bit = math.frexp(min(values.smallest, 2.0**unit_bit))[1]
    lowest_bit = 0 if dtype.kind in "iu" else smallest_bit - _SIGNIFICANT_BITS[dtype.itemsize]
    exact_products = smallest_weight is not None and center_dtype(dtype) == np.float64
    if smallest_weight is not None:
        weight_bit = math.frexp(smallest_weight)[1]
        lowest_bit = weight_bit - 53 + (lowest_bit if exact_products else smallest_bit - 1)
    # Two spare bits: one for the products' errors, one for rows that are counted in two
    # partial sums at once.
    bin_bits = 51 - n_rows.bit_length()
    top_bit = unit_bit + 2
    steps = range(top_bit - bin_bits, max(lowest_bit, _LOWEST_FLOAT64_BIT), -bin_bits)
    rounders = tuple(math.ldexp(1.5, step + 52) for step in steps)
    return Binning(rounders, 2.0**unit_bit, exact_products)


def split_rows(binning: Binning, rows: Array, weights: Floats | None) -> Array:
    """The terms of `rows`, of shape (n_bins, n_rows, n_features + 1)."""
    xp = module_of(rows)
    bins = xp.empty((binning.n_bins, rows.shape[0], rows.shape[1] + 1))
    terms = bins[-1]
    terms[:, :-1] = widened_on_gpu(rows)
    terms[:, -1] = binning.unit
    if weights is None:
        return _split(binning, bins)
    if not binning.exact_products:
        terms *= weights[:, None]
        return _split(binning, bins)
    errors = xp.empty(bins.shape)
    errors[-1] = product_error(terms, weights[:, None])
    terms *= weights[:, None]
    return _split(binning, bins) + _split(binning, errors)


def _split(binning: Binning, bins: Array) -> Array:
    """In place, from terms that lie in the last bin."""
    rest = bins[-1]
    for index, rounder in enumerate(binning.rounders):
        bins[index] = part = round_to_grid(rest, rounder)
        rest -= part
    return bins


def scatter_add(sums: Array, bins: Array, targets: Array, sources: Array | None = None) -> None:
    """Add each row's terms to its target cluster's sums, and take them from its source's."""
    xp = module_of(sums)
    n_bins, n_clusters, width = sums.shape
    if n_clusters <= _MAX_CLUSTERS_BY_PRODUCT:
        clusters = xp.arange(n_clusters, dtype=targets.dtype)[:, None]
        signs = (clusters == targets).astype(np.float64)
        sums += (signs if sources is None else signs - (clusters == sources)) @ bins
        return
    # Flat indices take NumPy's fast path.
    cells = xp.arange(0, sums.size, n_clusters * width).reshape(n_bins, 1, 1) + xp.arange(width)
    for clusters, terms in [(targets, bins)] + ([] if sources is None else [(sources, -bins)]):
        indices = cells + clusters.astype(np.int64)[:, None] * width
        xp.add.at(sums.reshape(-1), indices.reshape(-1), terms.reshape(-1))


def weights_in(binning: Binning, sums: Array) -> Floats:
    """Of each cluster. The bins are added in order, as a GPU's `sum` wouldn't."""
    return reduce(operator.add, sums[:, :, -1]) / binning.unit


def cluster_means(binning: Binning, sums: Array, centers: Matrix) -> tuple[Matrix, Array]:
    """Each cluster's mean, in the type of `centers`, and whether it has any weight.

    A cluster without weight keeps its centre.
    """
    xp = module_of(sums)
    is_float64 = centers.dtype == np.float64
    total, error = sums[0], xp.zeros(sums.shape[1:]) if is_float64 else None
    for index in range(1, binning.n_bins):
        part = sums[index]
        if is_float64:
            error += sum_error(total, part)
        total = total + part
    filled = total[:, -1] > 0
    # Whole arrays, the weights' column included: on small ones, broadcasts cost most of the time.
    weight = xp.empty(total.shape)
    weight[:] = xp.where(filled, total[:, -1] / binning.unit, 1.0)[:, None]
    means = total / weight
    if error is not None:
        weight_error = error[:, -1:] / binning.unit
        mean_error = product_error(means, weight)
        means = corrected_mean(means, mean_error, total, error, weight, weight_error)
    means = convert(means[:, :-1], centers.dtype, copy=False)
    return xp.ascontiguousarray(xp.where(filled[:, None], means, centers)), filled
