"""Choosing the quantizer, and making the float16 rows and centres that the wide screen reads."""

import math
from collections.abc import Callable

import numpy as np

from gpukmeans.core.arrays import to_host
from gpukmeans.core.pilot import PilotSample
from gpukmeans.core.types import Indices
from gpukmeans.engines.cuda.dataset import CudaDataset, describe_rows, is_aligned
from gpukmeans.engines.cuda.kernels import quantizer as kernels
from gpukmeans.engines.cuda.kernels.quantizer import TABLE_DEPTH, Quantizer, Rounded, Table
from gpukmeans.engines.cuda.kernels.rows import Rows
from gpukmeans.engines.cuda.launcher import Launch, Multiple, later
from gpukmeans.engines.cuda.tiles import MAX_WIDTH, n_blocks, round_up

# Within these powers of two, a difference that overflows lies outside the box, and one whose
# float64 square underflows is far below the screens' absolute margins.
_WIDEST_SCALING = {4: 100, 8: 480}
_NORM_OF_PADDING = 2.0**100


def choose_quantizer(
    data: CudaDataset, pilot: PilotSample, find_largest: Callable[[], float]
) -> Quantizer:
    """`find_largest` gives the largest magnitude in the rows, and is seldom called."""
    if data.rows.dtype.itemsize == 1:
        return Quantizer(pilot.origin, kernels.BYTE_SCALE.value)
    radius = pilot.radius(0.9) or pilot.radius(1.0) or find_largest()
    is_well_scaled = data.rows.dtype == np.float16 and 2.0**-6 <= radius <= 2.0**9
    if is_well_scaled and float(np.linalg.norm(to_host(pilot.origin))) <= radius:
        return Quantizer(data.xp.zeros(data.n_features, data.dtype), 1.0)
    widest = _WIDEST_SCALING[data.dtype.itemsize]
    exponent = min(max(2 - math.frexp(radius)[1], -widest), widest)
    return Quantizer(pilot.origin, 2.0**exponent)


def _is_read_in_place(data: CudaDataset, quantizer: Quantizer, largest: float) -> bool:
    """Whether the stored rows need no rounding or clipping, so that the screen needs no copy."""
    if data.rows.dtype != np.float16:
        return data.rows.dtype.itemsize == 1
    # `fetch_rows` has 32-bit offsets within a chunk.
    is_compact = is_aligned(data.view) and abs(data.view.start.strides[0]) < 2**20
    is_in_box = quantizer.scale == 1 and largest <= kernels.BOX.value
    return is_compact and is_in_box and not to_host(quantizer.origin).any()


def new_rounded(
    data: CudaDataset, quantizer: Quantizer, n_rows: int, rows: Rows | None = None
) -> Rounded:
    """Room for `n_rows` rows, or only for their norms if they are read in place as `rows`."""
    xp, gamma = data.xp, (1.5 * data.n_features + 64) * 2.0**-23  # `scoring` derives these
    return Rounded(
        rows or describe_rows(xp.empty((n_rows, round_up(data.n_features, 8)), np.float16)),
        quantizer,
        norms=xp.empty(n_rows, np.float32),
        errors=xp.empty(n_rows, np.float32),
        gamma=np.float32(gamma),
        inflation=np.float32(2 * gamma / (1 - 2 * gamma)),
        floor=np.float32(math.sqrt(data.n_features) * 2.0**-24),
    )


def round_rows(data: CudaDataset, quantizer: Quantizer, largest: float) -> Rounded:
    is_copied, tile = not _is_read_in_place(data, quantizer, largest), data.tile(1024)
    rounded = new_rounded(data, quantizer, data.n_rows, None if is_copied else data.view)
    n_programs = n_blocks(data.n_rows, tile["ROWS"])
    data.bind(kernels.fill_rounded, n_programs, (data.view, rounded), COPY=is_copied, **tile)()
    return rounded


def new_table(data: CudaDataset, order: Indices) -> Table:
    """Room for centres in the given order, in a whole number of tiles."""
    xp, n_clusters = data.xp, len(order)
    n_slots, width = round_up(n_clusters, MAX_WIDTH), round_up(data.n_features, TABLE_DEPTH.value)
    clusters = np.full(n_slots, n_clusters, np.int32)
    clusters[:n_clusters] = order
    return Table(
        factors=xp.zeros((n_slots, width), np.float16),
        norms=xp.asarray(np.full(n_slots, _NORM_OF_PADDING, np.float32)),
        clusters=xp.asarray(clusters),
        rho=xp.zeros(1, np.int32),
        n_clusters=n_clusters,
        width=Multiple(width, TABLE_DEPTH.value),
    )


def table_programs(table: Table) -> int:
    return n_blocks(table.n_clusters, kernels.SLOTS_PER_PROGRAM)


def bind_table(data: CudaDataset, rounded: Rounded, table: Table, dtype: np.dtype) -> Launch:
    """Fills the table with the centres, of type `dtype`, that it is called with."""
    arguments = later(dtype), data.n_features, rounded, table
    return data.bind(kernels.fill_table, table_programs(table), arguments)
