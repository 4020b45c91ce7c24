"""For tests of bad input."""

import numpy as np
import pytest

from gpukmeans import KMeans, elbow


def calls_that_read(X, **params):
    """Each way in for data as wide as X."""
    model = KMeans(2, random_state=0, **params).fit(np.eye(3, np.shape(X)[-1]))
    fresh = KMeans(2, **params)
    return [fresh.fit, model.predict, model.transform, model.score, lambda X: elbow(X, **params)]


def refusal(call, *args, **kwargs):
    """The message of the error that the call must raise."""
    with pytest.raises((TypeError, ValueError)) as caught:
        call(*args, **kwargs)
    assert len(str(caught.value)) <= 500
    return str(caught.value)
