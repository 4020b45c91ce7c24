"""Dask input that doesn't fit in memory, without a client."""

import itertools
import weakref

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans, elbow, silhouette_score
from tests.support.backends import strict_gpu
from tests.support.reference import mixture

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
dask_rereading = pytest.importorskip("gpukmeans.inputs.dask_rereading")
free_memory = dask_rereading.free_memory

X = mixture(3000, 6, 9, np.float32)
WEIGHTS = np.random.default_rng(0).integers(3, size=len(X)) * np.logspace(-3, 3, len(X))
TABLE = pd.DataFrame(X, columns=list("abcdef")).assign(w=WEIGHTS)
N_CHUNKS = 20


@pytest.fixture(autouse=True)
def no_memory(monkeypatch):
    monkeypatch.setattr(dask_rereading, "free_memory", lambda: 0)


class Files:
    """X in chunks, which counts its reads and the chunks that are in memory."""

    def __init__(self, values=X):
        self.values, self.reads, self.most_alive = values.copy(), [], 0
        parts = np.split(self.values, N_CHUNKS)

        def read(number):
            self.reads.append(weakref.ref(part := parts[number].copy()))
            alive = sum(reference() is not None for reference in self.reads)
            self.most_alive = max(self.most_alive, alive)
            return part

        lazy = map(dask.delayed(read), range(N_CHUNKS))
        self.rows = da.concatenate([da.from_delayed(v, parts[0].shape, X.dtype) for v in lazy])

    @property
    def n_passes(self):
        return len(self.reads) / N_CHUNKS


def assert_same_fit(model, expected):
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert_array_equal(np.asarray(model.labels_), expected.labels_, strict=True)
    assert (model.inertia_, model.n_iter_) == (expected.inertia_, expected.n_iter_)


@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize(
    ("metric", "is_weighted"), [("euclidean", False), ("euclidean", True), ("cosine", True)]
)
def test_parquet_files_give_the_fit_in_memory(tmp_path, estimator, metric, is_weighted):
    dd.from_pandas(TABLE, npartitions=3).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path).map_partitions(lambda part: part)  # keeps the files apart
    rows, weights = table[list("abcdef")], table.w if is_weighted else None
    params = {"n_clusters": 7, "metric": metric, "random_state": 0}
    expected = estimator(**params).fit(X, sample_weight=WEIGHTS if is_weighted else None)
    model = estimator(**params).fit(rows, sample_weight=weights)
    assert_same_fit(model, expected)
    assert model.score(rows, sample_weight=weights) == -expected.inertia_
    assert_array_equal(model.predict(rows).compute(), expected.labels_)


def test_a_seed_and_an_iteration_take_one_read_each_and_chunks_are_let_go():
    files, params = Files(), {"n_clusters": 12, "refine": False, "random_state": 0}
    with dask.config.set(scheduler="synchronous"):
        model = KMeans(**params).fit(files.rows)
    assert 12 < files.n_passes - model.n_iter_ < 12 * (1 + 4 / N_CHUNKS) + 10
    assert files.most_alive <= 2
    assert_same_fit(model, KMeans(**params).fit(X))


@pytest.mark.parametrize(("free", "is_reread"), [(0.7, False), (0.5, True)])
def test_uneven_chunks_of_unknown_size_stay_if_all_fit(monkeypatch, free, is_reread):
    monkeypatch.setattr(dask_rereading, "free_memory", lambda: free * X.nbytes)
    values = X.copy()
    values[:, 0] = np.arange(len(X)) % 150 < np.where(np.arange(len(X)) < 1000, 140, 10)
    files, params = Files(values), {"init": X[:5], "max_iter": 5}
    model = KMeans(5, **params).fit(files.rows[files.rows[:, 0] > 0])
    assert 1 < files.n_passes < 10
    assert (files.n_passes > 2) == is_reread
    assert_same_fit(model, KMeans(5, **params).fit(values[values[:, 0] > 0]))


