"""Pictures of clusters and of the elbow. Matplotlib loads on first use."""

import contextlib
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np

from gpukmeans.core.arrays import module_of, to_host
from gpukmeans.core.devices import beside
from gpukmeans.core.messages import quoted
from gpukmeans.core.types import Array
from gpukmeans.inputs import sparse
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.labels import encode_labels, in_one_order, read_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
_MARKERS = "o^sDv"
_MAX_POINTS = 50_000
_MAX_CELLS = 300 * _MAX_POINTS
_MAX_LEGEND_ENTRIES = 16


def plot_clusters(
    X: Any,
    labels: Any,
    centers: Any = None,
    *,
    x: int | str | None = None,
    y: int | str | None = None,
    legend: bool = True,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the rows of `X`, coloured by label.

    One column is drawn as a histogram of dots, and two against each other. More are projected
    onto their first two principal axes, in their own units: pass them scaled as for the fit.

    Of more than 50,000 rows a random 50,000 are drawn (fewer, of over 300 columns), and rows of
    any label that they miss.

    Parameters
    ----------
    X : array or table of shape (n_samples, n_features)
        Columns of text or of the labels are skipped. To project, gaps get their column's mean.
    labels : array of shape (n_samples,)
        Clusters or classes, as numbers or text.
    centers : array or table of shape (n_clusters, n_features), optional
        If both it and `X` name their columns, those that they share are drawn.
    x, y : int or str, optional
        Two columns to draw instead, by position or by name. If only one is given, `x` is 0 or
        `y` is 1.
    legend : bool, default=True
        Panels with the same labels have the same colours, and need only one.
    ax : matplotlib.axes.Axes, optional
        A new figure's by default.
    """
    X, labels = in_one_order(X, labels)
    table = _Table(X, "X")
    marks = None if centers is None else _Table(centers, "centers")
    values = read_labels(labels, "labels", table.shape[0])
    is_chosen = x is not None or y is not None
    shown = _choose_rows(values, 2 if is_chosen else table.mean_length)
    classes, codes = encode_labels(values[shown], "labels")

    if is_chosen:
        first = table.find(0 if x is None else x, "x")
        columns = np.array([first, table.find(1 if y is None else y, "y")])
        points = table.read(shown, columns)
    else:
        columns, points = _read_numbers(table, marks, shown, labels)
    spots = None if marks is None else _read_centers(marks, table, columns)
    titles = [table.name_of(column) for column in columns[:2]]
    if len(columns) > 2:
        points, spots, titles = _project(points, spots)
    elif len(columns) == 1:
        points, titles = _pile_up(points[:, 0]), [*titles, "density"]
        spots = None if spots is None else np.pad(spots, [(0, 0), (0, 1)])

    ax = _axes(ax)
    handles, names = _scatter(ax, points, codes, classes)
    if spots is not None:
        area = np.clip(3_000 / len(spots), 10, 130)
        # See-through, or a centre would hide a tight cluster.
        edge: dict[str, Any] = {"edgecolors": "black", "linewidths": area / 90}
        handles.append(ax.scatter(spots[:, 0], spots[:, 1], area, "#FFFFFF55", marker="X", **edge))
        names.append("centres")
    _write([ax.xaxis.label, ax.yaxis.label], titles)
    if len(columns) == 1:
        ax.set_yticks([])
    if legend:
        key = ax.legend(handles, "x" * len(names), loc="upper left", bbox_to_anchor=(1, 1))
        key.set_frame_on(False)
        _write(key.get_texts(), names)
    return ax


def _scatter(
    ax: "Axes", points: Array, codes: Array, classes: Array
) -> tuple[list[Any], list[str]]:
    """Gives the handles and names for a legend."""
    from matplotlib.lines import Line2D

    size, alpha = np.clip(12_000 / len(points), 2, 30), 0.85 if len(points) < 5_000 else 0.6
    styles = [(color, marker) for marker in _MARKERS for color in COLORS][: len(classes)]
    handles: list[Any] = []
    for index, (color, marker) in enumerate(styles):
        members = points[codes % len(styles) == index].T
        # A label with a few rows among thousands would otherwise be lost to sight.
        area = size if members.shape[1] > 20 else max(size, 16)
        ax.scatter(members[0], members[1], area, color, marker=marker, alpha=alpha, linewidths=0)
        handles.append(Line2D([], [], color=color, marker=marker, linestyle=""))
    names = [str(name) for name in classes[:_MAX_LEGEND_ENTRIES]]
    del handles[len(names) :]
    if len(classes) > len(names):
        handles.append(Line2D([], [], linestyle=""))
        names.append(f"{len(classes) - len(names):,} more")
    return handles, names


def _write(texts: list[Any], contents: list[str]) -> None:
    for text, content in zip(texts, contents, strict=False):
        text.set(text=content, parse_math=False, usetex=False)


def plot_elbow(
    ks: np.ndarray,
    inertias: np.ndarray,
    k: int,
    verdict: str,
    ax: "Axes | None",
    *,
    runners_up: Sequence[int] = (),
) -> "Axes":
    from matplotlib.ticker import MaxNLocator

    ax = _axes(ax)
    ax.plot(ks, inertias, color=COLORS[0], marker="o", markersize=5 if len(ks) < 40 else 2)
    caption, line = {
        "clear": (f"clear elbow at k = {k}", "-"),
        "weak": (f"weak signs of clusters at k = {k}", "--"),
        "none": (f"no sign of clusters (best guess: k = {k})", ":"),
    }[verdict]
    ring: dict[str, Any] = {"color": COLORS[5], "fillstyle": "none", "linestyle": ""}
    ax.axvline(k, color=COLORS[5], linewidth=1, linestyle=line, alpha=0.6)
    ax.plot(k, inertias[ks == k], marker="o", markersize=14, mew=2, label=caption, **ring)
    if (is_next := np.isin(ks, runners_up)).any():
        title = "runner-up" if is_next.sum() == 1 else "runners-up"
        label = f"{title}: k = {', '.join(map(str, runners_up))}"
        ax.plot(ks[is_next], inertias[is_next], marker="s", markersize=11, label=label, **ring)
    ax.set(xlabel="number of clusters, k", ylabel="inertia")
    # On a linear axis the first few k would flatten a late bend out of sight.
    if inertias[-1] > 0 and inertias[0] > 20 * inertias[ks == k][0]:
        ax.set(yscale="log", ylabel="inertia (log scale)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.legend(loc="upper right")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _choose_rows(labels: np.ndarray, width: int) -> np.ndarray:
    size = int(np.clip(_MAX_CELLS // max(width, 1), 1_000, _MAX_POINTS))
    if len(labels) <= size:
        return np.arange(len(labels))
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(labels), size, replace=False)
    seen = encode_labels(labels[chosen], "labels")[0]
    if labels.dtype == object:  # isin would compare every row with every class
        missed = np.flatnonzero(~np.fromiter(map(set(seen).__contains__, labels), bool))
    else:
        missed = np.flatnonzero(np.isin(labels, seen, invert=True))
    return np.union1d(chosen, rng.permutation(missed)[: size // 5])


def _project(points: Any, spots: Any) -> tuple[Array, Array | None, list[str]]:
    """Rows and centres on the rows' first two principal axes, and the axes' titles."""
    from sklearn.decomposition import PCA

    if points.shape[0] < 3:
        raise ValueError("X has too few rows to project. Choose two columns with x and y.")
    solver = "arpack"
    if not sparse.is_sparse(points):
        solver = "randomized"  # the default loses the digits of columns with a large offset
        cells = np.ma.masked_invalid(points)
        points = cells.filled(cells.mean(axis=0).filled(0))
    pca = PCA(2, svd_solver=solver, random_state=0)
    with np.errstate(invalid="ignore"):  # if all rows are equal
        flat = pca.fit(points).transform(points)
    titles = [
        f"principal axis {axis} ({share:.0%} of the variance)"
        for axis, share in enumerate(np.nan_to_num(pca.explained_variance_ratio_), 1)
    ]
    return flat, None if spots is None else (spots - pca.mean_) @ pca.components_.T, titles


def _pile_up(values: Array) -> Array:
    """Points at random heights under the values' histogram, where a bar would hide a stray row."""
    counts, edges = np.histogram(values[np.isfinite(values)], min(2 * int(len(values) ** 0.4), 100))
    heights = np.interp(values, (edges[:-1] + edges[1:]) / 2, counts)
    return np.column_stack([values, heights * np.random.default_rng(0).random(len(values))])


class _Table:
    """A matrix on either device, or a frame, of which only some cells are ever read."""

    def __init__(self, source: Any, name: str) -> None:
        self.name, self.is_sparse = name, sparse.is_sparse(source)
        self.cells = nw.from_native(source, eager_only=True, pass_through=True)
        self.names: Any = self.cells.columns if isinstance(self.cells, nw.DataFrame) else None
        if self.is_sparse:
            self.cells = sparse.read(source, name)
        elif self.names is None:
            on_gpu = as_gpu_array(source)
            self.cells = np.asanyarray(source) if on_gpu is None else on_gpu
        self.shape = self.cells.shape
        if len(self.shape) != 2:
            raise ValueError(f"Expected {name} to be a 2D array, got shape {self.shape}.")
        self.mean_length = self.cells.mean_length if self.is_sparse else self.shape[1]

    def find(self, column: int | str, parameter: str) -> int:
        if isinstance(column, Integral) and -self.shape[1] <= int(column) < self.shape[1]:
            return int(column) % self.shape[1]
        if self.names is not None and column in self.names:
            return self.names.index(column)
        known = "which have no names" if self.names is None else f"named {quoted(self.names, 250)}"
        raise ValueError(
            f"{parameter}={quoted(column)} is not among the {self.shape[1]} columns of "
            f"{self.name}, {known}."
        )

    def name_of(self, column: int) -> str:
        return f"column {column}" if self.names is None else str(self.names[column])

    def read(self, rows: Array, columns: Array, *, skips_text: bool = False) -> Any:
        """As float64 on the host. More than two sparse columns stay sparse."""
        if self.names is not None:
            return np.column_stack(
                [self._read_column(rows, i, skips_text) for i in columns.tolist()]
            )
        if self.cells.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} doesn't hold numbers. Pass a table to skip its text.")
        with beside(self.cells):
            xp = module_of(self.cells)
            if self.is_sparse:
                cells = self.cells[xp.asarray(rows)].to(np).astype(float).matrix[:, columns]
                return cells if len(columns) > 2 else cells.toarray()
            cells = self.cells[xp.asarray(rows)[:, None], xp.asarray(columns)]
            return (
                np.asarray(np.ma.filled(cells.astype(float), np.nan))
                if xp is np
                else to_host(cells).astype(float)
            )

    def _read_column(self, rows: Array, column: int, skips_text: bool) -> Array:
        series = self.cells[:, column][rows]
        if series.dtype != nw.String and not series.dtype.is_temporal():
            with contextlib.suppress(TypeError, ValueError):
                return (
                    np.where(series.is_null().to_numpy(), np.nan, series.to_numpy())
                    .astype(float)
                    .reshape(len(rows))
                )
        if skips_text:
            return np.full(len(rows), np.nan)
        raise ValueError(
            f"{quoted(self.name_of(column))} of {self.name} doesn't hold numbers. Choose other "
            "columns with x and y."
        )


