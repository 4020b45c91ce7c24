"""Inertia against the number of clusters."""

import copy
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans._inputs import Data, read_data
from gpukmeans._kmeans import KMeans
from gpukmeans._parameters import check_n_clusters, refuse
from gpukmeans._placement import Placement, like_input, run
from gpukmeans._plots import plot_elbow
from gpukmeans._progress import sweep_progress
from gpukmeans.algorithms.bends import Curve, Verdict
from gpukmeans.algorithms.restarts import Plan
from gpukmeans.algorithms.sweep import sweep
from gpukmeans.engines.arrays import Array
from gpukmeans.engines.base import Engine

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PASSES_PER_K = 10


class Elbow:
    """What `elbow` found. Print it for a table and the verdict.

    Attributes
    ----------
    ks : int array
        In rising order.
    inertias : float array
        Of the models that `model` gives. They never rise with k.
    k : int
        The suggested number of clusters.
    is_clear : bool
        Whether the bend at `k` is one that data without clusters wouldn't show.
    reason : str
        Why it is clear, or isn't.
    """

    # Pickles name the class by this module, which outlasts the package's inner layout.
    __module__ = "gpukmeans"

    _data: Data | None = None

    def __init__(self, models: dict[int, KMeans], verdict: Verdict, data: Data) -> None:
        self.ks = np.array(list(models))
        self.inertias = np.array([model.inertia_ for model in models.values()])
        self.k, self.is_clear, self.reason = verdict
        self._models, self._data = models, data

    def model(self, k: int | None = None) -> KMeans:
        """Give the fitted model for `k` clusters, by default the suggested number.

        Its `labels_` take one pass over X, to which this object refers. A pickle leaves X
        behind, and its models have no `labels_`: call `predict`.
        """
        k = self.k if k is None else k
        if k not in self._models:
            refuse("k", f"one of the swept ks, from {self.ks[0]} to {self.ks[-1]}", k)
        model = copy.deepcopy(self._models[k])  # with its arrays on the host
        if (data := self._data) is None:
            return model
        model.cluster_centers_ = like_input(model.cluster_centers_, data)

        def label(engine: Engine, centers: Array) -> tuple[Array, float]:
            labels = engine.nearest(centers)
            return like_input(labels, data), engine.inertia(centers, labels)

        labels, inertia = model._measure(model._measuring_job(data, 1), label)
        if math.isclose(inertia, model.inertia_, rel_tol=1e-6):
            model.labels_ = labels
        else:
            warnings.warn(
                "X has been changed in place since the sweep, so this model has no labels_.",
                stacklevel=2,
            )
        return model

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw inertia against k and mark the suggestion, by default in a new figure."""
        return plot_elbow(self.ks, self.inertias, self.k, self.is_clear, ax)

    def __repr__(self) -> str:
        verdict = "Clear elbow at" if self.is_clear else "No clear elbow; the best guess is"
        lines = [f"{verdict} k={self.k}: {self.reason}.", f"{'k':>5} {'inertia':>15} {'fall':>7}"]
        is_whole = self.inertias[-1] >= 1e3 and self.inertias[0] < 1e12
        before = 0.0
        for k, inertia in zip(self.ks.tolist(), self.inertias.tolist(), strict=True):
            fall = f"{1 - inertia / before:.1%}" if before else ""
            value = format(inertia, ",.0f" if is_whole else "#.5g")
            lines.append(f"{k:>5} {value:>15} {fall:>7}{'  <-' * (k == self.k)}".rstrip())
            before = inertia
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_data"}


def elbow(
    X: Any, ks: Iterable[int] = range(1, 10), *, sample_weight: Any = None, **kmeans_params: Any
) -> Elbow:
    """Cluster `X` for each k in `ks`, and suggest one. The data moves to its device once.

    Parameters
    ----------
    X : array or table of shape (n_samples, n_features)
    ks : iterable of int, default=range(1, 10)
        Only three or more consecutive numbers can give a clear answer. The sweep also fits the k
        before them and up to three after, so that the first and the last can be chosen.
    sample_weight : array of shape (n_samples,), optional
    **kmeans_params
        As for `KMeans`, but `random_state` is 0 unless given. The sweep finds its own starts;
        with `init` or `n_init`, those are tried as well. Unless `tol` is given, a fit also stops
        once a pass barely lowers the inertia.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> result = elbow(make_blobs(500, n_features=5, centers=4, random_state=0)[0])
    >>> result.k, result.is_clear
    (4, True)
    """
    data = read_data(X, sample_weight)
    if not isinstance(ks, Iterable):
        refuse("ks", "several numbers of clusters, such as range(1, 10)", ks)
    sorted_ks = sorted({check_n_clusters(k, len(data.rows)) for k in ks})
    if not sorted_ks:
        raise ValueError("ks must hold at least one number of clusters.")
    if "n_clusters" in kmeans_params:
        raise TypeError("elbow takes the numbers of clusters as ks, not n_clusters.")
    params: dict[str, Any] = {"random_state": 0} | kmeans_params
    largest = KMeans(sorted_ks[-1], **params)
    if not isinstance(largest.init, str) and not callable(largest.init):
        refuse("init", "a name or a callable, since k varies", largest.init)

    def work(engine: Engine, placement: Placement) -> Elbow:
        def plan_for(k: int) -> Plan:
            return KMeans(k, **params)._plan(engine, data)

        plan = largest._plan(engine, data)
        curve = Curve(engine, sorted_ks)
        has_starts = not {"init", "n_init"}.isdisjoint(params)
        fits = sweep(
            engine,
            curve.ks_to_sweep(),
            plan,
            is_tolerance_fixed="tol" in params,
            starts=plan_for if has_starts else None,
        )
        models = {}
        with sweep_progress(len(sorted_ks), verbose=bool(largest.verbose)) as show:
            for fit in fits:
                curve.add(fit.centers, fit.inertia)
                if (k := len(fit.centers)) in sorted_ks:
                    show(fit)
                    models[k] = model = KMeans(k, **params)
                    # Too few distinct rows need no warning here: the curve shows them.
                    model._adopt(fit._replace(labels=np.empty(0), n_filled=k), data, placement)
                    del model.labels_
                if curve.is_settled():
                    break
        return Elbow(models, curve.judge(), data._replace(source=None))

    n_passes = _PASSES_PER_K * len(sorted_ks)
    return run(largest._fitting_job(data)._replace(n_passes=n_passes, result_bytes=0), work)
