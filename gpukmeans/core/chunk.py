"""Some of the rows, as Dask keeps them."""

from typing import Any, cast

from gpukmeans.core.arrays import ScaledRows, stored
from gpukmeans.core.types import Array, Floats


class Chunk:
    """Rows, on the host or a GPU, with their weights beside them.

    Borrowed rows lie in memory that Dask already counts, and so don't add to the chunk's size.
    """

    def __init__(
        self, rows: Array | ScaledRows, weights: Floats | None, *, is_borrowed: bool = False
    ) -> None:
        self.rows, self.weights, self._is_borrowed = rows, weights, is_borrowed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows, self.weights)

    def __sizeof__(self) -> int:
        return 0 if self._is_borrowed else stored(self.rows).nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Exists only for rows on a GPU. By it, dask-cuda counts them as the GPU's memory."""
        return cast(Any, stored(self.rows)).__cuda_array_interface__
