"""Mini-batch k-means (Sculley, 2010): each centre is the running mean of the rows that it won."""

from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple

import numpy as np

from gpukmeans.algorithms.coreset import ROUGHLY, WIDE
from gpukmeans.algorithms.lloyd import converge, total_shift
from gpukmeans.algorithms.review import swap, with_far_rows
from gpukmeans.core.arrays import convert, module_of, to_host, widened_on_gpu
from gpukmeans.core.interfaces import BatchMeans, Engine
from gpukmeans.core.sampling import spread_shares
from gpukmeans.core.types import Floats, Matrix

_STEPS_PER_REVIEW = 32
_PASSES_TO_FILL = 300
_VALUES_AHEAD = 2**22
"""Remote rows are fetched for many steps at once. Drawing one takes the memory of 8 values."""


class Running(NamedTuple):
    """What one step hands to the next. No step writes to these arrays."""

    centers: Matrix
    means: Matrix
    """The centres before rounding or scaling."""
    counts: Floats
    """The weight that each centre has won so far."""


class Schedule(NamedTuple):
    batch_size: int
    n_steps: int
    tolerance: float
    """On one step's total squared shift; 0 turns the test off."""
    max_no_improvement: int | None
    reassignment_ratio: float
    enough_steps: float = np.inf


class Batch(NamedTuple):
    """One step of a fit."""

    number: int
    """From 1."""
    running: Running
    inertia: float
    """The batch's mean inertia before the move."""
    smoothed_inertia: float
    stop: Literal["tolerance", "no improvement", "enough rows"] | None


def draw_rows(engine: Engine, count: int, rng: np.random.RandomState) -> Engine:
    """An engine over rows drawn by weight, with replacement. They then count alike."""
    return engine.subset(engine.data.draw(engine.xp.asarray(rng.random_sample(count))))


def start_polished(
    engine: Engine, sample: Engine, centers: Matrix, schedule: Schedule
) -> tuple[Running, Schedule]:
    """For centres that are polished on `sample`.

    What is left to gain is below the noise in the batches' inertias. So each step of patience
    buys rows instead: 100 for each cluster, or a tenth of all.
    """
    weights = sample.batch_means(centers).weights
    # The centres fit the sample's rows too well for those to count in full.
    counts = weights * (sample.data.n_rows / 4 / weights.sum())
    if schedule.max_no_improvement is not None:
        n_rows = schedule.max_no_improvement * min(100 * len(centers), engine.data.n_rows / 10)
        enough_steps = n_rows / schedule.batch_size
        schedule = schedule._replace(max_no_improvement=None, enough_steps=enough_steps)
    return Running(centers, centers, counts), schedule


def learn(
    batch: Engine, running: Running, number: int, ratio: float, found: BatchMeans | None = None
) -> tuple[Running, BatchMeans]:
    """Step `number`: move each centre towards the mean of its rows in `batch`, which may already
    have been `found`. `ratio` is the `reassignment_ratio`."""
    found = found or batch.batch_means(running.centers)
    counts = running.counts + found.weights
    is_adaptive = ratio > 0 and len(counts) > 1
    if is_adaptive and not counts.all():
        found = batch.batch_means(with_far_rows(batch, running.centers, counts == 0))
        counts = running.counts + found.weights
    # Early rows met poorer centres. At half their count, the t-th of equal batches weighs t.
    totals = running.counts / 2 + found.weights if is_adaptive else counts
    means = _blend(running.means, found, found.weights / (totals + (totals == 0)))
    if is_adaptive and _is_review_due(number, means, counts, ratio):
        swap(batch, means, counts)
    return Running(batch.as_centers(means), means, counts), found


def _blend(means: Matrix, found: BatchMeans, rates: Floats) -> Matrix:
    """New means, in float64 unless they are wide: late steps are below float32's resolution."""
    xp = module_of(means)
    dtype = found.means.dtype if means.shape[1] > WIDE else np.float64
    # Not c + rate (mean − c), which would lose a mean that is small beside the centre.
    kept, shares = xp.asarray((1 - rates).astype(dtype)[:, None]), xp.asarray(rates)
    blend = convert(widened_on_gpu(means) * widened_on_gpu(kept), dtype, copy=False)
    if found.cells is None:
        terms = widened_on_gpu(found.means) * shares[:, None]
        terms += widened_on_gpu(blend)
        return convert(terms, dtype, copy=False)
    clusters, columns = found.cells
    cells = clusters.astype(np.int64) * means.shape[1] + columns
    terms = widened_on_gpu(found.means) * shares.take(clusters) + widened_on_gpu(blend.take(cells))
    blend.reshape(-1)[cells] = convert(terms, dtype, copy=False)
    return blend


