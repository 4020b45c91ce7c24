import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans, batch_k_means
from gpukmeans.core.arrays import to_host
from gpukmeans.core.batch import Batch
from tests.support.awkward import KINDS, make_problem
from tests.support.backends import strict_gpu

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PLAIN = {"device": "cpu", "engine": "array"}


@pytest.fixture(
    params=["array", "compiled", "stand-in", pytest.param("card", marks=pytest.mark.gpu)]
)
def fit(request):
    """`batch_k_means` in each place where it runs, with its results on the host."""

    def on_gpu(X, *args, **params):
        import cupy

        found = batch_k_means(cupy.asarray(X), *args, **params, device="cuda", engine="array")
        assert all(isinstance(array, cupy.ndarray) for array in found)
        return [to_host(array) for array in found]

    if request.param == "stand-in":
        with strict_gpu():
            yield on_gpu
    elif request.param == "card":
        yield on_gpu
    else:
        yield lambda *args, **kw: batch_k_means(*args, **kw, device="cpu", engine=request.param)


def _assert_own_fits(found, X, starts, weights=None, **params):
    for index, (centers, labels, inertia) in enumerate(zip(*found, strict=True)):
        own = {"init": starts[index]} if starts is not None else {}
        model = KMeans(len(centers), **own, **params, **PLAIN)
        model.fit(X[index], sample_weight=None if weights is None else weights[index])
        assert centers.tobytes() == model.cluster_centers_.tobytes(), index
        assert labels.tobytes() == model.labels_.tobytes(), index
        assert inertia == model.inertia_, index


def _unlike_problems(n_rows, n_features, dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, n_rows, n_features))
    X[1] += 1e6
    X[2] *= 1e-12
    X[3] = X[3].round()
    X[4, :3] *= 1e9
    X[5] = X[5, np.arange(n_rows) % 3]
    X[6] = 0
    X[7] = np.exp(8 * X[7])
    X[8, ::2] += 1e4
    weights = rng.random((12, n_rows)) * 10.0 ** rng.integers(-20, 20, (12, 1))
    return X.astype(dtype), weights * (rng.random((12, n_rows)) > 0.2)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("n_features", "dtype", "params"),
    [
        (3, np.float32, {}),
        (2, np.float64, {"tol": 0.02}),
        (9, np.float64, {"tol": 0}),
        (8, np.float32, {"max_iter": 2}),
    ],
)
def test_each_problem_has_the_bits_of_its_own_fit(fit, n_features, dtype, params, is_weighted):
    X, weights = _unlike_problems(150, n_features, dtype)
    starts, weights = X[:, :6].copy(), weights if is_weighted else None
    starts[9, 2:] = starts[9, 0]  # clusters that start empty
    starts[10, :3] += 100
    found = fit(X, 6, init=starts, sample_weight=weights, **params)
    _assert_own_fits(found, X, starts, weights, **params)


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_awkward_problems(fit, seed):
    X, centers, weights = make_problem(seed, 100, 5)
    X, starts = np.stack([X, X[::-1]]), [centers] * 2
    found = fit(X, len(centers), init=centers, sample_weight=weights, max_iter=20)
    _assert_own_fits(found, X, starts, [weights] * 2, max_iter=20)


def test_inertias_that_need_an_exact_total(fit):
    X = np.random.default_rng(0).normal(size=(600, 8, 2))
    _assert_own_fits(fit(X, 1, init=X[:, :1]), X, X[:, :1])


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("shape", [(12, 90, 3), (12, 4000, 2)])
def test_one_seed_gives_one_result_together_or_alone(fit, init, shape, monkeypatch):
    X, weights = _unlike_problems(*shape[1:], np.float32)
    params = {"init": init, "n_init": 2, "max_iter": 3, "random_state": 1, "sample_weight": weights}
    found = fit(X, 4, **params)
    monkeypatch.setattr(Batch, "is_quicker", lambda *_: False)
    for ours, plain in zip(found, batch_k_means(X, 4, **params, **PLAIN), strict=True):
        assert ours.tobytes() == plain.tobytes()


@pytest.mark.parametrize("params", [{}, {"init": "random", "n_init": 40}])
def test_starts_find_separate_blobs_and_shun_rows_without_weight(fit, params):
    X = np.random.default_rng(0).normal(size=(20, 50, 2)) + 100 * (np.arange(50) % 5)[:, None]
    weights = np.arange(50) % 5 < 4
    centers = fit(X, 4, sample_weight=weights, random_state=0, **params)[0]
    assert np.allclose(np.sort(centers[..., 0]), [0, 100, 200, 300], atol=2)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_rows", [70, 17_000])
def test_one_column_has_the_bits_of_a_default_fit(fit, n_rows, is_weighted):
    X, weights = _unlike_problems(n_rows, 1, np.float32)
    weights = weights if is_weighted else None
    _assert_own_fits(fit(X, 5, sample_weight=weights), X, None, weights)


