"""Choosing k: the sharpest bend in the curve, of those whose clusters pass a test of separation."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from gpukmeans.algorithms.host_sample import HostSample
from gpukmeans.algorithms.knee import ENOUGH_ROWS, MIN_SHARPNESS, UNMISTAKABLE_SHARPNESS, Curve
from gpukmeans.algorithms.separation import Valley, find_valleys, shoulder_evidence
from gpukmeans.algorithms.strays import Strays, find_strays
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.types import Indices

Grade = Literal["clear", "weak", "none"]
Finding = Literal["apart", "unbent", "few", "partial", "shoulder", "group", "id", "nothing"]

# In standard errors. `python -m benchmarks clusters.verdicts` counts how often chance passes.
_WEAK_VALLEY, _CLEAR_VALLEY, _PLAIN_VALLEY, _WEAK_SHOULDER = 2, 3, 4, 4
_CLEAR_DEPTH = 1 / 3
"""Of a valley between equal Gaussians that are 3 σ apart."""
_UNBENT_DEPTH = 1 / 2
"""Directions that are spread evenly around a circle give a third."""
_APART_WORTH = 1.5
"""Clusters that lie apart are worth a bend that is so much sharper."""
_PLAIN_MERIT = _APART_WORTH * MIN_SHARPNESS
_MAX_UNBENT_TESTS = 20
_MAX_RUNNERS_UP = 3


class Dominant(NamedTuple):
    """A column that holds most of the variance."""

    column: int
    share: float
    is_like_id: bool


class Verdict(NamedTuple):
    k: int
    grade: Grade
    finding: Finding
    depth: float
    """Of the valleys between the clusters."""
    runners_up: tuple[int, ...]
    is_cut_short: bool
    """Whether the curve falls more steeply beyond the range, to clusters that lie apart."""
    strays: Strays
    n_stray_clusters: int
    dominant: Dominant | None


class _Candidate(NamedTuple):
    """They sort by merit. Of groups within groups, with both bends unmistakable, the finer win."""

    merit: tuple[float, float]
    k: int
    finding: Finding
    depth: float


def judge(engine: Engine, curve: Curve, *, is_cosine: bool) -> Verdict:
    """From the exact fits, and samples on the host."""
    clustered = partial(_clustered, curve, cache(partial(_draw, engine)))
    passed = _find_candidates(curve, clustered)
    if passed:
        _, k, finding, depth = passed[0]
    else:
        # Chance makes more bends at large k, which would move a mere guess with the range.
        k = max(curve.ks, key=lambda k: curve.sharpness(k) / curve.n_real[k])
        finding, depth = "nothing", 0
    # Chance also makes the curve steep, so the clusters beyond the range must lie apart too.
    steeper = (j for j in curve.inertias if j > curve.ks[-1] and curve.slope(j) > curve.slope(k))
    is_cut_short = any(_is_apart(find_valleys(*clustered(j))[0]) for j in steeper)

    sample, labels = clustered(k)
    dominant = _dominant_column(sample, is_cosine)
    suspect = dominant.column if dominant else 0 if engine.data.n_features == 1 else None
    if passed and suspect is not None and _is_split_by_id(sample, labels, suspect):
        finding = "id"
    least_sharpness = 0 if curve.has_gaps else max(curve.sharpness(k) / 2, MIN_SHARPNESS)
    rivals = [other.k for other in passed[1:] if curve.sharpness(other.k) >= least_sharpness]

    strays = find_strays(engine, curve, k, has_clusters=bool(passed))
    if strays.group_k is not None:
        k, finding = strays.group_k, finding if passed else "group"
    is_clear = finding in ("apart", "group") and not (curve.has_gaps or is_cut_short)
    grade: Grade = "clear" if is_clear else "none" if finding == "nothing" else "weak"
    runners_up = tuple(j for j in rivals if j != k)[:_MAX_RUNNERS_UP]
    n_stray_clusters = k - curve.n_real[k]
    return Verdict(
        k, grade, finding, depth, runners_up, is_cut_short, strays, n_stray_clusters, dominant
    )


def _find_candidates(
    curve: Curve, clustered: Callable[[int], tuple[HostSample, Indices]]
) -> list[_Candidate]:
    """The ks with signs of clusters, the best first. No merit depends on the range."""
    valleys = cache(lambda k: find_valleys(*clustered(k)))
    # A bend may hide in a gap.
    bent = [k for k in curve.ks if curve.sharpness(k) >= MIN_SHARPNESS or curve.has_gaps]
    passed = []
    for k in bent:
        valley, sharpness = valleys(k)[0], curve.sharpness(k)
        finding = _test(valley, sharpness)
        # An even split without a valley is that of any flat shape.
        is_lopsided = finding == "nothing" and curve.n_real[k] == 2 and valley.balance < 0.5
        if is_lopsided and shoulder_evidence(*clustered(k)) >= _WEAK_SHOULDER:
            finding = "shoulder"
        if finding != "nothing":
            merit = _merit(finding, valley, sharpness)
            passed.append(_Candidate((merit, 0), k, finding, valley.depth))

    # A wide group beside a narrow one makes no bend, and nor does a range that misses the bend.
    ks = [k for k in curve.ks if curve.n_rows >= ENOUGH_ROWS * k]
    if all(other.merit[0] <= _PLAIN_MERIT for other in passed):
        for k in {*ks[:_MAX_UNBENT_TESTS], *ks[-1:]}.difference(bent):
            if _is_apart(valley := valleys(k)[0], depth=_UNBENT_DEPTH):
                merit = _PLAIN_MERIT if valley.evidence >= _PLAIN_VALLEY else 1
                passed.append(_Candidate((merit, valley.depth), k, "unbent", valley.depth))
    if passed:
        return sorted(passed, reverse=True)

    # A small group gets its centre only once a large one has been cut into slices.
    for k in ks[:_MAX_UNBENT_TESTS]:
        if _is_apart(valley := valleys(k)[1], depth=_UNBENT_DEPTH):
            return [_Candidate((0, 0), k, "partial", valley.depth)]
    return []


def _merit(finding: Finding, valley: Valley, sharpness: float) -> float:
    if finding == "apart" and sharpness >= MIN_SHARPNESS:
        return _APART_WORTH * sharpness
    # With only one gap, the other clusters are slices, however sharp their bend.
    is_sliced = finding == "partial" and valley.depth <= 0
    return min(sharpness, 1) if is_sliced else sharpness


def _draw(engine: Engine, size: int) -> HostSample:
    return HostSample.draw(engine.data, size).without_copies()


def _clustered(
    curve: Curve, draw: Callable[[int], HostSample], k: int
) -> tuple[HostSample, Indices]:
    """A sample without the clusters of stray rows, and its labels."""
    # Over 128 rows a cluster, while the table of distances to the centres stays small.
    sample = draw(min(max(4096, 128 << k.bit_length()), 2**23 >> k.bit_length()))
    labels = sample.nearest(curve.centers[k])
    is_kept = curve.is_real[k][labels]
    return (sample, labels) if is_kept.all() else (sample.only(is_kept), labels[is_kept])


def _is_apart(valley: Valley, evidence: float = _CLEAR_VALLEY, depth: float = _CLEAR_DEPTH) -> bool:
    return valley.evidence >= evidence and valley.depth >= depth


def _test(valley: Valley, sharpness: float) -> Finding:
    # A dozen rows can't give more evidence than a weak valley, however far apart they lie.
    if _is_apart(valley, _WEAK_VALLEY if sharpness >= UNMISTAKABLE_SHARPNESS else _CLEAR_VALLEY):
        return "apart"
    if _is_apart(valley, _WEAK_VALLEY):
        return "few"
    return "partial" if valley.evidence >= _WEAK_VALLEY else "nothing"


def _dominant_column(sample: HostSample, is_cosine: bool) -> Dominant | None:
    """One that outweighs the others together, and their mean thrice over."""
    squares = sample.mean_squares(is_centered=not is_cosine)
    column, n_others = int(squares.argmax()), np.count_nonzero(squares) - 1
    share = float(squares[column] / (squares.sum() or 1))
    if n_others < 1 or share <= max(1 / 2, 3 / (3 + n_others)):
        return None
    return Dominant(column, share, _is_like_id(sample, column))


def _is_like_id(sample: HostSample, column: int) -> bool:
    values = sample.columns(np.array([column]))
    is_whole = (values == values.round()).all() and abs(values).max() < 2**63
    return bool(is_whole) and len(np.unique(values)) >= max(0.9 * len(values), 30)


def _is_split_by_id(sample: HostSample, labels: Indices, column: int) -> bool:
    """Ids come in batches, which are true clusters. But no other column shows them."""
    if not _is_like_id(sample, column):
        return False
    means = HostSample(sample.means(labels), sample.members(labels).sum(axis=1))
    between, total = (own.mean_squares(is_centered=True) for own in (means, sample))
    return not np.delete(between > total / 2, column).any()
