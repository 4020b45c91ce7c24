"""What algorithms know of the rows.

A `Dataset` holds the rows, and an `Engine` makes passes over them that keep no state. What must
last from pass to pass lives in an `Assignment` (Lloyd's loop) or a `Seeder` (k-means++). Each of
these takes memory for every row, so let go of one before making the next.

Arrays that go in or come out belong to the module `xp`. Centres are C-contiguous, of shape
(n_clusters, n_features), and in the engine's `dtype`; `nearest`, `inertia` and the distances take
either float type.

Every engine gives the same bits, but for `distances` and a pass's shift.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpukmeans.core.arrays import convert, to_host
from gpukmeans.core.batch import Batch
from gpukmeans.core.pilot import PilotSample, describe_pilot, pilot_size
from gpukmeans.core.segments import last_segments
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.sums import Binning
from gpukmeans.core.types import Array, ArrayModule, Floats, Indices, Labels, Matrix

LARGEST_VALUE = 1e140
"""With this limit and its inverse, squared distances and their sums stay in float64's range."""


class BadValueError(ValueError):
    """A pass met NaN, or a value beyond `LARGEST_VALUE`."""


class Pass(NamedTuple):
    """What `Assignment.step` found. The next step may overwrite these arrays."""

    means: Matrix
    """Of each cluster. One without weight keeps its centre."""
    signals: Floats
    """How many rows of positive weight changed cluster, how many clusters have weight, and the sum
    of the squared distances from the centres to the means. They may still be on the GPU."""
    n_passes: int = 1


class Neighbors(NamedTuple):
    """What `Engine.nearest_m` found. Both have the shape (n_rows, m)."""

    squares: Array
    """The distances that define labels, in float64. Those of sparse rows are only within 1e-9."""
    indices: Array
    """Of the centres, in int32."""


Labeller = Callable[[Matrix], tuple[Labels, float]]


class BatchMeans(NamedTuple):
    """What `Engine.batch_means` found."""

    weights: Floats
    """Of each cluster, on the host and in the user's units."""
    means: Array
    """As in a `Pass`, or only the values at `cells`."""
    inertia: Callable[[], float]
    label: Labeller
    """As `Engine.label`, but perhaps sooner for centres nearby."""
    cells: tuple[Labels, Array] | None = None
    """Clusters and columns, which may repeat. Elsewhere the means are zero."""


class Dataset(ABC):
    """Rows and their weights, which may lie in other processes."""

    xp: ArrayModule
    n_rows: int
    n_features: int
    is_weighted: bool
    weight_scale: float
    """The power of two that the user's weights are divided by, so that no product overflows."""
    is_sparse = False
    is_remote = False
    """Whether even a few rows cost a round trip to other processes, or a read of their files. Then
    an engine gives no `distances`, `nearest_m` or `potentials`, which take memory for every row."""

    @property
    @abstractmethod
    def n_positive(self) -> int:
        """How many rows have positive weight."""

    @abstractmethod
    def total_weight(self) -> float:
        """In the user's units."""

    @abstractmethod
    def take(self, indices: Indices) -> Matrix:
        """Some rows, as dense floats."""

    @abstractmethod
    def read(self, rows: Indices | slice) -> Array | SparseRows:
        """Some rows, in the form that `Engine.over` takes."""

    @abstractmethod
    def weights_of(self, indices: Indices) -> Floats | None: ...

    @abstractmethod
    def sample(self, size: int) -> Indices:
        """Up to `size` rows of positive weight, the same ones every time."""

    @abstractmethod
    def draw(self, uniforms: Floats, skipped: Indices | None = None) -> Indices:
        """For each number in [0, 1), the row at that share of the running total of weight.

        The rows `skipped`, in rising order, count as having none.
        """


