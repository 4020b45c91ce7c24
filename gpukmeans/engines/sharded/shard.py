"""Some of the rows, and their part in each pass. Arguments and results are on the host.

Every request says which centres it is about. What a shard remembers only saves time, so it can
be evicted, moved to another process or asked twice, and still give the same answer.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.arrays import (
    Array,
    ScaledRows,
    center_dtype,
    is_on_gpu,
    module_of,
    to_host,
    to_module,
)
from gpukmeans.engines.base import Engine, Whole
from gpukmeans.engines.distances import exact_distances
from gpukmeans.engines.masses import (
    count_present,
    draw_by_mass,
    find_present,
    smallest_weight,
    without,
)
from gpukmeans.engines.sharded.transfer import (
    on_card,
    stored,
    stream_to_card,
    to_cpu,
    to_current_card,
)
from gpukmeans.engines.sums import Magnitudes


class Home(NamedTuple):
    """Where a shard's passes run."""

    gpu: int | None
    engine: type[Engine]
    is_resident: bool
    """Whether its engine, with the bounds, is kept between passes. If not, only labels are."""


class Request(NamedTuple):
    method: Callable[..., Any]
    """Takes a shard, its engine if `is_pass`, then `arguments`, and then its entry in `own`."""
    arguments: tuple[Any, ...] = ()
    own: Mapping[int, Any] | None = None
    """If given, only the shards that it lists are asked."""
    is_pass: bool = False
    whole: Whole | None = None
    is_added: bool = False
    """Whether the answers add up exactly, and only their total is wanted."""


