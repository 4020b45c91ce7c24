import pickle
import pickletools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.cluster
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.preprocessing import scale

from gpukmeans import elbow
from gpukmeans.core.arrays import to_host
from tests.support import reference
from tests.support.backends import strict_gpu
from tests.support.blobs import HARD_SCALES, grid_blobs


def test_inertias_belong_to_the_models(backend):
    X = grid_blobs(3, 20)[0]
    result = elbow(backend.put(X), range(1, 5), **backend.params)
    assert (result.k, result.is_clear) == (3, True)
    for k, inertia in zip(result.ks, result.inertias, strict=True):
        model = result.model(k)
        assert isinstance(model.cluster_centers_, backend.xp.ndarray)
        assert isinstance(model.labels_, backend.xp.ndarray)
        centers = to_host(model.cluster_centers_)
        assert model.n_clusters == len(centers) == k
        assert model.inertia_ == inertia == pytest.approx(reference.inertia(X, centers))
        np.testing.assert_array_equal(to_host(model.labels_), reference.nearest(X, centers))


def _assert_models_repeat(result, X):
    for k in result.ks:
        model = result.model(k)
        again = clone(model).fit(X)
        np.testing.assert_array_equal(again.cluster_centers_, model.cluster_centers_)
        np.testing.assert_array_equal(again.labels_, model.labels_)
        assert again.inertia_ == model.inertia_ == -model.score(X)


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((1000, 2), {}),
        ((1000, 8), {"metric": "cosine"}),
        ((1000, 8), {"ks": [3, 9], "init": "random", "n_init": 9, "refine": True}),
        ((3000, 16), {"ks": [2, 3, 4, 5, 60], "engine": "array"}),
        ((3000, 16), {"ks": [2, 3, 4, 5, 60]}),
    ],
)
def test_a_model_is_what_its_own_parameters_give(shape, params):
    X = np.random.default_rng(0).random(shape)
    result = elbow(X, **params)
    _assert_models_repeat(result, X)
    assert result.inertias.tolist() == [result.model(k).inertia_ for k in result.ks]


def test_a_wide_sparse_sweep_takes_memory_for_the_columns_in_use():
    narrow = scipy.sparse.random_array((300, 200), density=0.1, format="csr", random_state=0)
    X = scipy.sparse.csr_array((narrow.data, 1000 * narrow.indices, narrow.indptr), (300, 2**20))
    tracemalloc.start()
    result = elbow(X, range(1, 4), engine="array")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20  # one centre
    np.testing.assert_allclose(result.inertias, elbow(narrow, range(1, 4)).inertias, rtol=1e-2)
    _assert_models_repeat(result, X)
    loaded = pickle.loads(pickle.dumps(result))
    np.testing.assert_array_equal(loaded.model(3).predict(X), result.model(3).labels_)


def test_a_sweep_that_could_never_end_is_refused():
    with pytest.raises(ValueError, match="at most 10,000 numbers"):
        elbow(np.broadcast_to(1.0, (10**6, 2)), range(1, 10**6))
    with pytest.raises(MemoryError, match="dense centres"):
        elbow(np.broadcast_to(1.0, (10**4, 10**5)), range(1, 10**4))


def test_a_sweep_with_weights_and_many_clusters(backend):
    if backend.is_slow:
        pytest.skip("too many passes to interpret")
    X = grid_blobs(40, 20, dtype=np.float32)[0]
    weights = np.random.default_rng(0).uniform(1, 2, len(X))
    result = elbow(X, range(38, 43), sample_weight=weights, **backend.params)
    assert (result.k, result.is_clear) == (40, True)
    assert result.inertias[2] == pytest.approx(-result.model().score(X, sample_weight=weights))


@pytest.mark.parametrize(
    ("first", "last"), [(1, 8), (8, 8), (8, 12), (1, 12), (2, 12), (1, 20), (1, 40)]
)
def test_a_clear_answer_does_not_move_with_the_range(first, last):
    result = elbow(grid_blobs(8, 200)[0], range(first, last + 1))
    assert (result.k, result.is_clear) == (8, True)
    assert result.ks.tolist() == list(range(first, last + 1))
    assert (np.diff(result.inertias) < 0).all()


def test_overlapping_clusters_are_clear():
    result = elbow(grid_blobs(16, 300, spread=0.25)[0], range(1, 25))
    assert (result.k, result.is_clear) == (16, True)


def test_of_groups_within_groups_the_finer_are_chosen():
    X = grid_blobs(4)[0]
    result = elbow(np.vstack([X, X + 1000]), range(1, 13))
    assert (result.k, result.is_clear, result.runners_up[0]) == (8, True, 2)


