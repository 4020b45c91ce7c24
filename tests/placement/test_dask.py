"""Dask input, on a cluster of two worker processes and without any."""

import gc
import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans, elbow, kmeans_plusplus, silhouette_score
from gpukmeans.core.arrays import to_host
from gpukmeans.engines.sharded.shard import Shard
from tests.support.backends import strict_gpu
from tests.support.blobs import grid_blobs
from tests.support.reference import mixture

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")
pa = pytest.importorskip("pyarrow")

X = mixture(3000, 6, 9, np.float32)
CHUNKS = (700, 0, 1, 1299, 1000)
WEIGHTS = np.random.default_rng(0).integers(3, size=len(X)) * np.logspace(-3, 3, len(X))
WEIGHTS[:701] = 0


def chunked(values=X, columns=-1):
    return da.from_array(values, chunks=(CHUNKS, columns))


def frame(values=X):
    return dd.from_pandas(pd.DataFrame(values, columns=list("abcdef")), npartitions=3)


def lists(values):
    cut = (pa.FixedSizeListArray.from_arrays(part.flatten(), 6) for part in np.split(values, 3))
    return dd.from_map(lambda part: pd.Series(pd.arrays.ArrowExtensionArray(part)), list(cut))


def assert_same_fit(model, expected):
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert dask.is_dask_collection(model.labels_)
    assert_array_equal(np.asarray(model.labels_), expected.labels_, strict=True)
    assert model.n_iter_ == expected.n_iter_
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-12)


def count_shards(client):
    def count():
        gc.collect()
        return sum(type(value).__name__ == "Shard" for value in gc.get_objects())

    return sum(client.run(count).values())


def assert_workers_let_go(client):
    for _ in range(500):
        if not any(client.run(lambda dask_worker: len(dask_worker.data)).values()):
            return
        time.sleep(0.01)
    pytest.fail("the workers still hold data")


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_the_fit_is_that_of_one_machine(metric, weights):
    # The repeated centre starts empty, and refinement is on.
    params = {"init": X[[0, 0, *range(1, 9)]], "metric": metric, "refine": True}
    expected = KMeans(10, **params).fit(X, sample_weight=weights)
    rows, weights = chunked(columns=4), weights if weights is None else da.from_array(weights, 900)
    model = KMeans(10, **params).fit(rows, sample_weight=weights)
    assert_same_fit(model, expected)
    assert model.score(rows, sample_weight=weights) == -model.inertia_
    assert_array_equal(model.predict(rows).compute(), expected.labels_)
    distances = model.transform(rows)
    assert (distances.shape, distances.dtype) == ((len(X), 10), np.float32)
    assert_allclose(distances.compute(), expected.transform(X), rtol=1e-4)


@pytest.mark.usefixtures("anywhere")
def test_chunks_of_unknown_size_and_whole_numbers():
    values = (X * 100).astype(np.int64)
    rows, kept = chunked(values), values[:, 0] > 0
    params = {"init": "random", "n_init": 2, "random_state": 0, "engine": "compiled"}
    expected = KMeans(5, **params).fit(values[kept], sample_weight=WEIGHTS[kept])
    model = KMeans(5, **params).fit(rows[rows[:, 0] > 0], sample_weight=WEIGHTS[kept])
    assert_same_fit(model, expected)
    assert (model.labels_.shape, model.engine_) == ((kept.sum(),), "cpu")
    assert_array_equal(model.predict(rows[rows[:, 0] > 0]).compute(), expected.labels_)


@pytest.mark.usefixtures("anywhere")
def test_a_frame_with_a_column_of_weights():
    table = frame().assign(w=lambda part: part.a.abs())
    table = table.map_partitions(
        lambda part: part[part.index >= 1200]
    )  # which empties the first partition
    rows, plain = table.drop(columns="w"), table.compute()
    expected = KMeans(4, init=X[:4]).fit(plain.drop(columns="w"), sample_weight=plain.w)
    model = KMeans(4, init=X[:4]).fit(rows, sample_weight=table.w)
    assert_same_fit(model, expected)
    assert list(model.feature_names_in_) == list("abcdef")
    assert_array_equal(model.predict(rows).compute(), expected.labels_)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(table)