def _share_names(marks: _Table, table: _Table) -> bool:
    has_own = marks.names not in (None, list(range(marks.shape[1])))  # not pandas' defaults
    return has_own and table.names is not None


def _read_numbers(
    table: _Table, marks: _Table | None, rows: Array, labels: Any
) -> tuple[Array, Any]:
    """The positions of the columns that can be drawn, and their values in these rows."""
    columns = np.arange(table.shape[1])
    points = table.read(rows, columns, skips_text=True)
    if sparse.is_sparse(points):
        return columns, points
    is_drawn = ~np.isnan(points).all(axis=0)
    for column, name in enumerate(table.names or ()):
        if name in ("cluster", getattr(labels, "name", None)):
            is_drawn[column] &= (points[:, column] != read_labels(labels, "labels")[rows]).any()
        if marks is not None and _share_names(marks, table):
            is_drawn[column] &= name in marks.names
    if not is_drawn.any():
        shared = "" if marks is None else " that centers has too"
        raise ValueError(f"X has no column of numbers{shared}.")
    return columns[is_drawn], points[:, is_drawn]


def _read_centers(marks: _Table, table: _Table, columns: Array) -> Array:
    if _share_names(marks, table):
        columns = np.array([marks.find(table.names[column], "column") for column in columns])
    elif marks.shape[1] != table.shape[1]:
        raise ValueError(
            f"centers has {marks.shape[1]} columns, but X has {table.shape[1]}. Pass the columns "
            "that were clustered as X, or the centres as a frame with column names."
        )
    spots = marks.read(np.arange(marks.shape[0]), columns)
    return spots.toarray() if sparse.is_sparse(spots) else spots
