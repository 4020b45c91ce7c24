"""X and its weights, as the layers below take them."""

from typing import Any, NamedTuple

from gpukmeans.core.types import Floats


class ChunkedRows:
    """The base of `dask_rows.DaskRows`, by which they are known without loading Dask."""

    n_features: int


class Data(NamedTuple):
    rows: Any
    """An array, `SparseRows` or `ChunkedRows`: not empty, and where the user had them. Their
    values are not yet checked."""
    weights: Floats | None
    """Checked, and on the host or a GPU."""
    source: Any
    """What the user gave, for naming columns in messages."""
    first_row: int = 0
    """The number that messages give to the first row."""

    @property
    def is_chunked(self) -> bool:
        return isinstance(self.rows, ChunkedRows)

    @property
    def n_features(self) -> int:
        """Unlike the number of rows, it never has Dask compute anything."""
        return self.rows.n_features if self.is_chunked else self.rows.shape[1]


def is_dask(value: object) -> bool:
    return hasattr(type(value), "__dask_graph__")
