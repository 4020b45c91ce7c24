import pytest

from gpukmeans import _gpu
from tests.backends import BACKENDS


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and (problem := _gpu.find_problem(0)):
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=f"no usable GPU: {problem.reason}"))


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """Each engine in turn, on each kind of array that it runs on."""
    with request.param() as backend:
        yield backend
