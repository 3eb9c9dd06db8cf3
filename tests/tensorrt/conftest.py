import pytest

from tests.tensorrt import double


@pytest.fixture
def simulated():
    """The stand-ins, with `.machine` for switching faults on and counting calls."""
    with double.installed() as modules:
        yield modules


@pytest.fixture(params=["double", "double-rtx", pytest.param("hardware", marks=pytest.mark.gpu)])
def anywhere(request):
    """Runs a test on the stand-ins, as either library, and under `-m gpu` on the real ones."""
    if request.param == "hardware":
        yield
    else:
        with double.installed(rtx=request.param == "double-rtx"):
            yield
