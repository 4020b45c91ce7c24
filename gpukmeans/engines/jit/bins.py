"""What the dense and the sparse kernels share of binned summation. See `core.sums`."""

import numpy as np

from gpukmeans.core import formulas
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined
from gpukmeans.engines.jit.pointers import Ptr, at, load
from gpukmeans.engines.jit.simd import DOUBLES, Vec

product_error = inlined(formulas.product_error)
round_to_grid = inlined(formulas.round_to_grid)
_corrected_mean = inlined(formulas.corrected_mean)
_sum_error = inlined(formulas.sum_error)


@inlined
def _add_bins(cells: Ptr, n_bins: int, width: int) -> tuple[Vec, Vec]:
    """Eight columns' totals over bins that lie `width` apart, and what rounding took from them."""
    total, error = load(cells, 0, DOUBLES), simd.full(DOUBLES, 0, np.float64)
    for index in range(1, n_bins):
        part = load(cells, index * width, DOUBLES)
        error = error + _sum_error(total, part)
        total = total + part
    return total, error


@inlined
def weight_in(cells: Ptr, column: int, n_bins: int, width: int, unit: float) -> tuple[float, float]:
    """A cluster's weight, which this column holds, and what rounding took from it."""
    total, error = _add_bins(at(cells, column & -DOUBLES), n_bins, width)
    return simd.lane(total, column % DOUBLES) / unit, simd.lane(error, column % DOUBLES) / unit


@inlined
def means_in(cells: Ptr, n_bins: int, width: int, weight: tuple[float, float], size: int) -> Vec:
    """Eight columns of `sums.cluster_means`, rounded to floats of this `size`."""
    total, error = _add_bins(cells, n_bins, width)
    divisor = simd.full(DOUBLES, weight[0], np.float64)
    mean = total / divisor
    if size == 4:
        return simd.convert(simd.convert(mean, np.float32), np.float64)
    return _corrected_mean(mean, product_error(mean, divisor), total, error, divisor, weight[1])