@pytest.mark.parametrize("params", [{"metric": "cosine"}, {"refine": True}, {"max_iter": 0}])
def test_what_takes_the_problems_one_at_a_time(params):
    X = np.random.default_rng(0).normal(size=(3, 80, 3))
    _assert_own_fits(batch_k_means(X, 7, init=X[:, :7], **params), X, X[:, :7], **params)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int64, bool])
def test_other_types_and_strides(fit, dtype):
    X = (np.random.default_rng(0).random((40, 5, 3)) * 9).astype(int).astype(dtype).swapaxes(0, 1)
    _assert_own_fits(fit(X, 3, init=X[:, :3]), X, X[:, :3])


def test_one_warning_names_the_problems_with_few_distinct_rows(fit):
    with pytest.warns(ConvergenceWarning, match="in 2 of the problems, first in problem 5") as seen:
        fit(_unlike_problems(30, 2, np.float64)[0], 4, random_state=0)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("X", (2, 5, 1), np.nan, "problem 2: Input X contains NaN.* row 5, column 1"),
        ("X", (3, 0, 0), -np.inf, "problem 3: Input X contains infinity.* row 0, column 0"),
        ("X", 1, 1e-200, "problem 1: All values of X are below"),
        ("sample_weight", (2, 4), -1, "problem 2: sample_weight must be .* row 4"),
        ("sample_weight", 3, 0, "problem 3: sample_weight is zero in every row"),
        ("init", (1, 2, 0), np.nan, "problem 1: Input init contains NaN.* row 2, column 0"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(fit, name, place, value, message):
    X = np.random.default_rng(0).random((4, 9, 2))
    given = {"X": X, "sample_weight": np.ones((4, 9)), "init": X[:, :3].copy()}
    given[name][place] = value
    with pytest.raises(ValueError, match=message):
        fit(given.pop("X"), 3, **given)


@pytest.mark.parametrize(
    ("X", "params", "message"),
    [
        (np.ones((9, 2)), {}, "3D array"),
        (np.ones((4, 2, 2)), {}, "n_samples=2 should be >= n_clusters=3"),
        (np.full((2, 4, 2), "1"), {}, "strings"),
        (np.ones((2, 4, 2)), {"sample_weight": [1, 1]}, r"expected \(2, 4\) or \(4,\)"),
        (np.ones((2, 4, 2)), {"init": np.ones((2, 2))}, r"expected \(2, 3, 2\)"),
        (np.ones((2, 4, 2)), {"init": "random", "sample_weight": [1, 1, 0, 0]}, "there are 2"),
        (np.ones((2, 4, 2)), {"tol": -1}, "'tol'"),
    ],
)
def test_bad_arguments(X, params, message):
    with pytest.raises(ValueError, match=message):
        batch_k_means(X, 3, **params)


def test_sparse_problems_are_refused_by_name():
    with pytest.raises(TypeError, match="must be dense"):
        batch_k_means(scipy.sparse.eye_array(4), 2)


def test_a_gpus_launches_and_waits_do_not_grow_with_the_problems(cupy):
    X, counts = np.random.default_rng(0).normal(size=(400, 64, 3)), []
    for n_problems in 4, 4, 400:
        before = np.array([cupy.machine.operations, cupy.machine.synchronisations])
        batch_k_means(cupy.asarray(X[:n_problems]), 4, max_iter=2, random_state=0, engine="array")
        counts.append([cupy.machine.operations, cupy.machine.synchronisations] - before)
    assert (counts[2] <= 1.1 * counts[1]).all()


@pytest.mark.parametrize("shape", [(3000, 128, 4), (100, 4000, 1), (100, 32, 1000)])
def test_memory_is_bounded_and_groups_join_up(shape):
    X = np.random.default_rng(0).random(shape, np.float32)
    batch_k_means(X[:2], 16, max_iter=2, device="cpu", engine="compiled")
    tracemalloc.start()
    centers, labels, _ = batch_k_means(X, 16, max_iter=2, device="cpu", engine="compiled")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < centers.nbytes + 64e6
    assert (labels[-1] == KMeans.from_centers(centers[-1]).predict(X[-1])).all()


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_gpus_larger_groups_change_no_result(cupy, init):
    rng = np.random.default_rng(0)
    X, weights = rng.random((1500, 64, 4)), rng.random((1500, 64))
    params = {"init": init, "n_init": 2, "max_iter": 1, "random_state": 0, "sample_weight": weights}
    found = batch_k_means(cupy.asarray(X), 2, **params, engine="array")
    for ours, plain in zip(found, batch_k_means(X, 2, **params, **PLAIN), strict=True):
        assert to_host(ours).tobytes() == plain.tobytes()


def test_big_endian_float32_is_fitted_as_float32():
    X = np.random.default_rng(0).normal(size=(2, 50, 3)).astype(">f4")
    found = batch_k_means(X, 3, init=X[:, :3], **PLAIN)
    assert found[0].dtype == np.float32
    _assert_own_fits(found, X, X[:, :3])
