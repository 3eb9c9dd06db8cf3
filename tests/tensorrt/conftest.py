import pytest

from sparkinfer import DeviceError
from sparkinfer.backends.tensorrt import library
from tests.tensorrt import double


@pytest.fixture
def simulated():
    """The stand-ins, with `.machine` for switching faults on and counting calls."""
    with double.installed() as modules:
        yield modules


@pytest.fixture
def hardware():
    """Many machines with a GPU have no TensorRT."""
    try:
        library.load()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["double", "double-rtx", pytest.param("hardware", marks=pytest.mark.gpu)])
def anywhere(request):
    """Runs a test on the stand-ins, as either library, and under `-m gpu` on the real ones."""
    if request.param == "hardware":
        request.getfixturevalue("hardware")
        yield
    else:
        with double.installed(rtx=request.param == "double-rtx"):
            yield
