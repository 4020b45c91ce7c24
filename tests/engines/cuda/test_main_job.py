"""The tutorial's table, the README's example and a photo: the cuda engine gives the CPU's bits."""

import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_breast_cancer, load_sample_image, make_blobs
from sklearn.preprocessing import scale

from gpukmeans import KMeans, elbow

pytestmark = pytest.mark.gpu

PLACES = {"device": "cuda", "engine": "compiled"}, {"device": "cpu"}


def assert_are_the_same(on_gpu, on_cpu):
    assert (on_gpu.device_, on_gpu.engine_) == ("cuda:0", "cuda")
    assert_array_equal(on_gpu.labels_, on_cpu.labels_)
    assert_array_equal(on_gpu.cluster_centers_, on_cpu.cluster_centers_)
    assert on_gpu.inertia_ == pytest.approx(on_cpu.inertia_, rel=1e-12)


def assert_elbows_are_the_same(X, ks):
    on_gpu, on_cpu = (elbow(X, ks, **place) for place in PLACES)
    assert (on_gpu.k, on_gpu.is_clear) == (on_cpu.k, on_cpu.is_clear)
    for k in ks:
        assert_are_the_same(on_gpu.model(k), on_cpu.model(k))


@pytest.mark.parametrize("is_standardised", [False, True])
def test_the_breast_cancer_table(is_standardised):
    X = load_breast_cancer().data
    X = scale(X) if is_standardised else X
    assert_elbows_are_the_same(X, range(1, 10))
    assert_are_the_same(*(KMeans(2, random_state=0, **place).fit(X) for place in PLACES))


def test_the_readmes_example():
    assert_elbows_are_the_same(make_blobs(100_000, centers=7, random_state=87)[0], range(1, 16))


def test_a_photos_pixels():
    pytest.importorskip("PIL")
    pixels = load_sample_image("china.jpg").reshape(-1, 3)
    on_gpu, on_cpu = (KMeans(16, random_state=0, **place).fit(pixels) for place in PLACES)
    assert_are_the_same(on_gpu, on_cpu)
    assert_array_equal(on_gpu.predict(pixels), on_cpu.labels_)
