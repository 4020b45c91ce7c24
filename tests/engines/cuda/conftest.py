import importlib.util

import pytest

from tests.support.backends import CUDA_BACKENDS, interpreted_gpu

if not all(map(importlib.util.find_spec, ("cupy", "triton"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(params=CUDA_BACKENDS)
def cuda(request):
    """The cuda engine's backends: in the interpreter, and on a GPU."""
    with request.param() as backend:
        yield backend


@pytest.fixture
def interpreted():
    """The strict `cupy` and the interpreter, for tests that count what they do."""
    with interpreted_gpu() as pair:
        yield pair
