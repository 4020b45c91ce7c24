"""Labels and classes as users hold them, and matching the one to the other."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from gpukmeans import _cudf, _gpu
from gpukmeans._inputs import is_dask, unwrap
from gpukmeans.engines.arrays import Array, module_of, to_host

_MOST_PAIRS = 2**26


def read_labels(labels: Any, name: str, n_rows: int | None = None) -> np.ndarray:
    """One value for each row, on the host."""
    on_gpu = _gpu.as_gpu_array(labels := _cudf.to_pandas(unwrap(labels, name)))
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
    from gpukmeans._dask_frames import compute_together

    return compute_together(rows, labels)


def encode_labels(values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and the position of each value among them."""
    try:
        classes, codes = np.unique(values, return_inverse=True)
        if (classes == classes).all():
            return classes, codes
    except TypeError:  # None or pandas' NA among text
        pass
    raise ValueError(
        f"{name} has missing values, or mixes text with numbers. Give each row one kind of class."
    )


def match_labels(y_true: Any, labels: Any) -> Array:
    """Rename clusters to known classes, so that as many rows as possible agree.

    No two clusters get the same class while another class has none. With more clusters than
    classes, those left over get the class that is commonest in them.

    Parameters
    ----------
    y_true : array of shape (n_samples,)
        Numbers or text.
    labels : array of shape (n_samples,)

    Returns
    -------
    renamed : array of shape (n_samples,)
        Values of `y_true`. It is on the GPU if `labels` is and the classes are numbers.

    Examples
    --------
    >>> match_labels(["cat", "cat", "dog", "dog"], [1, 1, 1, 0]).tolist()
    ['cat', 'cat', 'cat', 'dog']
    """
    y_true, labels = in_one_order(y_true, labels)
    classes, truth = encode_labels(read_labels(y_true, "y_true"), "y_true")
    clusters, found = encode_labels(read_labels(labels, "labels", len(truth)), "labels")
    shape = len(clusters), len(classes)
    if shape[0] * shape[1] > _MOST_PAIRS:
        raise ValueError(
            f"{shape[0]:,} clusters and {shape[1]:,} classes make more than {_MOST_PAIRS:,} pairs "
            "to match. Does y_true hold measurements or ids rather than classes?"
        )
    counts = np.bincount(found * shape[1] + truth, minlength=shape[0] * shape[1]).reshape(shape)
    names = counts.argmax(axis=1)
    # The rows that a cluster loses by taking a class other than its commonest.
    matched, chosen = linear_sum_assignment(counts.max(axis=1, keepdims=True) - counts)
    names[matched] = chosen
    renamed = classes[names[found]]
    on_gpu = _gpu.as_gpu_array(unwrap(labels, "labels"))
    if on_gpu is None or renamed.dtype.kind not in "biuf":
        return renamed
    with on_gpu.device:
        return module_of(on_gpu).asarray(renamed)
