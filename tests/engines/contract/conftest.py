"""What `core/interfaces.py` promises, on every engine, and through those interfaces alone."""

import pytest

from tests.support.backends import EVERY_BACKEND


@pytest.fixture(scope="module", params=EVERY_BACKEND)
def backend(request):
    with request.param() as backend:
        yield backend
