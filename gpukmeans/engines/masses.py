"""Weights, and other masses of the rows: describing them, and drawing rows by them."""

import math
from collections.abc import Callable

import numpy as np

from gpukmeans.engines.arrays import Array, count_true, module_of
from gpukmeans.engines.threads import copied, map_on_threads, map_parts, parts_of

_BELOW_ONE = np.nextafter(1.0, 0.0)


def scale_for(largest_weight: float) -> float:
    return 2.0 ** (math.frexp(largest_weight)[1] - 1)


def smallest_weight(scaled: Array) -> float:
    """Of those that are positive; at most 1 if any is zero."""

    def smallest(part: Array) -> float:
        return float(part.min()) or float((part + (part == 0)).min())

    return min(map_parts(smallest, scaled))


def count_present(weights: Array) -> list[int]:
    """How many are positive, in each of `parts_of(weights)`."""
    return map_parts(lambda part: count_true(part > 0), weights)


def find_present(weights: Array, ranks: np.ndarray) -> Array:
    """The rows that have these ranks among those of positive weight."""
    xp = module_of(weights)

    def find(part: Array, own: np.ndarray) -> Array:
        return xp.flatnonzero(part > 0)[xp.asarray(own)]

    if len(parts_of(weights)) == 1:
        return find(weights, ranks)
    return _find_in_parts(
        find, weights, *find_intervals(np.cumsum([0, *count_present(weights)]), ranks)
    )


def without(masses: Array, skipped: Array | None) -> Array:
    if skipped is None:
        return masses
    masses = copied(masses)
    masses[skipped] = 0
    return masses


def draw_by_mass(masses: Array, uniforms: Array) -> Array:
    """`Engine.draw` for the given masses."""
    xp = module_of(masses)
    if xp is not np:
        # In integers, since a GPU's running sums of floats differ from run to run.
        steps = masses / xp.maximum(masses.max(), np.finfo(np.float64).smallest_subnormal)
        running = xp.cumsum((steps * 2.0 ** (62 - len(masses).bit_length())).astype(np.int64))
        return xp.searchsorted(running, (uniforms * running[-1]).astype(np.int64), side="right")
    if len(parts_of(masses)) == 1:
        return _draw_on_host(masses, uniforms)
    places, own = share_out(map_parts(np.sum, masses), uniforms)
    if not places:
        return np.full(len(uniforms), len(masses))
    return _find_in_parts(_draw_on_host, masses, places, own)


def _draw_on_host(masses: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    running = masses.cumsum()
    targets = np.minimum(uniforms * running[-1], math.nextafter(running[-1], 0))
    return running.searchsorted(targets, side="right")


def _find_in_parts(
    find: Callable[[np.ndarray, np.ndarray], np.ndarray],
    masses: np.ndarray,
    places: dict[int, Array],
    own: dict[int, Array],
) -> np.ndarray:
    parts = parts_of(masses)
    found = map_on_threads(lambda i: find(masses[parts[i]], own[i]) + parts[i].start, list(own))
    return scatter(np.empty(sum(map(len, found)), np.int64), places, found)


def find_intervals(
    bounds: np.ndarray, values: np.ndarray
) -> tuple[dict[int, Array], dict[int, Array]]:
    """For each interval that has any values: their places, and their offsets into it."""
    owners = np.searchsorted(bounds, values, side="right") - 1
    order = owners.argsort(kind="stable")
    present, firsts = np.unique(owners[order], return_index=True)
    places = dict(zip(present.tolist(), np.split(order, firsts[1:]), strict=False))
    return places, {index: values[own] - bounds[index] for index, own in places.items()}


def share_out(totals: Array, shares: np.ndarray) -> tuple[dict[int, Array], dict[int, Array]]:
    """`find_intervals` for shares of the parts' total mass, which become shares of one part's."""
    if not np.any(totals):
        return {}, {}
    bounds = np.cumsum([0, *totals])
    bounds /= bounds[-1]
    places, offsets = find_intervals(bounds, np.minimum(shares, _BELOW_ONE))
    widths = np.diff(bounds)
    return places, {i: np.minimum(offsets[i] / widths[i], _BELOW_ONE) for i in offsets}


def scatter(out: np.ndarray, places: dict[int, Array], answers: list[Array]) -> np.ndarray:
    for own, answer in zip(places.values(), answers, strict=True):
        out[own] = answer
    return out