@pytest.mark.parametrize("kind", ["standard_normal", "random"])
@pytest.mark.parametrize(
    ("n_rows", "widths"),
    [
        (30, [1, 1]),
        (2000, [1]),
        (2000, [1, 1]),
        (2000, [2, 1]),
        (9000, [1] * 4),
        (2000, [6] + [1] * 30),
    ],
)
def test_data_without_clusters_is_not_clear(kind, n_rows, widths):
    X = getattr(np.random.default_rng(0), kind)((n_rows, len(widths))) * widths
    result = elbow(X, range(1, 21))
    assert (result.verdict, result.is_clear, result.runners_up) == ("none", False, ())
    assert result.k in result.ks
    assert repr(result).startswith("No clear elbow")


def test_a_range_that_ends_too_soon_says_so():
    result = elbow(grid_blobs(12, 200)[0])
    assert not result.is_clear
    assert "still falls steeply beyond k=9" in repr(result)


@pytest.mark.parametrize(
    ("ks", "swept", "reason"),
    [([3], [3], "beyond k=3"), ([4, 2, 4], [2, 4], "gaps"), ([9, 2, 4, 2], [2, 4, 9], "gaps")],
)
def test_odd_ks_are_sorted_and_not_clear(ks, swept, reason):
    result = elbow(grid_blobs(4)[0], iter(ks))
    assert result.ks.tolist() == swept
    assert result.verdict == "weak"
    assert result.k == max(k for k in swept if k <= 4)
    assert reason in repr(result)


def test_ks_far_apart_reach_the_right_clusters():
    X, classes = grid_blobs(100, 30)
    result = elbow(X, [5, 50, 100, 150, 200])
    assert result.k == 100
    assert len(set(zip(classes, result.model().labels_, strict=True))) == 100


def test_breast_cancer():
    X = load_breast_cancer().data
    best_known = [256677244, 77943100, 47264842, 29226542, 20535236, 16558717, 13247222]
    best_known += [11183536, 9440097]
    result = elbow(X)
    np.testing.assert_allclose(result.inertias, best_known, rtol=0.01)
    assert {result.k, elbow(scale(X)).k} <= {2, 3}
    assert repr(result).splitlines()[3].split() == ["1", "256,677,244", "569"]


def test_inertias_match_ten_starts_of_scikit_learn():
    X = make_blobs(1500, 3, centers=10, random_state=4)[0]
    theirs = [
        sklearn.cluster.KMeans(k, n_init=10, random_state=0).fit(X).inertia_ for k in range(1, 16)
    ]
    assert (elbow(X, range(1, 16)).inertias < 1.01 * np.array(theirs)).all()


@pytest.mark.parametrize(("dtype", "factor", "offset"), HARD_SCALES)
def test_scale_and_offset_do_not_matter(dtype, factor, offset):
    X = grid_blobs(4, 200)[0]
    result = elbow((X * factor + offset).astype(dtype))
    assert (result.k, result.is_clear) == (4, True)
    np.testing.assert_allclose(result.inertias / factor**2, elbow(X).inertias, rtol=0.03)


@pytest.mark.parametrize("far", [1e4, 1e8, 1e30])
def test_one_far_row_among_many_gets_its_own_cluster(far):
    X = grid_blobs(3, 5000, dtype=np.float32)[0]
    result = elbow(np.vstack([X, [far, far]], dtype=np.float32))
    assert (result.k, result.is_clear) == (4, True)
    np.testing.assert_allclose(result.inertias[1:4], elbow(X, [1, 2, 3]).inertias, rtol=0.01)
    assert "Row 15000 lies far from the rest, and takes 1 of the 4 clusters." in result.reason


def test_close_pairs_far_from_the_origin():
    rng = np.random.default_rng(0)
    X = rng.normal(scale=0.05, size=(4000, 2)).astype(np.float32)
    X[:, 0] += np.repeat([-1e4, 1 - 1e4, 1e4, 1e4 + 1], 1000)
    result = elbow(X)
    assert (result.k, result.is_clear) == (4, True)
    assert result.inertias[3] == pytest.approx(20, rel=0.05)


def test_duplicates_end_at_zero():
    result = elbow(np.repeat(np.eye(3), 50, axis=0))
    assert (result.k, result.is_clear) == (3, True)
    assert (result.inertias[2:] == 0).all()
    constant = elbow(np.ones((20, 2)))
    assert (constant.k, constant.is_clear) == (1, False)


