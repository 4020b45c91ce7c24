"""Choosing the engine on the CPU."""

from gpukmeans.engines.array import ArrayEngine
from gpukmeans.engines.base import Engine
from gpukmeans.engines.small import SmallEngine

_MOST_COMPILED_FEATURES = 2**18
"""Beyond this, the rounding of 16-bit codes could overflow their scores."""


def choose_cpu_engine(engine: str, shape: tuple[int, int], n_clusters: int) -> type[Engine]:
    """The compiled engine, but for problems too small to be worth loading Numba."""
    n_rows, n_features = shape
    if engine == "compiled" and n_features > _MOST_COMPILED_FEATURES:
        raise ValueError(
            f"engine='compiled' takes at most {_MOST_COMPILED_FEATURES:,} features on the CPU, "
            f"but X has {n_features:,}. Use engine='auto'."
        )
    # Nanoseconds that a pass of the array engine would take, roughly.
    cost = n_rows * (10 + n_features + n_clusters * (1 + n_features / 32))
    if engine != "compiled" and cost <= 3e5:
        return SmallEngine
    if engine == "array" or n_features > _MOST_COMPILED_FEATURES:
        return ArrayEngine
    from gpukmeans.engines.cpu.direct_engine import DirectEngine

    return DirectEngine
