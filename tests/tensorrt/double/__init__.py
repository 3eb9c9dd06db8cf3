"""Strict stand-ins for `tensorrt` and `cuda.bindings.runtime`, for machines without a GPU.

ONNX Runtime computes behind the TensorRT interface, and host memory lies behind CUDA's. Work on a stream
is put off until something waits for it, so a missing wait gives wrong data. What the real libraries refuse
comes back as None, False or a status; what they leave undefined raises `simulated_gpu.Violation`.

In this process, use `installed()`. In another, such as a Spark worker, put `FOLDER` first on its path.
"""

import gc
import importlib.util
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

FOLDER = Path(__file__).parent

_FILES = {
    "simulated_gpu": "simulated_gpu.py",
    "cuda.bindings.runtime": "cuda/bindings/runtime.py",
    "tensorrt.common": "tensorrt/common.py",
    "tensorrt.building": "tensorrt/building.py",
    "tensorrt.running": "tensorrt/running.py",
    "tensorrt": "tensorrt/__init__.py",
}


@contextmanager
def installed(rtx=False):
    """Install fresh stand-ins. On the way out, fail on any violation, and on anything left allocated."""
    with pytest.MonkeyPatch.context() as patch:
        modules = {}
        for name, file in _FILES.items():
            spec = importlib.util.spec_from_file_location(name, FOLDER / file)
            modules[name] = importlib.util.module_from_spec(spec)
            patch.setitem(sys.modules, name, modules[name])
            spec.loader.exec_module(modules[name])
        machine, tensorrt = modules["simulated_gpu"].machine, modules["tensorrt"]
        if rtx:
            machine.rtx = True
            tensorrt.__name__ = "tensorrt_rtx"
            patch.setitem(sys.modules, "tensorrt_rtx", tensorrt)
            patch.setitem(sys.modules, "tensorrt", None)
        yield SimpleNamespace(machine=machine, tensorrt=tensorrt, runtime=modules["cuda.bindings.runtime"])
        if machine.live:
            gc.collect()
        assert not machine.violations
        assert not machine.live, "These were never freed"
