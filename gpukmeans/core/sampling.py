"""Weights, and drawing rows: at even intervals, or by any sampling weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.core.arrays import count_true, module_of, to_host
from gpukmeans.core.threads import copied, map_on_threads, map_parts, parts_of
from gpukmeans.core.types import Array, Floats, Indices

_GOLDEN_RATIO = (5**0.5 - 1) / 2

Places = dict[int, Indices]
"""For each part of the rows that is concerned, the places of its answers among all."""
Ask = Callable[[Callable[..., Any], dict[int, tuple]], list[Any]]
"""Calls a function with the weights of each listed part, and that part's further arguments."""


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

    if len(parts := parts_of(weights)) == 1:
        return find(weights, ranks)
    places, own = find_intervals(np.cumsum([0, *count_positive(weights)]), ranks)
    found = _ask_parts(weights, find, {index: (ranks,) for index, ranks in own.items()})
    return gather_rows([part.start for part in parts], places, found)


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
    if len(parts := parts_of(weights)) > 1:
        starts = np.array([*(part.start for part in parts), len(weights)])
        return draw_from_parts(partial(_ask_parts, weights), starts, uniforms)
    xp, running = module_of(weights), _as_units(weights, weights.max(), len(weights)).cumsum()
    return xp.searchsorted(running, _targets(uniforms, running[-1]), side="right")


def draw_in_each(weights: Array, uniforms: Array) -> Array:
    """`draw_weighted` for each row of both arrays."""
    running = _as_units(weights, weights.max(axis=1)[:, None], weights.shape[1]).cumsum(axis=1)
    return (running[:, None] <= _targets(uniforms, running[:, -1:])[:, :, None]).sum(axis=2)


def draw_from_parts(ask: Ask, starts: Indices, uniforms: Floats) -> Indices:
    """`draw_weighted` for the weights of consecutive parts. `starts` ends with their length."""
    n_rows, everyone = int(starts[-1]), range(len(starts) - 1)
    scale = max(ask(largest_weight, dict.fromkeys(everyone, ()))), n_rows
    bounds = np.cumsum([0, *ask(_count_units, dict.fromkeys(everyone, scale))])
    if not bounds[-1]:
        return np.full(len(uniforms), n_rows)
    places, own = find_intervals(bounds, _targets(uniforms, bounds[-1]))
    found = ask(_find_units, {index: (*scale, targets) for index, targets in own.items()})
    return gather_rows(starts, places, found)


def _as_units(weights: Floats, largest: Any, n_rows: int) -> Indices:
    """Integers, which add up alike in any order. Those of `n_rows` weights fit int64."""
    shares = weights / (largest + (largest == 0))
    shares *= 2.0 ** (62 - n_rows.bit_length())
    return shares.astype(np.int64)


def _targets(uniforms: Array, total: Any) -> Array:
    xp = module_of(uniforms)
    return xp.minimum((uniforms * total).astype(np.int64), total - (total > 0))


def _count_units(weights: Floats, largest: float, n_rows: int) -> int:
    return int(_as_units(weights, largest, n_rows).sum())


def _find_units(weights: Floats, largest: float, n_rows: int, targets: Indices) -> Indices:
    xp, running = module_of(weights), _as_units(weights, largest, n_rows).cumsum()
    return to_host(xp.searchsorted(running, xp.asarray(targets), side="right"))


def _ask_parts(weights: Floats, function: Callable[..., Any], own: dict[int, tuple]) -> list[Any]:
    parts = parts_of(weights)
    return map_on_threads(lambda index: function(weights[parts[index]], *own[index]), list(own))


def gather_rows(starts: Sequence[int] | Indices, places: Places, found: list[Indices]) -> Indices:
    """The parts' own row numbers as numbers in the whole, each at its place."""
    shifted = [rows + starts[index] for index, rows in zip(places, found, strict=True)]
    return scatter(np.empty(sum(map(len, found)), np.int64), places, shifted)


def find_intervals(bounds: Array, values: Array) -> tuple[Places, dict[int, Array]]:
    """For each interval that has any values: their places, and their offsets into it."""
    owners = np.searchsorted(bounds, values, side="right") - 1
    order = owners.argsort(kind="stable")
    present, firsts = np.unique(owners[order], return_index=True)
    places = dict(zip(present.tolist(), np.split(order, firsts[1:]), strict=False))
    return places, {index: values[own] - bounds[index] for index, own in places.items()}


def scatter(out: Array, places: Places, answers: Sequence[Array]) -> Array:
    for own, answer in zip(places.values(), answers, strict=True):
        out[own] = answer
    return out
