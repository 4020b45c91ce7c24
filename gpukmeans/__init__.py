"""Fast k-means with exact labels, on CUDA GPUs and CPUs, with scikit-learn's API."""

__version__ = "0.1.0"

from gpukmeans._config import show_config
from gpukmeans._elbow import Elbow, elbow
from gpukmeans._functions import k_means, kmeans_plusplus
from gpukmeans._kmeans import KMeans

__all__ = ["Elbow", "KMeans", "elbow", "k_means", "kmeans_plusplus", "show_config"]
