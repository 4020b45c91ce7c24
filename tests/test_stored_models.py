"""Pickles that earlier versions wrote."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_equal

from gpukmeans import BalancedKMeans, KMeans

STORED = Path(__file__).parent / "stored"


def _load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def _stored_state(name):
    """What the pickle holds, read without any of our code."""

    class Plain:
        def __setstate__(self, state):
            self.state = state

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return Plain if module.startswith("gpukmeans") else super().find_class(module, name)

    with (STORED / f"{name}.pickle").open("rb") as file:
        return Reader(file).load().state


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.iterdir()))
def test_every_public_attribute_comes_back(name):
    loaded, state = _load(name), _stored_state(name)
    public = {key for key in state if not key.startswith("_")} - {"format_version"}
    assert len(public) >= 5
    for key in public:
        assert_equal(getattr(loaded, key), state[key], err_msg=key)


def test_kmeans_stored_in_format_1_loads_whole():
    model = _load("kmeans-format-1")
    assert model.get_params() == KMeans(2, init="k-means++", random_state=0).get_params()
    assert model.max_samples is None
    assert model.cluster_centers_.tolist() == [[10, 1], [0, 1]]
    assert model.labels_.tolist() == [1, 1, 0, 0]
    assert (model.inertia_, model.n_iter_, model.converged_) == (4, 2, True)
    assert (model.device_, model.engine_, model.n_features_in_) == ("cpu", "array", 2)
    assert model.feature_names_in_.tolist() == ["x", "y"]
    rows = pytest.importorskip("pandas").DataFrame({"x": [9.0, 1.0], "y": [0.0, 0.0]})
    assert model.predict(rows).tolist() == [0, 1]


def test_a_model_from_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 99"):
        KMeans().__setstate__({"format_version": 99})


def test_minibatch_stored_in_format_1_loads_and_learns():
    model = _load("minibatch-format-1")
    assert (model.cluster_centers_.tolist(), model.counts_.tolist()) == ([[2], [12]], [2, 1])
    assert model.partial_fit([[5.0]]).cluster_centers_.tolist() == [[3], [12]]


def test_minibatch_stored_in_format_2_loads_and_learns():
    model = _load("minibatch-format-2")
    assert model.__getstate__()["format_version"] == 2
    assert (model.cluster_centers_.tolist(), model.counts_.tolist()) == ([[2], [12]], [2, 1])
    assert model.partial_fit([[5.0]]).cluster_centers_.tolist() == [[3.5], [12]]


def test_a_balanced_model_stored_in_format_1_loads_whole():
    model = _load("balanced-format-1")
    assert model.get_params() == BalancedKMeans(2, size_max=2, random_state=0).get_params()
    assert model.cluster_centers_.tolist() == [[0.5], [6.0]]
    assert (model.labels_.tolist(), model.inertia_) == ([0, 0, 1, 1], 32.5)
    assert model.predict([[2.0]]).tolist() == [0]


def test_an_elbow_stored_in_format_1_loads_whole():
    result = _load("elbow-format-1")
    assert (result.ks.tolist(), result.inertias.tolist()) == ([1, 2, 3], [104, 4, 2])
    assert result.reason in repr(result)
    assert sorted(result.model(2).cluster_centers_.tolist()) == [[0, 1], [10, 1]]
    assert result.model(2).score([[0.0, 0.0]]) == -1
    assert (result.is_clear, result.verdict, result.runners_up) == (False, "none", ())
    assert result.reason in result._repr_html_()


def test_an_elbow_stored_in_format_2_loads_whole():
    result = _load("elbow-format-2")
    assert (result.k, result.verdict, result.is_clear) == (2, "weak", False)
    assert result.smallest_sizes.tolist() == [12, 6, 3]
    assert repr(result).splitlines()[4].split()[3:] == ["0.98", "6", "<-", "suggested"]
    assert result.model().predict([[0.0, 0.0], [1.0, 1.0], [99.0, 0.0]]).tolist() in (
        [0, 0, 1],
        [1, 1, 0],
    )
