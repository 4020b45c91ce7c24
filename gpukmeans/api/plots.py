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
from gpukmeans.inputs import sparse
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.labels import encode_labels, in_one_order, read_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
_MARKERS = "o^sDv"
_MAX_POINTS = 50_000
_MAX_LEGEND_ENTRIES = 16


def plot_clusters(
    X: Any,
    labels: Any,
    centers: Any = None,
    *,
    x: int | str = 0,
    y: int | str = 1,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw two columns of `X`, coloured by label.

    Of more than 50,000 rows a random 50,000 are drawn, and rows of any label that they miss.

    Parameters
    ----------
    X : array or table of shape (n_samples, n_features)
        On the host or a GPU. Only the two columns need hold numbers.
    labels : array of shape (n_samples,)
        Clusters or classes, as numbers or text.
    centers : array of shape (n_clusters, n_features), optional
    x, y : int or str, default=0 and 1
        Columns, by position or by name.
    ax : matplotlib.axes.Axes, optional
        A new figure's by default.
    """
    from matplotlib.lines import Line2D

    X, labels = in_one_order(X, labels)
    table = _Table(X, "X")
    columns = table.find(x, "x"), table.find(y, "y")
    values = read_labels(labels, "labels", table.shape[0])
    shown = _choose_rows(values)
    classes, codes = encode_labels(values[shown], "labels")
    points = table.read(shown, columns)
    marks = None if centers is None else _read_centers(centers, table, columns)

    ax = _axes(ax)
    size, alpha = np.clip(12_000 / len(shown), 2, 30), 0.85 if len(shown) < 5_000 else 0.6
    styles = [(color, marker) for marker in _MARKERS for color in COLORS][: len(classes)]
    handles: list[Any] = []
    for index, (color, marker) in enumerate(styles):
        members = points[:, codes % len(styles) == index]
        # A label with a few rows among thousands would otherwise be lost to sight.
        area = size if members.shape[1] > 20 else max(size, 16)
        ax.scatter(members[0], members[1], area, color, marker=marker, alpha=alpha, linewidths=0)
        handles.append(Line2D([], [], color=color, marker=marker, linestyle=""))
    names = [str(name) for name in classes[:_MAX_LEGEND_ENTRIES]]
    del handles[len(names) :]
    if len(classes) > len(names):
        handles.append(Line2D([], [], linestyle=""))
        names.append(f"{len(classes) - len(names):,} more")
    if marks is not None:
        area = np.clip(3_000 / marks.shape[1], 10, 130)
        edge: dict[str, Any] = {"edgecolors": "white", "linewidths": area / 130}
        handles.append(ax.scatter(marks[0], marks[1], area, "black", marker="X", **edge))
        names.append("centres")
    legend = ax.legend(handles, "x" * len(names), loc="upper left", bbox_to_anchor=(1, 1))
    legend.set_frame_on(False)
    texts = [*legend.get_texts(), ax.xaxis.label, ax.yaxis.label]
    for text, content in zip(texts, [*names, *map(table.name_of, columns)], strict=True):
        text.set(text=content, parse_math=False, usetex=False)
    return ax


def plot_elbow(
    ks: np.ndarray,
    inertias: np.ndarray,
    k: int,
    is_clear: bool,
    ax: "Axes | None",
    *,
    runners_up: Sequence[int] = (),
) -> "Axes":
    from matplotlib.ticker import MaxNLocator

    ax = _axes(ax)
    ax.plot(ks, inertias, color=COLORS[0], marker="o", markersize=5 if len(ks) < 40 else 2)
    verdict = f"clear elbow at k = {k}" if is_clear else f"suggested k = {k} (no clear elbow)"
    ring: dict[str, Any] = {"color": COLORS[5], "fillstyle": "none", "linestyle": ""}
    ax.axvline(k, color=COLORS[5], linewidth=1, linestyle="-" if is_clear else ":", alpha=0.6)
    ax.plot(k, inertias[ks == k], marker="o", markersize=14, mew=2, label=verdict, **ring)
    if (is_next := np.isin(ks, runners_up)).any():
        title = "runner-up" if is_next.sum() == 1 else "runners-up"
        label = f"{title}: k = {', '.join(map(str, runners_up))}"
        ax.plot(ks[is_next], inertias[is_next], marker="s", markersize=11, label=label, **ring)
    # On a linear axis the first few k would flatten a late bend out of sight.
    if inertias[-1] > 0 and inertias[0] > 20 * inertias[ks == k][0]:
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.set(xlabel="number of clusters, k", ylabel="inertia")
    ax.legend(loc="upper right")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _choose_rows(labels: np.ndarray) -> np.ndarray:
    if len(labels) <= _MAX_POINTS:
        return np.arange(len(labels))
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(labels), _MAX_POINTS, replace=False)
    seen = encode_labels(labels[chosen], "labels")[0]
    if labels.dtype == object:  # isin would compare every row with every class
        missed = np.flatnonzero(~np.fromiter(map(set(seen).__contains__, labels), bool))
    else:
        missed = np.flatnonzero(np.isin(labels, seen, invert=True))
    return np.union1d(chosen, rng.permutation(missed)[: _MAX_POINTS // 5])


class _Table:
    """An array on either device, or a frame, of which only some cells are ever read."""

    def __init__(self, source: Any, name: str) -> None:
        if sparse.is_sparse(source):
            raise ValueError(f"{name} is sparse. Project it first, for example with TruncatedSVD.")
        self.name = name
        self.cells = nw.from_native(source, eager_only=True, pass_through=True)
        self.names = self.cells.columns if isinstance(self.cells, nw.DataFrame) else None
        if self.names is None:
            on_gpu = as_gpu_array(source)
            self.cells = np.asanyarray(source) if on_gpu is None else on_gpu
        self.shape = self.cells.shape
        if len(self.shape) != 2:
            raise ValueError(f"Expected {name} to be a 2D array, got shape {self.shape}.")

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

    def read(self, rows: np.ndarray, columns: tuple[int, int]) -> np.ndarray:
        """As float64 on the host, of shape (2, len(rows))."""
        return np.stack([self._read_column(rows, column) for column in columns])

    def _read_column(self, rows: np.ndarray, column: int) -> np.ndarray:
        if self.names is not None:
            series = self.cells[:, column][rows]
            if series.dtype != nw.String and not series.dtype.is_temporal():
                values = np.where(series.is_null().to_numpy(), np.nan, series.to_numpy())
                with contextlib.suppress(TypeError, ValueError):
                    return values.astype(float)
        elif self.cells.dtype.kind in "biuf":
            if module_of(self.cells) is np:
                return np.ma.filled(self.cells[:, column][rows].astype(float), np.nan).ravel()
            with beside(self.cells):
                return to_host(self.cells[:, column][rows]).astype(float)
        raise ValueError(
            f"{quoted(self.name_of(column))} of {self.name} doesn't hold numbers. Choose other "
            "columns with x and y."
        )


def _read_centers(centers: Any, table: _Table, columns: tuple[int, int]) -> np.ndarray:
    marks = _Table(centers, "centers")
    has_names = marks.names not in (None, list(range(marks.shape[1])))  # not pandas' defaults
    if has_names and table.names is not None:
        columns = marks.find(table.names[columns[0]], "x"), marks.find(table.names[columns[1]], "y")
    elif marks.shape[1] != table.shape[1]:
        raise ValueError(
            f"centers has {marks.shape[1]} columns, but X has {table.shape[1]}. Pass the columns "
            "that were clustered as X, or the centres as a frame with column names."
        )
    return marks.read(np.arange(marks.shape[0]), columns)