def test_mini_batches_share_their_reads():
    files = Files()
    params = {"init": X[:5], "batch_size": 30, "max_iter": 1, "max_no_improvement": None}
    model = MiniBatchKMeans(5, random_state=0, **params).fit(files.rows)
    assert model.n_steps_ == 100
    assert files.n_passes < 10
    assert_same_fit(model, MiniBatchKMeans(5, random_state=0, **params).fit(X))


def test_elbow_and_a_sampled_silhouette():
    assert_array_equal(elbow(Files().rows, [2, 3]).inertias, elbow(X, [2, 3]).inertias)
    files, params = Files(), {"labels": np.arange(len(X)) % 3, "random_state": 0}
    scores = [silhouette_score(rows, sample_size=1100, **params) for rows in (files.rows, X)]
    assert scores[0] == scores[1]
    assert files.n_passes < 5


def test_what_all_chunks_share_is_computed_once():
    files = Files()
    model = KMeans(5, init=X[:5], max_iter=2).fit(files.rows - files.rows.max(axis=0))
    assert files.n_passes < 12
    assert_same_fit(model, KMeans(5, init=X[:5], max_iter=2).fit(X - X.max(axis=0)))


def test_a_shuffled_frame_keeps_its_weights():
    table = dd.from_pandas(TABLE, npartitions=4).shuffle("a", shuffle_method="disk")
    model = KMeans(5, init=X[:5], tol=0).fit(table[list("abcdef")], sample_weight=table.w)
    expected = KMeans(5, init=X[:5], tol=0).fit(X, sample_weight=WEIGHTS)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


def test_a_chunk_that_changes_is_refused():
    files = Files()
    steps = KMeans(9, init=X[:9], tol=0).iter_fit(files.rows)
    files.values[1000, 3] += 1e-3
    with pytest.raises(ValueError, match="chunk 6 has changed"):
        list(steps)


@pytest.mark.parametrize("change", [np.random.default_rng(0).permutation, lambda part: part[1:]])
def test_rows_that_move_or_go_are_refused(change):
    reads = itertools.count()
    rows = Files().rows.map_blocks(
        lambda part: change(part) if next(reads) >= N_CHUNKS else part, meta=X[:0]
    )
    with pytest.raises(ValueError, match="chunk 0 has changed"):
        KMeans(3).fit(rows)


def test_a_bad_value_is_named():
    files = Files()
    files.values[1000, 3] = np.nan
    with pytest.raises(ValueError, match="row 1000, column 3"):
        KMeans(3).fit(files.rows)


@pytest.mark.parametrize("capacity", [2**30, 2**21], ids=["resident", "streamed"])
def test_chunks_are_read_again_only_if_the_gpu_has_no_room(capacity):
    files, params = Files(), {"init": X[:9], "max_iter": 5, "tol": 0, "metric": "cosine"}
    with strict_gpu() as cupy:
        cupy.machine.capacity = capacity
        model = KMeans(9, device="cuda", engine="array", **params).fit(files.rows)
        assert (files.n_passes > 5) == (capacity < 2**30)
        assert_same_fit(model, KMeans(9, device="cpu", **params).fit(X))


@pytest.mark.gpu
@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_on_a_card(estimator):
    params = {"n_clusters": 3, "max_iter": 2, "random_state": 0}
    rows = da.from_array(X, (1500, -1))
    model = estimator(device="cuda", **params).fit(rows, sample_weight=WEIGHTS)
    assert_same_fit(model, estimator(device="cpu", **params).fit(X, sample_weight=WEIGHTS))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux has these limits")
def test_free_memory_keeps_to_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(dask_rereading, "_CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    used = psutil.Process().memory_info()
    limit.write_text(f"{used.rss - used.shared + 2**25}\n")
    assert 0 < free_memory() < 2**26
    limit.write_text("max\n")
    assert free_memory() > 2**26
