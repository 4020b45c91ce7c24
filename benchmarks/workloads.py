"""The data sets, each named by a text such as "mixture:200000x64:k=100"."""

import re
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_breast_cancer, load_sample_images

from gpukmeans.core.arrays import module_of, to_host
from gpukmeans.core.types import Array


def _noise(n: int, d: int, k: int, xp: Any) -> Array:
    return xp.random.default_rng(0).standard_normal((n, d), dtype=np.float32)


def _mixture(n: int, d: int, k: int, xp: Any) -> Array:
    """Unit Gaussians that overlap, and fewer than k: from random rows, a few percent of the rows
    change cluster in an average one of 30 iterations, and some still change in the last."""
    rng = np.random.default_rng(1)
    n_means, separation = max(3 * k // 4, 2), 1.5 * np.cbrt(d)
    means = rng.normal(scale=separation / np.sqrt(2 * d), size=(n_means, d))
    X = _noise(n, d, k, xp)
    X += xp.asarray(means.astype(np.float32))[xp.asarray(rng.integers(n_means, size=n))]
    return X


def _photos() -> np.ndarray:
    """scikit-learn's two sample photos (by danielbuechele and vultilion, CC BY 2.0)."""
    return np.stack(load_sample_images().images)


def _pixels(n: int, d: int, k: int, xp: Any) -> Array:
    """In scan order: thinned evenly for fewer rows than the photos have, repeated for more."""
    pixels = _photos().reshape(-1, 3)
    chosen = np.arange(n) * max(n, len(pixels)) // n % len(pixels)
    return xp.asarray(pixels[chosen]).astype(np.float32) / 255


def _patches(n: int, d: int, k: int, xp: Any) -> Array:
    """Square patches from random places in the photos and their mirror images."""
    photos = _photos()
    side = round((d / 3) ** 0.5)
    windows = sliding_window_view(np.vstack([photos, photos[:, :, ::-1]]), (side, side), (1, 2))
    grid = windows.shape[:3]
    places = np.resize(np.random.default_rng(0).permutation(np.prod(grid)), n)
    patches = windows[np.unravel_index(places, grid)].reshape(n, -1)
    return xp.asarray(patches).astype(np.float32) / 255


def _embeddings(n: int, d: int, k: int, xp: Any) -> Array:
    """The token embeddings of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0)."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    with safe_open(path, "numpy") as weights:
        return xp.asarray(weights.get_tensor("embeddings.word_embeddings.weight")[-n:])


def _cancer(n: int, d: int, k: int, xp: Any) -> Array:
    """The Wisconsin breast-cancer table (Wolberg, Street and Mangasarian, CC BY 4.0)."""
    return xp.asarray(load_breast_cancer().data[:n])


KINDS = {
    "mixture": _mixture,
    "noise": _noise,
    "pixels": _pixels,
    "patches": _patches,
    "embeddings": _embeddings,
    "cancer": _cancer,
}


class Workload(NamedTuple):
    kind: str
    n: int
    d: int
    k: int

    def __str__(self) -> str:
        return f"{self.kind} {self.n:,} × {self.d}, k={self.k}"

    def scaled(self, scale: float) -> Self:
        """With `scale` times the rows, but at least a few for each cluster."""
        return self._replace(n=max(round(self.n * scale), min(self.n, 8 * self.k)))

    def rows(self, dtype: Any = np.float32, xp: Any = np) -> Array:
        X = KINDS[self.kind](self.n, self.d, self.k, xp)
        if X.shape != (self.n, self.d):
            raise ValueError(f"{self} can't be made: the nearest shape is {X.shape}")
        return X.astype(dtype, copy=False)


def starting_centers(X: Array, k: int) -> Array:
    """Random rows that differ in value, since libraries treat empty clusters differently."""
    xp = module_of(X)
    drawn = np.random.default_rng(2).choice(len(X), min(len(X), 8 * k), replace=False)
    _, firsts = np.unique(to_host(X[xp.asarray(drawn)]), axis=0, return_index=True)
    if len(firsts) < k:
        raise ValueError(f"found only {len(firsts)} distinct rows for k={k}")
    return X[xp.asarray(drawn[np.sort(firsts)[:k]])]


CORE = {
    "pixels": Workload("pixels", 546_560, 3, 64),
    "mixture16": Workload("mixture", 1_000_000, 16, 10),
    "mixture64": Workload("mixture", 200_000, 64, 100),
    "patches": Workload("patches", 100_000, 192, 256),
    "mixture384": Workload("mixture", 100_000, 384, 256),
    "embeddings": Workload("embeddings", 30_522, 384, 1024),
    "noise": Workload("noise", 100_000, 128, 256),
}
EXTREMES = {
    "tiny": Workload("mixture", 30_000, 2, 4),
    "tall": Workload("mixture", 5_000_000, 4, 8),
    "mixture8": Workload("mixture", 300_000, 8, 32),
    "mixture32": Workload("mixture", 300_000, 32, 16),
    "wide": Workload("mixture", 30_000, 768, 64),
    "wide-noise": Workload("noise", 100_000, 768, 4),
    "many": Workload("mixture", 50_000, 32, 4096),
}
NAMED = CORE | EXTREMES
GROUPS = {"core": CORE, "all": NAMED}


def parse(*texts: str) -> list[Workload]:
    """Each text is a workload's name, a group's name, or KIND:NxD:k=K."""
    found: list[Workload] = []
    for text in texts:
        if text in GROUPS:
            found += GROUPS[text].values()
        elif text in NAMED:
            found.append(NAMED[text])
        elif shape := re.fullmatch(rf"({'|'.join(KINDS)}):([\d_]+)x(\d+):k=(\d+)", text):
            found.append(Workload(shape[1], *map(int, shape.groups()[1:])))
        else:
            raise ValueError(
                f"unknown workload {text!r}: give one of {', '.join([*NAMED, *GROUPS])}, "
                f"or KIND:NxD:k=K with a kind from {', '.join(KINDS)}"
            )
    return found
