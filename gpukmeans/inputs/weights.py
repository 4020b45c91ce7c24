"""Reading and checking `sample_weight`."""

from typing import Any

import numpy as np

from gpukmeans.core.arrays import module_of
from gpukmeans.core.devices import beside
from gpukmeans.core.messages import shortened
from gpukmeans.core.threads import map_parts, with_dtype
from gpukmeans.core.transfer import is_bfloat16
from gpukmeans.core.types import Floats
from gpukmeans.inputs import cudf, tables
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.matrix import unwrap


def read_weights(sample_weight: Any, n_rows: int) -> Floats | None:
    if sample_weight is None:
        return None
    weights = as_gpu_array(sample_weight := unwrap(sample_weight, "sample_weight"))
    if weights is None:
        weights = np.ma.asarray(cudf.to_pandas(sample_weight))
        if weights.dtype.kind == "O":
            weights = tables.objects_as_floats(weights.filled(np.nan), "sample_weight")
    with beside(weights):
        return check_weights(weights, n_rows)


def check_weights(weights: Any, n_rows: int) -> Floats | None:
    if weights.dtype.kind not in "biuf" and not is_bfloat16(weights.dtype):
        raise ValueError(
            f"sample_weight must hold real numbers, not {shortened(str(weights.dtype))}."
        )
    if np.ma.is_masked(weights):
        weights = weights.astype(np.float64).filled(np.nan)
    elif np.ma.isMaskedArray(weights):
        weights = np.asarray(weights)
    weights = with_dtype(weights, np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}!")
    xp = module_of(weights)
    weights = xp.broadcast_to(weights, (n_rows,))
    extremes = np.array(map_parts(lambda part: (float(part.min()), float(part.max())), weights))
    lowest, highest = extremes.min(), extremes.max()
    if not 0 <= lowest <= highest < np.inf:
        row = int(((weights >= 0) & (weights < np.inf)).argmin())
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {float(weights[row])} "
            f"in row {row}."
        )
    if highest == 0:
        raise ValueError("sample_weight is zero in every row: at least one must be non-zero.")
    return None if lowest == highest == 1 else weights
