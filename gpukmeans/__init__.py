"""Fast k-means with exact labels, on CUDA GPUs and CPUs, with scikit-learn's API."""

__version__ = "0.1.0"

from gpukmeans._config import show_config
from gpukmeans._elbow import Elbow, elbow
from gpukmeans._functions import k_means, kmeans_plusplus
from gpukmeans._kmeans import KMeans, Step
from gpukmeans._labels import match_labels
from gpukmeans._minibatch import MiniBatchKMeans
from gpukmeans._plots import plot_clusters
from gpukmeans._scores import silhouette_score

__all__ = [
    "Elbow",
    "KMeans",
    "MiniBatchKMeans",
    "Step",
    "elbow",
    "k_means",
    "kmeans_plusplus",
    "match_labels",
    "plot_clusters",
    "show_config",
    "silhouette_score",
]
