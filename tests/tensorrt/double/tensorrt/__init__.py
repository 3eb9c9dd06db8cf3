"""Stands in for `tensorrt`, with ONNX Runtime doing the arithmetic."""

from simulated_gpu import machine
from tensorrt.building import *  # noqa: F403
from tensorrt.common import *  # noqa: F403
from tensorrt.running import *  # noqa: F403


def __getattr__(name):
    if name == "__version__":
        return machine.tensorrt_version
    raise AttributeError(name)
