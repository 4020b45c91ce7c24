"""Float64 formulas that every engine must evaluate to the same bits.

They use operators alone and call nothing, so one source runs on NumPy and CuPy arrays and
compiles under Numba and Triton. Compile them without fused multiply-add or reassociation.
"""

from typing import Any


def round_to_grid(value: Any, rounder: Any) -> Any:
    """`value` rounded to a multiple of a power of two, `step`, where rounder = 1.5 · 2⁵² · step."""
    return (value + rounder) - rounder


def sum_error(a: Any, b: Any) -> Any:
    """What rounding takes from `a + b` (Dekker), where `a` is a multiple of the last place of `b`,
    as a sum of coarser bins is."""
    return b - ((a + b) - a)


def product_error(a: Any, b: Any) -> Any:
    """What rounding takes from `a * b` (Dekker), by halves of 26 bits."""
    a_spread = a * 134217728.0 + a
    b_spread = b * 134217728.0 + b
    a_high = a_spread - (a_spread - a)
    b_high = b_spread - (b_spread - b)
    a_low = a - a_high
    b_low = b - b_high
    return (((a_high * b_high - a * b) + a_high * b_low) + a_low * b_high) + a_low * b_low


def corrected_mean(
    mean: Any, mean_error: Any, total: Any, total_error: Any, weight: Any, weight_error: Any
) -> Any:
    """`mean = total / weight`, mended so that the mean of equal values is that value.

    `mean_error` is `product_error(mean, weight)`; the other errors are what rounding took from
    the exact sums.
    """
    remainder = ((total - mean * weight) - mean_error) + (total_error - mean * weight_error)
    return mean + remainder / weight


def corrected_mean_by_count(mean: Any, total: Any, total_error: Any, count: Any) -> Any:
    """`corrected_mean` for a whole weight below 2²⁶, whose products with 26 bits are exact."""
    spread = mean * 134217729.0
    high = spread - (spread - mean)
    return mean + (((total - high * count) - (mean - high) * count) + total_error) / count
