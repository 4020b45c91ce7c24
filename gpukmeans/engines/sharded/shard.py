"""Some of the rows, and their part in each pass. Arguments and results are on the host.

Every request says which centres it is about. What a shard remembers only saves time, so it can
be evicted, moved to another process or asked twice, and still give the same answer.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.core import arrays, sampling
from gpukmeans.core.arrays import Same, ScaledRows, module_of, stored, to_host
from gpukmeans.core.chunk import Chunk
from gpukmeans.core.devices import beside, using_gpu
from gpukmeans.core.sums import ValueRange
from gpukmeans.core.totals import exact_total
from gpukmeans.core.transfer import stream_to_gpu, to_cpu, to_current_gpu
from gpukmeans.core.types import Array, Floats, Indices, Labels, Matrix
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.engines.base import LocalAssignment, LocalEngine, SharedStats
from gpukmeans.engines.seeder import StepwiseSeeder


class ShardPlacement(NamedTuple):
    """Where a shard's passes run."""

    gpu: int | None
    engine: type[LocalEngine]
    is_resident: bool
    """Whether its engine, with the bounds, is kept between passes. If not, only labels are."""


class Request(NamedTuple):
    method: Callable[..., Any]
    """Takes a shard, its engine if `is_pass`, then `arguments`, and then its entry in `own`."""
    arguments: tuple[Any, ...] = ()
    own: Mapping[int, Any] | None = None
    """If given, only the shards that it lists are asked."""
    is_pass: bool = False
    shared: SharedStats | None = None
    is_added: bool = False
    """Whether the answers add up exactly, and only their total is wanted."""


class _Seeding(NamedTuple):
    seeder: StepwiseSeeder
    seeds: Matrix
    candidates: Matrix
    """Those that it last screened."""


