"""Keeping values with their rows, although Dask orders a shuffled frame anew in each computation.

Only what is derived from a frame partition by partition, in one expression, shares its order.
"""

import sys
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, MapPartitions, are_co_aligned
from dask.dataframe.utils import make_meta, meta_nonempty

from gpukmeans.core.messages import shortened
from gpukmeans.core.types import Array
from gpukmeans.inputs import cudf
from gpukmeans.inputs.dask_graphs import is_shuffled


def as_frame(X: Any) -> Any:
    """A frame as it is, and a series that may hold lists as its only column."""
    if isinstance(X, dd.DataFrame):
        return X
    if isinstance(X, dd.Series) and _may_hold_lists(X.dtype):
        return X.to_frame()
    got = f"a series of {shortened(str(X.dtype))}" if isinstance(X, dd.Series) else type(X).__name__
    raise ValueError(f"Expected X to be a 2D Dask array or frame, or a series of lists, got {got}.")


def _may_hold_lists(dtype: Any) -> bool:
    return dtype.name == "object" or "list" in dtype.name


def example_row(frame: Any) -> Any:
    """Made up from the columns' types if they say enough, and otherwise the first row."""
    if not any(map(_may_hold_lists, frame.dtypes)):
        return meta_nonempty(make_meta(frame))
    for part in frame.partitions:
        row = part.map_partitions(methodcaller("head", 1), meta=make_meta(frame)).compute()
        if len(row):
            break
    return row


class _Pinning(MapPartitions):
    """Tells Dask's optimiser that it needs all columns of its inputs, and not those of its result.

    Otherwise the optimiser narrows a shuffle or a file for one user and not for another, and so
    makes two of them, with rows in different orders or partitions.
    """

    @property
    def _projection_columns(self) -> list[Any]:
        return [name for frame in self.dependencies() for name in frame.columns]


def _lineage(expression: Any) -> list[Any]:
    """The steps from which it is computed partition by partition, back to files or shuffles."""
    steps, stack = {}, [expression]
    while stack:
        step = stack.pop()
        if step._name not in steps and step.ndim and step.npartitions == expression.npartitions:
            steps[step._name] = step
            stack += [] if _is_origin(step) else step.dependencies()
    return list(steps.values())


def _is_origin(step: Any) -> bool:
    return not (isinstance(step, Blockwise) and step.dependencies())


def _have_one_origin(*expressions: Any) -> bool:
    origins = {frozenset(s._name for s in _lineage(e) if _is_origin(s)) for e in expressions}
    return len(origins) == 1


def _map_partitions(function: Callable[..., Any], frame: Any, *others: Any, meta: Any) -> Any:
    """As an expression. `function` also gets, and ignores, the frames that must stay whole."""
    steps = _lineage(frame.expr)
    kept = [step.frame for step in steps if type(step) is MapPartitions]
    kept += filter(_is_origin, steps) if is_shuffled(frame) else []
    pinned = map(new_collection, kept)
    mapped = frame.map_partitions(function, *others, *pinned, meta=meta, enforce_metadata=False)
    return _Pinning(*mapped.expr.operands)


def _shares_partitions(frame: Any, series: Any) -> bool:
    both = frame.expr, series.expr
    # Dask's own test fails on a merge that has been optimised.
    is_aligned = are_co_aligned(*both) or _have_one_origin(*both)
    return is_aligned and frame.npartitions == series.npartitions


def must_travel(frame: Any, values: Any) -> bool:
    """Whether `values` is a series to compute together with `frame`, and not on its own."""
    if not isinstance(frame, dd.DataFrame | dd.Series) or not isinstance(values, dd.Series):
        return False
    return _shares_partitions(frame, values) or is_shuffled(frame) or is_shuffled(values)


def _aligned(frame: Any, series: Any) -> Any:
    """`series` in the partitions of `frame`, and in the order of their rows."""
    if _shares_partitions(frame, series):
        return series
    is_ordered = frame.npartitions == series.npartitions and not (
        is_shuffled(frame) or is_shuffled(series)
    )
    values = series if is_ordered else series.repartition(npartitions=1)
    return dd.Series(_map_partitions(_look_up, frame, values, is_ordered, meta=make_meta(series)))


def _look_up(part: Any, values: Any, is_ordered: bool, *_: Any) -> Any:
    if is_ordered and part.index.equals(values.index):
        return values
    if values.index.is_unique and (values.index.get_indexer(part.index) >= 0).all():
        return values.reindex(part.index)
    raise ValueError(
        "The labels or weights come from another Dask frame than the rows, and the index doesn't "
        "pair them. Take both from one frame, after any shuffle, merge or persist()."
    )


def paired_partitions(frame: Any, series: Any) -> list[Any]:
    """Delayed pairs of a partition and its part of the series."""
    pairs = frame.map_partitions(
        _pair, _aligned(frame, series), meta=make_meta(frame), enforce_metadata=False
    )
    # The optimiser spares the unused columns, but may give the two a shuffle each.
    is_safe = _have_one_origin(*pairs.optimize(fuse=False).expr.dependencies())
    return pairs.to_delayed(optimize_graph=is_safe)


def _pair(part: Any, values: Any) -> tuple[Any, Any]:
    if len(part) != len(values):
        raise ValueError(f"A partition has {len(part)} rows, but {len(values)} labels or weights.")
    return part, values


def compute_together(frame: Any, values: Any) -> tuple[Any, Any]:
    """Both in memory if they must be computed together, and otherwise as they are."""
    if not must_travel(frame, values):
        return frame, values
    sides = zip(*dask.compute(*paired_partitions(frame, values)), strict=True)
    first, second = (pd.concat(map(cudf.to_pandas, parts)) for parts in sides)
    return first, second


class LabelSeries(dd.Series):
    """`assign` calls this with its frame, which may be another than X. Dask's own alignment would
    silently mix up rows that share an index value, as those of different Parquet files do.
    """

    def __call__(self, frame: Any) -> Any:
        return _aligned(frame, self)


class LabelArray(da.Array):
    """The labels of a frame whose order is fixed. They, and arrays made from them, go by position.

    `assign` calls this too, and gets a series where an array would fail or slip: on a frame that is
    scaled by its own mean, say, or on the shuffled table of which X is a persisted copy.
    """

    series: LabelSeries

    @classmethod
    def of(cls, array: da.Array, series: LabelSeries) -> "LabelArray":
        labels = cls(array.dask, array.name, array.chunks, meta=array._meta)
        labels.series = series
        return labels

    def __call__(self, frame: Any) -> Any:
        if is_shuffled(frame) or _have_one_origin(frame.expr, self.series.expr):
            return self.series(frame)
        return dd.from_dask_array(self, index=frame.index)


def map_rows(frame: Any, measure: Callable[[Any, int], Array], empty: Array) -> Any:
    """A series or frame, with the index of `frame`, of `measure([partition], its number)`."""
    meta = _indexed(empty, make_meta(frame))
    result = _map_partitions(_measure_partition, frame, measure, meta=meta)
    return (LabelSeries if empty.ndim == 1 else dd.DataFrame)(result)


def _measure_partition(
    part: Any, measure: Callable[[Any, int], Array], *_: Any, partition_info: dict[str, Any]
) -> Any:
    return _indexed(measure([part], partition_info["number"]), part)


def _indexed(values: Array, part: Any) -> Any:
    library = sys.modules["cudf"] if cudf.is_cudf(part) else pd
    return (library.Series if values.ndim == 1 else library.DataFrame)(values, index=part.index)
