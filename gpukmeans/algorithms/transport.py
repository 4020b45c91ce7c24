"""The cheapest labels within limits on the clusters' sizes: a minimum-cost flow, on the host.

It is the primal-dual method. Each cluster has a *price*, and each row takes the option of the
lowest cost plus price. Then, in turns, shortest paths change the prices until rows can pass from
the overfull clusters to the underfull ones for nothing, and a maximum flow moves them. So that
many move at once, a move that costs little counts as free. The result is thus not quite the
cheapest, but the nearer to it the better the prices that it starts from.

A cluster's *quota* is the size that it aims at, within its limits. One more node, the *pool*, lets
clusters trade quota, so only one at a limit has a price other than the pool's.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra, maximum_flow

from gpukmeans.core.types import Array, Floats, Indices

_MAX_FREE_SHARE = 0.03
"""Of the median cost: at first, no dearer move counts as free."""


class _Arcs(NamedTuple):
    """Between the clusters, the pool and the rows, which are numbered in that order."""

    tails: Indices
    heads: Indices
    lengths: Floats
    capacities: Indices


def cheapest_choices(
    costs: Array, options: Array, lows: Indices, highs: Indices, prices: Floats
) -> Indices:
    """Which of its options each row takes. Some choice must keep to the limits.

    `options` holds clusters and `costs` what they cost, which is infinite for none; both have a
    line for each row. `prices`, with the pool's last, is where to start, and is updated.
    """
    n_rows, pool = len(costs), len(lows)
    each, choices = np.arange(n_rows), (costs + prices[options]).argmin(axis=1)
    sizes = np.bincount(options[each, choices], minlength=pool)
    premiums = prices[:pool] - prices[pool]
    quotas = np.select([premiums > 0, premiums < 0], [highs, lows], sizes.clip(lows, highs))
    limit, last_total = 0.0, 0
    while True:
        labels = options[each, choices]
        excess = np.append(np.bincount(labels, minlength=pool) - quotas, quotas.sum() - n_rows)
        if not (total := int(excess.clip(0).sum())):
            return choices
        arcs = _list_arcs(costs, options, choices, prices, quotas - lows, highs - quotas)
        distances = _distances(arcs, excess, n_rows)
        # About the median, so that the huge price of a far cluster doesn't swamp the others.
        prices -= distances[: pool + 1] - np.median(distances[: pool + 1])
        lengths = arcs.lengths + distances[arcs.tails] - distances[arcs.heads]
        if not limit:
            limit = _first_limit(lengths, total, costs[each, choices])
        elif 2 * total > last_total:
            limit *= 4
        last_total = total
        tails, heads, amounts = _flow(arcs, lengths <= limit, excess, n_rows)
        quotas[tails[heads == pool]] += amounts[heads == pool]
        quotas[heads[tails == pool]] -= amounts[tails == pool]
        rows, targets = tails[tails > pool] - (pool + 1), heads[tails > pool]
        choices[rows] = (options[rows] == targets[:, None]).argmax(axis=1)


def _first_limit(lengths: Floats, total_excess: int, costs: Floats) -> float:
    """Of a free move's cost. It grows only once a round fails to halve the excess."""
    positive = lengths[lengths > 0]
    if not len(positive):
        return 0.0
    rank = min(total_excess // 4 + 16, len(positive) - 1)
    limit = np.partition(positive, rank)[rank]
    return float(min(limit, _MAX_FREE_SHARE * np.median(costs)) or limit)


def _list_arcs(
    costs: Array, options: Array, choices: Indices, prices: Floats, spare: Indices, room: Indices
) -> _Arcs:
    """From each cluster to its rows, on to their other options, and to and from the pool."""
    each, pool = np.arange(len(costs)), len(room)
    keys = costs + prices[options]
    margins = keys - keys[each, choices][:, None]
    margins[each, choices] = np.inf
    rows, places = np.nonzero(margins < np.inf)
    growing, shrinking = np.flatnonzero(room), np.flatnonzero(spare)
    premiums, first = prices[:pool] - prices[pool], pool + 1
    kinds: list[tuple] = [
        (options[each, choices], first + each, 0.0, 1),
        (first + rows, options[rows, places], margins[rows, places], 1),
        (growing, pool, -premiums[growing], room[growing]),
        (pool, shrinking, premiums[shrinking], spare[shrinking]),
    ]
    fields = zip(*(np.broadcast_arrays(*kind) for kind in kinds), strict=True)
    tails, heads, lengths, capacities = map(np.concatenate, fields)
    return _Arcs(tails, heads, lengths.clip(0), capacities)


def _graph(values: Array, tails: Indices, heads: Indices, n_nodes: int) -> csr_array:
    return csr_array((values, (tails.astype(np.int32), heads.astype(np.int32))), (n_nodes, n_nodes))


def _distances(arcs: _Arcs, excess: Indices, n_rows: int) -> Floats:
    """From the nearest node with an excess, up to that of the farthest with a shortfall."""
    graph = _graph(arcs.lengths, arcs.tails, arcs.heads, len(excess) + n_rows)
    distances = dijkstra(graph, indices=np.flatnonzero(excess > 0), min_only=True)
    return np.minimum(distances, distances[np.flatnonzero(excess < 0)].max())


def _flow(arcs: _Arcs, is_free: Array, excess: Indices, n_rows: int) -> tuple[Array, Array, Array]:
    """The tails, heads and amounts of as much as can go from excesses to shortfalls."""
    source = len(excess) + n_rows
    nodes, sink = np.arange(len(excess)), source + 1
    leads_on = np.arange(source) < len(excess)  # most rows don't, and would only slow the search
    leads_on[arcs.tails[is_free]] = True
    is_free &= leads_on[arcs.heads]
    tails = np.append(arcs.tails[is_free], np.where(excess > 0, source, nodes))
    heads = np.append(arcs.heads[is_free], np.where(excess > 0, nodes, sink))
    capacities = np.append(arcs.capacities[is_free], abs(excess).clip(0, 2**30)).astype(np.int32)
    flow = maximum_flow(_graph(capacities, tails, heads, sink + 1), source, sink).flow.tocoo()
    is_used = (flow.data > 0) & (flow.row < source) & (flow.col < source)
    return flow.row[is_used], flow.col[is_used], flow.data[is_used]
