"""The interface between algorithms and the rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from gpukmeans.engines.arrays import (
    Array,
    center_dtype,
    convert,
    count_true,
    module_of,
    to_host,
    to_module,
    widened_on_gpu,
)
from gpukmeans.engines.distances import exact_distances, summation_slack
from gpukmeans.engines.masses import (
    count_present,
    draw_by_mass,
    find_present,
    scale_for,
    smallest_weight,
    without,
)
from gpukmeans.engines.sums import (
    Grid,
    Magnitudes,
    cluster_means,
    plan_grid,
    scatter_add,
    split_rows,
)
from gpukmeans.engines.survey import Survey, spread_positions, take_survey
from gpukmeans.engines.threads import map_on_threads, map_parts, parts_of

LARGEST_VALUE = 1e140
"""With this limit and its inverse, squared distances and their sums stay in float64's range."""


class Pass(NamedTuple):
    """What `Engine.reassign` found. The next pass may overwrite these arrays."""

    means: Array
    """Of each cluster, as `sums.cluster_means` gives them."""
    signals: Array
    """Three float64: how many rows of positive weight changed cluster, how many clusters have
    weight, and the sum of the squared distances from the centres to the means."""


class Tally(NamedTuple):
    """What `Engine.tally` found."""

    labels: Array
    weights: np.ndarray
    """Of each cluster, on the host and in the user's units."""
    means: Array
    """As in a `Pass`, or only the values at `cells`."""
    cells: tuple[Array, Array] | None = None
    """Clusters and columns, which may repeat. Elsewhere the means are zero."""


class Whole(NamedTuple):
    """What the shards of one set of rows share, so that their sums add up exactly."""

    weight_scale: float
    magnitudes: Magnitudes
    grid: Grid
    survey: Survey


