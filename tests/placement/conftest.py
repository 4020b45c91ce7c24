import pytest

from gpukmeans.placement import choose
from tests.support.backends import interpreted_gpu, strict_gpu


@pytest.fixture
def cupy():
    with strict_gpu(n_cards=2) as module:
        yield module


@pytest.fixture
def interpreted():
    """`cupy`, and the interpreter that runs its kernels."""
    with interpreted_gpu() as pair:
        yield pair


@pytest.fixture
def every_job_is_large(monkeypatch):
    for name in "TO_UPLOAD", "PER_UPLOADED_BYTE", "TO_COMPILE":
        monkeypatch.setattr(choose, f"_MIN_WORK_{name}", 0)