def _is_review_due(number: int, means: Matrix, counts: Floats, ratio: float) -> bool:
    """Each time that the steps double, and at even intervals while a centre is starved."""
    if len(counts) < 3 or number < (8 if means.shape[1] <= WIDE else _STEPS_PER_REVIEW):
        return False
    if number.bit_count() == 1:
        return True
    return number % _STEPS_PER_REVIEW == 0 and counts.min() < ratio * counts.max()


def _batches(engine: Engine, schedule: Schedule, start: float) -> Iterator[Engine]:
    """One evenly spread sequence, so that few rows repeat until all have had their turn."""
    data, size = engine.data, schedule.batch_size
    n_ahead = max(_VALUES_AHEAD // (size * (data.n_features + 8)), 1) if data.is_remote else 1
    spread = spread_shares(size + 1)
    for first in range(0, schedule.n_steps, n_ahead):
        shares = []
        for _ in range(min(n_ahead, schedule.n_steps - first)):
            shares.append((start + spread[:-1]) % 1)
            start = (start + spread[-1]) % 1
        indices = data.draw(engine.xp.asarray(np.concatenate(shares)))
        if len(shares) == 1:
            yield engine.subset(indices)
        else:
            yield from map(engine.over, np.split(data.take(indices), len(shares)))


def minibatches(
    engine: Engine, running: Running, schedule: Schedule, rng: np.random.RandomState
) -> Generator[Batch, None, None]:
    """Yield each step, until the centres or the smoothed inertia settle, or the steps run out."""
    smoothing = min(2 * schedule.batch_size / (engine.data.n_rows + 1), 1)
    smoothed, lowest, n_stalled = np.nan, np.inf, 0
    for number, batch in enumerate(_batches(engine, schedule, rng.random_sample()), 1):
        before = running.centers
        found = batch.batch_means(before)
        inertia = found.inertia() / batch.data.n_rows
        running = learn(batch, running, number, schedule.reassignment_ratio, found)[0]
        # The first batch measures the seeding rather than the fit, so the average starts after it.
        smoothed = inertia if number <= 2 else smoothed + smoothing * (inertia - smoothed)
        step = Batch(number, running, inertia, smoothed, None)
        if number > 1:
            lowest, n_stalled = (smoothed, 0) if smoothed < lowest else (lowest, n_stalled + 1)
            # The discount lengthens each step by this much, which shouldn't delay the stop.
            tolerance = schedule.tolerance * (2 * number / (number + 1)) ** 2
            if tolerance and total_shift(before, running.centers) <= tolerance:
                step = step._replace(stop="tolerance")
            elif (
                schedule.max_no_improvement is not None and n_stalled >= schedule.max_no_improvement
            ):
                step = step._replace(stop="no improvement")
        if not step.stop and number >= schedule.enough_steps:
            step = step._replace(stop="enough rows")
        yield step
        if step.stop:
            return


def fill(engine: Engine, witnesses: Engine, running: Running, ratio: float) -> tuple[Running, int]:
    """Lloyd's loop, if a cluster has no row and `ratio` allows. Also gives how many then have rows.

    The `witnesses` are a few of the rows, which mostly spare a look at all.
    """
    for rows in dict.fromkeys([witnesses, engine]):
        n_filled = int(np.count_nonzero(rows.batch_means(running.centers).weights))
        if n_filled == len(running.counts) or (rows is engine and ratio == 0):
            return running, n_filled
    assignment = engine.assignment(running.centers)
    run = converge(assignment, running.centers, _PASSES_TO_FILL, ROUGHLY)
    weights = to_host(assignment.cluster_weights())
    counts = weights * running.counts.sum() / weights.sum()
    return Running(run.centers, run.centers, counts), run.n_filled
