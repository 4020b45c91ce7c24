"""What `verbose` prints."""

from collections.abc import Generator

from gpukmeans.algorithms.lloyd import Iteration
from gpukmeans.algorithms.restarts import Clustering, Event, Plan, Start
from gpukmeans.engines.base import Engine


def with_progress(
    events: Generator[Event, None, Clustering], engine: Engine, plan: Plan
) -> Generator[Event, None, Clustering]:
    """Pass a fit's events on, printing scikit-learn's lines."""
    while True:
        try:
            event = next(events)
        except StopIteration as end:
            return end.value
        if isinstance(event, Start):
            print("Initialization complete")
        elif isinstance(event, Iteration):
            number = event.number - 1
            print(f"Iteration {number}, inertia {engine.inertia(engine.centers, engine.labels)}.")
            if event.stop == "strict":
                print(f"Converged at iteration {number}: strict convergence.")
            elif event.stop == "tolerance":
                print(
                    f"Converged at iteration {number}: center shift {event.shift} "
                    f"within tolerance {plan.tolerance}."
                )
        yield event
