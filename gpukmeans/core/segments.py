"""Cutting sorted values into the segments of least inertia, by dynamic programming on the host.

The last segment's start moves right as the values or the segments grow in number. So the starts
are found by divide and conquer (Grønlund et al., 2017), with the ends at ever finer strides.

Plain prefix sums would cancel wherever values lie far from their origin. Instead, each level of a
table halves the blocks of the one above, and sums outwards from each block's middle, about the
value there. A segment is two entries of the level at which it holds a middle.
"""

import numpy as np

from gpukmeans.core.arrays import chunks
from gpukmeans.core.types import Array

TINY = 5e-324
"""Added to a weight that may be zero."""


def bit_lengths(n_values: int) -> Array:
    """The table's level for the segment from i to j is at i ^ j. Its length is a power of two."""
    return np.frexp(np.arange(1 << (n_values - 1).bit_length()))[1].astype(np.int64)


def last_segments(values: Array, weights: Array, n_segments: int) -> Array:
    """At [p, m, j], where the last of m + 1 segments starts, for problem p's first j values.

    The arguments are float64, of shape (n_problems, n_values), with under 2¹⁵ values.
    """
    n_problems, n_values = values.shape
    starts = np.zeros((n_problems, n_segments, n_values + 1), np.int16)
    for part in chunks(np, n_problems, 16 * n_values, min_rows=1):
        _fill(starts[part], _Table(values[part], weights[part]))
    return starts


class _Table:
    """Its positions run through all the problems, each padded to a power of two."""

    def __init__(self, values: Array, weights: Array) -> None:
        self.levels = bit_lengths(values.shape[1])
        padding = (0, 0), (0, len(self.levels) - values.shape[1])
        values, weights = np.pad(values, padding, "edge"), np.pad(weights, padding)
        self.size = values.size
        sums = np.zeros((3, self.levels[-1] + 1, self.size))
        for level in range(1, sums.shape[1]):
            blocks = values.reshape(-1, 2, 2 ** (level - 1))
            offsets = (blocks - blocks[:, 1:, :1]).ravel()
            moments = weights.ravel() * offsets
            terms = np.stack([weights.ravel(), moments, moments * offsets])
            halves = terms.reshape(3, *blocks.shape)
            for outwards in halves[:, :, 0, ::-1], halves[:, :, 1]:
                outwards.cumsum(axis=2, out=outwards)
            sums[:, level] = terms
        self.sums = sums.reshape(3, -1)

    def inertias(self, firsts: Array, lasts: Array) -> Array:
        level = self.levels.take(firsts ^ lasts) * self.size
        sums = self.sums.take(level + firsts, axis=1) + self.sums.take(level + lasts, axis=1)
        weight, moment, squares = sums
        return squares - moment * (moment / (weight + TINY))


def _fill(starts: Array, table: _Table) -> None:
    n_values = starts.shape[2] - 1
    bases = np.arange(0, table.size, len(table.levels))[:, None]
    before, after = np.zeros((2, table.size + 1))  # the least inertia of what precedes a position
    lasts = bases + np.arange(n_values)
    before[lasts + 1] = table.inertias(bases, lasts)
    for layer in range(1, starts.shape[1]):
        before[bases], own = 0, starts[:, layer]
        own[:, 1:] = np.arange(n_values)
        for stride in 2 ** np.arange(n_values.bit_length())[::-1]:
            ends = np.arange(stride, n_values + 1, 2 * stride)
            highs = np.minimum(own[:, np.minimum(ends + stride, n_values)], ends - 1)
            lows = np.minimum(np.maximum(own[:, ends - stride], starts[:, layer - 1, ends]), highs)
            lasts = bases + ends - 1
            chosen, least = _search(table, before, bases + lows, bases + highs, lasts)
            own[:, ends], after[lasts + 1] = chosen - bases, least
        before, after = after, before


def _search(
    table: _Table, before: Array, lows: Array, highs: Array, lasts: Array
) -> tuple[Array, Array]:
    """For each last value, the first of the best starts from low to high, and the inertia then."""
    counts = (highs - lows + 1).ravel()
    offsets = counts.cumsum() - counts
    firsts = (lows.ravel() - offsets).repeat(counts)
    firsts += np.arange(len(firsts))
    totals = before.take(firsts) + table.inertias(firsts, lasts.repeat(counts))
    least = np.minimum.reduceat(totals, offsets)
    best = np.flatnonzero(totals == least.repeat(counts))
    return firsts[best[best.searchsorted(offsets)]].reshape(lows.shape), least.reshape(lows.shape)
