"""What `verbose` shows: a bar where somebody is watching, and lines for a log elsewhere."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gpukmeans.algorithms.lloyd import Clustering, Iteration
from gpukmeans.algorithms.minibatch import Batch, Schedule
from gpukmeans.algorithms.refine import Swap
from gpukmeans.algorithms.restarts import Event, Plan, Start
from gpukmeans.algorithms.seeding import Seeding


@contextmanager
def _watched_bar(**options: Any) -> Iterator[Any]:
    """A tqdm bar on a terminal or in a notebook, and otherwise None."""
    if "ipykernel" not in sys.modules and not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    with tqdm(**options) as bar:
        yield bar


def fit_with_progress(
    events: Generator[Event, None, Clustering], plan: Plan
) -> Generator[Event, None, Clustering]:
    """Pass a fit's events on, showing each."""
    with _watched_bar(desc="Seeding", total=plan.n_clusters, unit=" seeds") as bar:
        show = _print_line if bar is None else partial(_move_bar, bar)
        while True:
            try:
                event = next(events)
            except StopIteration as end:
                if bar is not None:
                    bar.set_postfix_str(f"inertia {end.value.inertia:.6g}", refresh=False)
                return end.value
            show(event, plan)
            yield event
            del event  # and its assignment, before the next start is seeded


def _move_bar(bar: Any, event: Event, plan: Plan) -> None:
    def start_stage(name: str, total: int | None, unit: str) -> None:
        bar.desc, bar.total, bar.unit, bar.postfix = name, total, unit, None
        bar.reset()

    if isinstance(event, Seeding):
        if bar.total is None:
            start_stage("Seeding", plan.n_clusters, " seeds")
        bar.update()
    elif isinstance(event, Start):
        name = f"Start {event.restart + 1} of {plan.n_init}" if plan.n_init > 1 else "Fitting"
        start_stage(name, None, " passes")
    elif isinstance(event, Iteration):
        bar.set_postfix_str(f"{event.n_changed:,} rows changed", refresh=False)
        bar.update()
    else:
        bar.set_postfix_str(f"swapped centres, inertia {event.after.inertia:.6g}")


def _print_line(event: Event, plan: Plan) -> None:
    """In scikit-learn's words, which programs may look for."""
    if isinstance(event, Start):
        print("Initialization complete")
    elif isinstance(event, Swap):
        print(f"Swapped centers, inertia {event.after.inertia}.")
    elif isinstance(event, Iteration):
        number, held = event.number - 1, event.assignment
        print(f"Iteration {number}, inertia {held.engine.inertia(held.centers, held.labels)}.")
        if event.stop == "strict":
            print(f"Converged at iteration {number}: strict convergence.")
        elif event.stop == "tolerance" and event.shift > plan.tolerance.shift:
            print(f"Converged at iteration {number}: inertia saved within tolerance.")
        elif event.stop == "tolerance":
            print(
                f"Converged at iteration {number}: center shift {event.shift} "
                f"within tolerance {plan.tolerance.shift}."
            )


def batches_with_progress(
    steps: Iterator[Batch], schedule: Schedule
) -> Generator[Batch, None, None]:
    """Pass a mini-batch fit's steps on, showing each."""
    reasons = {
        "tolerance": "small centers change",
        "no improvement": "lack of improvement in inertia",
        "enough rows": "enough rows for each center",
    }
    with _watched_bar(desc="Fitting", total=schedule.n_steps, unit=" batches") as bar:
        for step in steps:
            place = f"step {step.number}/{schedule.n_steps}"
            if bar is not None:
                bar.set_postfix_str(f"mean inertia {step.smoothed_inertia:.6g}", refresh=False)
                bar.update()
            else:
                inertias = (
                    f"mean batch inertia: {step.inertia}, ewa inertia: {step.smoothed_inertia}"
                )
                print(f"Minibatch {place}: {inertias}")
                if step.stop:
                    print(f"Converged ({reasons[step.stop]}) at {place}")
            yield step


@contextmanager
def sweep_progress(n_fits: int, *, verbose: bool) -> Iterator[Callable[[Clustering], None]]:
    """Give a function to call with each fit of a sweep."""
    if not verbose:
        yield lambda _: None
        return
    with _watched_bar(desc="Sweeping k", total=n_fits, unit=" fits") as bar:

        def show(fit: Clustering) -> None:
            if bar is None:
                print(f"Clusters {len(fit.centers)}, inertia {fit.inertia}.")
            else:
                bar.set_postfix_str(f"k={len(fit.centers)}, inertia {fit.inertia:.6g}", False)
                bar.update()

        yield show
