"""Work that no memory holds is refused before it starts."""

import numpy as np
import pytest
import scipy.sparse as sp

from gpukmeans import KMeans, kmeans_plusplus


def test_a_job_that_cannot_fit_is_refused_with_its_size():
    many_rows = np.broadcast_to(np.float32(1), (10**10, 1))
    with pytest.raises(ValueError, match="n_clusters' parameter must be at most 4,194,304"):
        KMeans(10**7).fit(many_rows)
    model = KMeans(1, device="cpu").fit([[0.0]])
    model.cluster_centers_ = np.zeros((10_000, 1), np.float32)
    with pytest.raises(MemoryError, match=r"would take 400,000\.0 GB"):
        model.transform(many_rows)


def test_centres_that_no_memory_holds_are_refused_at_once():
    X = sp.eye_array(20_000, 2**30, format="coo")
    for call in KMeans(20_000).fit, lambda X: kmeans_plusplus(X, 20_000):
        with pytest.raises(MemoryError, match=r"20,000 dense centres .* take 171,798.7 GB"):
            call(X)
