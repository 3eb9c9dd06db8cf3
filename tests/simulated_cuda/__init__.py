"""A strict stand-in for a GPU under torch, so that the CUDA branches run unchanged on a CPU.

It computes on the CPU, at the precision asked for, and punishes what hardware punishes: mixing devices, reading a copy
before it has arrived, waiting inside a capture, and counting on a CUDA graph to run Python again. It says nothing of
speed, or of the real kernels.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import transformers.modeling_utils  # noqa: F401  What it learns of the hardware on import, it keeps.
from transformers.utils import import_utils

from sparkinfer.backends.packed import cuda_graphs
from tests.helpers import unload_all
from tests.simulated_cuda.machine import Graph, Machine, Stream

T4, A100 = (7, 5), (8, 0)


@contextmanager
def installed(capability=A100, memory=16 << 30):
    """Makes torch see two GPUs of this compute capability, and gives the `Machine` behind them."""
    machine = Machine(capability, memory)
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: machine.capture is not None,
        "get_device_name": lambda *_: "Simulated GPU",
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=memory),
        "mem_get_info": lambda *_: (memory - machine.allocated(), memory),
        "memory_allocated": lambda *_: machine.allocated(),
        "memory_reserved": lambda *_: machine.allocated(),
        "max_memory_reserved": lambda *_: machine.allocated(),
        "set_per_process_memory_fraction": lambda fraction: setattr(machine, "limit", fraction * memory),
        "set_sync_debug_mode": lambda mode: setattr(machine, "forbids_waiting", mode == "error"),
        "empty_cache": machine.empty_cache,
        "synchronize": lambda *_: machine.wait(),
        "graph_pool_handle": lambda: (0, 1),
        "current_stream": lambda device=None: machine.current_stream(device),
        "stream": machine.using_stream,
    }
    others = {
        "device": machine.using_device,
        "Stream": type("Stream", (Stream,), {"machine": machine}),
        "CUDAGraph": type("CUDAGraph", (Graph,), {"machine": machine}),
        "default_generators": [machine.generator] * 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, function in functions.items():  # Each keeps the signature of the real one.
            patch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), side_effect=function))
        for name, value in others.items():
            patch.setattr(torch.cuda, name, value)
        # torch.cuda.graph stays the real one, and needs these.
        patch.setattr(torch.cuda.graph, "default_capture_stream", torch.cuda.Stream())
        patch.setattr(torch._C, "_host_emptyCache", nullcontext, raising=False)
        _forget_the_hardware()
        try:
            with machine:
                yield machine
        finally:
            _forget_the_hardware()


def _forget_the_hardware():
    unload_all()
    cuda_graphs._capture_stream.cache_clear()
    for name, function in vars(import_utils).items():
        if "cuda" in name and hasattr(function, "cache_clear"):
            function.cache_clear()