@pytest.mark.parametrize("n_rows", [1, 3, 9, 40])
def test_k_up_to_the_number_of_rows(n_rows):
    result = elbow(np.random.default_rng(0).normal(size=(n_rows, 2)), range(1, n_rows + 1))
    assert not result.is_clear
    assert result.inertias[-1] == 0
    assert (np.diff(result.inertias) < 0).all()


def test_rows_of_zero_weight_are_absent():
    X = grid_blobs(4, 200)[0]
    weights = np.r_[np.zeros(100), np.ones(len(X))]
    result = elbow(np.vstack([X[:100] + 1e5, X]), sample_weight=weights)
    np.testing.assert_allclose(result.inertias, elbow(X).inertias, rtol=1e-12)
    assert (result.k, result.is_clear) == (4, True)


def test_ks_may_outnumber_the_rows_of_positive_weight():
    result = elbow(np.arange(8.0)[:, None], range(1, 8), sample_weight=[1, 1, 1, 0, 0, 0, 0, 0])
    assert result.inertias.tolist() == [2, 0.5, 0, 0, 0, 0, 0]


def test_inertias_never_rise_even_after_one_iteration():
    X = reference.mixture(400, 20, 3)
    assert (np.diff(elbow(X, range(1, 45), max_iter=1).inertias) <= 0).all()


def test_a_callable_init_is_tried_for_each_k():
    X, asked = grid_blobs(4)[0], []

    def first_rows(rows, k, random_state):
        asked.append(k)
        return rows[:k]

    elbow(X, [2, 5], init=first_rows, n_init=1)
    assert asked == [2, 5]


def test_defaults_that_are_spelled_out_change_nothing():
    X = np.random.default_rng(0).random((300, 5))
    spelled = elbow(X, range(1, 30), init="auto", n_init="auto", max_samples=None)
    assert spelled.inertias.tolist() == elbow(X, range(1, 30)).inertias.tolist()


def test_the_same_call_gives_the_same_bits():
    X = reference.mixture(2000, 5, 4)
    assert pickle.dumps(elbow(X)) == pickle.dumps(elbow(X))


def test_models_know_the_columns_of_a_frame_that_later_grows():
    table = pd.DataFrame(grid_blobs(4)[0], columns=["income", "spending"])
    result = elbow(table)
    table["segment"] = result.model().labels_
    assert result.model().feature_names_in_.tolist() == ["income", "spending"]
    np.testing.assert_array_equal(result.model().predict(table.iloc[:, :2]), table["segment"])


def test_changed_data_gives_no_stale_labels():
    X = grid_blobs(4)[0]
    result = elbow(X)
    X += 1
    with pytest.warns(UserWarning, match="changed in place"):
        assert not hasattr(result.model(), "labels_")


def test_a_pickle_is_small_and_needs_only_public_names_and_no_gpu():
    X = grid_blobs(4, 3000)[0]
    with strict_gpu() as cupy:
        result = elbow(cupy.asarray(X), engine="array")
        stored, labels = pickle.dumps(result), to_host(result.model().labels_)
    texts = [arg for _, arg, _ in pickletools.genops(stored) if isinstance(arg, str)]
    assert [text for text in texts if "gpukmeans" in text or "cupy" in text] == ["gpukmeans"]
    assert len(stored) < len(X)
    loaded = pickle.loads(stored)
    assert repr(loaded) == repr(result)
    np.testing.assert_array_equal(loaded.model().predict(X), labels)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"ks": []}, ValueError, "at least one"),
        ({"ks": 5}, ValueError, r"such as range\(1, 10\)"),
        ({"ks": [0, 1]}, ValueError, "at least 1"),
        ({"ks": [2.5]}, ValueError, "an integer"),
        ({"ks": range(1, 10**12)}, ValueError, "n_samples=240 should be >= n_clusters=241"),
        ({"init": np.zeros((9, 2))}, ValueError, "since k varies"),
        ({"n_clusters": 3}, TypeError, "as ks"),
        ({"max_samples": 100}, TypeError, "In place of max_samples, sample X"),
    ],
)
def test_bad_parameters_are_refused(params, error, message):
    with pytest.raises(error, match=message):
        elbow(grid_blobs(4)[0], **params)


def test_a_k_outside_the_sweep_is_refused():
    with pytest.raises(ValueError, match="from 1 to 9"):
        elbow(grid_blobs(4)[0]).model(10)


def test_rounding_is_not_taken_for_a_change_of_wide_rows_that_lie_on_centres():
    X = scipy.sparse.random_array((8, 50_000), density=4e-4, format="csr", random_state=0)
    model = elbow(X, range(1, 9), metric="cosine", engine="array").model(8)
    assert sorted(model.labels_) == list(range(8))