class Engine(ABC):
    """Passes over a dataset. A row's *potential* is its weight times its squared distance to the
    nearest centre."""

    data: Dataset
    xp: ArrayModule
    dtype: np.dtype
    """Of the centres."""
    inertia_scale: float
    """The inertia over the sum of the potentials."""
    batch_type = Batch
    """For passes over many small problems at once."""
    last_segments = staticmethod(last_segments)
    """On the host, wherever the rows are."""

    @cached_property
    @abstractmethod
    def binning(self) -> Binning:
        """What makes sums of these rows exact."""

    @abstractmethod
    def nearest(self, centers: Matrix) -> Labels:
        """The exact label of each row. It checks the values, so it may be the first pass."""

    @abstractmethod
    def nearest_m(self, centers: Matrix, m: int, prices: Floats | None = None) -> Neighbors:
        """Each row's `m` nearest centres in exact order; of equally near ones, the first.

        With `prices`, which only dense rows take, a centre ranks by its squared distance plus its
        price.
        """

    @abstractmethod
    def potentials(self, centers: Matrix) -> Floats:
        """Of each row, to 16 bits."""

    @abstractmethod
    def distances(self, centers: Matrix) -> Matrix:
        """From each row to each centre, in the wider of their types.

        They are within 1e-4, relatively, in float32 and 1e-9 in float64.
        """

    @abstractmethod
    def inertia(self, centers: Matrix, labels: Labels) -> float: ...

    @abstractmethod
    def count_changes(self, before: Labels, after: Labels) -> int:
        """How many rows of positive weight differ between two sets of labels."""

    @abstractmethod
    def draw_by_distance(self, seeds: Matrix, uniforms: Floats) -> Indices:
        """As `Dataset.draw`, by potential. If no row has any, the indices are `n_rows`."""

    @abstractmethod
    def over(self, rows: Array | SparseRows, weights: Floats | None = None) -> "Engine":
        """An engine of the same kind over a few other rows."""

    @abstractmethod
    def assignment(self, centers: Matrix) -> "Assignment":
        """For this many centres, which it may group by where they lie now. No row has a label."""

    @abstractmethod
    def seeder(self, seeds: Indices) -> "Seeder":
        """From the rows that are seeds already."""

    @cached_property
    def pilot(self) -> PilotSample:
        rows = self.data.take(
            self.data.sample(pilot_size(self.data.n_positive, self.data.n_features))
        )
        return describe_pilot(to_host(rows), self.xp)

    def subset(self, rows: Indices | slice, weights: Floats | None = None) -> "Engine":
        """An engine over some of the rows, which may repeat. They have only the given weights."""
        return self.over(self.data.read(rows), weights)

    def take(self, indices: Indices) -> Matrix:
        """Some rows, as centres."""
        return convert(self.data.take(indices), self.dtype, copy=False)

    def as_centers(self, points: Matrix) -> Matrix:
        """The nearest centres that a model may have."""
        return convert(points, self.dtype, copy=False)

    def as_points(self, centers: Matrix) -> Matrix:
        """What the rows are measured to."""
        return centers

    def label(self, centers: Matrix) -> tuple[Labels, float]:
        """The `nearest` labels and their `inertia`, which an engine may find in one pass."""
        labels = self.nearest(centers)
        return labels, self.inertia(centers, labels)

    def batch_means(self, centers: Matrix) -> BatchMeans:
        """One step of an assignment that is not kept."""
        assignment = self.assignment(centers)
        means = assignment.step(centers).means
        weights = to_host(assignment.cluster_weights()) * self.data.weight_scale
        inertia = partial(self.inertia, centers, assignment.labels)
        return BatchMeans(weights, means, inertia, assignment.label)


class Assignment(ABC):
    """The rows' labels for one number of centres, with the sums and bounds that go with them."""

    engine: Engine
    centers: Matrix
    """Of the last pass. The next may overwrite them, and the labels."""
    labels: Labels

    @abstractmethod
    def step(self, centers: Matrix, *, min_shift: float = 0.0, max_passes: int = 1) -> Pass:
        """Give each row its exact label, and find the means. The centres may lie anywhere.

        To spare calls it may go on from the means, but never after a pass in which no row changed,
        a cluster was empty, or the total squared shift was at most `min_shift`.
        """

    @abstractmethod
    def cluster_weights(self) -> Floats: ...

    @abstractmethod
    def farthest(self, count: int) -> Indices:
        """Up to `count` rows, farthest from their centres first, and of equally far ones the
        lowest index. Rows of zero weight or at distance zero are left out."""

    @abstractmethod
    def means_if_moved(self, indices: Indices, clusters: Indices) -> Matrix:
        """What the means would be if the given rows belonged to other clusters."""

    def label(self, centers: Matrix) -> tuple[Labels, float]:
        """As `Engine.label`. It may make a step, if bounds spare most of that."""
        return self.engine.label(centers)


class Seeder(ABC):
    """The rows' squared distances to their nearest seeds."""

    @abstractmethod
    def choose_next(self, seeds: Indices, count: int, uniforms: Matrix) -> None:
        """Draw a row by potential for each of `uniforms[count - 1]`, which lie on the host. Set
        `seeds[count]` to the first of those that lower the potential most, or to `seeds[0]` once
        every row lies on a seed.

        Call this with the same arrays for each count in turn. The seeds are final after the last.
        """
