"""An elbow's verdict in words, and its table as text and as HTML."""

from html import escape
from typing import Any, Protocol

import narwhals as nw
import numpy as np

from gpukmeans.algorithms.verdict import Grade, Verdict
from gpukmeans.api.kmeans import KMeans
from gpukmeans.core.messages import quoted, shortened
from gpukmeans.core.types import Floats
from gpukmeans.inputs.data import is_dask
from gpukmeans.inputs.tables import column_name

_HEADLINES = {
    "clear": "Clear elbow at k={}.",
    "weak": "No clear elbow, but weak signs of clusters at k={}.",
    "none": "No clear elbow, and no sign of clusters. The best guess is k={}.",
}
_VALLEY = "between neighbours, rows are {:.0%} scarcer than at their centres"
_FINDINGS = {
    "apart": f"The clusters lie apart: {_VALLEY}, which is more than chance explains.",
    "unbent": f"The clusters lie apart: {_VALLEY}. But the inertia hardly bends there, so their "
    "number is unsure.",
    "few": f"The clusters seem to lie apart: {_VALLEY}. But there are too few rows to be sure.",
    "partial": "Rows thin out between the clusters, but only a little, or only between some of "
    "them. Others may be slices of one group.",
    "group": "Most rows show no sign of clusters, but a small group stands apart.",
    "shoulder": "Two clusters fit better than the columns' skew and correlation explain, but there "
    "is no gap between them.",
    "id": "The clusters differ only in a column of distinct whole numbers, which may be an id.",
    "nothing": "At these ks, the clusters lie no farther apart than in data without any.",
}
_MAX_NAMED_ROWS = 3


class _Result(Protocol):
    k: int
    verdict: Grade
    reason: str
    runners_up: tuple[int, ...]
    ks: np.ndarray
    inertias: np.ndarray
    silhouettes: Floats
    smallest_sizes: Floats


def explain(
    verdict: Verdict, models: dict[int, KMeans], source: Any, columns: np.ndarray | None
) -> str:
    """`source` is the user's X, and `columns` are those of it that were swept, if not all."""
    ks, model = list(models), models[verdict.k]
    sentences = [_FINDINGS[verdict.finding].format(verdict.depth)]
    if verdict.is_cut_short:
        sentences.append(f"Yet the inertia still falls steeply beyond k={ks[-1]}: try larger ks.")
    if ks[-1] - ks[0] >= len(ks):
        sentences.append(f"Since ks has gaps, sweep consecutive ks around {verdict.k}.")
    if verdict.strays.rows:
        sentences.append(_describe_strays(verdict, source))
    if verdict.dominant:
        column, share, is_like_id = verdict.dominant
        column = column if columns is None else int(columns[column])
        names = getattr(model, "feature_names_in_", None)
        name = column_name(source, column) if names is None else quoted(names[column])
        whole = "the rows' squared length" if model.metric == "cosine" else "the variance"
        advice = "drop it if it is an id, or " * is_like_id
        sentences.append(
            f"Column {name} holds {share:.0%} of {whole}: {advice}standardise the columns if their "
            "units differ."
        )
    return " ".join(sentences)


def _describe_strays(verdict: Verdict, source: Any) -> str:
    rows, is_complete, group_k = verdict.strays
    names = _row_names(source, rows[:_MAX_NAMED_ROWS])
    if n_others := len(rows) - len(names):
        names.append(f"{n_others:,} more" if is_complete else "others")
    *firsts, last = names
    subject = f"Rows {', '.join(firsts)} and {last}" if firsts else f"Row {last}"
    subject += " (by position)" * is_dask(source)
    lie, take = ("lie", "take") if firsts else ("lies", "takes")
    if not verdict.n_stray_clusters:
        return f"{subject} {lie} far from the rest."
    share = f"{verdict.n_stray_clusters} of the {verdict.k} clusters"
    if group_k is not None:
        return f"{subject} lie together, far from the rest, and form {share}."
    # A row of totals would set each column's scale, and so change the other rows' clusters.
    advice = "Drop totals and errors before any scaling, and sweep again."
    return f"{subject} {lie} far from the rest, and {take} {share}. {advice}"


def _row_names(source: Any, rows: list[int]) -> list[str]:
    """A table's index labels, or else positions."""
    table = nw.from_native(source, eager_only=True, allow_series=True, pass_through=True)
    index = nw.maybe_get_index(table) if isinstance(table, nw.DataFrame | nw.Series) else None
    labels = rows if index is None else [index[row] for row in rows]
    return [quoted(str(name)) if isinstance(name, str) else shortened(str(name)) for name in labels]


def _table(result: _Result) -> list[list[str]]:
    """A heading, and a row for each k."""
    is_whole = result.inertias[-1] >= 1e3 and result.inertias[0] < 1e12
    marks = dict.fromkeys(result.runners_up, "runner-up") | {result.k: "suggested"}
    rows, before = [["k", "inertia", "fall", "silhouette", "smallest cluster", ""]], 0.0
    for k, inertia, silhouette, size in zip(
        result.ks, result.inertias, result.silhouettes, result.smallest_sizes, strict=True
    ):
        cells = [
            format(inertia, ",.0f" if is_whole else "#.5g").rstrip("."),
            f"{1 - inertia / before:.1%}" if before else "",
            "" if np.isnan(silhouette) else f"{silhouette:.2f}",
            "" if np.isnan(size) else format(size, ",.0f" if 1e3 <= size < 1e12 else ".4g"),
        ]
        rows.append([str(k), *cells, marks.get(k, "")])
        before = inertia
    return rows


def as_text(result: _Result) -> str:
    rows = _table(result)
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    lines = [_HEADLINES[result.verdict].format(result.k), result.reason]
    for *cells, mark in rows:
        line = "".join(map(str.rjust, cells, widths))
        lines.append(f"{line}  <- {mark}" if mark else line.rstrip())
    return "\n".join(lines)


def as_html(result: _Result) -> str:
    heading, *rows = _table(result)
    headline = _HEADLINES[result.verdict].format(result.k)
    # Notebooks would typeset what lies between two dollar signs in the user's names.
    lines = [
        '<div class="tex2jax_ignore mathjax_ignore">',
        f"<p><b>{headline}</b> {escape(result.reason)}</p>",
        f"<table><thead><tr>{''.join(f'<th>{cell}</th>' for cell in heading)}</tr></thead><tbody>",
    ]
    for row in rows:
        style = ' style="font-weight: bold"' * (row[0] == str(result.k))
        lines.append(f"<tr{style}>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>")
    return "\n".join([*lines, "</tbody></table></div>"])
