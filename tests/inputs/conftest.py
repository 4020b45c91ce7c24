import pytest

from tests.support.backends import strict_gpu


@pytest.fixture(params=["strict", pytest.param("real", marks=pytest.mark.gpu)])
def any_cupy(request):
    """The stand-in, and then CuPy itself."""
    if request.param == "real":
        yield pytest.importorskip("cupy")
    else:
        with strict_gpu() as module:
            yield module
