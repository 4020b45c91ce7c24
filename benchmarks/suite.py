"""What a suite is made of. A new file in this package adds one like this:

    @step("cosine", workloads=parse("embeddings"))
    def fit(workload: Workload, options: Options) -> Iterator[Row]:
        '''The method, which is printed above the table.'''
        yield race(str(workload), [Runner("cpu", "ours", call, judge), ...], options)

A step without workloads takes the options alone. A suite runs its steps in the order of their
definition. Every module here is imported at start, so optional packages load inside functions.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from benchmarks.workloads import Workload

Role = Literal["ours", "peer", "approximate"]


class Options(NamedTuple):
    scale: float = 1.0
    """Of the row counts. A step's own workloads arrive scaled."""
    repeats: int = 3
    contenders: Sequence[str] = ()
    """None named means all."""
    data: Path | None = None
    """A folder of labelled sets."""

    def wants(self, contender: str) -> bool:
        return not self.contenders or contender in self.contenders


@dataclass
class Entry:
    """One contender's part in a race."""

    role: Role
    runs: list[float] = field(default_factory=list)
    """Seconds a call."""
    quality: dict[str, float] = field(default_factory=dict)
    """Such as "inertia", "wrong" and "iterations"."""
    error: str | None = None

    @property
    def seconds(self) -> float:
        return median(self.runs)


@dataclass
class Race:
    """The same job, timed for each contender. The ratio is that of the first of ours."""

    name: str
    entries: dict[str, Entry]

    def finishers(self, role: Role) -> dict[str, float]:
        return {
            name: entry.seconds
            for name, entry in self.entries.items()
            if entry.role == role and entry.runs
        }

    @property
    def subject(self) -> str | None:
        return next((name for name, entry in self.entries.items() if entry.role == "ours"), None)

    @property
    def best_peer(self) -> str | None:
        peers = self.finishers("peer")
        return min(peers, key=peers.__getitem__, default=None)

    def speedup(self, name: str | None) -> float | None:
        """How many times faster than the best peer a contender was, if both ran."""
        if name not in self.entries or not self.entries[name].runs or self.best_peer is None:
            return None
        return self.entries[self.best_peer].seconds / self.entries[name].seconds


@dataclass
class Figure:
    """One measured number, and its target if it has one."""

    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None


Row = Race | Figure
Measure = Callable[..., Iterator[Row]]


class Step(NamedTuple):
    measure: Measure
    workloads: Sequence[Workload]
    needs_gpu: bool

    @property
    def method(self) -> str:
        return " ".join((inspect.getdoc(self.measure) or "").split())


SUITES: dict[str, list[Step]] = {}


def step(
    suite: str, workloads: Sequence[Workload] = (), *, needs_gpu: bool = False
) -> Callable[[Measure], Measure]:
    """Add the decorated function to a suite, to be called for each workload, or once."""

    def register(measure: Measure) -> Measure:
        SUITES.setdefault(suite, []).append(Step(measure, workloads, needs_gpu))
        return measure

    return register
