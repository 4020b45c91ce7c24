"""Rows and centres as unit vectors, with the same bits on every device."""

import numpy as np

from gpukmeans.core.arrays import chunks, convert, module_of, widened_on_gpu
from gpukmeans.core.threads import map_parts
from gpukmeans.core.types import Array, Floats, Matrix

SHORTEST_SQUARED_LENGTH = 1e-280
"""Below this, underflow would spoil a row's direction."""


def sum_by_pairs(terms: Array) -> Array:
    """Along the last axis, in one order on every device."""
    while (width := terms.shape[-1]) > 1:
        half = width // 2
        folded = terms[..., :half] + terms[..., width - half :]
        if width % 2:
            folded[..., 0] += terms[..., half]
        terms = folded
    return terms[..., 0]


def squared_lengths(rows: Array) -> Floats:
    """Of each row."""
    xp = module_of(rows)
    lengths = xp.empty(len(rows))
    for chunk in chunks(xp, len(rows), 4 * rows.shape[1]):
        squares = convert(rows[chunk], np.float64)
        squares *= squares
        lengths[chunk] = sum_by_pairs(squares)
    return lengths


def unit_scales(squares: Floats) -> Floats:
    """What makes unit vectors of rows with these squared lengths; 0 for rows of no direction."""
    xp = module_of(squares)
    return 1 / xp.sqrt(xp.where(squares >= SHORTEST_SQUARED_LENGTH, squares, np.inf))


def row_scales(rows: Array) -> Floats:
    """`unit_scales` of many rows."""
    scales = module_of(rows).empty(len(rows))

    def fill(part: Array, out: Floats) -> None:
        out[:] = unit_scales(squared_lengths(part))

    map_parts(fill, rows, scales)
    return scales


def directions_of(points: Matrix) -> Matrix:
    """In float64."""
    points = widened_on_gpu(points)
    return points * unit_scales(squared_lengths(points))[:, None]
