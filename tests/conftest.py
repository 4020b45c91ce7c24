import pytest
from hypothesis import HealthCheck, settings

from gpukmeans import _gpu
from tests.backends import BACKENDS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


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
