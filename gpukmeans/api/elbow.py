"""Inertia against the number of clusters."""

import copy
import math
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.algorithms.host_sample import HostSample
from gpukmeans.algorithms.knee import Curve
from gpukmeans.algorithms.restarts import Plan
from gpukmeans.algorithms.sweep import Fit, sweep
from gpukmeans.algorithms.verdict import Grade, Verdict, judge
from gpukmeans.api.elbow_text import as_html, as_text, explain
from gpukmeans.api.kmeans import KMeans
from gpukmeans.api.parameters import check_integer, check_n_clusters, refuse
from gpukmeans.api.plots import plot_elbow
from gpukmeans.api.progress import sweep_progress
from gpukmeans.core.arrays import to_host
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.threads import one_blas_thread
from gpukmeans.core.types import Floats, Labels
from gpukmeans.inputs.data import Data
from gpukmeans.inputs.read import read_data
from gpukmeans.inputs.sparse import without_empty_columns
from gpukmeans.placement.job import Placement, like_input
from gpukmeans.placement.memory import check_room_for_centers
from gpukmeans.placement.run import run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PASSES_PER_K = 10
_MAX_KS = 10_000


class Elbow:
    """What `elbow` found. Print it for a table and the verdict.

    Attributes
    ----------
    ks : int array
        In rising order.
    inertias : float array
        Of the models that `model` gives. They never rise with k.
    silhouettes : float array
        Each model's mean silhouette, on a sample of 600 to 2,000 rows. NaN for one cluster.
    smallest_sizes : float array
        The number of rows in each model's smallest cluster, or their weight.
    k : int
        The suggested number of clusters. It counts any that stray rows take.
    verdict : {"clear", "weak", "none"}
        Clear if the inertia bends at `k` and the rows thin out between the clusters, by more than
        chance would make them. Weak if there is less evidence, no bend, or the clusters overlap.
        With none, `k` is only a guess.
    is_clear : bool
        Whether the verdict is "clear".
    reason : str
        Why, in sentences. It names stray rows, and a column that holds most of the variance.
    runners_up : tuple of int
        Up to three other ks with signs of clusters and a bend half as sharp, the best first.
    """

    _data: Data | None = None
    _columns: np.ndarray | None = None
    """Those of a wide sparse X that the stored centres have. In the others they are zero."""

    def __init__(
        self,
        models: dict[int, KMeans],
        silhouettes: Floats,
        smallest_sizes: Floats,
        verdict: Verdict,
        data: Data,
        columns: np.ndarray | None,
    ) -> None:
        self.ks = np.array(list(models))
        self.inertias = np.array([model.inertia_ for model in models.values()])
        self.silhouettes, self.smallest_sizes = silhouettes, smallest_sizes
        self.k, self.runners_up = verdict.k, verdict.runners_up
        self.verdict: Grade = verdict.grade
        self.is_clear = verdict.grade == "clear"
        self.reason = explain(verdict, models, data.source, columns)
        self._models, self._data, self._columns = models, data._replace(source=None), columns

    def model(self, k: int | None = None) -> KMeans:
        """Give the fitted model for `k` clusters, by default the suggested number.

        Its `init` and `tol` are those that led to it, so fitting it to X again changes nothing.
        Its `labels_` take one pass over X, to which this object refers. A pickle leaves X
        behind, and its models have no `labels_`: call `predict`.
        """
        k = self.k if k is None else k
        if k not in self._models:
            refuse("k", f"one of the swept ks, from {self.ks[0]} to {self.ks[-1]}", k)
        model = copy.deepcopy(stored := self._models[k])  # with its arrays on the host
        if self._columns is not None:
            no_rows = np.empty((0, model.n_features_in_), model.init.dtype)
            check_room_for_centers(k, Data(no_rows, None, None))
            for name in "init", "cluster_centers_":
                wide = np.zeros((k, model.n_features_in_), no_rows.dtype)
                wide[:, self._columns] = getattr(model, name)
                setattr(model, name, wide)
        if (data := self._data) is None:
            return model
        model.cluster_centers_ = like_input(model.cluster_centers_, data)

        def label(engine: Engine, _: Placement) -> tuple[Labels, float]:
            labels, inertia = engine.label(model._centers_in(engine.xp))
            return like_input(labels, data), inertia

        labels, inertia = run(model._scoring_job(data), label)
        # Where rows lie on their centres, rounding is all the inertia that there is.
        noise = 1e-26 * len(data.rows) * float(np.abs(to_host(stored.cluster_centers_)).max()) ** 2
        if math.isclose(inertia, model.inertia_, rel_tol=1e-6, abs_tol=noise):
            model.labels_, model.inertia_ = labels, inertia
        else:
            warnings.warn(
                "X has been changed in place since the sweep, so this model has no labels_.",
                stacklevel=2,
            )
        return model

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw inertia against k and mark the suggestions, by default in a new figure."""
        return plot_elbow(
            self.ks, self.inertias, self.k, self.verdict, ax, runners_up=self.runners_up
        )

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_data"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A result that was stored without a graded verdict gets one from its `is_clear`."""
        self.verdict, self.runners_up = "clear" if state["is_clear"] else "none", ()
        self.silhouettes, self.smallest_sizes = np.full((2, len(state["ks"])), np.nan)
        vars(self).update(state)


def elbow(
    X: Any, ks: Iterable[int] = range(1, 10), *, sample_weight: Any = None, **kmeans_params: Any
) -> Elbow:
    """Cluster `X` for each k in `ks`, and suggest one. The data moves to its device once.

    Parameters
    ----------
    X : array or table of shape (n_samples, n_features)
    ks : iterable of int, default=range(1, 10)
        Only consecutive numbers can give a clear answer. The sweep also fits the k before them and
        up to three after, so that the first and the last can be chosen.
    sample_weight : array of shape (n_samples,), optional
    **kmeans_params
        As for `KMeans`, but `random_state` is 0 unless given. The sweep finds its own starts;
        with another `init` or `n_init` than "auto", those are tried as well. Unless `tol` is given,
        a fit also stops once a pass barely lowers the inertia. `max_samples` is refused.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> result = elbow(make_blobs(500, n_features=5, centers=4, random_state=0)[0])
    >>> result.k, result.verdict
    (4, 'clear')
    """
    data = read_data(X, sample_weight)
    sorted_ks = _read_ks(ks, len(data.rows))
    if "n_clusters" in kmeans_params:
        raise TypeError("elbow takes the numbers of clusters as ks, not n_clusters.")
    if kmeans_params.get("max_samples") is not None:
        raise TypeError("elbow fits all the rows that it gets. In place of max_samples, sample X.")
    params: dict[str, Any] = {"random_state": 0} | kmeans_params
    largest = KMeans(sorted_ks[-1], **params)
    check_integer("max_iter", largest.max_iter)
    if not isinstance(largest.init, str) and not callable(largest.init):
        refuse("init", "a name or a callable, since k varies", largest.init)

    columns, rows = None, data.rows
    if not callable(largest.init):  # which would give centres of the full width
        columns, rows = without_empty_columns(rows)
    swept, n_passes = data._replace(rows=rows), _PASSES_PER_K * len(sorted_ks)
    check_room_for_centers(sum(sorted_ks), swept)

    def work(engine: Engine, placement: Placement) -> Elbow:
        def plan_for(k: int) -> Plan:
            plan = KMeans(k, **params)._plan(engine, data)
            # The columns' mean variance counts the empty ones too.
            shift = plan.tolerance.shift * (engine.data.n_features / data.n_features)
            return plan._replace(tolerance=plan.tolerance._replace(shift=shift))

        plan = plan_for(sorted_ks[-1])
        curve = Curve(sorted_ks, engine.data.n_positive)
        has_starts = (largest.init, largest.n_init) != ("auto", "auto")
        fits = sweep(
            engine,
            curve.ks_to_sweep(),
            plan,
            is_tolerance_fixed="tol" in params,
            starts=plan_for if has_starts else None,
        )
        models, smallest_sizes = {}, []
        with sweep_progress(len(sorted_ks), verbose=bool(largest.verbose)) as show:
            for fit in fits:
                curve.add(fit)
                if (k := len(fit.start)) in sorted_ks:
                    show(fit.found)
                    models[k] = _as_model(fit, params, data, placement)
                    smallest_sizes.append(fit.sizes.min())
                if curve.is_settled():
                    break
        is_cosine = largest.metric == "cosine"
        verdict = judge(engine, curve, is_cosine=is_cosine)
        sample = HostSample.draw(engine.data, min(max(10 * sorted_ks[-1], 600), 2000))
        silhouettes = sample.silhouettes([curve.centers[k] for k in models], is_cosine=is_cosine)
        return Elbow(models, silhouettes, np.array(smallest_sizes), verdict, data, columns)

    with one_blas_thread():  # since the starts and the verdict rest on the host's products
        return run(largest._fitting_job(swept)._replace(n_passes=n_passes, result_bytes=0), work)


def _as_model(fit: Fit, params: dict[str, Any], data: Data, placement: Placement) -> KMeans:
    """Without labels. Its centres have only the swept columns, and the rest describes `data`."""
    found, k = fit.found, len(fit.start)
    model = KMeans(k, **params)
    model.init, model.n_init, model.tol, model.refine = to_host(fit.start), "auto", fit.tol, "auto"
    # Too few distinct rows need no warning here: the curve shows them.
    model._adopt(found._replace(labels=np.empty(0, np.int32), n_filled=k), data, placement)
    del model.labels_
    return model


def _read_ks(ks: Any, n_rows: int) -> list[int]:
    if not isinstance(ks, Iterable):
        refuse("ks", "several numbers of clusters, such as range(1, 10)", ks)
    checked = [check_n_clusters(k, n_rows) for k in islice(ks, _MAX_KS + 1)]
    if not checked:
        raise ValueError("ks must hold at least one number of clusters.")
    if len(checked) > _MAX_KS:
        refuse("ks", f"at most {_MAX_KS:,} numbers of clusters, since each takes a fit", ks)
    return sorted(set(checked))