class Shard(Chunk):
    placement: ShardPlacement | None = None
    _moved: tuple[Any, Floats | None] | None = None
    _engine: LocalEngine | None = None
    _assignment: LocalAssignment | None = None
    _labelling: tuple[Matrix, Array] | None = None
    """Centres and their labels: the resident assignment's, or else a short copy on the host. The
    assignment is carried on only from these centres."""
    _seeding: _Seeding | None = None
    _potentials: tuple[Matrix, Floats] | None = None

    def answer(self, request: Request, index: int, uploaded: Array | None = None) -> Any:
        arguments = request.arguments + (() if request.own is None else (request.own[index],))
        if not request.is_pass:
            with beside(stored(self.rows)):
                return request.method(self, *arguments)
        assert self.placement is not None
        with using_gpu(self.placement.gpu):
            engine = self._engine or self._open(self.placement, request.shared, uploaded)
            return request.method(self, engine, *arguments)

    def _open(
        self, placement: ShardPlacement, shared: SharedStats | None, uploaded: Array | None
    ) -> LocalEngine:
        move, rows = to_cpu if placement.gpu is None else to_current_gpu, self.rows
        if uploaded is not None:
            rows = ScaledRows(uploaded, rows.scales) if type(rows) is ScaledRows else uploaded
        moved = self._moved or (move(rows), None if self.weights is None else move(self.weights))
        # Until the shards' value ranges are merged, finding one is the only pass.
        engine = placement.engine(moved[0], moved[1] if shared else None, shared)
        if placement.is_resident:
            self._moved, self._engine = (None, engine) if shared else (moved, None)
        return engine

    def _beside_rows(self, array: Same) -> Same:
        return arrays.to_module(array, module_of(self.rows))

    # Requests that read only a few rows, where they lie

    def _scaled_weights(self, scale: float, skipped: Indices | None = None) -> Floats:
        assert self.weights is not None
        skipped = None if skipped is None else self._beside_rows(skipped)
        return sampling.without(self.weights, skipped) / scale

    def largest_weight(self) -> float:
        assert self.weights is not None
        return sampling.largest_weight(self.weights)

    def describe_weights(self, scale: float) -> tuple[float, int]:
        """The smallest that is positive once scaled, and how many are."""
        scaled = self._scaled_weights(scale)
        return sampling.smallest_weight(scaled), sum(sampling.count_positive(scaled))

    def find_positive(self, scale: float, ranks: Indices) -> Indices:
        return to_host(sampling.find_positive(self._scaled_weights(scale), ranks))

    def total_weight(self, scale: float) -> Fraction:
        return exact_total(self._scaled_weights(scale))

    def with_weights(
        self, scale: float, function: Callable[..., Any], own: tuple[Indices, tuple]
    ) -> Any:
        """`own` holds the rows to skip, and the function's further arguments."""
        return function(self._scaled_weights(scale, own[0]), *own[1])

    def take(self, indices: Indices) -> Matrix:
        rows = to_host(self.rows[self._beside_rows(indices)])
        return rows.astype(arrays.center_dtype(rows.dtype), copy=False)

    def weights_of(self, indices: Indices) -> Floats:
        assert self.weights is not None
        return to_host(self.weights[self._beside_rows(indices)])

    def labels_of(self, centers: Matrix, indices: Indices) -> Array:
        if (labels := self._held_labels(centers)) is None:
            return ArrayEngine(self.take(indices)).nearest(centers)
        with beside(labels):
            return to_host(labels[module_of(labels).asarray(indices)])

    # Passes

    def _held_labels(self, centers: Matrix) -> Array | None:
        held = self._labelling
        return held[1] if held and np.array_equal(held[0], centers) else None

    def _nearest(self, engine: LocalEngine, centers: Matrix) -> Labels:
        if (labels := self._held_labels(centers)) is None:
            return engine.nearest(engine.xp.asarray(centers))
        return engine.xp.asarray(labels).astype(np.int32, copy=False)

    def value_range(self, engine: LocalEngine) -> ValueRange:
        return engine.value_range

    def nearest(self, engine: LocalEngine, centers: Matrix, out: Labels) -> None:
        out[:] = to_host(self._nearest(engine, centers))
        if isinstance(self.rows, ScaledRows):  # a row of no direction ties with every centre
            out[to_host(self.rows.scales) == 0] = 0

    def nearest_m(
        self, engine: LocalEngine, centers: Matrix, m: int, prices: Floats | None, outs: tuple
    ) -> None:
        prices = None if prices is None else engine.xp.asarray(prices)
        found = engine.nearest_m(engine.xp.asarray(centers), m, prices)
        outs[0][:], outs[1][:] = to_host(found.squares), to_host(found.indices)

    def distances(self, engine: LocalEngine, centers: Matrix, out: Matrix) -> None:
        out[:] = to_host(engine.distances(engine.xp.asarray(centers)))

    def potentials(self, engine: LocalEngine, centers: Matrix, out: Floats) -> None:
        out[:] = to_host(engine.potentials(engine.xp.asarray(centers)))

    def total_potential(self, engine: LocalEngine, centers: Matrix, labelling: Matrix) -> float:
        return engine.total_potential(engine.xp.asarray(centers), self._nearest(engine, labelling))

    def exact_potential(
        self, engine: LocalEngine, centers: Matrix, labelling: Matrix, stop: int
    ) -> Fraction:
        labels = self._nearest(engine, labelling)
        return engine.exact_potential(engine.xp.asarray(centers), labels, stop)

    def count_changes(self, engine: LocalEngine, before: Matrix, after: Matrix) -> int:
        return engine.count_changes(self._nearest(engine, before), self._nearest(engine, after))

    def _step(self, engine: LocalEngine, centers: Matrix) -> tuple[LocalAssignment, float]:
        """Carry on with the resident assignment, or start one. Also gives the rows that changed."""
        self._labelling = self._seeding = self._potentials = None
        placed = engine.xp.asarray(centers)
        assignment = self._assignment or engine.assignment(placed)
        n_changed, labels = to_host(assignment.step(placed).signals)[0], assignment.labels
        if engine is self._engine:
            self._assignment = assignment
        else:
            labels = to_host(labels.astype(np.min_scalar_type(len(centers) - 1)))
        self._labelling = centers, labels
        return assignment, n_changed

    def step(self, engine: LocalEngine, before: Matrix | None, centers: Matrix) -> Floats:
        """The sums, flattened, and then how many rows changed since the centres `before`."""
        old_labels = None
        if before is None or self._assignment is None or self._held_labels(before) is None:
            self._assignment = None
            old_labels = None if before is None else self._nearest(engine, before)
        assignment, n_changed = self._step(engine, centers)
        if old_labels is not None:
            n_changed = engine.count_changes(old_labels, assignment.labels)
        return np.append(to_host(assignment.sums()), n_changed)

    def farthest(self, engine: LocalEngine, centers: Matrix, count: int) -> tuple[Indices, Floats]:
        """`Assignment.farthest`, and those rows' exact squared distances."""
        if (held := self._assignment) is None or self._held_labels(centers) is None:
            held = self._assignment = None  # freed before its successor is made
            held = self._step(engine, centers)[0]
        far = held.farthest(count)
        return to_host(far), to_host(engine.exact_distances(far, held.centers, held.labels[far]))

    def with_potentials(
        self, engine: LocalEngine, seeds: Matrix, function: Callable[..., Any], arguments: tuple
    ) -> Any:
        """Call the function with the `potentials`."""
        held = self._potentials
        if held is None or not np.array_equal(held[0], seeds):
            held = seeds, engine.potentials(engine.xp.asarray(seeds))
            self._potentials = held if engine is self._engine else None
        return function(held[1], *arguments)

    def _seeder_at(self, engine: LocalEngine, seeds: Matrix) -> _Seeding:
        """A resident shard carries on, if only one of its last candidates has joined the seeds."""
        self._assignment = self._labelling = self._potentials = None  # which frees their memory
        held, self._seeding = self._seeding, None
        if held and np.array_equal(held.seeds, seeds[:-1]):
            for choice in np.flatnonzero((held.candidates == seeds[-1]).all(axis=1))[:1].tolist():
                held.seeder.add(choice)
                held = _Seeding(held.seeder, seeds, seeds[:0])
        if not held or not np.array_equal(held.seeds, seeds):
            held = None
            held = _Seeding(engine.seeder_at(engine.xp.asarray(seeds)), seeds, seeds[:0])
        self._seeding = held if engine is self._engine else None
        return held

    def total(self, engine: LocalEngine, seeds: Matrix) -> float:
        return self._seeder_at(engine, seeds).seeder.total()

    def draw(self, engine: LocalEngine, seeds: Matrix, shares: Floats) -> tuple[Indices, Matrix]:
        """The indices, and their rows."""
        drawn = self._seeder_at(engine, seeds).seeder.draw(shares)
        return drawn, to_host(engine.take(engine.xp.asarray(drawn)))

    def gains(self, engine: LocalEngine, seeds: Matrix, candidates: Matrix) -> Floats:
        """The total potential, and then each candidate's gain."""
        seeder = self._seeder_at(engine, seeds).seeder
        held, self._seeding = self._seeding, None  # until its candidates are these
        seeder.screen(engine.xp.asarray(candidates))
        self._seeding = held and held._replace(candidates=candidates)
        return np.array([seeder.total(), *map(seeder.gain, range(len(candidates)))])


