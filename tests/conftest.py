import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """Each engine in turn, on each kind of array that it runs on."""
    with request.param() as backend:
        yield backend
