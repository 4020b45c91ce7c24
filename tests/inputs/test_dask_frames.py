"""Weights and labels stay with the rows of a Dask frame, whatever Dask does to their order."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans, match_labels, plot_clusters, silhouette_score

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")


def two_groups():
    """`w` is each row's group, which lies at 0 or 10."""
    rng, groups = np.random.default_rng(0), np.arange(2000) % 2
    columns = {"key": rng.integers(0, 50, 2000), "x": 10 * groups + rng.normal(size=2000)}
    return pd.DataFrame(columns | {"w": groups, "i": range(2000)})


GROUPS = two_groups()


CENTER = GROUPS.x[GROUPS.w == 1].mean()


KEYS = pd.DataFrame({"key": range(50), "v": 1.0})


REORDERINGS = {
    "shuffle": lambda table: table.shuffle("key"),
    "optimized": lambda table: table.shuffle("key").optimize(),
    "merge": lambda table: table.merge(dd.from_pandas(KEYS, npartitions=3), on="key"),
    "set_index": lambda table: table.set_index("key"),
}


def groups():
    return dd.from_pandas(GROUPS, npartitions=4)


def fit_groups(rows):
    return KMeans(2, init=[[0.0], [10.0]]).fit(rows)


def assert_own_labels(table, n_rows=2000):
    found = table.compute()
    assert len(found) == n_rows
    assert_array_equal(found.cluster, found.w)


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)
def test_weights_and_labels_travel_with_their_rows(reorder):
    table = reorder(groups())
    rows = table[["x"]]
    weighted = KMeans(1).fit(rows, sample_weight=table.w)
    assert weighted.cluster_centers_[0, 0] == pytest.approx(CENTER)
    assert weighted.score(rows, sample_weight=table.w) == pytest.approx(-weighted.inertia_)
    model = fit_groups(rows)
    assert_own_labels(table.assign(cluster=model.labels_))
    assert_own_labels(table.assign(cluster=model.transform(rows).idxmin(axis=1))[["w", "cluster"]])
    assert np.bincount(np.asarray(model.labels_)).tolist() == [1000, 1000]
    with pytest.raises(ValueError, match=r"can't be paired by position.*persist"):
        model.score(rows.values, sample_weight=table.w)


@pytest.mark.parametrize("source", ["merge", "optimized merge", "files"])
def test_dasks_optimiser_cant_part_rows_from_their_weights_and_labels(tmp_path, source):
    table = REORDERINGS["merge"](groups())
    if source == "files":
        groups().repartition(npartitions=10).to_parquet(tmp_path)
        table = dd.read_parquet(tmp_path)
    elif source == "optimized merge":
        table = table.optimize()
    rows = table.map_partitions(lambda part: part[["x"]])
    assert KMeans(1).fit(rows, sample_weight=table.w).cluster_centers_ == pytest.approx(CENTER)
    assert_own_labels(table.assign(cluster=fit_groups(rows).labels_)[["w", "cluster"]])
    whole = table[["x", "w"]]
    labels = KMeans(2, init=[[0.0, 0.0], [10.0, 1.0]]).fit(whole).labels_
    assert_own_labels(whole.assign(cluster=labels)[["w", "cluster"]])


def test_the_other_functions_pair_a_shuffled_frame_with_its_series():
    table = groups().shuffle("key")
    rows = table[["x"]]
    labels = fit_groups(rows).labels_
    assert silhouette_score(rows, labels) == pytest.approx(
        silhouette_score(GROUPS[["x"]], GROUPS.w)
    )
    assert match_labels(table.w.astype(str), labels + 5).tolist().count("1") == 1000
    steps = MiniBatchKMeans(1).partial_fit(rows, sample_weight=table.w)
    steps.partial_fit(rows.astype("f4"), sample_weight=table.w)
    assert steps.cluster_centers_[0, 0] == pytest.approx(CENTER)
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    clouds = plot_clusters(table[["x", "w"]], labels, ax=ax).collections
    assert [set(cloud.get_offsets()[:, 1]) for cloud in clouds] == [{0}, {1}]


def test_weights_from_elsewhere_go_by_the_index_or_are_refused():
    table = groups().shuffle("key")
    for rows, weights in (table[["x"]], groups().w), (table[["x"]].persist(), table.w):
        assert KMeans(1).fit(rows, sample_weight=weights).cluster_centers_ == pytest.approx(CENTER)
    for weights in table.w.values, GROUPS.w:
        with pytest.raises(ValueError, match="can't be paired by position"):
            KMeans(1).fit(table[["x"]], sample_weight=weights)
    kept = table.persist()
    model = KMeans(1).fit(kept[["x"]].values, sample_weight=kept.w.values)
    assert model.cluster_centers_ == pytest.approx(CENTER)
    with pytest.raises(ValueError, match="has 300 rows, but 500 labels or weights"):
        KMeans(1).fit(groups().query("i >= 200")[["x"]], sample_weight=groups().w)


@pytest.mark.usefixtures("anywhere")
def test_labels_of_a_persisted_copy_fit_the_table(tmp_path):
    for number in range(4):  # the index starts at 0 in each file
        part = GROUPS.sample(frac=1, random_state=0)[number::4]
        part.to_parquet(tmp_path / f"{number}.parquet", index=False)
    table = dd.read_parquet(tmp_path)
    labels = fit_groups(table.persist()[["x"]]).labels_
    for derived in labels, labels.astype("i2"), labels + 0:
        assert_own_labels(table.assign(cluster=derived))
    assert (isinstance(labels, da.Array), len(labels)) == (True, 2000)
    narrow = dd.read_parquet(tmp_path, columns=["x"])
    assert_own_labels(table.assign(cluster=fit_groups(GROUPS[["x"]]).predict(narrow)))
    table = groups().set_index("key")
    labels = fit_groups(table[["x"]].persist()).labels_
    with pytest.raises(ValueError, match="the index doesn't pair them"):
        table.assign(cluster=labels).compute()


def test_labels_of_a_standardised_frame():
    rows = groups()[["x"]]
    scaled = (rows - rows.mean()) / rows.std()
    model = KMeans(2, init=[[-1.0], [1.0]]).fit(scaled)
    found = scaled.assign(fitted=model.labels_, found=model.predict(scaled)).compute()
    assert_array_equal(found.fitted, GROUPS.w)
    assert_array_equal(found.found, GROUPS.w)
    table = groups()
    table["cluster"] = model.labels_
    assert_own_labels(table)


def test_results_keep_empty_partitions():
    table = groups()
    table = table[(table.i < 500) | (table.i >= 1000)]
    model = fit_groups(table[["x"]])
    assert_own_labels(table.assign(cluster=model.labels_), 1500)
    assert model.transform(table[["x"]]).compute_chunk_sizes().chunks[0] == (500, 0, 500, 500)
