"""Many fits at once, and one column solved exactly."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import median_seconds, race
from gpukmeans import KMeans, batch_k_means


def _judge(X: np.ndarray, centers: np.ndarray) -> dict[str, float]:
    models = map(KMeans.from_centers, centers)
    return {"inertia": -sum(model.score(rows) for model, rows in zip(models, X, strict=True))}


def _normal(*shape: float) -> np.ndarray:
    return np.random.default_rng(0).normal(size=[max(int(length), 1) for length in shape])


@step("quantization")
def product_quantizer(options: Options) -> Iterator[Row]:
    """12 subspaces of 8 columns of normal float32 rows get 256 centres each, by 25 passes from
    random rows. FAISS's `ProductQuantizer.train` gives no labels. The target is 4×."""
    vectors = _normal(max(32_768 * options.scale, 256), 96).astype(np.float32)
    X = vectors.reshape(len(vectors), 12, 8).swapaxes(0, 1)

    def train(contender: Contender) -> np.ndarray:
        if contender.is_ours:
            params = {"init": "random", "n_init": 1, "max_iter": 25, "tol": 0, "random_state": 0}
            return contender.call("batch_k_means", X, 256, **params)[0]
        quantizer = contender.call("ProductQuantizer", 96, 12, 8)
        quantizer.train(vectors)
        return contender.call("vector_to_array", quantizer.centroids).reshape(12, 256, 8)

    title = f"product quantiser: 12 × {len(vectors):,} × 8, k=256"
    yield race(title, ["cpu-auto", "cuda", "faiss"], options, train, partial(_judge, X))


@step("quantization")
def small_problems(options: Options) -> Iterator[Row]:
    """A batch of 4,096 problems of 128 × 4 normal float32 values, k=8, is timed against a loop of
    `KMeans` fits without refinement."""
    X = _normal(4096 * options.scale, 128, 4).astype(np.float32)

    def loop(inits: Any) -> None:
        for rows, init in zip(X, inits, strict=True):
            KMeans(8, init=init, refine=False, random_state=0, device="cpu").fit(rows)

    cases = {"given starts": (X[:, :8], X[:, :8]), "k-means++": ("auto", ["auto"] * len(X))}
    for name, (init, inits) in cases.items():
        batch = partial(batch_k_means, X, 8, init=init, random_state=0, device="cpu")
        ours, looped = median_seconds(options, batch, partial(loop, inits))
        yield Figure(f"speed against a loop of fits, {name}", looped / ours, "×", at_least=10)


@step("quantization")
def scalar_codebooks(options: Options) -> Iterator[Row]:
    """Each of 512 rows of 768 normal float64 values gets its optimal 16 centres. ckmeans-1d-dp uses
    one thread. The target is 2×."""
    X = _normal(512 * options.scale, 768, 1)

    def solve(contender: Contender) -> np.ndarray:
        if contender.is_ours:
            return contender.call("batch_k_means", X, 16)[0]
        return contender.call("ckmeans", X[..., 0], 16).centers.reshape(-1, 16, 1)

    title = f"exact 1-D: {len(X):,} × 768, k=16"
    yield race(title, ["cpu-auto", "ckmeans"], options, solve, partial(_judge, X))


@step("quantization")
def long_column(options: Options) -> Iterator[Row]:
    """A default fit of a million lognormal values is compared with k-means++ and Lloyd's loop."""
    X = np.exp(_normal(max(1e6 * options.scale, 256), 1))
    for k in 2, 16, 256:
        default, plain = (KMeans(k, refine=refine, random_state=0) for refine in ("auto", False))
        ours, other = median_seconds(options, partial(default.fit, X), partial(plain.fit, X))
        yield Figure(f"speed against Lloyd's loop, one column, k={k}", other / ours, "×")
        yield Figure(f"its inertia over ours, k={k}", plain.inertia_ / (default.inertia_ or 1), "×")