def test_results_keep_empty_chunks():
    model = KMeans(2, init=X[:2]).fit(chunked())
    assert model.labels_.chunks == model.predict(chunked()).chunks == (CHUNKS,)
    assert model.transform(chunked(columns=4)).chunks == (CHUNKS, (2,))


def test_labels_line_up_with_the_partitions_of_a_frame(tmp_path):
    frame().repartition(npartitions=12).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    model = KMeans(4, random_state=0).fit(table[["a"]])
    labelled = table.assign(fitted=model.labels_, found=model.predict(table[["a"]])).compute()
    assert_array_equal(labelled.fitted, model.predict(labelled[["a"]]))
    assert_array_equal(labelled.found, labelled.fitted)


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("backend", [None, "pyarrow"])
def test_a_column_of_lists_is_a_matrix(tmp_path, backend):
    for number, part in enumerate(np.split(np.arange(len(X)), 3)):
        pd.DataFrame({"e": list(X[part]), "i": part}).to_parquet(tmp_path / f"{number}.parquet")
    table = dd.read_parquet(tmp_path, dtype_backend=backend)
    table = table.map_partitions(lambda part: part[part.i >= 1000])
    expected = KMeans(4, init=X[:4]).fit(X[1000:])
    assert_same_fit(model := KMeans(4, init=X[:4]).fit(table.e), expected)
    labelled = table.assign(cluster=model.predict(table[["e"]])).compute()
    assert_array_equal(labelled.cluster, expected.labels_)
    assert (model.n_features_in_, hasattr(model, "feature_names_in_")) == (6, False)
    with pytest.raises(ValueError, match=r"'e' .*list"):
        model.fit(table)
    with pytest.raises(ValueError, match="row 1500, column 2"):
        model.fit(lists(with_value(np.nan)))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([2, 2, 2, 3], "In chunk 1.* row 1 has 3"), ([2, 2, 3, 3], "In chunk 1.* row 0 has 3")],
)
def test_lists_of_unequal_lengths(lengths, message):
    with dask.config.set({"dataframe.convert-string": False}):
        series = dd.from_pandas(pd.Series([[1.0] * n for n in lengths]), npartitions=2)
    with pytest.raises(ValueError, match=message):
        KMeans(1).fit(series)


@pytest.mark.parametrize(
    ("make", "derive", "n_copies"),
    [
        (lambda rows: da.from_array(rows, (10_000, -1)), lambda rows: rows[:, :5], 1),
        (lambda rows: da.from_array(rows, (10_000, -1)), lambda rows: rows + 1, 2),
        (frame, lambda table: table, 1),
        (lists, lambda series: series, 1),
    ],
    ids=["array", "copy", "frame", "lists"],
)
def test_workers_count_persisted_rows_once(client, make, derive, n_copies):
    values = np.tile(X, (10, 1))
    distributed.wait(rows := make(values).persist())
    steps = KMeans(4, init="random", n_init=1, metric="cosine").iter_fit(derive(rows))
    next(steps)
    counted = sum(client.run(lambda dask_worker: dask_worker.state.nbytes).values())
    assert counted / values.nbytes == pytest.approx(n_copies, abs=0.1)


