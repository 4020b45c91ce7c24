"""The suite on many clusters: the default start, and time against inertia."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import Job
from benchmarks.suite import Figure, Options, Row, step
from benchmarks.timing import time_once
from benchmarks.workloads import Workload, parse
from gpukmeans import KMeans, precompile

PICTURE = Path("results", "time-against-inertia.png")
PANELS = (
    "tokens:250_000x384:k=4096",
    "patches:200_000x108:k=1024",
    "tokens:250_000x384:k=256",
    "mixture:1_000_000x64:k=64",
)
PEERS = {
    "faiss-default": "FAISS",
    "superkmeans-default": "SuperKMeans",
    "sklearn": "MiniBatchKMeans",
}
_BLUE = "#1565c0"
_LONG_FIT = 3.0
"""Seconds. A longer fit isn't repeated."""


class Point(NamedTuple):
    seconds: float
    inertia: float


def _measure(X: np.ndarray, fit: Callable[[], Any], options: Options) -> Point:
    """The inertia is that of the centres, whatever the library's own labels are."""
    seconds, model = time_once(fit)
    again = [time_once(fit)[0] for _ in range(options.repeats - 1) if seconds < _LONG_FIT]
    judge = KMeans.from_centers(model.cluster_centers_, device="cpu")
    return Point(median([seconds, *again]), -judge.score(X))


def _ours(X: np.ndarray, k: int, options: Options, **params: Any) -> Point:
    return _measure(X, partial(KMeans(k, random_state=0, device="cpu", **params).fit, X), options)


def _fit_peer(name: str, X: np.ndarray, k: int) -> Any:
    if name == "sklearn":
        return CONTENDERS[name].call("MiniBatchKMeans", k, random_state=0).fit(X)
    return CONTENDERS[name].fit(Job(X, k, {"random_state": 0}))


@step(
    "large_k",
    "tokens:250_000x384:k=4096",
    "tokens:250_000x384:k=1024",
    "embeddings:30_522x384:k=512",
    "patches:200_000x108:k=4096",
    "patches:200_000x108:k=1024",
    "mixture:200_000x64:k=4096",
    "mixture:200_000x64:k=1024",
    "mixture:500_000x8:k=16384",
)
def start(workload: Workload, options: Options) -> Iterator[Row]:
    """`KMeans(k, random_state=0).fit(X)` on the CPU, against the same with `init="k-means++"`."""
    precompile("cpu")
    X, k = workload.rows(), workload.k
    auto, plus = (_ours(X, k, options, init=init) for init in ("auto", "k-means++"))
    speedup, excess = plus.seconds / auto.seconds, 100 * (auto.inertia / plus.inertia - 1)
    target = 4 if k >= 4096 else 2 if k >= 1024 else None
    yield Figure(f"{workload}: default fit", auto.seconds, "s")
    yield Figure(f"{workload}: speed over k-means++'s", speedup, "×", at_least=target)
    yield Figure(f"{workload}: inertia above k-means++'s", excess, "%", at_most=0.3)


def _settings(k: int) -> dict[str, dict[str, int]]:
    """By rising effort: rows for each cluster, and iterations."""
    if k >= 512:
        efforts = [(16, 0), (None, 0), (None, 1), (None, 3)]
    else:
        efforts = [(48, 4), (128, 5), (256, 10), (512, 20)]
    settings = {}
    for rows, n_iter in efforts:
        params = {"max_samples": rows * k, "max_iter": n_iter} if rows else {"max_iter": n_iter}
        settings[", ".join(f"{name}={value}" for name, value in params.items())] = params
    return settings | {"default": {}}


@step("large_k")
def trade_off(options: Options) -> Iterator[Row]:
    """Each peer's default fit, with all rows labelled, against the quickest of our settings of
    `max_iter` and `max_samples` that ends no higher. It draws results/time-against-inertia.png."""
    precompile("cpu")
    panels = {}
    for workload in (whole.scaled(options.scale) for whole in parse(*PANELS)):
        X, k = workload.rows(), workload.k
        ours = {name: _ours(X, k, options, **params) for name, params in _settings(k).items()}
        peers = {}
        for name in options.entrants(PEERS):
            _fit_peer(name, X[:2000], 8)
            peers[PEERS[name]] = _measure(X, partial(_fit_peer, name, X, k), options)
        panels[str(workload)] = ours, peers
        for name, point in (ours | peers).items():
            excess = 100 * (point.inertia / ours["default"].inertia - 1)
            yield Figure(f"{workload}: {name} ({excess:+.2f}% inertia)", point.seconds, "s")
        for name, peer in peers.items():
            as_low = (point.seconds for point in ours.values() if point.inertia <= peer.inertia)
            speedup = peer.seconds / min(as_low, default=np.inf)
            yield Figure(f"{workload}: speed to {name}'s inertia", speedup, "×", at_least=2)
    if find_spec("matplotlib"):
        _draw(panels)


def _draw(panels: dict[str, tuple[dict[str, Point], dict[str, Point]]]) -> None:
    import matplotlib.figure
    import matplotlib.ticker

    figure = matplotlib.figure.Figure(figsize=(14, 7.5), layout="constrained")
    for axes, (title, (ours, peers)) in zip(
        figure.subplots(2, 2).flat, panels.items(), strict=True
    ):
        lowest = ours["default"].inertia
        places = {
            name: (point.seconds, 100 * (point.inertia / lowest - 1))
            for name, point in (ours | peers).items()
        }
        axes.plot(*np.transpose([places[name] for name in ours]), color=_BLUE)
        for name, marker in zip(ours, "v^<>o", strict=True):
            axes.plot(*places[name], marker, color=_BLUE, label=name.replace(", ", ",\n"))
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        axes.legend(title="gpukmeans", fontsize=8, title_fontsize=9, frameon=False, **place)
        for name in peers:
            axes.plot(*places[name], "s", color="0.3")
            axes.annotate(name, places[name], (0, 6), textcoords="offset points", ha="center")
        axes.set(xscale="log", xlabel="seconds, with all rows labelled")
        axes.set_ylabel("inertia above gpukmeans's default, in %")
        axes.set_title(title, loc="left")
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(matplotlib.ticker.NullLocator())
        axes.margins(0.2, 0.1)
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=110)
