"""A table that says what each cluster is like."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import narwhals as nw
import numpy as np

from gpukmeans.algorithms import profiles
from gpukmeans.algorithms.profiles import Clusters, Profile, Tally
from gpukmeans.core.arrays import to_host
from gpukmeans.core.sparse.rows import SparseRows
from gpukmeans.core.types import Array
from gpukmeans.inputs.columns import Schema, as_times, factorize, read_columns
from gpukmeans.inputs.cudf import is_cudf
from gpukmeans.inputs.data import is_dask
from gpukmeans.inputs.labels import encode_labels, read_labels
from gpukmeans.inputs.tables import from_arrow_chunk
from gpukmeans.inputs.weights import read_weights

Backend = Literal["pandas", "polars", "pyarrow"]

_MAX_TRAITS = 3
_SMALL_EFFECT = 0.2  # by Cohen's convention


def describe_clusters(
    X: Any, labels: Any, *, sample_weight: Any = None, feature_names: Any = None
) -> Any:
    """Tabulate each cluster's size, its typical values, and the columns that set it apart.

    Parameters
    ----------
    X : array or table of shape (n_samples, n_columns)
        It needn't be what was clustered: the unscaled table, with its text and dates, reads best.
    labels : array of shape (n_samples,)
        Numbers or text, paired with the rows by position.
    sample_weight : array of shape (n_samples,), optional
        It counts in all but `size`.
    feature_names : sequence of shape (n_columns,), optional
        For the columns of an array, such as a vectoriser's `get_feature_names_out()`.

    Returns
    -------
    table : pandas.DataFrame, or as X if that is a Polars, Arrow or cuDF table
        For arrays, pandas must be installed. Each cluster has a row, with these columns:

        - `cluster`: the label. In pandas and cuDF it is the index.
        - `size` and `share`: the number of rows, and their share of the total weight.
        - Each column of X: the mean of numbers, booleans and times, or else the commonest value.
          Missing values are skipped. Left out are columns of lists, the labels' own column, and
          the empty ones of a sparse X that has mostly such.
        - `set_apart_by`: up to three columns, such as "high income, region = north", in which the
          cluster lies farthest from the other rows, in standard deviations. Differences below 0.2
          plus a standard error don't count, nor values that at most half of the cluster has.
          Clusters of a few stray rows don't count among the other rows.

        X's columns keep their names. If it has a `size`, the count is `cluster_size`, and so on.

    Examples
    --------
    >>> import pandas as pd
    >>> pets = pd.DataFrame({"kg": [3, 5, 20, 30], "kind": ["cat", "cat", "dog", "fox"]})
    >>> describe_clusters(pets, [0, 0, 1, 1])  # doctest: +NORMALIZE_WHITESPACE
             size  share    kg kind        set_apart_by
    cluster
    0           2    0.5   4.0  cat  kind = cat, low kg
    1           2    0.5  25.0  dog             high kg
    """
    _warn_of_another_order(X, labels)
    take_tally = partial(_take_tally, feature_names=feature_names)
    if is_dask(X):
        from gpukmeans.inputs.dask_parts import map_parts

        schemas, tallies = zip(*map_parts(take_tally, X, labels, sample_weight), strict=True)
        schema, tally = schemas[0], profiles.merge(tallies)
    else:
        schema, tally = take_tally(X, labels, partial(read_weights, sample_weight))
    table = _tabulate(schema, tally, getattr(labels, "name", "cluster"), _backend_for(X))
    return sys.modules["cudf"].from_pandas(table) if is_cudf(X) else table


def _warn_of_another_order(X: Any, labels: Any) -> None:
    if not (nw.dependencies.is_pandas_dataframe(X) and nw.dependencies.is_pandas_series(labels)):
        return
    if not X.index.equals(labels.index) and labels.index.isin(X.index).all():
        warnings.warn(
            "labels has X's index in another order, but is paired with the rows by position. Pass "
            "labels.loc[X.index] to pair them by index, or labels.to_numpy() if position is right.",
            stacklevel=3,
        )


def _take_tally(
    X: Any, labels: Any, weights_for: Callable[[int], Array | None], feature_names: Any
) -> tuple[Schema, Tally]:
    table = read_columns(X, feature_names)
    classes, codes = encode_labels(read_labels(labels, "labels", table.n_rows), "labels")
    weights = weights_for(len(codes))
    weights = np.ones(len(codes)) if weights is None else to_host(weights)
    clusters = Clusters(codes, weights, len(classes))
    if isinstance(table.numbers, SparseRows):
        moments = profiles.sparse_moments(table.numbers.to(np).matrix, clusters)
    else:
        moments = profiles.dense_moments(table.read, clusters)
    counts = {
        column: profiles.count_values(*factorize(values), clusters)
        for column, values in table.texts.items()
    }
    return table.schema, Tally(classes, np.bincount(codes), clusters.totals(), moments, counts)


def _tabulate(schema: Schema, tally: Tally, labels_name: Any, backend: Backend) -> Any:
    profile = profiles.summarize(tally)
    shown = _without_labels(schema, profile, tally.classes, labels_name)
    own_names = [schema.names[column] for column in shown.tolist()]
    free = partial(_free, taken=set(own_names))
    names = [free("size"), free("share"), *own_names, free("set_apart_by")]

    cells = np.empty((len(tally.classes), len(names)))
    cells[:, 1] = tally.weights / tally.weights.sum()
    cells[:, 2:-1] = profile.means[:, shown]
    traits = [_name_traits(schema, profile, shown, cluster) for cluster in range(len(cells))]
    others: dict[int, Any] = {0: tally.sizes, len(names) - 1: traits}
    for place, column in enumerate(shown.tolist(), 2):
        if column in profile.commonest:
            others[place] = profile.commonest[column]
        elif column in schema.time_types:
            others[place] = as_times(cells[:, place], schema.time_types[column], backend)
    return _make_table(backend, free("cluster"), tally.classes, names, cells, others)


def _without_labels(schema: Schema, profile: Profile, classes: Array, labels_name: Any) -> Array:
    """The positions of all columns but one that holds the labels, under their name."""
    is_shown = np.ones(len(schema.names), bool)
    for column, name in enumerate(schema.names):
        if name in ("cluster", labels_name):
            typical = profile.commonest.get(column, profile.means[:, column].round(9).tolist())
            is_shown[column] = typical != classes.tolist()
    return np.flatnonzero(is_shown)


def _free(name: str, taken: set[Any]) -> str:
    return _free(f"cluster_{name}", taken) if name in taken else name


def _name_traits(schema: Schema, profile: Profile, shown: Array, cluster: int) -> str:
    effects = profile.effect_sizes[cluster]
    marked = shown[abs(effects[shown]) >= _SMALL_EFFECT]
    traits = []
    # Rounded, so that of equal effects the first column's comes first however they were summed.
    for column in marked[np.argsort(-abs(effects[marked]).round(9), stable=True)[:_MAX_TRAITS]]:
        name = schema.names[column]
        name = name if isinstance(name, str) else f"column {name}"
        if column in profile.commonest:
            traits.append(f"{name} = {profile.commonest[column][cluster]}")
        elif schema.time_types.get(column) in (nw.Date, nw.Datetime):
            traits.append(f"{'late' if effects[column] > 0 else 'early'} {name}")
        else:
            traits.append(f"{'high' if effects[column] > 0 else 'low'} {name}")
    return ", ".join(traits) or "nothing"


def _backend_for(X: Any) -> Backend:
    if nw.dependencies.is_polars_dataframe(X):
        return "polars"
    return "pyarrow" if nw.dependencies.is_pyarrow_table(from_arrow_chunk(X)) else "pandas"


def _make_table(
    backend: Backend,
    key: str,
    classes: Array,
    names: list[Any],
    cells: Array,
    others: dict[int, Any],
) -> Any:
    """The columns of `cells`, with `others` in the place of some. Names may repeat."""
    if backend == "pandas":  # from one block, since a sparse X may have a million columns
        import pandas as pd

        table = pd.DataFrame(cells, copy=False)
        for place, values in others.items():
            table.isetitem(place, values)
        table.index = pd.Index(classes, name=key)
        table.columns = pd.Index(names, tupleize_cols=False)
        return table
    with_nulls = np.ma.array(cells, mask=np.isnan(cells)).T.tolist()
    means = [
        nw.new_series("", part, nw.Float64, backend=backend).to_native() for part in with_nulls
    ]
    parts = [classes.tolist(), *(others.get(place, values) for place, values in enumerate(means))]
    names = [key, *map(str, names)]
    if backend == "pyarrow":
        return sys.modules[backend].table(parts, names=names)
    return sys.modules[backend].DataFrame(dict(zip(names, parts, strict=True)))
