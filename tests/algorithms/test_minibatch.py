import numpy as np

from gpukmeans.algorithms.minibatch import Running, fill
from gpukmeans.engines.array.engine import ArrayEngine
from tests.support.reference import mixture


def test_clusters_that_the_batches_left_empty_are_filled():
    engine, centers = ArrayEngine(mixture(300, 2, 6)), np.zeros((6, 2))
    running, n_filled = fill(engine, engine, Running(centers, centers, np.ones(6)), 0.01)
    assert n_filled == len(set(engine.nearest(running.centers))) == 6
