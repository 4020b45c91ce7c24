import pickle
import weakref
from unittest import mock

import numpy as np
import pytest

from gpukmeans import KMeans
from gpukmeans.core.arrays import to_host
from gpukmeans.engines.array.small import SmallEngine
from tests.support import reference
from tests.support.backends import strict_gpu
from tests.support.blobs import grid_blobs, stuck_start


def test_steps_are_the_textbook_passes(backend):
    X = reference.mixture(80, 2, 3)
    expected = reference.textbook_lloyd(X, X[:3], 300)
    steps = list(backend.kmeans(3, init=X[:3], tol=0).iter_fit(backend.put(X)))
    before = np.full(len(X), -1)
    for number, (step, (labels, centers)) in enumerate(zip(steps, expected, strict=True), 1):
        assert (step.restart, step.iteration, step.is_swap) == (0, number, False)
        assert isinstance(step.labels, backend.xp.ndarray)
        np.testing.assert_array_equal(to_host(step.labels), labels)
        np.testing.assert_allclose(to_host(step.centers), centers)
        assert step.inertia == pytest.approx(((X - centers[labels]) ** 2).sum())
        assert step.n_changed == np.count_nonzero(labels != before)
        before = labels


def test_swaps_follow_and_the_model_is_that_of_fit(backend):
    X, classes = grid_blobs(6, 20)
    params = {"init": stuck_start(X, classes), "refine": True}
    fitted, model = backend.kmeans(6, **params).fit(X), backend.kmeans(6, **params)
    *passes, swap = model.iter_fit(X)
    assert [step.is_swap for step in (*passes, swap)] == [False] * fitted.n_iter_ + [True]
    assert swap.iteration == model.n_iter_ + 1
    assert swap.inertia == model.inertia_ == fitted.inertia_ < passes[-1].inertia
    assert 0 < swap.n_changed < len(X)
    np.testing.assert_array_equal(swap.labels, fitted.labels_)
    np.testing.assert_array_equal(model.cluster_centers_, fitted.cluster_centers_)


def test_writing_to_a_step_changes_nothing():
    X = grid_blobs(25)[0]
    params = {"init": "random", "n_init": 2, "refine": True, "random_state": 0}
    model, restarts = KMeans(25, **params), set()
    for step in model.iter_fit(X):
        step.centers[:], step.labels[:] = 0, 0
        restarts.add((step.restart, step.is_swap))
    fitted = KMeans(25, **params).fit(X)
    assert restarts == {(0, False), (0, True), (1, False), (1, True)}
    np.testing.assert_array_equal(model.cluster_centers_, fitted.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, fitted.labels_)


def test_an_abandoned_fit_leaves_the_model_as_it_was():
    model = KMeans(3, random_state=0).fit(reference.mixture(50, 2, 3))
    stored = pickle.dumps(model)
    steps = model.iter_fit(reference.mixture(500, 4, 5))
    next(steps), next(steps)
    steps.close()
    assert pickle.dumps(model) == stored


def test_bad_input_is_refused_before_the_first_step_is_asked_for():
    with pytest.raises(ValueError, match="NaN"):
        KMeans(1).iter_fit([[np.nan]])
    with pytest.raises(ValueError, match="max_iter"):
        KMeans(1, max_iter=-1).iter_fit([[1.0]])


def test_the_callers_card_is_current_between_steps():
    with strict_gpu(n_cards=2) as cupy:
        model = KMeans(3, device="cuda:1", engine="array", random_state=0)
        cards = [cupy.cuda.Device().id for _ in model.iter_fit(reference.mixture(50, 2, 3))]
    assert model.device_ == "cuda:1"
    assert set(cards) == {0}


@pytest.mark.parametrize("verbose", [0, 1])
def test_a_start_is_seeded_only_once_the_last_one_is_freed(verbose):
    assignments, n_alive = weakref.WeakSet(), []
    make_assignment, make_seeder = SmallEngine.assignment, SmallEngine.seeder

    def assignment(*arguments):
        assignments.add(made := make_assignment(*arguments))
        return made

    def seeder(*arguments):
        n_alive.append(len(assignments))
        return make_seeder(*arguments)

    with mock.patch.multiple(SmallEngine, assignment=assignment, seeder=seeder):
        model = KMeans(2, n_init=3, verbose=verbose, random_state=0)
        list(model.iter_fit(np.random.default_rng(0).random((50, 2))))
    assert n_alive == [0, 0, 0]