def test_the_array_engine_leaves_numba_unloaded():
    script = """
import sys, dask.array as da, gpukmeans
rows = da.random.default_rng(0).random((60_000, 16), chunks=(30_000, -1))
gpukmeans.KMeans(20, engine="array", max_iter=2, refine=False).fit(rows).labels_.compute()
gpukmeans.MiniBatchKMeans(50, engine="array", batch_size=8192, max_iter=1).fit(rows)
assert "numba" not in sys.modules and "dask.dataframe" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_seed_takes_two_requests_and_seeding_finds_every_cluster(client, monkeypatch, metric):
    rng = np.random.default_rng(0)
    classes = np.r_[np.arange(2990) % 95, 95:100, 95:100]  # the last five have two rows each
    values = rng.normal(size=(100, 20))[classes] + rng.normal(scale=0.005, size=(3000, 20))
    trips, run = [], client.run
    monkeypatch.setattr(client, "run", lambda *a, **k: trips.append(1) or run(*a, **k))
    model = KMeans(100, random_state=0, refine=False, metric=metric).fit(chunked(values))
    assert len(trips) - model.n_iter_ < 2 * 100 + 30
    assert len(set(zip(classes, model.labels_.compute(), strict=True))) == 100
    assert len(np.unique(model.cluster_centers_, axis=0)) == 100
    again = KMeans(100, random_state=0, refine=False, metric=metric).fit(chunked(values))
    assert_array_equal(again.cluster_centers_, model.cluster_centers_)


@pytest.mark.usefixtures("client")
def test_fewer_distinct_rows_than_clusters():
    with pytest.warns(UserWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(5, random_state=0).fit(chunked(X[np.arange(3000) % 3]))
    assert model.inertia_ == 0


def test_elbow(client):
    values, _ = grid_blobs(5, 600)
    result = elbow(chunked(values), range(1, 7))
    assert (result.k, result.is_clear) == (5, True)
    assert_allclose(result.inertias, elbow(values, range(1, 7)).inertias, rtol=1e-9)
    assert_array_equal(result.model().labels_.compute(), result.model().predict(values))
    assert_workers_let_go(client)


@pytest.mark.usefixtures("client")
def test_mini_batches():
    def fit(rows):
        model = MiniBatchKMeans(4, init=X[:4], batch_size=500, max_iter=1, random_state=0)
        return model.fit(rows).partial_fit(rows)

    assert_same_fit(fit(chunked()), fit(X))


@pytest.mark.usefixtures("client")
def test_the_other_functions_and_a_callable_init():
    rows, labels = chunked(), np.arange(len(X)) % 3
    for found, expected in zip(
        *(kmeans_plusplus(v, 4, random_state=0) for v in (rows, X)), strict=True
    ):
        assert_array_equal(found, expected)
    scores = [silhouette_score(v, labels, sample_size=200, random_state=0) for v in (rows, X)]
    assert scores[0] == scores[1]
    model = KMeans(4, init=lambda given, k, random_state: given[:k], n_init=1)
    assert_same_fit(model.fit(rows), KMeans(4, init=X[:4]).fit(X))


def test_a_pickle_holds_no_dask_object_and_workers_keep_nothing(client):
    steps = (model := KMeans(4, init=X[:4])).iter_fit(chunked())
    assert next(steps).n_changed == len(X)
    assert count_shards(client) == 4
    last = list(steps)[-1]
    assert last.labels.shape == (len(X),)
    assert_workers_let_go(client)
    assert count_shards(client) == 0
    stored = pickle.dumps(model)
    assert b"dask" not in stored
    assert_array_equal(pickle.loads(stored).predict(X), model.labels_.compute())


def with_value(value, columns=2):
    values = X.copy()
    values[[2500, 1500], columns] = value
    return values


@pytest.mark.parametrize(
    ("make", "params", "message"),
    [
        (lambda: chunked(with_value(np.nan)), {}, "NaN.* first in row 1500, column 2"),
        (lambda: frame(with_value(np.inf)), {}, r"infinity, first in row 1500, column 2 \('c'\)"),
        (lambda: chunked(np.ma.masked_equal(with_value(7), 7)), {}, "missing.* row 1500"),
        (lambda: chunked(with_value(0, ...)), {"metric": "cosine"}, "Row 1500 of X has no dir"),
        (lambda: frame().assign(name="x"), {}, "'name' holds text"),
        (lambda: chunked()[:, 0], {}, "2D array"),
        (lambda: dask.delayed(X), {}, "2D Dask array or frame"),
        (lambda: frame().a, {}, "2D Dask array or frame"),
        (lambda: frame().query("a > 1e9"), {}, "no rows"),
        (lambda: chunked()[:2], {}, "n_samples=2 should be >= n_clusters=3"),
        (lambda: chunked().map_blocks(np.float64, dtype="f4"), {}, "float64, but X declares"),
        (lambda: chunked(), {"device": "tpu"}, "'device' parameter"),
        (lambda: chunked(), {"init": X[:2]}, "initial centers"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(client, make, params, message):
    with pytest.raises(ValueError, match=message) as caught:
        KMeans(3, **params).fit(make())
    assert_workers_let_go(client)
    assert caught.value.__traceback__


@pytest.mark.usefixtures("anywhere")
def test_bad_weights_and_bad_rows_to_predict():
    weights = da.from_array(np.where(np.arange(len(X)) == 1234, -1.0, 1), 1000)
    with pytest.raises(ValueError, match=r"is -1\.0 in row 1234"):
        KMeans(3).fit(chunked(), sample_weight=weights)
    with pytest.raises(ValueError, match=r"expected \(3000,\)"):
        KMeans(3).fit(chunked(), sample_weight=weights[1:])
    model, values = KMeans(3, random_state=0).fit(X), X.copy()
    values[1500, 2] = np.nan
    with pytest.raises(ValueError, match="has 5 features"):
        model.predict(chunked()[:, :5])
    with pytest.raises(ValueError, match="row 1500, column 2"):
        model.predict(chunked(values)).compute()
    with pytest.raises(ValueError, match=r"In chunk 1, .* row 500, column 2"):
        model.transform(frame(values).to_dask_array()).compute()


def test_a_worker_says_why_it_has_no_gpu(client):
    with pytest.raises(RuntimeError, match="device='cuda:99' can't be used"):
        KMeans(3, device="cuda:99").fit(chunked())
    assert_workers_let_go(client)
    assert count_shards(client) == 0


@pytest.mark.parametrize("capacity", [2**30, 2**21], ids=["resident", "streamed"])
def test_host_chunks_go_to_the_gpu(capacity):
    rows = da.from_array(X, chunks=(250, -1))
    with strict_gpu() as cupy:
        cupy.machine.capacity = capacity
        model = KMeans(3, init=X[:3], device="cuda", engine="array").fit(rows)
        assert model.device_ == "cuda:0"
        assert (cupy.machine.transfers.streamed_bytes > 0) == (capacity < 2**30)
        assert_same_fit(model, KMeans(3, init=X[:3]).fit(X))


def test_chunks_on_gpus_stay_on_their_cards():
    with strict_gpu(n_cards=2) as cupy:

        def upload(card, part):
            with cupy.cuda.Device(card):
                return cupy.asarray(part)

        parts = [
            da.from_delayed(dask.delayed(upload)(card, part), part.shape, meta=part[:0])
            for card, part in enumerate(np.split(X, 2))
        ]
        model = KMeans(3, random_state=0).fit(da.concatenate(parts), sample_weight=WEIGHTS)
        labels = dask.compute(*model.labels_.to_delayed())
        assert [part.device.id for part in labels] == [0, 1]
        expected = KMeans(3, random_state=0).fit(X, sample_weight=WEIGHTS)
        assert_array_equal(np.concatenate(list(map(to_host, labels))), expected.labels_)
        assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize("is_inside_a_pass", [False, True], ids=["between-passes", "in-a-pass"])
def test_a_killed_worker_changes_nothing(client, is_inside_a_pass):
    def die_in_the_next_pass():
        Shard.answer = lambda *_: os._exit(1)

    params = {"init": X[:20], "tol": 0, "engine": "compiled"}
    expected = KMeans(20, **params)
    changes = [step.n_changed for step in expected.iter_fit(X)]
    steps = (model := KMeans(20, **params)).iter_fit(chunked())
    seen = [next(steps).n_changed for _ in range(3)]
    victim = max((held := client.has_what()), key=lambda worker: len(held[worker]))
    if is_inside_a_pass:
        client.run(die_in_the_next_pass, workers=[victim])
    else:
        client.run(lambda: os._exit(1), workers=[victim], on_error="ignore")
    assert seen + [step.n_changed for step in steps] == changes
    assert victim not in client.nthreads()
    assert_same_fit(model, expected)


def test_weights_whose_total_overflows_draw_the_same_rows():
    params = {"init": "random", "n_init": 1, "max_iter": 1, "random_state": 0}
    values, weights = X * 1e-6, np.full(len(X), 1e306)
    expected = KMeans(4, **params).fit(values, sample_weight=weights)
    model = KMeans(4, **params).fit(da.from_array(values, (2000, -1)), sample_weight=weights)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
