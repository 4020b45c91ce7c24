"""Mini-batch k-means (Sculley, 2010): each centre is the running mean of the rows that it won."""

from collections.abc import Generator
from typing import Literal, NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Tolerance, finish, lloyd
from gpukmeans.algorithms.refine import record, refine
from gpukmeans.algorithms.seeding import random_rows
from gpukmeans.engines.arrays import Array, convert, to_host, widened_on_gpu
from gpukmeans.engines.base import Engine
from gpukmeans.engines.distances import paired_distances

_ROWS_TO_POLISH_A_CENTER = 32
_PASSES_TO_POLISH = 50


class Running(NamedTuple):
    """What one step hands to the next."""

    centers: Array
    means: Array
    """The centres before rounding, in float64: late steps are below float32's resolution."""
    counts: np.ndarray
    """The weight that each centre has won so far."""
    n_unchecked: int
    """Rows seen since starved centres were last looked for."""


class Schedule(NamedTuple):
    batch_size: int
    n_steps: int
    tolerance: float
    """On one step's total squared shift; 0 turns the test off."""
    max_no_improvement: int | None
    reassignment_ratio: float


class Batch(NamedTuple):
    """One step of a fit."""

    number: int
    """From 1."""
    running: Running
    error: float
    """The batch's mean inertia before the move."""
    smoothed_error: float
    stop: Literal["tolerance", "no improvement"] | None


def start_running(centers: Array) -> Running:
    return Running(centers, convert(centers, np.float64), np.zeros(len(centers)), 0)


def draw_rows(engine: Engine, count: int, rng: np.random.RandomState) -> Engine:
    """An engine over rows drawn by weight, with replacement. They then count alike."""
    return engine.subset(engine.draw_by_weight(engine.xp.asarray(rng.random_sample(count))))


def polish(engine: Engine, centers: Array, rng: np.random.RandomState) -> Array:
    """Iterate and refine on a sample, where it is a small part of the rows.

    Batches only ever move a centre a little, so they keep the seeding's local optimum.
    """
    size = _ROWS_TO_POLISH_A_CENTER * len(centers)
    if 8 * size > engine.n_rows:
        return centers
    sample = draw_rows(engine, size, rng)
    run = finish(lloyd(sample, centers, _PASSES_TO_POLISH, Tolerance(0)))
    return finish(refine(sample, record(sample, run), _PASSES_TO_POLISH, Tolerance(0))).centers


def learn(
    batch: Engine, running: Running, reassignment_ratio: float, rng: np.random.RandomState
) -> Running:
    """Move each centre towards the mean of its rows in `batch`, which then holds their labels."""
    batch_means = widened_on_gpu(batch.reassign(running.centers).means)
    won = to_host(batch.cluster_weights()) * batch.weight_scale
    counts = running.counts + won
    rates = batch.xp.asarray(won / np.where(counts > 0, counts, 1))[:, None]
    # Not c + rate (mean − c), which would lose a mean that is small beside the centre.
    means = running.means * (1 - rates) + batch_means * rates
    n_unchecked = running.n_unchecked + batch.n_rows
    if running.counts.all() and n_unchecked < 10 * len(means):
        return Running(batch.as_centers(means), means, counts, n_unchecked)

    n_starved = np.count_nonzero(counts < reassignment_ratio * counts.max())
    if n_moved := min(int(n_starved), batch.n_present // 2, len(means) - 1):
        order = counts.argsort(kind="stable")
        rows = batch.take(random_rows(batch, n_moved, rng))
        means[batch.xp.asarray(order[:n_moved])] = widened_on_gpu(rows)
        # With the least count of the others, they aren't at once taken for starved again.
        counts[order[:n_moved]] = counts[order[n_moved]]
    return Running(batch.as_centers(means), means, counts, 0)


def minibatches(
    engine: Engine, centers: Array, schedule: Schedule, rng: np.random.RandomState
) -> Generator[Batch, None, None]:
    """Yield each step, until the centres or the smoothed error settle, or the steps run out."""
    running = start_running(centers)
    smoothing = min(2 * schedule.batch_size / (engine.n_rows + 1), 1)
    smoothed, lowest, n_stalled = np.nan, np.inf, 0
    for number in range(1, schedule.n_steps + 1):
        batch, before = draw_rows(engine, schedule.batch_size, rng), running.centers
        # A batch weighs in proportion to its number, since early ones met poorer centres.
        running = running._replace(counts=running.counts * (number - 1) / number)
        running = learn(batch, running, schedule.reassignment_ratio, rng)
        error = batch.inertia(before, batch.labels) / batch.n_rows
        # The first batch measures the seeding rather than the fit, so the average starts after it.
        smoothed = error if number <= 2 else smoothed + smoothing * (error - smoothed)
        step = Batch(number, running, error, smoothed, None)
        if number > 1:
            lowest, n_stalled = (smoothed, 0) if smoothed < lowest else (lowest, n_stalled + 1)
            # The discount lengthens each step by this much, which shouldn't delay the stop.
            tolerance = schedule.tolerance * (2 * number / (number + 1)) ** 2
            if tolerance and _shift(before, running.centers) <= tolerance:
                step = step._replace(stop="tolerance")
            elif (
                schedule.max_no_improvement is not None and n_stalled >= schedule.max_no_improvement
            ):
                step = step._replace(stop="no improvement")
        yield step
        if step.stop:
            return


def _shift(before: Array, after: Array) -> float:
    return float(paired_distances(before, after).sum())
