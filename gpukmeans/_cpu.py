"""Choosing the engine on the CPU."""

from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.base import Engine


def choose_cpu_engine(
    engine: str, shape: tuple[int, int], n_clusters: int, n_passes: int
) -> type[Engine]:
    return ArrayEngine