class Shard:
    """Rows, on the host or a GPU, with their weights beside them.

    Borrowed rows lie in memory that Dask already counts, and so don't add to the shard's size.
    """

    def __init__(
        self,
        rows: Array,
        weights: Array | None,
        home: Home | None = None,
        *,
        is_borrowed: bool = False,
    ) -> None:
        self.rows, self.weights, self.home, self._is_borrowed = rows, weights, home, is_borrowed
        self._engine: Engine | None = None
        self._has_joined = False
        self._centers: np.ndarray | None = None
        """Those that the resident engine, or else `_labels`, has the labels of."""
        self._labels = np.empty(0)
        self._seeding: tuple[np.ndarray, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.rows, self.weights)

    def __sizeof__(self) -> int:
        return 0 if self._is_borrowed else stored(self.rows).nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Exists only for rows on a GPU. By it, dask-cuda counts them as the card's memory."""
        return stored(self.rows).__cuda_array_interface__

    def answer(self, request: Request, index: int, uploaded: Array | None = None) -> Any:
        arguments = request.arguments + (() if request.own is None else (request.own[index],))
        if not request.is_pass:
            source = stored(self.rows)
            with source.device if is_on_gpu(source) else nullcontext():
                return request.method(self, *arguments)
        assert self.home is not None
        with on_card(self.home.gpu):
            return request.method(self, self._open(request.whole, uploaded), *arguments)

    def _open(self, whole: Whole | None, uploaded: Array | None) -> Engine:
        assert self.home is not None
        engine = self._engine
        if engine is None:
            move, rows = to_cpu if self.home.gpu is None else to_current_card, self.rows
            if uploaded is not None:
                rows = ScaledRows(uploaded, rows.scales) if type(rows) is ScaledRows else uploaded
            weights = None if self.weights is None else move(self.weights)
            engine, self._has_joined = self.home.engine(move(rows), weights), False
            self._engine = engine if self.home.is_resident else None
        if whole is not None and not self._has_joined:
            engine.join(whole)
            self._has_joined = True
        return engine

    def _beside_rows(self, array: np.ndarray) -> Array:
        return to_module(array, module_of(self.rows))

    # Requests that read only a few rows, where they lie

    def largest_weight(self) -> float:
        assert self.weights is not None
        return float(self.weights.max())

    def describe_weights(self, scale: float) -> tuple[float, int]:
        """The smallest that is positive once scaled, and how many are."""
        scaled = self.weights / scale  # type: ignore[operator]
        return smallest_weight(scaled), sum(count_present(scaled))

    def find_present(self, scale: float, ranks: np.ndarray) -> np.ndarray:
        scaled = self.weights / scale  # type: ignore[operator]
        return to_host(find_present(scaled, ranks))

    def take(self, indices: np.ndarray) -> np.ndarray:
        rows = to_host(self.rows[self._beside_rows(indices)])
        return rows.astype(center_dtype(rows.dtype), copy=False)

    def weights_of(self, indices: np.ndarray) -> np.ndarray:
        assert self.weights is not None
        return to_host(self.weights[self._beside_rows(indices)])

    def total_weight(self, scale: float, skipped: np.ndarray) -> float:
        return float((without(self.weights, self._beside_rows(skipped)) / scale).sum())

    def draw_by_weight(self, scale: float, own: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        skipped, shares = map(self._beside_rows, own)
        return to_host(draw_by_mass(without(self.weights, skipped) / scale, shares))

    def labels_of(self, centers: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if not self._holds(centers):
            return ArrayEngine(self.take(indices)).nearest(centers)
        if self._engine is None:
            return self._labels[indices]
        with on_card(self.home.gpu):  # type: ignore[union-attr]
            return to_host(self._engine.labels[self._engine.xp.asarray(indices)])

    # Passes

    def _holds(self, centers: np.ndarray) -> bool:
        return self._centers is not None and np.array_equal(self._centers, centers)

    def _nearest(self, engine: Engine, centers: np.ndarray) -> Array:
        if not self._holds(centers):
            return engine.nearest(engine.xp.asarray(centers))
        if engine is self._engine:
            return engine.labels
        return engine.xp.asarray(self._labels).astype(np.int32)

    def magnitudes(self, engine: Engine) -> Magnitudes:
        return engine.magnitudes

    def nearest(self, engine: Engine, centers: np.ndarray, out: np.ndarray) -> None:
        out[:] = to_host(self._nearest(engine, centers))
        if isinstance(self.rows, ScaledRows):  # a row of no direction ties with every centre
            out[to_host(self.rows.scales) == 0] = 0

    def distances(self, engine: Engine, centers: np.ndarray, out: np.ndarray) -> None:
        out[:] = to_host(engine.distances(engine.xp.asarray(centers)))

    def errors(
        self, engine: Engine, centers: np.ndarray, labelling: np.ndarray, out: np.ndarray
    ) -> None:
        out[:] = to_host(
            engine.errors(engine.xp.asarray(centers), self._nearest(engine, labelling))
        )

    def inertia(self, engine: Engine, centers: np.ndarray, labelling: np.ndarray) -> float:
        return engine.inertia(engine.xp.asarray(centers), self._nearest(engine, labelling))

    def errors_within(self, engine: Engine, center: np.ndarray, limit: float) -> tuple[float, int]:
        return engine.errors_within(engine.xp.asarray(center), limit)

    def count_changes(self, engine: Engine, before: np.ndarray, after: np.ndarray) -> int:
        return engine.count_changes(self._nearest(engine, before), self._nearest(engine, after))

    def reassign(self, engine: Engine, before: np.ndarray | None, centers: np.ndarray) -> Array:
        """The sums, flattened, and then how many rows changed since the centres `before`."""
        xp, is_resident, old_labels = engine.xp, engine is self._engine, None
        if before is None:
            engine.forget_labels()
        elif not is_resident:
            old_labels = self._nearest(engine, before)
        elif not self._holds(before):
            engine.reassign(xp.asarray(before))
        self._centers = self._seeding = None
        n_changed = to_host(engine.reassign(xp.asarray(centers)).signals)[0]
        if old_labels is not None:
            n_changed = engine.count_changes(old_labels, engine.labels)
        if not is_resident:
            self._labels = to_host(engine.labels.astype(np.min_scalar_type(len(centers) - 1)))
        self._centers = centers
        return np.append(to_host(engine.sums()), n_changed)

    def farthest(self, engine: Engine, centers: np.ndarray, count: int) -> tuple[Array, Array]:
        """`Engine.farthest`, and those rows' exact squared distances."""
        if not (engine is self._engine and self._holds(centers)):
            self.reassign(engine, None, centers)
        far = engine.farthest(count)
        errors = exact_distances(engine.rows, far, engine.centers, engine.labels[far])
        return to_host(far), to_host(errors)

    def _seed_errors(self, engine: Engine, seeds: np.ndarray) -> Array:
        """To the nearest seed. A resident shard measures only the seeds that are new to it."""
        known, errors = self._seeding or (seeds[:0], None)
        if not np.array_equal(known, seeds[: len(known)]):
            known, errors = seeds[:0], None
        if len(known) < len(seeds):
            new = engine.xp.asarray(seeds[len(known) :])
            to_new = engine.errors(new, engine.nearest(new))
            errors = to_new if errors is None else engine.xp.minimum(errors, to_new, out=to_new)
        if engine is self._engine:
            self._seeding = seeds, errors
        return errors

    def potential(self, engine: Engine, seeds: np.ndarray) -> float:
        return float(_weighted(engine, self._seed_errors(engine, seeds)).sum())

    def potentials_with(self, engine: Engine, seeds: np.ndarray, candidates: np.ndarray) -> Array:
        """What `potential` would be with each of the candidates as one more seed."""
        xp, errors = engine.xp, self._seed_errors(engine, seeds)
        placed, first, totals = xp.asarray(candidates), xp.zeros(engine.n_rows, np.int32), []
        for index in range(len(candidates)):
            trial = engine.errors(placed[index : index + 1].copy(), first)
            totals.append(_weighted(engine, xp.minimum(trial, errors, out=trial)).sum())
        return to_host(xp.stack(totals))

    def draw_by_error(self, engine: Engine, seeds: np.ndarray, shares: np.ndarray) -> np.ndarray:
        masses = _weighted(engine, self._seed_errors(engine, seeds))
        return to_host(draw_by_mass(masses, engine.xp.asarray(shares)))


def _weighted(engine: Engine, errors: Array) -> Array:
    return errors if engine.weights is None else errors * engine.weights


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
    direct: list[int] = []
    streamed: list[int] = []
    for index, shard in shards.items():
        if request.own is None or index in request.own:
            home = shard.home if request.is_pass else None
            is_streamed = home is not None and home.gpu is not None and not home.is_resident
            (streamed if is_streamed else direct).append(index)
    yield from map_(lambda index: (index, shards[index].answer(request, index)), direct)
    if streamed:
        yield from _streamed_answers({index: shards[index] for index in streamed}, request)


def _streamed_answers(shards: dict[int, Shard], request: Request) -> Iterator[tuple[int, Any]]:
    home = next(iter(shards.values())).home
    assert home is not None
    parts = stream_to_card([stored(shard.rows) for shard in shards.values()])
    with on_card(home.gpu), closing(parts):
        for (index, shard), uploaded in zip(shards.items(), parts, strict=True):
            yield index, shard.answer(request, index, uploaded)
