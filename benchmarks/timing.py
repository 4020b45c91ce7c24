"""Timing calls against each other: warmed up, interleaved, and each on an idle machine."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.suite import Entry, Options, Race, Role

SHORTEST_SAMPLE = 0.03
"""Seconds. A shorter call is timed in a loop."""
OUT_OF_REACH = 1.5
"""A call this many times slower than the best peer isn't repeated: no ratio depends on it."""
LONG_CALL = 5.0
"""Seconds. A longer call isn't repeated unless it is the race's subject, nor an approximate one."""


class Runner(NamedTuple):
    name: str
    role: Role
    call: Callable[[], Any]
    """The public call. It returns only once the device has finished."""
    judge: Callable[[Any], dict[str, float]] = lambda result: {}
    """The quality of what `call` returned. It isn't timed."""
    warm_up: Callable[[], Any] | None = None
    """A cheaper call that pays the first-call costs, if there is one."""


def race(name: str, runners: Iterable[Runner], options: Options) -> Race:
    """Time the runners in turn, round after round. One that fails is out, with its message."""
    entered = [runner for runner in runners if options.wants(runner.name)]
    result = Race(name, {runner.name: Entry(runner.role) for runner in entered})
    for round_ in range(options.repeats):
        for runner in entered:
            entry = result.entries[runner.name]
            if round_ > 0 and not _is_worth_repeating(result, runner.name):
                continue
            with _noting_failure(entry):
                if round_ == 0:
                    (runner.warm_up or runner.call)()
                seconds, returned = _time(runner.call)
                entry.runs.append(seconds)
                if round_ == 0:
                    entry.quality = runner.judge(returned)
                del returned
    return result


def median_seconds(options: Options, *calls: Callable[[], Any]) -> list[float]:
    """For comparing our own calls with each other."""
    runs: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    for _ in range(options.repeats):
        for call, samples in zip(calls, runs, strict=True):
            samples.append(_time(call)[0])
    return [Entry("ours", samples).seconds for samples in runs]


def _is_worth_repeating(result: Race, name: str) -> bool:
    entry = result.entries[name]
    if entry.error:
        return False
    if name == result.subject or entry.seconds < 5 * SHORTEST_SAMPLE:
        return True
    if entry.role == "approximate" or entry.seconds > LONG_CALL:
        return False
    return (result.speedup(name) or 1) > 1 / OUT_OF_REACH


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        entry.runs.clear()
        entry.error = " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _time(call: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect(1)
    _wait_for_idle_threads()
    start = time.perf_counter()
    returned = call()
    seconds = time.perf_counter() - start
    if seconds < SHORTEST_SAMPLE:
        n_calls = math.ceil(SHORTEST_SAMPLE / seconds)
        start = time.perf_counter()
        for _ in range(n_calls):
            call()
        seconds = (time.perf_counter() - start) / n_calls
    return seconds, returned


def _wait_for_idle_threads(glance: float = 0.01, n_glances: int = 50) -> None:
    """OpenMP, BLAS and TBB threads spin after a call, and would slow the next contender."""
    for _ in range(n_glances):
        before = time.process_time()
        time.sleep(glance)
        if time.process_time() - before < glance / 10:
            return
