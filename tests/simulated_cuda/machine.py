"""The simulated devices. A tensor is on one if its storage is in `Machine.places`; it then reports that device."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import create_autospec
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.simulated_cuda.kernels import CUDA_ONLY

CPU = torch.device("cpu")
_WAITS = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_MIXES_DEVICES = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


class Machine(TorchFunctionMode):
    def __init__(self, capability, memory):
        super().__init__()
        self.capability, self.memory, self.limit = capability, memory, memory
        self.places, self.pinned = WeakKeyDictionary(), WeakSet()
        self.device, self.stream = torch.device("cuda:0"), None
        self.arriving = []
        """Copies to the host that nothing has waited for: the target, and what it is to hold."""
        self.capture = None
        self.forbids_waiting = self.capture_broke_off = self.generator_is_stuck = False
        self.generator = create_autospec(torch.Generator, instance=True)
        self.generator.graphsafe_set_state.side_effect = lambda _: setattr(self, "generator_is_stuck", False)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return self._pin(args[0].clone())
        if kwargs.get("pin_memory"):
            return self._pin(function(*args, **kwargs | {"pin_memory": False}))
        inputs = _tensors([args, list(kwargs.values())])
        device = self._common_device(name, inputs)
        if kwargs.get("device") is not None and name != "_parse_to":
            device = self._resolve(kwargs["device"])
            kwargs = kwargs | {"device": CPU if device.type == "cuda" else device}
        if device.type != "cuda":
            return function(*args, **kwargs)
        self._check(name, args, kwargs)
        if function in CUDA_ONLY:
            function = partial(CUDA_ONLY[function], self.capability)
        return self._launch(partial(function, *args, **kwargs), inputs, device)

    def allocated(self):
        return sum(storage.nbytes() for storage in self.places)

    def empty_cache(self):
        if self.capture_broke_off:  # As torch 2.6 does.
            raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")

    def wait(self, copies=None):
        """Finishes `copies`, or all of them."""
        if self.capture is not None:
            self.capture.is_valid = False
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.forbids_waiting:
            raise RuntimeError("called a synchronizing CUDA operation")
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for copy in filter(None, self.arriving if copies is None else copies):
                copy[0].copy_(copy[1])
                copy.clear()
        self.arriving = list(filter(None, self.arriving))

    def current_stream(self, device):
        return self.stream or torch.cuda.Stream(device)

    @contextmanager
    def using_device(self, device):
        before, self.device = self.device, self._resolve(device)
        try:
            yield
        finally:
            self.device = before

    def using_stream(self, stream):
        return _UsingStream(self, stream)

    def _place(self, tensor):
        if tensor.is_mkldnn:  # A prepacked weight has no storage.
            return CPU
        return self.places.get(tensor.untyped_storage()) or tensor.device

    def _resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return self.device if device == torch.device("cuda") else device

    def _attribute(self, getter, tensor):
        if getter == Tensor.device.__get__:
            return self._place(tensor)
        if getter == Tensor.is_cuda.__get__:
            return self._place(tensor).type == "cuda"
        return getter(tensor)

    def _common_device(self, name, inputs):
        places = [self._place(tensor) for tensor in inputs]
        # A single number on the host may go with a tensor on any device.
        binding = [place for place, tensor in zip(places, inputs, strict=True) if tensor.ndim or place != CPU]
        if len(set(binding)) > 1 and name not in _MIXES_DEVICES and any(place.type == "cuda" for place in binding):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found {set(binding)}")
        return binding[0] if binding else CPU

    def _check(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda device type tensor to numpy.")
        if name == "rand" and self.generator_is_stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        if name in _WAITS:
            self.wait()
        if name == "copy_" and self._place(args[1]) == CPU:
            self._upload(args[1], kwargs.get("non_blocking"))

    def _launch(self, work, inputs, device):
        result = work()
        given = {tensor.untyped_storage() for tensor in inputs}
        made = [tensor.untyped_storage() not in given for tensor in _tensors(result)]
        for tensor, is_new in zip(_tensors(result), made, strict=True):
            if is_new:
                self.places[tensor.untyped_storage()] = device
        if self.limit < self.memory and any(made) and self.allocated() > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if self.capture is not None:
            self.capture.steps.append((work, _tensors(result), made))
        return result

    def _move(self, name, tensor, *args, non_blocking=False, copy=False, **kwargs):
        source = self._place(tensor)
        if name != "to":
            args = ["cpu" if name == "cpu" else next((x for x in args if x is not None), "cuda")]
        elif args and isinstance(args[0], Tensor):
            args = [self._place(args[0]), args[0].dtype]
        device, dtype, also_non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device, non_blocking = self._resolve(device or source), non_blocking or also_non_blocking
        if "cuda" not in (source.type, device.type):
            return tensor.to(device, dtype, copy=copy)
        convert = partial(tensor.to, dtype or tensor.dtype, copy=copy or device != source)
        if device == CPU:
            return self._download(convert(), non_blocking)
        if source == CPU:
            self._upload(tensor, non_blocking)
        return self._launch(convert, [tensor], device)

    def _upload(self, tensor, non_blocking):
        if not (non_blocking and tensor.untyped_storage() in self.pinned):
            self.wait()

    def _download(self, values, non_blocking):
        if not non_blocking:
            self.wait()
            return values
        host = torch.full_like(values, torch.nan if values.is_floating_point() else -1)
        self.arriving.append([host, values])
        return host

    def _pin(self, tensor):
        self.pinned.add(tensor.untyped_storage())
        return tensor


class Stream:
    machine: Machine

    def __init__(self, device=None):
        self.device = device or self.machine.device

    def record_event(self):
        return SimpleNamespace(synchronize=partial(self.machine.wait, list(self.machine.arriving)))


class _UsingStream:
    """Not a generator, which would put the stream back when collected. torch's does so only when it is left."""

    def __init__(self, machine, stream):
        self.machine, self._stream = machine, stream

    def __enter__(self):
        self._before, self.machine.stream = self.machine.stream, self._stream

    def __exit__(self, *_):
        self.machine.stream = self._before


class Graph:
    """Replays the captured operators on the very same tensors, with every other argument as it was."""

    machine: Machine

    def __init__(self):
        self.steps, self.is_valid = [], True

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        assert self.machine.stream is not None, "CUDA graphs must be captured on a non-default stream."
        self.machine.capture = self

    def capture_end(self):
        self.machine.capture = None
        if not self.is_valid:
            self.machine.capture_broke_off = self.machine.generator_is_stuck = True
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        with torch._C.DisableTorchFunction():
            for _, outputs, made in self.steps:  # A capture computes nothing.
                for tensor, is_new in zip(outputs, made, strict=True):
                    if is_new:
                        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    def replay(self):
        with torch._C.DisableTorchFunction():
            for work, outputs, made in self.steps:
                for tensor, values, is_new in zip(outputs, _tensors(work()), made, strict=True):
                    if is_new:
                        tensor.copy_(values)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
