"""The data sets, each named by a text such as "mixture:200000x64:k=100".

A new kind of data is a function in `datasets` and a line in `KINDS`.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_matrix, issparse

from benchmarks import datasets
from gpukmeans.core.arrays import module_of, to_host

Rows: TypeAlias = np.ndarray | csr_matrix
"""CuPy's arrays are typed as NumPy's."""


class Kind(NamedTuple):
    name: str
    make: Callable[[int, int, int, ModuleType], Any]
    form: Literal["dense", "sparse", "labelled"] = "dense"
    dtype: DTypeLike = np.float32


KINDS = [
    Kind("mixture", datasets.mixture),
    Kind("noise", datasets.noise),
    Kind("pixels", datasets.pixels),
    Kind("patches", datasets.patches),
    Kind("embeddings", datasets.embeddings),
    Kind("tokens", datasets.tokens),
    Kind("cancer", datasets.cancer),
    Kind("tf-idf", datasets.tf_idf, "sparse"),
    Kind("tf-idf float64", datasets.tf_idf, "sparse", np.float64),
    Kind("hashed", datasets.tf_idf, "sparse", np.float64),
    Kind("titles", partial(datasets.tf_idf, n_words=8), "sparse", np.float64),
    Kind("one-hot", datasets.one_hot, "sparse", np.float64),
    *(Kind(f"blobs-{gap}", partial(datasets.blobs, gap=gap), "labelled") for gap in (4, 5, 8)),
]
CORE = {
    "pixels": "pixels:546_560x3:k=64",
    "mixture16": "mixture:1_000_000x16:k=10",
    "mixture64": "mixture:200_000x64:k=100",
    "patches": "patches:100_000x192:k=256",
    "mixture384": "mixture:100_000x384:k=256",
    "embeddings": "embeddings:30_522x384:k=1024",
    "noise": "noise:100_000x128:k=256",
}
NAMED = CORE | {
    "tiny": "mixture:30_000x2:k=4",
    "tall": "mixture:5_000_000x4:k=8",
    "mixture8": "mixture:300_000x8:k=32",
    "mixture32": "mixture:300_000x32:k=16",
    "wide": "mixture:30_000x768:k=64",
    "wide-noise": "noise:100_000x768:k=4",
    "many": "mixture:50_000x32:k=4096",
}
GROUPS = {"core": CORE, "all": NAMED}


class Workload(NamedTuple):
    kind: Kind
    n: int
    d: int
    k: int

    def __str__(self) -> str:
        return f"{self.kind.name} {self.n:,} × {self.d}, k={self.k}"

    def scaled(self, scale: float) -> Self:
        """With `scale` times the rows, but at least a few for each cluster."""
        if self.kind.form == "labelled":
            return self  # Its classes need all their rows.
        return self._replace(n=max(round(self.n * scale), min(self.n, 8 * self.k)))

    def rows(self, dtype: DTypeLike | None = None, xp: ModuleType = np) -> Rows:
        X = self.kind.make(self.n, self.d, self.k, xp)
        if X.shape != (self.n, self.d):
            raise ValueError(f"{self} can't be made: the nearest shape is {X.shape}")
        return X.astype(dtype or self.kind.dtype, copy=False)

    def rows_and_classes(self) -> datasets.Labelled:
        return self.kind.make(self.n, self.d, self.k, np)


def parse(*texts: str) -> list[Workload]:
    """Each text is a workload's name, a group's name, or KIND:NxD:k=K."""
    return [_parse_one(NAMED.get(one, one)) for text in texts for one in GROUPS.get(text, [text])]


def _parse_one(text: str) -> Workload:
    for kind in KINDS:
        if shape := re.fullmatch(rf"{kind.name}:([\d_]+)x([\d_]+):k=(\d+)", text):
            return Workload(kind, *map(int, shape.groups()))
    raise ValueError(
        f"unknown workload {text!r}: give one of {', '.join([*NAMED, *GROUPS])}, "
        f"or KIND:NxD:k=K with a kind from {', '.join(kind.name for kind in KINDS)}"
    )


def from_file(path: Path) -> Workload:
    """The labelled set in an .npz file that holds X and y."""
    kind = Kind(path.stem, partial(datasets.from_file, path), "labelled")
    X, y = datasets.from_file(path)
    return Workload(kind, *X.shape, len(np.unique(y)))


def starting_centers(X: Rows, k: int) -> np.ndarray:
    """Random rows. Dense ones differ in value, since libraries treat empty clusters differently."""
    rng, xp = np.random.default_rng(2), module_of(X)
    if issparse(X):
        return X[rng.choice(X.shape[0], k, replace=False)].toarray()
    drawn = rng.choice(len(X), min(len(X), 8 * k), replace=False)
    _, firsts = np.unique(to_host(X[xp.asarray(drawn)]), axis=0, return_index=True)
    if len(firsts) < k:
        raise ValueError(f"found only {len(firsts)} distinct rows for k={k}")
    return X[xp.asarray(drawn[np.sort(firsts)[:k]])]


def with_low_bits(X: np.ndarray) -> np.ndarray:
    """As float64, with the low bits filled, which a widened float32 leaves at zero."""
    return X.astype(np.float64) * (1 + np.pi / 1000)
