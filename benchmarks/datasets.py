"""How each kind of data is made: from n, d, k, and the array module of the device that holds it."""

from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_matrix
from scipy.spatial.distance import pdist
from sklearn.datasets import load_breast_cancer, load_sample_images, make_blobs
from sklearn.feature_extraction.text import TfidfTransformer

Labelled = tuple[np.ndarray, np.ndarray]
"""Rows, and their true classes."""


def noise(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    return xp.random.default_rng(0).standard_normal((n, d), dtype=np.float32)


def mixture(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    """Unit Gaussians that overlap, and fewer than k: from random rows, a few percent of the rows
    change cluster in an average one of 30 iterations, and some still change in the last."""
    rng = np.random.default_rng(1)
    n_means, separation = max(3 * k // 4, 2), 1.5 * np.cbrt(d)
    means = rng.normal(scale=separation / np.sqrt(2 * d), size=(n_means, d))
    X = noise(n, d, k, xp)
    X += xp.asarray(means.astype(np.float32))[xp.asarray(rng.integers(n_means, size=n))]
    return X


def _photos() -> np.ndarray:
    """scikit-learn's two sample photos (by danielbuechele and vultilion, CC BY 2.0)."""
    return np.stack(load_sample_images().images)


def pixels(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    """In scan order: thinned evenly for fewer rows than the photos have, repeated for more."""
    colors = _photos().reshape(-1, 3)
    chosen = np.arange(n) * max(n, len(colors)) // n % len(colors)
    return xp.asarray(colors[chosen]).astype(np.float32) / 255


def patches(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    """Square patches from random places in the photos and their mirror images."""
    photos = _photos()
    side = round((d / 3) ** 0.5)
    windows = sliding_window_view(np.vstack([photos, photos[:, :, ::-1]]), (side, side), (1, 2))
    grid = windows.shape[:3]
    places = np.resize(np.random.default_rng(0).permutation(np.prod(grid)), n)
    rows = windows[np.unravel_index(places, grid)].reshape(n, -1)
    return xp.asarray(rows).astype(np.float32) / 255


def embeddings(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    """The token embeddings of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0)."""
    return xp.asarray(_token_table("all-MiniLM-L6-v2")[-n:])


def tokens(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    """Those of sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 (Apache 2.0)."""
    return xp.asarray(_token_table("paraphrase-multilingual-MiniLM-L12-v2")[-n:])


def _token_table(model: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = hf_hub_download(f"sentence-transformers/{model}", "model.safetensors")
    with safe_open(path, "numpy") as weights:
        return weights.get_tensor("embeddings.word_embeddings.weight")


def cancer(n: int, d: int, k: int, xp: ModuleType) -> np.ndarray:
    """The Wisconsin breast-cancer table (Wolberg, Street and Mangasarian, CC BY 4.0)."""
    return xp.asarray(load_breast_cancer().data[:n])


def tf_idf(n: int, d: int, k: int, xp: ModuleType, n_words: int = 112) -> csr_matrix:
    """Documents, whose 112 words are about 100 distinct ones. Past 200,000 columns, hashed."""
    n_terms = min(d, 200_000)
    terms = _draw_terms((n, n_words), k, n_terms, topical=0.2)
    columns = np.random.default_rng(1).choice(d, n_terms, replace=n_terms < d)
    return TfidfTransformer().fit_transform(_count(columns[terms], d))


def one_hot(n: int, d: int, k: int, xp: ModuleType) -> csr_matrix:
    n_fields = 12
    n_levels = d // n_fields
    levels = _draw_terms((n, n_fields), k, n_levels, topical=0.5)
    return _count(levels + n_levels * np.arange(n_fields), d)


def _draw_terms(shape: tuple[int, int], k: int, n_terms: int, topical: float) -> np.ndarray:
    """Terms by Zipf's law. The share `topical` follows a ranking of the row's topic's own."""
    rng = np.random.default_rng(0)
    n_topics = max(3 * k // 4, 2)
    running = np.cumsum(1 / (np.arange(n_terms) + 2.7))
    terms = np.searchsorted(running, rng.random(shape) * running[-1])
    rankings = np.stack([rng.permutation(n_terms) for _ in range(n_topics)])
    topics = rng.integers(n_topics, size=(len(terms), 1))
    return np.where(rng.random(shape) < topical, rankings[topics, terms], terms)


def _count(terms: np.ndarray, n_columns: int) -> csr_matrix:
    starts = np.arange(0, terms.size + 1, terms.shape[1])
    counts = csr_matrix((np.ones(terms.size), terms.ravel(), starts), (len(terms), n_columns))
    counts.sum_duplicates()
    return counts


def blobs(n: int, d: int, k: int, xp: ModuleType, gap: float, seed: int | None = None) -> Labelled:
    """Unit Gaussians at random places, of which the closest two are `gap` apart."""
    seed = k if seed is None else seed
    rng = np.random.default_rng(seed)
    means = rng.random((1, d))
    for _ in range(k - 1):  # each the farthest of a few, so that no pair sets the scale alone
        candidates = rng.random((8, 1, d))
        farthest = np.linalg.norm(candidates - means, axis=2).min(axis=1).argmax()
        means = np.vstack([means, candidates[farthest]])
    means *= gap / pdist(means).min()
    return make_blobs(n, centers=means, random_state=seed)


def from_file(path: Path, *_: object) -> Labelled:
    with np.load(path) as arrays:
        return arrays["X"], arrays["y"]
