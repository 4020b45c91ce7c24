"""Totals that are the same on every engine, though each adds in its own order.

An engine's float total comes with a bound on its error. That nearly always settles what the exact
total would round to, and otherwise the exact total is found (Ziv, 1991).
"""

import math
from fractions import Fraction

import numpy as np

from gpukmeans.core.arrays import module_of, to_host
from gpukmeans.core.formulas import round_to_grid
from gpukmeans.core.types import Array, Floats

SUM_SLACK = 2.0**-44
"""How far off a sum of positive terms is, relatively, if none goes through over 500 additions."""
SMALLEST_TOTAL = 2.0**-900
"""Below this, the underflow of its terms could outweigh a total's relative error."""
MAX_PLAIN_TERMS = 4096
"""A plain running total of so many is within 2⁻⁴¹ of the last."""
_MIN_BITS = 24
_SPARE_BITS = 10
"""Between a total's error and the inertia's last bit. One total in 300 then needs an exact pass."""


def block_totals(terms: Array, size: int) -> Array:
    """Along the last axis: of each `size` terms, and then of the rest."""
    *others, length = terms.shape
    whole = length // size * size
    totals = module_of(terms).empty((*others, length // size + 1))
    totals[..., :-1] = terms[..., :whole].reshape(*others, length // size, size).sum(axis=-1)
    totals[..., -1] = terms[..., whole:].sum(axis=-1)
    return totals


def add_up(terms: Array) -> Array:
    """Along the last axis, on the host and within `SUM_SLACK`. NumPy adds contiguous terms by
    pairs, but a GPU in any order."""
    if module_of(terms) is not np:
        terms = to_host(block_totals(terms, 256))
    return np.add.reduce(terms, -1)


def running_totals(terms: Floats) -> Floats:
    """Of positive terms on the host, each within 2⁻⁴¹ of the last."""
    if len(terms) <= MAX_PLAIN_TERMS:
        return terms.cumsum()
    coarse = round_to_grid(terms, 4 * terms.sum())  # which add up without rounding
    return coarse.cumsum() + (terms - coarse).cumsum()


def exact_total(terms: Floats) -> Fraction:
    found = Fraction()
    while size := float(abs(terms).sum()):
        coarse = round_to_grid(terms, 4 * size)
        found += Fraction(float(coarse.sum()))
        terms = terms - coarse
    return found


def sure_bits(slack: float) -> int:
    """How many bits to keep of a total that may be off by this share."""
    return max(-math.frexp(slack)[1] - _SPARE_BITS, _MIN_BITS)


def round_to_bits(value: float, n_bits: int) -> float:
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(math.ldexp(mantissa, n_bits)), exponent - n_bits)


def truncated(values: Floats, n_bits: int) -> Floats:
    """In place, to so many significant bits."""
    bits = values.view(np.int64)
    bits &= -1 << (53 - n_bits)
    return values
