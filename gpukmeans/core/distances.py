"""Squared distances in float64, for NumPy or CuPy."""

import numpy as np
from numpy.typing import DTypeLike
from scipy.spatial.distance import cdist

from gpukmeans.core import arrays
from gpukmeans.core.arrays import ScaledRows, chunks, module_of, squared_norms, widened_on_gpu
from gpukmeans.core.directions import squared_lengths
from gpukmeans.core.types import Array, Floats, Indices, Matrix

_MAX_PAIRS_ON_HOST = 2**12
"""The host fetches and adds a column of so many in the time of one launch."""


def _differences(rows: Array, centers: Array) -> Array:
    differences = arrays.convert(rows, np.float64, "C")  # the order of addition follows the layout
    differences -= widened_on_gpu(centers)
    return differences


def paired_distances(rows: Array, centers: Array) -> Floats:
    """From each row to its own centre, added in any order."""
    return squared_norms(_differences(rows, centers))


def squared_distances_by_pairs(rows: Array, centers: Array) -> Floats:
    """`paired_distances`, with the same bits on every device."""
    return squared_lengths(_differences(rows, centers))


def exact_distances(
    rows: Array | ScaledRows, row_indices: Indices, centers: Matrix, clusters: Array
) -> Floats:
    """For the listed pairs, the distance that defines a label: added in column order."""
    xp = module_of(rows)
    if xp is not np and len(row_indices) > _MAX_PAIRS_ON_HOST:
        return _add_by_columns(rows, row_indices, widened_on_gpu(centers), clusters)
    distances = np.empty(len(row_indices))
    for pairs in chunks(xp, len(row_indices), rows.shape[1]):
        differences = _differences(rows[row_indices[pairs]], centers[clusters[pairs]])
        distances[pairs] = squared_norms_in_order(arrays.to_host(differences))
    return xp.asarray(distances)


def _add_by_columns(
    rows: Array | ScaledRows, row_indices: Indices, centers: Matrix, clusters: Array
) -> Floats:
    """A GPU's sums take another order, so each column costs a launch: let it serve many pairs."""
    xp = module_of(rows)
    distances = xp.zeros(len(row_indices))
    for pairs in chunks(xp, len(row_indices), 8):
        totals = distances[pairs]
        for columns in chunks(xp, rows.shape[1], len(totals), min_rows=1):
            gaps = _differences(
                rows[row_indices[pairs], columns], centers[clusters[pairs], columns]
            )
            gaps *= gaps
            for squares in gaps.T:
                totals += squares
    return distances


def squared_norms_in_order(differences: Array) -> Array:
    """Along the last axis, of float64 values that it overwrites."""
    differences *= differences
    n_features = differences.shape[-1]
    if module_of(differences) is np and differences.size < 512 * n_features:
        return np.add.accumulate(differences, -1)[..., -1]
    total = differences[..., 0].copy()
    for column in range(1, n_features):
        total += differences[..., column]
    return total


def summation_slack(n_features: int) -> float:
    """By how much, relatively, two orders of adding up one distance can differ."""
    return (n_features + 2) * 2.0**-51


def shift_rows(
    rows: Array, origin: Array, dtype: type, norms: Array | None = None
) -> tuple[Matrix, Array]:
    """The right factor of `shift_centers(...) @ shift_rows(...)`, and the rows' squared `norms`.

    With z = row − origin and c = centre − origin, the product's entry is ‖c‖² − 2 c·z, which is
    the squared distance less ‖z‖². The factor has the shape (n_features + 1, n_rows).

    For a float64 factor, rows that may be subnormal must be `widened_on_gpu`. In float32, taking
    them for zero moves a score by under 2⁻¹²⁵ ‖c‖₁, for which `screen_margins` has room.
    """
    xp = module_of(rows)
    n_rows, n_features = rows.shape
    # The longer axis is the contiguous one, since NumPy pays for each run of values.
    factor = xp.empty((n_features + 1, n_rows), dtype, order="C" if n_features <= 32 else "F")
    xp.subtract(rows.T, origin[:, None], out=factor[:-1])
    factor[-1] = 1
    return factor, squared_norms(factor[:-1].T) if norms is None else norms


def shift_centers(centers: Matrix, origin: Array, dtype: type) -> Matrix:
    """The left factor that goes with `shift_rows`, of shape (n_clusters, n_features + 1)."""
    shifted = _differences(centers, origin)
    factor: Matrix = module_of(centers).empty((centers.shape[0], centers.shape[1] + 1), dtype)
    factor[:, :-1] = shifted * -2
    factor[:, -1] = squared_norms(shifted)
    return factor


def product_error_rate(n_features: int, dtype: DTypeLike) -> float:
    """A rate r for which the product of the shifted factors is off by at most r (‖z‖² + D).

    D is the squared distance. With unit roundoff u, rounding z and c and adding the
    n_features + 1 products in any order cost at most (n_features + 8) u (‖z‖ + ‖c‖)²; the second
    term of γ below covers ‖c‖² and the exact distance's own rounding. Since ‖c‖ ≤ ‖z‖ + √D,
    (‖z‖ + ‖c‖)² ≤ 5 (‖z‖² + D). A far centre thus loosens no other centre's bound.
    """
    gamma = (n_features + 8) * (float(np.finfo(dtype).eps) / 2 + 2.0**-52)
    return 5 * gamma


def screen_margins(norms: Array, n_features: int) -> tuple[float, Array]:
    """For `score_limits`, given the squared norms of the shifted rows in the product's type.

    If a row's best score is b, its true winner's is at most b + 2r (‖z‖² + D) with D ≈ b + ‖z‖².
    The factor 2.4 leaves room for the rounding of that limit.
    """
    rate = 2.4 * product_error_rate(n_features, norms.dtype)
    underflow = 4 * (n_features + 8) * float(np.finfo(norms.dtype).smallest_normal)
    return 1 + rate, norms * (2 * rate) + underflow


def score_limits(scores: Array, factor: float | Array, allowances: Array) -> Array:
    """For each row, a column of `scores`, the most that its nearest centre can have scored."""
    limits = scores.min(axis=0)
    limits *= factor
    limits += allowances
    return limits


def is_direct_quicker(rows: Array | ScaledRows, centers: Matrix) -> bool:
    """Whether `direct_distances` would be done before the factors of a product are."""
    work = len(centers) * len(rows) * (rows.shape[1] + 4)
    return isinstance(centers, np.ndarray) and work <= 300_000 + 8 * centers.size


def direct_distances(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """`distance_matrix` by differences, on the host."""
    return cdist(centers, rows, "sqeuclidean")


def distance_matrix(
    rows: Array, shifted: tuple[Matrix, Array], centers: Matrix, left: Matrix, tolerance: float
) -> Matrix:
    """All squared distances, shaped (n_clusters, n_rows), each within `tolerance`, relatively.

    `shifted` and `left` come from `shift_rows` and `shift_centers`, in float64. Entries that
    the product's cancellation leaves in doubt are redone by direct differences.
    """
    xp = module_of(rows)
    right, norms = shifted
    distances = left @ right
    distances += norms
    rate = product_error_rate(rows.shape[1], np.float64)
    unsure = (distances < norms * (2 * rate / tolerance)).ravel().nonzero()[0]
    if xp is np and len(unsure) > distances.size // 8:  # quicker than gathering the pairs
        return direct_distances(rows, centers)
    for pairs in chunks(xp, len(unsure), rows.shape[1]):
        clusters, row_indices = xp.divmod(unsure[pairs], len(rows))
        distances[clusters, row_indices] = paired_distances(rows[row_indices], centers[clusters])
    return distances
