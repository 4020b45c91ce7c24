"""Host rows that don't fit the card, and mapped files that don't fit the process."""

import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

from gpukmeans import KMeans, MiniBatchKMeans, elbow
from gpukmeans.core import arrays
from gpukmeans.inputs.read import read_data
from gpukmeans.placement import choose, partition
from gpukmeans.placement.job import Job
from gpukmeans.placement.run import run
from tests.support.backends import assigned, interpreted_gpu, strict_gpu
from tests.support.blobs import grid_blobs
from tests.support.reference import mixture

X = mixture(20_000, 12, 9, np.float32)
WEIGHTS = np.random.default_rng(0).integers(3, size=len(X)) * np.logspace(-3, 3, len(X))
WEIGHTS[-5000:] = 0
ON_GPU = {"device": "cuda", "engine": "array"}


@pytest.fixture
def cupy(monkeypatch):
    """A card that holds about half of X, with the array engine's temporaries scaled to match."""
    chunks = arrays.chunks

    def short_chunks(xp, n_rows, *_, **__):
        return (slice(start, min(start + 1024, n_rows)) for start in range(0, n_rows, 1024))

    for name, module in list(sys.modules.items()):
        if name.startswith("gpukmeans.") and vars(module).get("chunks") is chunks:
            monkeypatch.setattr(module, "chunks", short_chunks)
    with strict_gpu() as cupy:
        cupy.machine.capacity = 5 * X.nbytes
        yield cupy
        assert not any(stream.in_flight for stream in cupy.machine.transfers.streams)


def assert_same_fit(model, expected):
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert_array_equal(model.labels_, expected.labels_, strict=True)
    assert model.n_iter_ == expected.n_iter_
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_a_streamed_fit_is_the_fit_in_memory(cupy, metric, weights):
    params = {"random_state": 0, "metric": metric, "max_iter": 8}
    expected = KMeans(6, device="cpu", **params).fit(X, sample_weight=weights)
    model = KMeans(6, **ON_GPU, **params).fit(X, sample_weight=weights)
    assert (model.device_, model.engine_) == ("cuda:0", "array")
    assert cupy.machine.transfers.streamed_bytes > X.nbytes
    assert_same_fit(model, expected)
    assert model.score(X, sample_weight=weights) == -model.inertia_
    assert_array_equal(model.predict(X), expected.labels_)
    assert_allclose(model.transform(X), expected.transform(X), rtol=1e-4)


def test_rows_that_fit_stay_on_the_card(cupy):
    transfers = cupy.machine.transfers

    def work(engine, placement):
        assignment = assigned(engine, X[:6])
        before = transfers.streamed_bytes
        assignment.step(X[6:12])
        return transfers.streamed_bytes - before, placement.partition

    job = Job(read_data(X), 6, 30, **ON_GPU, is_training=True, result_bytes=4)
    streamed, parts = run(job, work)
    assert 0.4 * len(X) < parts.n_resident < len(X)
    assert streamed == X[parts.n_resident :].nbytes
    cupy.machine.capacity *= 2
    assert choose.place(job).partition is None


def test_auto_streams_within_the_limit_of_the_pool(cupy, monkeypatch):
    monkeypatch.setattr(choose, "_repays_upload", lambda _: True)
    cupy.machine.capacity, cupy.machine.pool_limit = 2**36, 4 * X.nbytes
    params = {"init": X[[0, 0, 1, 2]], "max_iter": 3}  # the repeated centre starts empty
    model = KMeans(4, engine="array", **params).fit(X)
    assert model.device_ == "cuda:0"
    assert_same_fit(model, KMeans(4, device="cpu", **params).fit(X))


