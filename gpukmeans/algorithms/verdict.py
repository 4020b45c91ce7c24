"""Choosing k: the sharpest bend in the curve, of those whose clusters pass a test of separation."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from gpukmeans.algorithms.host_sample import HostSample
from gpukmeans.algorithms.knee import MIN_SHARPNESS, UNMISTAKABLE_SHARPNESS, Curve
from gpukmeans.algorithms.separation import Valley, find_valley, shoulder_evidence
from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Indices

Grade = Literal["clear", "weak", "none"]
Finding = Literal["apart", "overlap", "shoulder", "id", "nothing"]

# In standard errors. `python -m benchmarks clusters.verdicts` counts how often chance passes.
_WEAK_VALLEY, _CLEAR_VALLEY, _WEAK_SHOULDER = 2, 3, 4
_CLEAR_DEPTH = 1 / 3
"""Of a valley between equal Gaussians that are 3 σ apart."""
_MAX_RUNNERS_UP = 3
_MAX_STRAYS = 8


class Verdict(NamedTuple):
    k: int
    grade: Grade
    finding: Finding
    depth: float
    """Of the valleys between the clusters."""
    runners_up: tuple[int, ...]
    is_cut_short: bool
    """Whether the curve falls more steeply beyond the range."""
    strays: list[int]
    """Rows that lie far from the rest, the farthest first."""
    n_stray_clusters: int
    dominant: tuple[int, float] | None
    """A column that holds most of the variance, and its share."""


def judge(engine: Engine, curve: Curve, *, is_cosine: bool) -> Verdict:
    """From the exact fits, and samples on the host."""
    ks, draw = curve.ks, cache(partial(_draw, engine))
    sharpness = {k: curve.sharpness(k) for k in ks}
    beyond = curve.steepest([k for k in curve.inertias if k > ks[-1]])
    is_cut_short = beyond > 1.2 * curve.steepest(ks)

    tested: dict[int, tuple[Finding, Valley]] = {}
    for k in ks:
        # A bend may also hide in a gap, or lie beyond the range.
        if sharpness[k] >= MIN_SHARPNESS or curve.has_gaps or (is_cut_short and k == ks[-1]):
            tested[k] = _test(*_clustered(curve, k, draw), sharpness[k])

    def merit(k: int) -> tuple[float, int]:
        """Of groups within groups, with both bends unmistakable, the finer are meant."""
        # Clusters that lie apart are worth a somewhat sharper bend.
        is_apart = tested[k][0] == "apart" and sharpness[k] >= MIN_SHARPNESS
        return sharpness[k] * (1.5 if is_apart else 1), k

    passed = sorted((k for k in tested if tested[k][0] != "nothing"), key=merit, reverse=True)
    # Chance makes more bends at large k, which would move a mere guess with the range.
    k = passed[0] if passed else max(ks, key=lambda k: sharpness[k] / curve.n_real[k])
    finding, valley = tested.get(k, ("nothing", Valley()))
    is_cut_short |= bool(passed) and beyond > curve.steepest([k])

    sample, labels = _clustered(curve, k, draw)
    dominant = _dominant_column(sample, is_cosine)
    suspect = dominant[0] if dominant else 0 if engine.data.n_features == 1 else None
    if passed and suspect is not None and _is_split_by_id(sample, labels, suspect):
        finding = "id"
    is_clear = finding == "apart" and not (curve.has_gaps or is_cut_short)
    grade: Grade = "clear" if is_clear else "weak" if passed else "none"
    rivals = [j for j in passed[1:] if sharpness[j] >= sharpness[k] / 2 or curve.has_gaps]
    runners_up = tuple(rivals[:_MAX_RUNNERS_UP])
    strays = _stray_rows(engine, curve, k)
    return Verdict(
        k,
        grade,
        finding,
        valley.depth,
        runners_up,
        is_cut_short,
        strays,
        k - curve.n_real[k],
        dominant,
    )


def _draw(engine: Engine, size: int) -> HostSample:
    return HostSample.draw(engine.data, size).without_copies()


def _clustered(
    curve: Curve, k: int, draw: Callable[[int], HostSample]
) -> tuple[HostSample, Indices]:
    """A sample without the clusters of stray rows, and its labels."""
    # Over 128 rows a cluster, while the table of distances to the centres stays small.
    sample = draw(min(max(4096, 128 << k.bit_length()), 2**23 >> k.bit_length()))
    labels = sample.nearest(curve.centers[k])
    is_kept = curve.is_real[k][labels]
    return (sample, labels) if is_kept.all() else (sample.only(is_kept), labels[is_kept])


def _test(sample: HostSample, labels: Indices, sharpness: float) -> tuple[Finding, Valley]:
    valley = find_valley(sample, labels)
    # A dozen rows can't give more evidence than a weak valley, however far apart they lie.
    needed = _WEAK_VALLEY if sharpness >= UNMISTAKABLE_SHARPNESS else _CLEAR_VALLEY
    if valley.evidence >= needed and valley.depth >= _CLEAR_DEPTH:
        return "apart", valley
    if valley.evidence >= _WEAK_VALLEY:
        return "overlap", valley
    # An even split without a valley is that of any flat shape.
    is_lopsided = len(np.unique(labels)) == 2 and valley.balance < 0.5
    if is_lopsided and shoulder_evidence(sample, labels) >= _WEAK_SHOULDER:
        return "shoulder", valley
    return "nothing", valley


def _dominant_column(sample: HostSample, is_cosine: bool) -> tuple[int, float] | None:
    """One that outweighs the others together, and their mean thrice over."""
    squares = sample.mean_squares(is_centered=not is_cosine)
    column, n_others = int(squares.argmax()), np.count_nonzero(squares) - 1
    share = float(squares[column] / (squares.sum() or 1))
    return (column, share) if n_others > 0 and share > max(1 / 2, 3 / (3 + n_others)) else None


def _is_split_by_id(sample: HostSample, labels: Indices, column: int) -> bool:
    """Ids come in batches, which are true clusters. But no other column shows them."""
    values = sample.columns(np.array([column]))
    is_whole = (values == values.round()).all() and abs(values).max() < 2**63
    if not is_whole or len(np.unique(values)) < max(0.9 * len(values), 30):
        return False
    means = HostSample(sample.means(labels), sample.members(labels).sum(axis=1))
    between, total = (own.mean_squares(is_centered=True) for own in (means, sample))
    return not np.delete(between > total / 2, column).any()


def _stray_rows(engine: Engine, curve: Curve, k: int) -> list[int]:
    """Those with a cluster of their own, or twice as far from the others' centres as the rest."""
    centers, is_real = curve.centers[k], curve.is_real[k]
    assignment = engine.assignment(real := engine.xp.asarray(centers[is_real]))
    assignment.step(real)
    far = assignment.farthest(min(_MAX_STRAYS, curve.n_rows // 5) + 1)
    if not len(far):
        return []
    rows = HostSample(to_host(engine.data.take(far)).astype(np.float64), np.ones(len(far)))
    squares = rows.squared_distances(centers)
    from_real = squares[is_real].min(axis=0)
    is_stray = ~is_real[squares.argmin(axis=0)]
    for gap in np.flatnonzero(from_real[:-1] > 4 * from_real[1:]):
        is_stray[: gap + 1] = True
    return to_host(far)[is_stray].tolist()
