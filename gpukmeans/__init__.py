"""Fast k-means with exact labels, on CUDA GPUs and CPUs, with scikit-learn's API."""

from gpukmeans._version import __version__ as __version__
from gpukmeans.api.balanced import BalancedKMeans
from gpukmeans.api.batch import batch_k_means
from gpukmeans.api.config import show_config
from gpukmeans.api.describe import describe_clusters
from gpukmeans.api.elbow import Elbow, elbow
from gpukmeans.api.functions import k_means, kmeans_plusplus
from gpukmeans.api.kmeans import KMeans, Step
from gpukmeans.api.metrics import match_labels, silhouette_samples, silhouette_score
from gpukmeans.api.minibatch import MiniBatchKMeans
from gpukmeans.api.plots import plot_clusters
from gpukmeans.api.precompile import precompile

__all__ = [
    "BalancedKMeans",
    "Elbow",
    "KMeans",
    "MiniBatchKMeans",
    "Step",
    "batch_k_means",
    "describe_clusters",
    "elbow",
    "k_means",
    "kmeans_plusplus",
    "match_labels",
    "plot_clusters",
    "precompile",
    "show_config",
    "silhouette_samples",
    "silhouette_score",
]

# Pickles then name this module, which outlasts the package's inner layout.
for _name in __all__:
    globals()[_name].__module__ = __name__