@pytest.mark.parametrize(
    ("shape", "n_clusters", "dtype"), [((4000, 200), 40, "f8"), ((30_000, 3), 300, "f4")]
)
@pytest.mark.parametrize("n_chunks", [0, 40], ids=["array", "dask"])
def test_the_array_engines_temporaries_are_budgeted(shape, n_clusters, dtype, n_chunks):
    rows, weights = mixture(*shape, 9, dtype), np.random.default_rng(0).random(shape[0])
    params = {"init": rows[:n_clusters], "max_iter": 1}
    expected = KMeans(n_clusters, device="cpu", **params).fit(rows, sample_weight=weights)
    if n_chunks:
        rows = pytest.importorskip("dask.array").from_array(rows, (len(rows) // n_chunks, -1))
    with strict_gpu() as cupy:
        cupy.machine.pool_limit = 2**24
        model = KMeans(n_clusters, **ON_GPU, **params).fit(rows, sample_weight=weights)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


def test_small_resident_chunks_are_budgeted_with_their_copies(cupy):
    values = mixture(8000, 100, 3, np.float32) * 1e20  # too large for a float32 copy
    rows = pytest.importorskip("dask.array").from_array(values, (100, -1))
    cupy.machine.capacity = int(2.3 * values.nbytes)
    model = KMeans(3, init=values[:3], max_iter=1, **ON_GPU).fit(rows)
    assert cupy.machine.transfers.streamed_bytes > 0
    assert model.device_ == "cuda:0"


def test_cosine_distances_keep_to_the_size_of_a_chunk(cupy, monkeypatch):
    def chunks(xp, n_rows, width):
        step = 2**13 // width
        return (slice(start, start + step) for start in range(0, n_rows, step))

    model = KMeans(4, init=X[:4], max_iter=1, metric="cosine", device="cpu").fit(X[:8000])
    monkeypatch.setattr("gpukmeans.engines.spherical.chunks", chunks)
    distances = model.set_params(**ON_GPU).transform(X[:8000])
    kept = X[:8000].nbytes + 8 * 8000 + distances.nbytes
    assert cupy.machine.peak_bytes - kept < partition._SCRATCH_PER_CHUNK_VALUE * 2**13


def test_what_is_free_in_another_librarys_pool_is_used(cupy, monkeypatch):
    """RMM's pool has taken the whole card from the driver."""
    job = Job(read_data(X), 6, 30, **ON_GPU, is_training=True, result_bytes=4)
    expected = choose.place(job).partition
    monkeypatch.setattr(cupy.cuda, "get_allocator", lambda: "RMM's")
    monkeypatch.setattr(
        cupy.cuda.Device, "mem_info", property(lambda _: (0, cupy.machine.capacity))
    )
    held = cupy.empty(cupy.machine.capacity // 20, np.uint8)
    assert 0.7 * expected.n_resident < choose.place(job).partition.n_resident <= expected.n_resident
    cupy.machine.capacity = 10 * X.nbytes + held.nbytes
    assert choose.place(job).partition is None


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("is_dask", [False, True])
def test_elbow_judges_streamed_rows(cupy, monkeypatch, metric, is_dask):
    rows = make_blobs(1500, 8, centers=3, random_state=0)[0]
    expected = elbow(rows, range(1, 5), device="cpu", metric=metric)
    monkeypatch.setattr(choose, "partition_for_gpu", lambda *_: partition.Partition(500, 500))
    rows = pytest.importorskip("dask.array").from_array(rows, (500, -1)) if is_dask else rows
    result = elbow(rows, range(1, 5), metric=metric, **ON_GPU)
    assert cupy.machine.transfers.streamed_bytes > 0
    assert (result.k, result.is_clear) == (expected.k, expected.is_clear) == (3, True)
    assert_array_equal(result.model().labels_, expected.model().labels_)


def test_mini_batches_and_bad_values_when_streaming(cupy):
    params = {"random_state": 0, "max_iter": 1, "batch_size": 500}
    expected = MiniBatchKMeans(4, device="cpu", **params).fit(X)
    assert_same_fit(MiniBatchKMeans(4, **ON_GPU, **params).fit(X), expected)
    spoilt = X.copy()
    spoilt[-1, 3] = np.nan
    with pytest.raises(ValueError, match="row 19999, column 3"):
        KMeans(4, **ON_GPU).fit(spoilt)


@pytest.mark.parametrize(("n_features", "metric"), [(3, "cosine"), (40, "euclidean")])
def test_the_cuda_engine_takes_streamed_parts(monkeypatch, n_features, metric):
    rows, weights = mixture(300, n_features, 4, np.float32), WEIGHTS[-5100:-4800]
    params = {"init": rows[:4], "max_iter": 2, "metric": metric}
    monkeypatch.setattr(choose, "partition_for_gpu", lambda *_: partition.Partition(64, 96))
    with interpreted_gpu() as (cupy, _):
        model = KMeans(4, device="cuda", engine="compiled", **params)
        model.fit(rows, sample_weight=weights)
    assert model.engine_ == "cuda"
    assert cupy.machine.transfers.streamed_bytes > 0
    assert_same_fit(model, KMeans(4, device="cpu", **params).fit(rows, sample_weight=weights))


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Gives mapped copies of arrays, under limits scaled down to match."""
    monkeypatch.setattr(partition, "_MIN_ALLOWANCE", 0)
    monkeypatch.setattr(partition, "_PART_BYTES_ON_CPU", 2**19)

    def save(values):
        np.save(tmp_path / "rows.npy", values)
        return np.load(tmp_path / "rows.npy", mmap_mode="r")

    return save


@pytest.mark.parametrize(("dtype", "n_features"), [("f4", 16), ("i4", 32), ("i8", 8), (">f4", 16)])
def test_a_file_is_fitted_in_a_quarter_of_its_size(save, dtype, n_features):
    n_rows = 2**25 // (np.dtype(dtype).itemsize * n_features)
    values = (np.resize(mixture(9973, n_features, 4), (n_rows, n_features)) * 50).astype(dtype)
    expected, mapped = KMeans(4, random_state=0).fit(values), save(values)
    tracemalloc.start()
    try:
        model = KMeans(4, random_state=0).fit(mapped)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert_same_fit(model, expected)
    assert_array_equal(model.predict(mapped), expected.labels_)


def test_elbow_and_steps_on_a_file(save):
    values, _ = grid_blobs(4, 8000)
    mapped = save(values)
    assert partition.partition_for_file(mapped, 4)
    result, expected = elbow(mapped, range(1, 6)), elbow(values, range(1, 6))
    assert_allclose(result.inertias, expected.inertias, rtol=1e-9)
    assert_same_fit(result.model(), expected.model())
    start = values[values[:, 0].argsort()[:4]]
    runs = (KMeans(4, init=start, refine=True).iter_fit(rows) for rows in (mapped, values))
    for step, same in zip(*runs, strict=True):
        assert_array_equal(step.labels, same.labels)
        assert step.n_changed == same.n_changed
