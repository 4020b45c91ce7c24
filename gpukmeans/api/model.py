"""What every fitted k-means model can do, and how it is stored."""

import copy
import warnings
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gpukmeans.algorithms.lloyd import Clustering
from gpukmeans.api.parameters import (
    RandomStateLike,
    check_integer,
    check_n_clusters,
    checked,
    refuse,
)
from gpukmeans.core.arrays import center_dtype, to_host, to_module
from gpukmeans.core.devices import beside
from gpukmeans.core.messages import short_errors
from gpukmeans.core.types import Array, ArrayModule, Labels, Matrix
from gpukmeans.inputs import cudf
from gpukmeans.inputs.data import Data, is_dask
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.matrix import read_dense
from gpukmeans.inputs.read import read_data
from gpukmeans.inputs.sparse import dense_if_quicker
from gpukmeans.inputs.values import check_centers
from gpukmeans.placement.choose import requested_gpu
from gpukmeans.placement.gpu import find_problem
from gpukmeans.placement.job import LABEL_BYTES, PASSES_PER_FIT, Job, Placement, like_input
from gpukmeans.placement.memory import check_room_for_centers
from gpukmeans.placement.run import find_neighbors, label_few_rows, run, run_by_rows

_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}


class CentersModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """The base of estimators whose model is a set of centres."""

    cluster_centers_: Matrix
    n_clusters: int
    random_state: RandomStateLike
    device: str
    engine: str
    metric: str

    _format_version = 1
    """Of a pickled model's state: its parameters and fitted attributes, with arrays on the host."""

    def predict(self, X: Any) -> Labels:
        """Label each row with its nearest centre; of equally near ones, the first.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)

        Returns
        -------
        labels : int32 array of shape (n_samples,)
        """
        data = self._in_quickest_form(self._read_like_training_data(X))
        job = self._measuring_job(data, 1, LABEL_BYTES, finds_labels=True)
        labels = label_few_rows(job, self._given_centers())
        return run_by_rows(job, self._checked_centers()) if labels is None else labels

    def transform(self, X: Any) -> Array:
        """Give the distance from each row to each centre.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)

        Returns
        -------
        distances : array of shape (n_samples, n_clusters)
        """
        data = self._read_like_training_data(X)
        centers = self._given_centers()
        dtype = np.promote_types(center_dtype(data.rows.dtype), centers.dtype)
        job = self._measuring_job(data, 1, len(centers) * dtype.itemsize)
        result: Any = run_by_rows(job, self._checked_centers())
        if type(result) is np.ndarray or not self._gives_host_frames():
            return result
        return to_host(result.compute() if is_dask(result) else result)

    def kneighbors(self, X: Any, n_neighbors: int = 1) -> tuple[Array, Array]:
        """Find each row's nearest centres, in exact order; of equally near ones, the first.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
        n_neighbors : int, default=1
            At most the number of centres.

        Returns
        -------
        distances : float64 array of shape (n_samples, n_neighbors)
            As in `transform`, so 1 − cosine under that metric.
        indices : int32 array of shape (n_samples, n_neighbors)
            The first column is `predict(X)`.

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0.0], [4.0], [10.0]]).kneighbors([[3.0]], 2)
        (array([[1., 3.]]), array([[1, 0]], dtype=int32))
        """
        data, centers = self._read_like_training_data(X), self._checked_centers()
        if (m := check_integer("n_neighbors", n_neighbors)) > len(centers):
            refuse("n_neighbors", f"at most {len(centers)}, the number of centres", n_neighbors)
        return find_neighbors(self._measuring_job(data, 1, m * (8 + LABEL_BYTES)), centers, m)

    def _gives_host_frames(self) -> bool:
        """Whether `set_output` or the global setting has scikit-learn wrap `transform`'s result."""
        own = getattr(self, "_sklearn_output_config", {})
        return own.get("transform", get_config()["transform_output"]) in ("pandas", "polars")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Give minus the inertia of `X`: on the training data, exactly `-inertia_`.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
        y : ignored
        sample_weight : array of shape (n_samples,), optional
        """
        job = self._scoring_job(self._read_like_training_data(X, sample_weight))
        return -run(job, lambda engine, _: engine.label(self._centers_in(engine.xp))[1])

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def _fitting_job(self, data: Data) -> Job:
        n_clusters = check_n_clusters(self.n_clusters, len(data.rows))
        check_room_for_centers(n_clusters, data)
        data = self._in_quickest_form(data)
        job = Job(data, n_clusters, PASSES_PER_FIT, self.device, self.engine, self.metric)
        return checked(job._replace(random_state=self.random_state, result_bytes=LABEL_BYTES))

    def _in_quickest_form(self, data: Data) -> Data:
        """It is the same in a fit and in `score`, on every engine, so that their bits agree."""
        if self.metric == "cosine":  # dense rows' directions round otherwise, and so might labels
            return data
        return data._replace(rows=dense_if_quicker(data.rows))

    def _read_like_training_data(self, X: Any, sample_weight: Any = None) -> Data:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        is_plain = type(X) is np.ndarray and not hasattr(self, "feature_names_in_")
        # Wrong names explain more than the values under them. But one column may hold lists.
        if hasattr(X, "columns") and len(X.columns) != 1:
            _check_features(self, _heading(X), reset=False)
            return read_data(X, sample_weight)
        data = read_data(X, sample_weight)
        if not is_plain or data.rows.shape[1] != getattr(self, "n_features_in_", None):
            _check_features(self, _features_of(data), reset=False)
        return data

    def _given_centers(self) -> Matrix:
        """`cluster_centers_`, which users also set by hand, as a matrix of floats."""
        centers = self.cluster_centers_
        is_plain = type(centers) is np.ndarray and centers.dtype in _FLOATS and centers.ndim == 2
        if is_plain and centers.size:
            return centers
        with beside(centers := read_dense(centers, "cluster_centers_")):
            return centers.astype(center_dtype(centers.dtype), copy=False)

    def _centers_in(self, xp: ArrayModule) -> Matrix:
        """As engines take them."""
        return xp.ascontiguousarray(to_module(self._checked_centers(), xp))

    def _checked_centers(self) -> Matrix:
        """Their values may have been edited since the last call."""
        centers = self._given_centers()
        check_centers(centers, None, "cluster_centers_", is_cosine=self.metric == "cosine")
        return centers

    def _measuring_job(
        self, data: Data, n_passes: int, result_bytes: int = 0, *, finds_labels: bool = False
    ) -> Job:
        """`result_bytes` is given if each row gets an answer of its own."""
        shape, n_features = self._given_centers().shape, data.n_features
        if shape[1] != n_features:
            raise ValueError(
                f"cluster_centers_ has the shape {shape}, but X has {n_features} features."
            )
        job = Job(
            data if result_bytes else self._in_quickest_form(data),
            shape[0],
            n_passes,
            self._measuring_device(data),
            self.engine,
            self.metric,
            is_training=False,
            result_bytes=result_bytes,
            finds_labels=finds_labels,
            weighs_rows=not result_bytes,
        )
        return checked(job)

    def _scoring_job(self, data: Data) -> Job:
        return self._measuring_job(data, 1, finds_labels=True)

    def _measuring_device(self, data: Data) -> str:
        """`device`, unless the model has been moved away from the GPU that it was fitted on."""
        fitted_on = getattr(self, "device_", "cpu")
        was_obeyed = fitted_on != "cpu" and self.device in ("cuda", fitted_on)
        if was_obeyed and find_problem(requested_gpu(self.device, data.rows)):
            return "auto"
        return self.device

    def _adopt(self, found: Clustering, data: Data, placement: Placement) -> None:
        warn_if_too_few(found.n_filled, len(found.centers))
        fitted = {
            "cluster_centers_": like_input(found.centers, data),
            "labels_": like_input(found.labels, data),
            "inertia_": found.inertia,
            "n_iter_": found.n_iter,
            "converged_": found.converged,
        }
        self._become(fitted, data, placement)

    def _fitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _become(self, fitted: dict[str, Any], data: Data, placement: Placement | None) -> None:
        """Replace the fitted attributes in one step, so that a failure leaves the old ones."""
        named = BaseEstimator()
        if hasattr(data.source, "columns"):
            _check_features(named, _features_of(data), reset=True)
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        placed = (
            {"device_": placement.device, "engine_": placement.engine.name} if placement else {}
        )
        self.__dict__ = kept | fitted | vars(named) | placed | {"n_features_in_": data.n_features}

    @property
    def _n_features_out(self) -> int:
        return len(self._given_centers())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags

    def _get_params_html(self, *args: Any, **kwargs: Any) -> Any:
        """scikit-learn compares `init` with its default in NumPy. A copy has it on the host."""
        return BaseEstimator._get_params_html(copy.copy(self), *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format_version": self._format_version}
        for name, value in vars(self).items():
            if name == "labels_" and is_dask(value):  # a recipe that may need the cluster
                continue
            on_gpu = as_gpu_array(value)
            state[name] = value if on_gpu is None else to_host(on_gpu)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("format_version")) > self._format_version:
            raise ValueError(
                f"This model is stored in format {version}, but this gpukmeans reads formats up "
                f"to {self._format_version}. Upgrade gpukmeans."
            )
        # Parameters that were added since it was stored get their defaults.
        self.__dict__.update(vars(type(self)()) | state)


def warn_if_too_few(n_filled: int, n_clusters: int) -> None:
    if n_filled < n_clusters:
        warnings.warn(
            f"Number of distinct clusters ({n_filled}) found smaller than n_clusters "
            f"({n_clusters}). Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=3,
        )


def _check_features(model: BaseEstimator, heading: Any, *, reset: bool) -> None:
    with short_errors():
        validate_data(model, heading, reset=reset, skip_check_array=True)


def _features_of(data: Data) -> Any:
    """What shows scikit-learn the features' number and names. Those in lists have no names."""
    n_features = data.n_features
    if hasattr(data.source, "columns") and len(data.source.columns) == n_features:
        return _heading(data.source)
    return np.broadcast_to(0.0, (1, n_features))


def _heading(table: Any) -> Any:
    """The table, or for a Dask or cuDF frame an empty pandas one with its columns."""
    if is_dask(table):
        from dask.dataframe.utils import make_meta

        table = make_meta(table)
    return table.head(0).to_pandas() if cudf.is_cudf(table) else table
