"""The BalancedKMeans estimator."""

from typing import Any, Self

from sklearn.utils import Tags

from gpukmeans.algorithms.balanced import Limits, best_within_limits
from gpukmeans.algorithms.lloyd import Tolerance, shift_tolerance
from gpukmeans.algorithms.restarts import Plan
from gpukmeans.api import parameters
from gpukmeans.api.model import CentersModel
from gpukmeans.api.parameters import RandomStateLike
from gpukmeans.api.starts import count_starts, read_init
from gpukmeans.core.interfaces import Engine
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array
from gpukmeans.inputs.data import is_dask
from gpukmeans.inputs.read import read_data
from gpukmeans.placement.job import Placement
from gpukmeans.placement.run import run

_COST = 3
"""Of a fit, roughly, in free ones."""


class BalancedKMeans(CentersModel):
    """K-means clustering with limits on the number of rows in a cluster.

    Unlike those of `KMeans`, its `labels_` aren't always the nearest centres, and so may differ
    from `predict(X)`. `predict`, `kneighbors` and `score` ignore the limits.

    Parameters
    ----------
    n_clusters : int, default=8
    size_min, size_max : int or None, default=None
        The fewest and the most rows in a cluster. With neither, sizes differ by at most one.
    init : {"auto", "k-means++", "random"}, array or callable, default="auto"
        With a name, it starts from the centres that `KMeans` finds with that `init`.
    n_init : "auto" or int, default="auto"
        As for `KMeans`.
    max_iter : int, default=300
        The most iterations within the limits, in one start.
    tol : float, default=1e-4
        Stop once a few iterations in a row each save at most this share of the inertia.
    random_state, device, engine, metric
        As for `KMeans`.

    Attributes
    ----------
    labels_ : int32 array of shape (n_samples,)
        They keep to the limits, at an inertia near the lowest that the centres allow.
    inertia_ : float
        Of `labels_`, and so at least `-score(X)`.
    cluster_centers_, n_iter_, converged_, device_, engine_, n_features_in_, feature_names_in_
        As for `KMeans`.

    Examples
    --------
    >>> model = BalancedKMeans(2, random_state=0).fit([[0.0], [1.0], [2.0], [10.0]])
    >>> sorted(model.cluster_centers_.tolist())
    [[0.5], [6.0]]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        size_min: int | None = None,
        size_max: int | None = None,
        *,
        init: Any = "auto",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: RandomStateLike = None,
        device: str = "auto",
        engine: str = "auto",
        metric: str = "euclidean",
    ) -> None:
        self.n_clusters = n_clusters
        self.size_min = size_min
        self.size_max = size_max
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.engine = engine
        self.metric = metric

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the clusters. The limits count rows, so it takes no weights.

        Parameters
        ----------
        X : dense array or table of shape (n_samples, n_features)
            On the host or on a GPU, but not Dask's.
        y : ignored
        """
        if is_dask(X):
            raise TypeError("BalancedKMeans can't be fitted on Dask input. Give it X.compute().")
        data = read_data(X)
        if isinstance(data.rows, SparseRows):
            raise TypeError("BalancedKMeans can't be fitted on sparse input. Give it X.toarray().")
        job = self._fitting_job(data)
        limits = self._limits(len(data.rows), job.n_clusters)
        tol, n_starts = parameters.check_non_negative("tol", self.tol), count_starts(self, 10)

        def work(engine: Engine, placement: Placement) -> None:
            plan = Plan(
                job.n_clusters,
                init := read_init(self, engine, data),
                n_starts,
                parameters.check_integer("max_iter", self.max_iter),
                Tolerance(shift_tolerance(engine, tol), gain=tol),
                parameters.make_rng(self.random_state),
                refine=init != "random",
            )
            self._adopt(best_within_limits(engine, plan, limits), data, placement)

        run(job._replace(n_passes=_COST * n_starts * job.n_passes), work)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Array:  # type: ignore[override]
        """Fit, and return `labels_`."""
        return self.fit(X).labels_

    def fit_transform(self, X: Any, y: Any = None) -> Array:  # type: ignore[override]
        """Fit, and return `transform(X)`."""
        return self.fit(X).transform(X)

    def _limits(self, n_rows: int, n_clusters: int) -> Limits:
        even = Limits(n_rows // n_clusters, -(-n_rows // n_clusters))
        if self.size_min is None and self.size_max is None:
            return even
        low, high = 0, n_rows
        if self.size_min is not None:
            low = parameters.check_integer("size_min", self.size_min, lowest=0)
        if self.size_max is not None:
            high = parameters.check_integer("size_max", self.size_max)
        reason = f"for {n_rows:,} rows in {n_clusters:,} clusters"
        if low > even.low:
            parameters.refuse("size_min", f"at most {even.low:,} {reason}", self.size_min)
        if high < even.high:
            parameters.refuse("size_max", f"at least {even.high:,} {reason}", self.size_max)
        return Limits(low, min(high, n_rows))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags
