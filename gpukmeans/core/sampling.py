"""Weights, and drawing rows: at even intervals, or by any sampling weights."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpukmeans.core.arrays import count_true, module_of
from gpukmeans.core.threads import copied, map_on_threads, map_parts, parts_of
from gpukmeans.core.types import Array, Floats, Indices

_BELOW_ONE = np.nextafter(1.0, 0.0)
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Places = dict[int, Indices]
"""For each part of the rows that is concerned, the places of its answers among all."""


def spread_shares(count: int) -> Floats:
    """Numbers in [0, 1), of which every run is evenly spread: the golden-ratio sequence."""
    multiples = np.arange(count) * _GOLDEN_RATIO
    return multiples - np.floor(multiples)


def spread_positions(n_rows: int, size: int) -> Indices:
    """Up to `size` positions spread over the rows, in step with no period that they may have."""
    return np.arange(n_rows) if n_rows <= size else (spread_shares(size) * n_rows).astype(np.int64)


def largest_weight(weights: Floats) -> float:
    return max(map_parts(lambda part: float(part.max()), weights))


def scale_for(largest: float) -> float:
    return 2.0 ** (math.frexp(largest)[1] - 1)


def smallest_weight(scaled: Floats) -> float:
    """Of those that are positive; at most 1 if any is zero."""

    def smallest(part: Floats) -> float:
        return float(part.min()) or float((part + (part == 0)).min())

    return min(map_parts(smallest, scaled))


def count_positive(weights: Floats) -> list[int]:
    """In each of `parts_of(weights)`."""
    return map_parts(lambda part: count_true(part > 0), weights)


def find_positive(weights: Floats, ranks: Indices) -> Indices:
    """The rows that have these ranks among those of positive weight."""
    xp = module_of(weights)

    def find(part: Floats, own: Indices) -> Indices:
        return xp.flatnonzero(part > 0)[xp.asarray(own)]

    if len(parts_of(weights)) == 1:
        return find(weights, ranks)
    bounds = np.cumsum([0, *count_positive(weights)])
    return _find_in_parts(find, weights, *find_intervals(bounds, ranks))


def without(weights: Floats, skipped: Indices | None) -> Floats:
    if skipped is None:
        return weights
    weights = copied(weights)
    weights[skipped] = 0
    return weights


def draw_evenly(n_rows: int, uniforms: Floats, skipped: Indices | None) -> Indices:
    """`Dataset.draw` without weights."""
    if skipped is None:
        return (uniforms * n_rows).astype(np.int64)
    xp, ranks = module_of(uniforms), (uniforms * (n_rows - len(skipped))).astype(np.int64)
    return ranks + xp.searchsorted(skipped - xp.arange(len(skipped)), ranks, "right")


def draw_weighted(weights: Floats, uniforms: Floats) -> Indices:
    """Inverse transform sampling. If all weights are zero, the indices are their number."""
    xp = module_of(weights)
    if xp is not np:
        # In integers, since a GPU's running sums of floats differ from run to run.
        steps = weights / xp.maximum(weights.max(), np.finfo(np.float64).smallest_subnormal)
        running = xp.cumsum((steps * 2.0 ** (62 - len(weights).bit_length())).astype(np.int64))
        return xp.searchsorted(running, (uniforms * running[-1]).astype(np.int64), side="right")
    if len(parts_of(weights)) == 1:
        return _draw_on_host(weights, uniforms)
    places, own = share_out(map_parts(np.sum, weights), uniforms)
    if not places:
        return np.full(len(uniforms), len(weights))
    return _find_in_parts(_draw_on_host, weights, places, own)


def _draw_on_host(weights: Floats, uniforms: Floats) -> Indices:
    running = weights.cumsum()
    targets = np.minimum(uniforms * running[-1], math.nextafter(running[-1], 0))
    return running.searchsorted(targets, side="right")


def _find_in_parts(
    find: Callable[[Floats, Array], Indices], weights: Floats, places: Places, own: dict[int, Array]
) -> Indices:
    parts = parts_of(weights)
    found = map_on_threads(lambda i: find(weights[parts[i]], own[i]) + parts[i].start, list(own))
    return scatter(np.empty(sum(map(len, found)), np.int64), places, found)


def find_intervals(bounds: Array, values: Array) -> tuple[Places, dict[int, Array]]:
    """For each interval that has any values: their places, and their offsets into it."""
    owners = np.searchsorted(bounds, values, side="right") - 1
    order = owners.argsort(kind="stable")
    present, firsts = np.unique(owners[order], return_index=True)
    places = dict(zip(present.tolist(), np.split(order, firsts[1:]), strict=False))
    return places, {index: values[own] - bounds[index] for index, own in places.items()}


def share_out(totals: Sequence[float] | Floats, shares: Floats) -> tuple[Places, dict[int, Array]]:
    """`find_intervals` for shares of the parts' total weight, which become shares of one part's."""
    if not np.any(totals):
        return {}, {}
    bounds = np.cumsum([0, *totals])
    bounds /= bounds[-1]
    places, offsets = find_intervals(bounds, np.minimum(shares, _BELOW_ONE))
    widths = np.diff(bounds)
    return places, {i: np.minimum(offsets[i] / widths[i], _BELOW_ONE) for i in offsets}


def scatter(out: Array, places: Places, answers: Sequence[Array]) -> Array:
    for own, answer in zip(places.values(), answers, strict=True):
        out[own] = answer
    return out
