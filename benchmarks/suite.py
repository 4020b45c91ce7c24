"""What a suite is made of. A new file in `suites` adds one like this:

    @step("transform", "pixels", "mixture:50000x8:k=20")
    def fit_transform(workload: Workload, options: Options) -> Iterator[Row]:
        '''The method, which is printed above the table.'''
        X = workload.rows()

        def call(contender: Contender) -> np.ndarray:
            return contender.call("KMeans", workload.k).fit_transform(X)

        yield race(str(workload), ["cpu", "sklearn"], options, call)

A step without workloads takes the options alone. A suite runs its steps in the order of their
definition, and needs a GPU if its name starts with "gpu". `races` has the common races.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS, Role
from benchmarks.jobs import Job
from benchmarks.workloads import Workload, parse


class Options(NamedTuple):
    scale: float = 1.0
    """Of the row counts. A step's own workloads arrive scaled."""
    repeats: int = 3
    contenders: Sequence[str] = ()
    """None named means all."""

    def entrants(self, names: Iterable[str], job: Job | None = None) -> list[str]:
        """Those of the contenders that are wanted, can run here, and take the job."""
        wanted = (name for name in names if not self.contenders or name in self.contenders)
        here = (name for name in wanted if CONTENDERS[name].is_available)
        return [name for name in here if job is None or CONTENDERS[name].takes(job)]


@dataclass
class Entry:
    """One contender's part in a race."""

    role: Role
    runs: list[float] = field(default_factory=list)
    """Seconds a call."""
    quality: dict[str, float] = field(default_factory=dict)
    """Any of "inertia", "wrong" and "iterations"."""
    error: str | None = None

    @property
    def seconds(self) -> float:
        return median(self.runs)


@dataclass
class Race:
    """The same job, timed for each contender. The ratio is that of the first of ours."""

    name: str
    entries: dict[str, Entry]
    n_cores: int | None = None

    @property
    def finishers(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if entry.runs}

    @property
    def subject(self) -> str | None:
        return next((name for name, entry in self.entries.items() if entry.role == "ours"), None)

    @property
    def peers(self) -> list[str]:
        return [name for name, entry in self.finishers.items() if entry.role == "peer"]

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=lambda name: self.entries[name].seconds, default=None)

    def speedup(self, name: str | None) -> float | None:
        """How many times faster than the best peer a contender was, if both ran."""
        if name not in self.finishers or self.best_peer is None:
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
    suite: str
    measure: Measure
    workloads: list[Workload]

    def __str__(self) -> str:
        return f"{self.suite}.{self.measure.__name__}"

    @property
    def method(self) -> str:
        return " ".join((inspect.getdoc(self.measure) or "").split())

    @property
    def needs_gpu(self) -> bool:
        return self.suite.startswith("gpu")

    def takes(self, workload: Workload) -> bool:
        return any(own.kind.form == workload.kind.form for own in self.workloads)


STEPS: list[Step] = []


def step(suite: str, *workloads: str) -> Callable[[Measure], Measure]:
    """Add the decorated function to a suite, to be called for each workload, or once."""

    def register(measure: Measure) -> Measure:
        STEPS.append(Step(suite, measure, parse(*workloads)))
        return measure

    return register