def ask_here(
    shards: Mapping[int, Shard], request: Request, map_: Callable[..., Iterable[Any]] = map
) -> dict[int, Any]:
    """The answers of shards in this process, by their numbers. `map_` may use threads."""
    answers = _answers(shards, request, map_)
    with closing(answers):
        if not request.is_added:
            return dict(answers)
        total = None
        for index, answer in answers:
            total = (index, answer) if total is None else (index, total[1] + answer)
        return dict([total]) if total else {}


def _answers(
    shards: Mapping[int, Shard], request: Request, map_: Callable[..., Iterable[Any]]
) -> Generator[tuple[int, Any], None, None]:
    asked = [index for index in shards if request.own is None or index in request.own]
    streamed = {
        index: placement.gpu
        for index in asked
        if request.is_pass and (placement := shards[index].placement)
        if placement.gpu is not None and not placement.is_resident
    }
    direct = [index for index in asked if index not in streamed]
    yield from map_(lambda index: (index, shards[index].answer(request, index)), direct)
    if streamed:
        parts = stream_to_gpu([stored(shards[index].rows) for index in streamed])
        with using_gpu(next(iter(streamed.values()))), closing(parts):
            for index, uploaded in zip(streamed, parts, strict=True):
                yield index, shards[index].answer(request, index, uploaded)
