"""Timing calls against each other: warmed up, interleaved, and each on an idle machine."""

import gc
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.machine import count_cores
from benchmarks.suite import Entry, Options, Race

SHORTEST_SAMPLE = 0.03
"""Seconds. A shorter call is timed in a loop."""
OUT_OF_REACH = 1.5
"""A call this many times slower than the best peer isn't repeated: no ratio depends on it."""
LONG_CALL = 5.0
"""Seconds. A longer call isn't repeated unless it is the race's subject, nor an approximate one."""

Call = Callable[[Contender], Any]


def race(
    title: str,
    names: Iterable[str],
    options: Options,
    call: Call,
    judge: Callable[[Any], dict[str, float]] | None = None,
    warm_up: Call | None = None,
    peer_warm_up: Call | None = None,
) -> Race:
    """Time the contenders in turn, round after round. One that fails is out, with its message.

    `call` returns only once the device has finished, and `judge` gives the quality of what it
    returned. A cheaper call may pay the first-call costs: `warm_up` for all, or `peer_warm_up`
    where we need the real one, since our choice of engine goes by the number of rows.
    """
    entries = {name: Entry(CONTENDERS[name].role) for name in options.entrants(names)}
    result = Race(title, entries, count_cores())
    for round_ in range(options.repeats):
        for name, entry in entries.items():
            if round_ > 0 and not _is_worth_repeating(result, name):
                continue
            contender = CONTENDERS[name]
            try:
                if round_ == 0:
                    cheaper = warm_up if contender.is_ours else peer_warm_up or warm_up
                    (cheaper or call)(contender)
                seconds, returned = time_once(partial(call, contender))
                entry.runs.append(seconds)
                if round_ == 0 and judge:
                    entry.quality = judge(returned)
                del returned
            except Exception as error:
                entry.runs.clear()
                entry.error = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return result


def median_seconds(options: Options, *calls: Callable[[], Any]) -> list[float]:
    """For comparing our own calls with each other."""
    runs: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    for _ in range(options.repeats):
        for call, samples in zip(calls, runs, strict=True):
            samples.append(time_once(call)[0])
    return [median(samples) for samples in runs]


def _is_worth_repeating(result: Race, name: str) -> bool:
    entry = result.entries[name]
    if entry.error:
        return False
    if name == result.subject or entry.seconds < 5 * SHORTEST_SAMPLE:
        return True
    if entry.role == "approximate" or entry.seconds > LONG_CALL:
        return False
    return (result.speedup(name) or 1) > 1 / OUT_OF_REACH


def time_once(call: Callable[[], Any]) -> tuple[float, Any]:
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
