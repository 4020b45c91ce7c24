"""Labels and classes as users hold them."""

from typing import Any

import numpy as np

from gpukmeans.core.arrays import to_host
from gpukmeans.inputs import cudf
from gpukmeans.inputs.data import is_dask
from gpukmeans.inputs.gpu_arrays import as_gpu_array
from gpukmeans.inputs.matrix import unwrap


def read_labels(labels: Any, name: str, n_rows: int | None = None) -> np.ndarray:
    """One value for each row, on the host."""
    on_gpu = as_gpu_array(labels := cudf.to_pandas(unwrap(labels, name)))
    if np.ma.is_masked(labels):
        raise ValueError(f"{name} has masked values. Drop those rows, or give them a class.")
    values = np.asarray(labels) if on_gpu is None else to_host(on_gpu)
    if values.dtype.kind == "U" and isinstance(labels, list | tuple):
        # NumPy would spell a NaN or a number among the text as text.
        is_text = all(isinstance(label, str) for label in labels)
        values = values if is_text else np.array(labels, object)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or len(values) == 0 or n_rows not in (None, len(values)):
        rows = "each row" if n_rows is None else f"each of {n_rows:,} rows"
        raise ValueError(f"{name} must hold one value for {rows}, but has shape {values.shape}.")
    return values


def in_one_order(rows: Any, labels: Any) -> tuple[Any, Any]:
    """Dask frames and series that would each come in an order of their own, computed together."""
    if not (is_dask(rows) and is_dask(labels) and hasattr(labels, "index")):
        return rows, labels
    from gpukmeans.inputs.dask_frames import compute_together

    return compute_together(rows, labels)


def encode_labels(values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and the position of each value among them."""
    try:
        if values.dtype == object:  # only the distinct ones are sorted, since comparing is slow
            places = {value: place for place, value in enumerate(sorted(set(values)))}
            classes = np.fromiter(places, object)
            codes = np.fromiter(map(places.__getitem__, values), np.intp)
        else:
            classes, codes = np.unique(values, return_inverse=True)
        if (classes == classes).all():
            return classes, codes
    except TypeError:  # None or pandas' NA among text
        pass
    raise ValueError(
        f"{name} has missing values, or mixes text with numbers. Give each row one kind of class."
    )
