import re
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
PREAMBLE, *RECIPES = PAGE.split("\n## ")


def _run(heading):
    """The page's shared rows, and then this recipe alone."""
    (recipe,) = (text for text in RECIPES if text.startswith(heading))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PREAMBLE + recipe, re.DOTALL):
        exec(block, names)
    return names


def test_every_recipe_is_tested():
    assert len(RECIPES) == 4


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__:DeprecationWarning")
def test_the_index_is_as_good_as_one_that_faiss_trains():
    names = _run("An IVF-PQ index")
    faiss, X, index = names["faiss"], names["X"], names["index"]
    theirs = faiss.index_factory(X.shape[1], "IVF64,PQ8np")
    theirs.train(X)
    ours, peer = (np.square(one.sa_decode(one.sa_encode(X)) - X).sum() for one in (index, theirs))
    assert ours < 1.03 * peer
    true = cdist(X[:100], X).argsort(axis=1)[:, :10]
    assert (names["found"][:, :, None] == true[:, None]).sum() > 500


def test_the_planted_duplicates_are_removed():
    names = _run("Removing near-duplicates")
    assert np.flatnonzero(names["is_duplicate"]).tolist() == list(range(10_000, 10_500))
    assert len(names["kept"]) == 10_000
    nearest = names["homes"][:, 0]
    assert np.count_nonzero(nearest[:500] != nearest[-500:]) > 5  # one centre would miss these


def test_the_typical_rows_are_nearest_their_centres():
    names = _run("Each cluster's most typical rows")
    model = names["model"]
    distances = cdist(model.cluster_centers_, names["X"])
    distances[np.arange(40)[:, None] != model.labels_] = np.inf
    assert np.array_equal(names["typical"], distances.argsort(axis=1)[:, :5])


def test_retraining_keeps_the_clusters_numbers():
    names = _run("Retraining")
    before, after = names["last_week"].labels_[2000:], names["this_week"].labels_[:6000]
    assert (before == after).mean() > 0.99
    assert names["drift"].min() > 0
