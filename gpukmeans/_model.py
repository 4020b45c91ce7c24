"""What every fitted k-means model can do, and how it is stored."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gpukmeans import _gpu
from gpukmeans._inputs import Data, read_data
from gpukmeans._placement import PASSES_PER_FIT, Job, Placement, like_input, requested_card, run
from gpukmeans.algorithms.restarts import Clustering
from gpukmeans.engines.arrays import Array, to_host, to_module
from gpukmeans.engines.base import Engine

Result = TypeVar("Result")

FORMAT_VERSION = 1
"""Of a pickled model's state: its parameters and fitted attributes, with arrays on the host."""


class CentersModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """The base of estimators whose model is a set of centres."""

    device: str
    engine: str

    def predict(self, X: Any) -> Array:
        """Label each row with its nearest centre; of equally near ones, the first.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)

        Returns
        -------
        labels : int32 array of shape (n_samples,)
        """
        data = self._read_like_training_data(X)
        return like_input(self._measure(data, 1, lambda engine, c: engine.nearest(c)), data)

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
        return like_input(self._measure(data, 1, lambda engine, c: engine.distances(c)), data)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Give minus the inertia of `X`: on the training data, exactly `-inertia_`.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
        y : ignored
        sample_weight : array of shape (n_samples,), optional
        """
        data = self._read_like_training_data(X, sample_weight)
        # Placed like a fit, so that the same engine adds the terms in the same order.
        return -self._measure(
            data, PASSES_PER_FIT, lambda engine, c: engine.inertia(c, engine.nearest(c))
        )

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def _read_like_training_data(self, X: Any, sample_weight: Any = None) -> Data:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        is_plain = type(X) is np.ndarray and not hasattr(self, "feature_names_in_")
        if hasattr(X, "columns"):  # wrong names explain more than the values under them
            validate_data(self, X, reset=False, skip_check_array=True)
            return read_data(X, sample_weight)
        data = read_data(X, sample_weight)
        if not is_plain or data.rows.shape[1] != self.n_features_in_:
            validate_data(self, data.rows, reset=False, skip_check_array=True)
        return data

    def _measure(self, data: Data, n_passes: int, use: Callable[[Engine, Array], Result]) -> Result:
        def work(engine: Engine, _: Placement) -> Result:
            centers = to_module(self.cluster_centers_, engine.xp)
            return use(engine, engine.xp.ascontiguousarray(centers))

        n_clusters = len(self.cluster_centers_)
        device = self._measuring_device(data)
        return run(Job(data, n_clusters, n_passes, device, self.engine, False), work)

    def _measuring_device(self, data: Data) -> str:
        """`device`, unless the model has been moved away from the GPU that it was fitted on."""
        fitted_on = getattr(self, "device_", "cpu")
        was_obeyed = fitted_on != "cpu" and self.device in ("cuda", fitted_on)
        if was_obeyed and _gpu.find_problem(requested_card(self.device, data.rows)):
            return "auto"
        return self.device

    def _adopt(self, found: Clustering, data: Data, placement: Placement) -> None:
        """Become the fitted model, in one step, so that a failure leaves the old one whole."""
        if found.n_filled < len(found.centers):
            warnings.warn(
                f"Number of distinct clusters ({found.n_filled}) found smaller than n_clusters "
                f"({len(found.centers)}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
                stacklevel=2,
            )
        fitted = {
            "cluster_centers_": like_input(found.centers, data),
            "labels_": like_input(found.labels, data),
            "inertia_": found.inertia,
            "n_iter_": found.n_iter,
            "converged_": found.converged,
            "n_features_in_": data.rows.shape[1],
            "device_": placement.device,
            "engine_": placement.engine.name,
        }
        if hasattr(data.source, "columns"):
            named = BaseEstimator()
            validate_data(named, data.source, skip_check_array=True)
            fitted |= vars(named)
        kept = {name: value for name, value in vars(self).items() if name != "feature_names_in_"}
        self.__dict__ = kept | fitted

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name, value in vars(self).items():
            on_gpu = _gpu.as_gpu_array(value)
            state[name] = value if on_gpu is None else to_host(on_gpu)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This model is stored in format {version}, but this gpukmeans reads formats up "
                f"to {FORMAT_VERSION}. Upgrade gpukmeans."
            )
        self.__dict__.update(state)
