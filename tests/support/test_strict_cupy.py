"""The stand-in refuses what CuPy refuses, and offers nothing that CuPy lacks."""

import numpy as np
import pytest

from tests.support import strict_cupy
from tests.support.strict_streams import StreamFault


@pytest.fixture
def cupy():
    with strict_cupy.installed(n_cards=2) as module:
        yield module


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda xp, a: np.asarray(a), TypeError),
        (lambda xp, a: a + np.ones(3), TypeError),
        (lambda xp, a: np.ones(3) * a, TypeError),
        (lambda xp, a: a.__setitem__(slice(None), np.ones(3)), TypeError),
        (lambda xp, a: xp.add(a, a, where=True), TypeError),
        (lambda xp, a: a.max(initial=0), TypeError),
        (lambda xp, a: range(a.argmax()), TypeError),
        (lambda xp, a: xp.busday_count(a), AttributeError),
    ],
)
def test_misuse_is_refused(cupy, misuse, error):
    with pytest.raises(error):
        misuse(cupy, cupy.ones(3))


def test_arrays_belong_to_their_card(cupy):
    values = cupy.ones(3)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="not the current one"):
        values.sum()


def test_copies_between_cards_need_whole_arrays_and_two_waits(cupy):
    values = cupy.ones(4)
    with cupy.cuda.Device(1):
        with pytest.raises(ValueError, match="not the current one"):
            values.get()
        with pytest.raises(StreamFault, match="overtake"):
            cupy.asarray(values)
        values.device.synchronize()
        with pytest.raises(NotImplementedError, match="non-contiguous"):
            cupy.asarray(values[::2])
        copy = cupy.asarray(values)
        assert np.isnan(copy.tolist()).all()
        assert copy.get().tolist() == [1] * 4


def test_only_reading_back_synchronises(cupy):
    values = cupy.arange(5) * 2
    total = values[1:].sum()
    assert cupy.machine.synchronisations == 0
    assert (int(total), len(values[values > 2])) == (20, 3)
    assert cupy.machine.synchronisations == 2


def test_what_is_written_by_hand_exists_in_cupy(cupy):
    real = cupy.machine.real
    assert all(hasattr(real.cuda.runtime, name) for name in vars(cupy.cuda.runtime))
    assert all(hasattr(real.cuda.Device, name) for name in dir(cupy.cuda.Device) if name[0] != "_")
    assert all(hasattr(real.cuda.runtime, f"cudaDevAttr{key}") for key in cupy.machine.attributes)
    assert hasattr(real.RawKernel, "max_dynamic_shared_size_bytes")
    assert "path=None" in real.RawModule.__doc__
    assert "shared_mem" in real.RawKernel.__doc__ + real.RawKernel.__call__.__doc__