class Engine(ABC):
    """Holds the rows, their weights and their state, and makes passes over them.

    Arrays that go in or come out belong to the module `xp`. Centres are C-contiguous, of shape
    (n_clusters, n_features). They have the type `dtype`, but for `nearest`, `errors` and
    `distances`, which take float32 or float64.

    An engine's rows may lie in other processes. So algorithms use neither `rows`, `weights` nor
    `errors`, and only copy labels, index them by an array, or hand them back to the engine.

    Parameters
    ----------
    rows : array of shape (n_rows, n_features)
        Floats, or integers of 8 or 16 bits, with any strides. Never written to. No pass but
        `magnitudes` may run unless they are finite.
    weights : float64 array of shape (n_rows,), optional
        Finite, not negative, and not all zero.
    """

    name: ClassVar[str]
    passes_per_look = 1
    """How many passes `advance` queues before it reads their signals."""
    is_remote = False
    """Whether each pass is a round trip to other processes, of which seeding can't afford k."""
    sees_bad_values = False
    """Whether `nearest` takes any values, and calls `_pending_check` unless all are plainly in
    range. That spares a pass over the rows."""

    centers: Array
    """The centres of the last `reassign`. The next pass may overwrite them."""
    labels: Array
    """int32, for `centers`. The next pass may overwrite them."""

    def __init__(self, rows: Array, weights: Array | None = None) -> None:
        self.rows = rows
        self._pending_check: Callable[[Engine], None] = lambda _: None
        self.xp = module_of(rows)
        self.n_rows, self.n_features = rows.shape
        self.dtype = center_dtype(rows.dtype)
        # Scaled by a power of two into [0, 2), so that no product with a value overflows.
        self.weight_scale = 1.0
        self.weights = weights
        if weights is not None:
            scale = self.weight_scale = scale_for(max(map_parts(_largest, weights)))
            self.weights = self.xp.empty(self.n_rows)
            map_parts(lambda part, out: self.xp.divide(part, scale, out=out), weights, self.weights)

    def join(self, whole: Whole) -> None:
        """Become a shard, whose weights may all be zero. Only `magnitudes` may have run before."""
        if self.weights is not None:
            self.weights *= self.weight_scale / whole.weight_scale
        survey = whole.survey._replace(origin=self.xp.asarray(whole.survey.origin))
        vars(self).update(whole._asdict(), survey=survey)

    def check_while_labelling(self, check: Callable[["Engine"], None]) -> None:
        """For a job whose first pass is `nearest`. `check` raises if a value is out of range."""
        if self.sees_bad_values:
            self._pending_check = check
        else:
            check(self)

    # The data

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    @cached_property
    def n_present(self) -> int:
        """How many rows have positive weight."""
        return self.n_rows if self.weights is None else sum(count_present(self.weights))

    @property
    @abstractmethod
    def magnitudes(self) -> Magnitudes:
        """Of the values in the rows."""

    @cached_property
    def grid(self) -> Grid:
        smallest = None if self.weights is None else smallest_weight(self.weights)
        return plan_grid(self.n_rows, self.rows.dtype, self.magnitudes, smallest)

    @cached_property
    def survey(self) -> Survey:
        return take_survey(to_host(self.take(self._rows_to_survey())), self.xp)

    def _rows_to_survey(self) -> Array:
        return self.sample(min(max(2**14 // self.n_features, self.n_present // 64, 128), 1024))

    def sample(self, size: int) -> Array:
        """The indices of up to `size` rows of positive weight, the same ones every time."""
        ranks = spread_positions(self.n_present, size)
        if self.n_present == self.n_rows:
            return self.xp.asarray(ranks)
        return find_present(self.weights, ranks)

    def take(self, indices: Array) -> Array:
        """The given rows, as centres."""
        return self.xp.ascontiguousarray(self.rows[indices], dtype=self.dtype)

    def offsets(self, members: Array, origins: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Each set of rows, a row of `members`, less its origin, in float64 where the origins lie.

        An engine may give them along fewer orthonormal axes. The function that comes with them
        turns one vector for each set back into features.
        """
        xp, origins = module_of(origins), widened_on_gpu(origins)
        rows = widened_on_gpu(to_module(self.take(members.reshape(-1)), xp))
        rows = rows.reshape(*members.shape, self.n_features)
        return xp.subtract(rows, origins[:, None], dtype=np.float64), lambda vectors: vectors

    def weights_of(self, indices: Array) -> Array | None:
        return None if self.weights is None else self.weights[indices]

    def over(self, rows: Array, weights: Array | None) -> "Engine":
        """An engine of the same kind over a few other rows, in the module `xp`."""
        return type(self)(rows, weights)

    def subset(self, rows: Array | slice, *, is_weighted: bool = False) -> "Engine":
        """An engine of the same kind over some of the rows, which may repeat."""
        weights = self.weights_of(rows) if is_weighted else None
        return self.over(self.rows[rows], None if weights is None else weights * self.weight_scale)

    def reweighted(self, weights: Array) -> "Engine":
        """An engine over the same few rows, with other weights."""
        return self.over(self.take(self.xp.arange(self.n_rows)), weights)

    def narrowed(self) -> tuple["Engine", Array | None]:
        """An engine over only the columns in use and one of zeros, and the former's numbers. Or
        this engine and None."""
        return self, None

    def draw_by_weight(self, shares: Array, skipped: Array | None = None) -> Array:
        """For each number in [0, 1), the row at that share of the running total of weight.

        The rows `skipped`, in rising order, count as having none.
        """
        if self.is_weighted:
            return draw_by_mass(without(self.weights, skipped), shares)
        if skipped is None:
            return (shares * self.n_rows).astype(np.int64)
        ranks = (shares * (self.n_rows - len(skipped))).astype(np.int64)
        return ranks + self.xp.searchsorted(skipped - self.xp.arange(len(skipped)), ranks, "right")

    def draw_by_error(self, seeds: Array, shares: Array) -> Array:
        """As `draw` would with these seeds, but without any state."""
        errors = self.errors(seeds, self.nearest(seeds))
        return draw_by_mass(errors if self.weights is None else errors * self.weights, shares)

    def as_centers(self, points: Array) -> Array:
        """The nearest centres that a model may have."""
        return convert(points, self.dtype, copy=False)

    # Measuring, which leaves the state alone

    @abstractmethod
    def nearest(self, centers: Array) -> Array:
        """The exact label of each row, as a new int32 array."""

    @abstractmethod
    def errors(self, centers: Array, labels: Array) -> Array:
        """The float64 squared distance from each row to its centre, added in any fixed order."""

    @abstractmethod
    def distances(self, centers: Array) -> Array:
        """Distances of shape (n_rows, n_clusters), in the wider of `dtype` and the centres' type.

        They are within 1e-4, relatively, in float32 and 1e-9 in float64.
        """

    def exact_errors(self, indices: Array, centers: Array, clusters: Array) -> Array:
        """For the given pairs of a row and a centre, the distance that defines a label."""
        return exact_distances(self.rows, indices, centers, clusters)

    @property
    def _tie_margin(self) -> float:
        """A factor by which two `errors` must differ to order as the exact ones do."""
        return 1 + summation_slack(self.n_features)

    def inertia(self, centers: Array, labels: Array) -> float:
        errors = self.errors(centers, labels)
        if self.weights is not None:
            errors *= self.weights
        return float(errors.sum()) * self.weight_scale

    def nearest_inertia(self, centers: Array) -> float:
        """The `inertia` of the `nearest` labels, to the same bits."""
        return self.inertia(centers, self.nearest(centers))

    def errors_within(self, center: Array, limit: float) -> tuple[float, int]:
        """The total and number of the squared distances to `center` that are within `limit`, over
        the rows of positive weight."""
        errors = self.errors(center[None], self.xp.zeros(self.n_rows, np.int32))
        kept = errors <= limit
        if self.weights is not None:
            kept &= self.weights > 0
        errors *= kept
        return float(errors.sum()), count_true(kept)

    def count_changes(self, before: Array, after: Array) -> int:
        """How many rows of positive weight differ between two sets of labels."""

        def count(part: slice) -> int:
            is_changed = before[part] != after[part]
            if self.weights is not None:
                is_changed &= self.weights[part] > 0
            return count_true(is_changed)

        return sum(map_on_threads(count, parts_of(before)))

    # Lloyd's loop

    @abstractmethod
    def forget_labels(self) -> None:
        """Start afresh: the next `reassign` counts every row as changed."""

    @abstractmethod
    def reassign(self, centers: Array, halted: Array | None = None) -> Pass:
        """Give each row its exact label, and bring `centers`, `labels` and `sums` up to date.

        The centres may have moved any distance since the last pass. A change in their number
        implies `forget_labels`. They may be the last pass's `means`, and are not kept.

        If `halted`, a boolean scalar of `xp`, is true, nothing changes and the result is the last
        pass's. An engine with `passes_per_look` above 1 tests it without synchronising.
        """

    def tally(self, centers: Array) -> Tally:
        """`reassign`, for a caller that makes a single pass and relies on no state."""
        means = self.reassign(centers).means
        return Tally(self.labels, to_host(self.cluster_weights()) * self.weight_scale, means)

    def relabel(self, centers: Array) -> Array:
        """`nearest`, for centres near the last pass's. It may count as a `reassign`."""
        return self.nearest(centers)

    def advance(self, centers: Array, limits: np.ndarray, most_passes: int) -> tuple[Pass, int]:
        """`reassign`, and perhaps go on from the means, but never after a pass that has a signal at
        or below its limit. Returns the last pass that ran, and how many did.

        The limits are on the host, and the returned signals may be.
        """
        found, count = self.reassign(centers), min(most_passes, self.passes_per_look)
        flags, limits = [], self.xp.asarray(limits) if count > 1 else limits
        for _ in range(count - 1):
            flags.append((found.signals <= limits).any())
            found = self.reassign(found.means, halted=flags[-1])
        return found, count - (int(to_host(self.xp.stack(flags)).sum()) if flags else 0)

    @abstractmethod
    def sums(self) -> Array:
        """A copy of the clusters' sums on `grid`, laid out as the module `sums` describes."""

    def cluster_weights(self) -> Array:
        """The total of `weights` in each cluster."""
        return self.sums()[:, :, -1].sum(axis=0) / self.grid.unit

    def means_if_moved(self, indices: Array, clusters: Array) -> Array:
        """What the means would be if the given rows belonged to other clusters."""
        limbs = split_rows(self.grid, self.take(indices), self.weights_of(indices))
        sums = self.sums()
        scatter_add(sums, limbs, clusters, self.labels[indices])
        return cluster_means(self.grid, sums, self.centers)[0]

    def farthest(self, count: int) -> Array:
        """The indices of up to `count` rows, farthest from their centres first.

        Of equally far rows the lowest index is first. Rows of zero weight or at distance zero
        are left out.
        """
        xp = self.xp
        errors = self.errors(self.centers, self.labels)

        def list_far(values: Array) -> Array:
            rank = max(len(values) - count, 0)
            cutoff = xp.partition(values, rank)[rank] / self._tie_margin
            return xp.flatnonzero((values >= cutoff) & (values > 0))

        def list_far_in(part: slice) -> Array:
            if self.weights is not None:
                errors[part] *= self.weights[part] > 0
            return list_far(errors[part]) + part.start

        shortlist = xp.concatenate(map_on_threads(list_far_in, parts_of(errors)))
        if len(shortlist):
            shortlist = shortlist[list_far(errors[shortlist])]
        exact = self.exact_errors(shortlist, self.centers, self.labels[shortlist])
        order = np.argsort(-to_host(exact), kind="stable")[:count]
        return shortlist[xp.asarray(order)]

    # Seeding. A row's potential is its weight times its squared distance to the nearest seed.

    @abstractmethod
    def start_seeding(self, seed: Array) -> None:
        """Make `seed`, of shape (1, n_features), the only seed."""

    @abstractmethod
    def draw(self, uniforms: Array) -> Array:
        """For each number in [0, 1), the row at that share of the running total of potential.

        Rows without potential are never drawn. If no row has any, the indices are `n_rows`.
        """

    @abstractmethod
    def gains(self, candidates: Array) -> Array:
        """By how much each candidate would lower the total potential, in any one unit."""

    @abstractmethod
    def add_seed(self, candidates: Array, choice: Array) -> None:
        """Add one of the candidates of the last `gains`. `choice` is an integer scalar of `xp`."""

    def choose_seed(self, seeds: Array, count: int, uniforms: Array) -> None:
        """Set `seeds[count]` to the row that gains most, of those that `uniforms[count - 1]` draws.

        After `start_seeding`, call this with the same arrays for each count from 1.
        """
        drawn = self.draw(uniforms[count - 1])
        # Once every row lies on a seed, the first is repeated.
        drawn = self.xp.where(drawn < self.n_rows, drawn, seeds[0])
        candidates = self.take(drawn)
        choice = self.gains(candidates).argmax()
        seeds[count] = drawn.take(choice)
        if count < len(seeds) - 1:  # nothing is drawn after the last
            self.add_seed(candidates, choice)


def _largest(values: Array) -> float:
    return float(values.max())
