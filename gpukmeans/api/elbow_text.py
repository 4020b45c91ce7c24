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
_FINDINGS = {
    "apart": "The clusters lie apart: halfway between neighbours, rows are {:.0%} scarcer than at "
    "their centres, which is far beyond chance.",
    "overlap": "The clusters may overlap: halfway between neighbours, rows are {:.0%} scarcer "
    "than at their centres, but that is too little, or rests on too few rows, to be sure.",
    "shoulder": "Two clusters fit better than the columns' skew and correlation explain, but there "
    "is no gap between them.",
    "id": "The clusters differ only in a column of distinct whole numbers, which may be an id.",
    "nothing": "At no bend in the inertia do the clusters lie farther apart than in data without "
    "any.",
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
        sentences.append(f"Inertia still falls steeply beyond k={ks[-1]}: try larger ks.")
    if ks[-1] - ks[0] >= len(ks):
        sentences.append(f"Since ks has gaps, sweep consecutive ks around {verdict.k}.")
    if verdict.strays:
        sentences.append(_describe_strays(verdict, source))
    if verdict.dominant:
        column, share = verdict.dominant
        column = column if columns is None else int(columns[column])
        names = getattr(model, "feature_names_in_", None)
        name = column_name(source, column) if names is None else quoted(names[column])
        whole = "the rows' squared length" if model.metric == "cosine" else "the variance"
        sentences.append(
            f"Column {name} holds {share:.0%} of {whole}: drop it if it is an id, or standardise "
            "the columns if their units differ."
        )
    return " ".join(sentences)


def _describe_strays(verdict: Verdict, source: Any) -> str:
    *names, last = _row_names(source, verdict.strays[:_MAX_NAMED_ROWS])
    if len(verdict.strays) > _MAX_NAMED_ROWS:
        names, last = [*names, last], "others"
    subject = f"Rows {', '.join(names)} and {last}" if names else f"Row {last}"
    subject += " (by position)" * is_dask(source)
    lie, take = ("lie", "take") if names else ("lies", "takes")
    taken = f", and {take} {verdict.n_stray_clusters} of the {verdict.k} clusters"
    return f"{subject} {lie} far from the rest{taken * bool(verdict.n_stray_clusters)}."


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
