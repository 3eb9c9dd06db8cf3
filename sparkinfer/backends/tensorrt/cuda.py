"""Checked wrappers over the few CUDA runtime calls that an engine needs."""

import ctypes
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparkinfer.errors import DeviceError


class Gpu:
    """One GPU, by its CUDA index. Making one selects it, and raises DeviceError if there is no driver."""

    def __init__(self, index: int) -> None:
        try:
            self.api: Any = importlib.import_module("cuda.bindings.runtime")
            status, count = self.api.cudaGetDeviceCount()
        except ImportError as error:
            raise DeviceError(
                f"The CUDA bindings are not installed ({error}). Install `cuda-bindings` on every executor."
            ) from None
        except RuntimeError as error:
            # Some releases of the bindings raise where others return a status.
            raise _no_driver(str(error)) from None
        if status != self.api.cudaError_t.cudaSuccess:
            raise _no_driver(status.name)
        if not 0 <= index < count:
            raise DeviceError(
                f"There is no GPU {index}: this process sees {count}. "
                "Check the `device` option and CUDA_VISIBLE_DEVICES."
            )
        self.index = index
        self.select()

    def select(self) -> None:
        """Make this the thread's current GPU. Other code in the process may have chosen another."""
        self.call("cudaSetDevice", self.index)

    def name(self) -> str:
        """The model, such as "Tesla T4"."""
        return str(self.call("cudaGetDeviceProperties", self.index).name.split(b"\0")[0].decode())

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the CUDA runtime and give the first value that it returns, if any."""
        status, *values = getattr(self.api, function)(*arguments)
        self.check(function, status)
        return values[0] if values else None

    def check(self, function: str, status: Any) -> None:
        if status == self.api.cudaError_t.cudaSuccess:
            return
        # Left set, the error would be blamed on the next caller that looks.
        self.api.cudaGetLastError()
        if status == self.api.cudaError_t.cudaErrorMemoryAllocation:
            raise MemoryError(
                f"{function} ran out of memory on GPU {self.index}. Lower `batch_size`, or run fewer tasks on each GPU."
            )
        raise DeviceError(
            f"{function} failed on GPU {self.index} with {status.name}. "
            "If it recurs in a new process, check the GPU and its driver with nvidia-smi."
        )


def _no_driver(reason: str) -> DeviceError:
    return DeviceError(
        f"No usable NVIDIA GPU was found ({reason}). Run on a machine with a GPU and a driver as new as "
        "the CUDA version of `cuda-bindings`, or choose another backend."
    )


# Every close() below ignores the status: it runs after failures too, when CUDA repeats the first error
# for each call, and the rest must still be released.


class DeviceBuffer:
    """Memory on the GPU, which CUDA aligns to 256 bytes."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self.size = size
        self.address = int(gpu.call("cudaMalloc", size))

    def close(self) -> None:
        self._gpu.api.cudaFree(self.address)


class PinnedBuffer:
    """Page-locked host memory: the only kind that CUDA copies without blocking the caller."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self.size = size
        self.address = int(gpu.call("cudaMallocHost", size))
        self._bytes = (ctypes.c_ubyte * size).from_address(self.address)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array over this memory, which must not outlive it."""
        return np.ndarray(shape, dtype, memoryview(self._bytes), offset)

    def close(self) -> None:
        self._gpu.api.cudaFreeHost(self.address)


class Stream:
    """A queue of GPU work that does not wait for the default stream."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = gpu.call("cudaStreamCreateWithFlags", gpu.api.cudaStreamNonBlocking)

    def upload(self, device: int, host: int, size: int) -> None:
        kind = self.gpu.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self.gpu.call("cudaMemcpyAsync", device, host, size, kind, self.handle)

    def download(self, host: int, device: int, size: int) -> None:
        kind = self.gpu.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self.gpu.call("cudaMemcpyAsync", host, device, size, kind, self.handle)

    def wait(self) -> None:
        self.gpu.call("cudaStreamSynchronize", self.handle)

    def close(self) -> None:
        self.gpu.api.cudaStreamDestroy(self.handle)


class Event:
    """A mark in a stream that the host can wait for."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._gpu = stream.gpu
        self._handle = self._gpu.call("cudaEventCreateWithFlags", self._gpu.api.cudaEventDisableTiming)

    def record(self) -> None:
        self._gpu.call("cudaEventRecord", self._handle, self._stream.handle)

    def reached(self) -> bool:
        (status,) = self._gpu.api.cudaEventQuery(self._handle)
        if status == self._gpu.api.cudaError_t.cudaErrorNotReady:
            return False
        self._gpu.check("cudaEventQuery", status)
        return True

    def wait(self) -> None:
        self._gpu.call("cudaEventSynchronize", self._handle)

    def close(self) -> None:
        self._gpu.api.cudaEventDestroy(self._handle)


class Graph:
    """The work that `enqueue` puts on a stream, recorded without running it, to be launched as one."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        gpu = self._gpu = stream.gpu
        # The global mode would make CUDA calls fail on the process's other threads.
        mode = gpu.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        gpu.call("cudaStreamBeginCapture", stream.handle, mode)
        try:
            try:
                enqueue()
            finally:
                # Whatever happened, the stream is unusable until the capture ends.
                status, recording = gpu.api.cudaStreamEndCapture(stream.handle)
                gpu.check("cudaStreamEndCapture", status)
            self._handle = gpu.call("cudaGraphInstantiate", recording, 0)
        finally:
            if status == gpu.api.cudaError_t.cudaSuccess:
                gpu.api.cudaGraphDestroy(recording)

    def launch(self) -> None:
        self._gpu.call("cudaGraphLaunch", self._handle, self._stream.handle)

    def close(self) -> None:
        self._gpu.api.cudaGraphExecDestroy(self._handle)
