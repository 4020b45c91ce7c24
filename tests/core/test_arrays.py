import numpy as np
import pytest

from gpukmeans.core.arrays import convert, to_host

LAYOUTS = [lambda a: a, lambda a: a.T, lambda a: a[::2, ::3], lambda a: a[:0]]


def _singles():
    """A quarter are subnormal, and half are negative."""
    rng = np.random.default_rng(0)
    edges = np.repeat([0, 1, 2**23 - 1, 2**23, 0x7F800000], 2)
    bits = np.r_[edges, rng.integers(2**24, size=490), rng.integers(0x7F800000, size=500)]
    bits[::2] += 2**31
    return bits.astype(np.uint32).view(np.float32).reshape(20, 50)


def _check(backend, values, dtype):
    for arrange in LAYOUTS:
        converted = to_host(convert(arrange(backend.put(values)), dtype))
        assert converted.tobytes() == arrange(values).astype(dtype).tobytes()


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_widening_keeps_every_value(array_backend, name):
    dtype = np.float32 if name == "float32" else pytest.importorskip("ml_dtypes").bfloat16
    _check(array_backend, _singles().astype(dtype), np.float64)


@pytest.mark.parametrize("factor", [1, 0.5, 0.75, 1 - 2**-24, 1 - 2**-25])
def test_narrowing_rounds_as_the_host_does(array_backend, factor):
    _check(array_backend, _singles().astype(np.float64) * factor, np.float32)
