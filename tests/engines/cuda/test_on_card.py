"""What only a real GPU can show: sizes, races, streams and other libraries' arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from tests.support.reference import mixture

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    yield module
    module.get_default_memory_pool().free_all_blocks()


def _require_memory(cupy, gigabytes):
    if cupy.cuda.Device().mem_info[0] < gigabytes * 10**9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def _fit(X, start, engine, max_iter=12):
    return KMeans(len(start), init=start, tol=0, max_iter=max_iter, engine=engine).fit(X)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_clusters", "dtype"),
    [
        (1_000_000, 3, 64, np.float32),
        (500_000, 32, 16, np.float32),
        (200_000, 128, 1024, np.float32),
        (100_000, 192, 600, np.float64),
        (100_000, 64, 300, np.uint8),
        (100_000, 128, 5000, np.float16),
        (30_000, 768, 4096, np.float32),  # as many groups as a word has bits
        (65_537, 17, 65_537, np.float32),
        (5_000, 4096, 33, np.float32),
    ],
)
def test_many_programs_give_the_array_engines_bits_every_time(
    cupy, n_rows, n_features, n_clusters, dtype
):
    X = cupy.asarray(mixture(n_rows, n_features, 50, dtype, spread=0.7))
    expected = _fit(X, X[:n_clusters], "array")
    for _ in range(3):
        model = _fit(X, X[:n_clusters], "compiled")
        assert_array_equal(model.labels_.get(), expected.labels_.get())
        assert_array_equal(model.cluster_centers_.get(), expected.cluster_centers_.get())


def test_one_seed_gives_the_same_bits(cupy):
    X = cupy.asarray(mixture(300_000, 40, 50, np.float32))
    first, second = (KMeans(64, random_state=0, engine="compiled").fit(X) for _ in range(2))
    assert first.inertia_ == second.inertia_
    assert_array_equal(first.cluster_centers_.get(), second.cluster_centers_.get())


@pytest.mark.parametrize(
    ("n_features", "dtype"), [(128, np.float32), (128, np.uint8), (8, np.uint8)]
)
def test_a_marker_past_two_billion_values_is_found(cupy, n_features, dtype):
    _require_memory(cupy, 20)
    X = cupy.zeros((2**31 // n_features + 1000, n_features), dtype)
    X[-10:] = 100
    model = KMeans(2, random_state=0, engine="compiled").fit(X)
    assert sorted(model.cluster_centers_[:, -1].tolist()) == [0, 100]
    assert int((model.labels_ == model.labels_[-1]).sum()) == 10
    assert model.inertia_ == 0


def test_distances_past_two_billion_entries(cupy):
    _require_memory(cupy, 12)
    centers = cupy.arange(2048, dtype=np.float32)[:, None]
    X = cupy.zeros((2**20 + 100, 1), np.float32)
    X[-1] = 2047
    distances = _fit(centers, centers, "compiled").transform(X)
    assert_array_equal(distances[-1].get(), np.arange(2048)[::-1])


def test_work_follows_the_current_stream(cupy):
    host = mixture(300_000, 32, 8, np.float32)
    expected = _fit(host, host[:8], "array").labels_
    source = cupy.asarray(host, blocking=True)
    with cupy.cuda.Stream(non_blocking=True):
        X = cupy.zeros_like(source)
        for _ in range(200):  # keeps the stream busy, so that another would read stale rows
            X += 1
        X[...] = source
        assert_array_equal(_fit(X, host[:8], "compiled").labels_.get(), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_tensors_are_read_in_place(cupy, dtype):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    X = torch.from_numpy(mixture(50_000, 32, 8)).to("cuda", getattr(torch, dtype))
    host = X.float().cpu().numpy()
    model = _fit(X.requires_grad_(), host[:8], "compiled")
    assert_array_equal(model.labels_.get(), _fit(host, host[:8], "array").labels_)
