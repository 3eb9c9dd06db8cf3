"""Stands in for `cuda.bindings.runtime`. Every function returns a tuple that starts with a status."""

import functools
from enum import IntEnum
from types import SimpleNamespace

from simulated_gpu import POISON, DeviceMemory, PinnedMemory, Stream, machine, strict

cudaStreamNonBlocking = 1
cudaEventDisableTiming = 2


class cudaError_t(IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35
    cudaErrorInvalidDevice = 101
    cudaErrorNotReady = 600
    cudaErrorIllegalAddress = 700
    cudaErrorStreamCaptureInvalidated = 901


class cudaMemcpyKind(IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2


class cudaStreamCaptureMode(IntEnum):
    cudaStreamCaptureModeThreadLocal = 1


class _Handle:
    def __init__(self, number):
        self._number = number

    def __int__(self):
        return self._number


class cudaStream_t(_Handle): ...


class cudaEvent_t(_Handle): ...


class cudaGraph_t(_Handle): ...


class cudaGraphExec_t(_Handle): ...


class _Event:
    def __init__(self):
        self.gpu = machine.current_gpu
        self.stream = None
        self.position = 0


class _Recording(list): ...


class _Graph(list): ...


class _Failure(Exception): ...


_freed_host_memory = []


def _call(values=0, frees=False):
    """Follow the bindings' convention: a status, then `values` results, which are None on failure."""

    def decorate(function):
        @functools.wraps(function)
        def with_status(*arguments):
            try:
                if not machine.has_driver:
                    raise _Failure(cudaError_t.cudaErrorInsufficientDriver)
                # After a crash a release fails too, but still counts, so that leaks can be told apart.
                result = function(*arguments) if frees or not machine.crashed else None
                if machine.crashed:
                    raise _Failure(cudaError_t.cudaErrorIllegalAddress)
            except _Failure as failure:
                return (failure.args[0], *[None] * values)
            return (cudaError_t.cudaSuccess, *(result if values > 1 else [result] * values))

        with_status.values = values
        return strict(with_status)

    return decorate


def _destroy(number, kind):
    resource = machine.get(number, kind)
    del machine.live[int(number)]
    return resource


@_call(1)
def cudaGetDeviceCount():
    return machine.gpu_count


@_call()
def cudaGetLastError(): ...


@_call()
def cudaSetDevice(device: int):
    if not 0 <= device < machine.gpu_count:
        raise _Failure(cudaError_t.cudaErrorInvalidDevice)
    machine.current_gpu = device


@_call(1)
def cudaGetDeviceProperties(device: int):
    return SimpleNamespace(name=machine.gpu_name.encode())


@_call(1)
def cudaMalloc(size: int):
    machine.require(size > 0, "An empty allocation has a null address")
    if size > machine.free_bytes():
        raise _Failure(cudaError_t.cudaErrorMemoryAllocation)
    return DeviceMemory(size).address


@_call(frees=True)
def cudaFree(devPtr: int):
    _destroy(devPtr, DeviceMemory)


@_call(1)
def cudaMallocHost(size: int):
    return PinnedMemory(size).address


@_call(frees=True)
def cudaFreeHost(ptr: int):
    number = next((block.number for block in machine.all(PinnedMemory) if block.address == ptr), 0)
    block = _destroy(number, PinnedMemory)
    # Kept, so that an array that still points here reads poison and does not crash the tests.
    block.bytes[:] = POISON
    _freed_host_memory.append(block)
    del _freed_host_memory[:-32]


@_call()
def cudaMemcpyAsync(dst: int, src: int, count: int, kind: cudaMemcpyKind, stream: cudaStream_t):
    sides = (DeviceMemory, PinnedMemory)
    target, source = sides if kind == cudaMemcpyKind.cudaMemcpyHostToDevice else reversed(sides)

    def copy():
        machine.memory(target, dst, count)[:] = machine.memory(source, src, count)

    machine.stream(stream).put(copy)


@_call(1)
def cudaStreamCreateWithFlags(flags: int):
    machine.require(flags == cudaStreamNonBlocking, "The default stream would break this stream's captures")
    return cudaStream_t(machine.add(Stream()))


@_call()
def cudaStreamSynchronize(stream: cudaStream_t):
    queue = machine.get(stream, Stream)
    queue.run_to(queue.position())


@_call(frees=True)
def cudaStreamDestroy(stream: cudaStream_t):
    machine.require(not _destroy(stream, Stream).queue or machine.crashed, "The stream still has work")


@_call(1)
def cudaEventCreateWithFlags(flags: int):
    return cudaEvent_t(machine.add(_Event()))


@_call()
def cudaEventRecord(event: cudaEvent_t, stream: cudaStream_t):
    mark, queue = machine.get(event, _Event), machine.stream(stream)
    machine.require(mark.gpu == queue.gpu and queue.capture is None, "The event cannot go on this stream")
    mark.stream, mark.position = queue, queue.position()


@_call()
def cudaEventQuery(event: cudaEvent_t):
    mark = machine.get(event, _Event)
    if mark.stream and mark.stream.finished < mark.position:
        raise _Failure(cudaError_t.cudaErrorNotReady)


@_call()
def cudaEventSynchronize(event: cudaEvent_t):
    mark = machine.get(event, _Event)
    if mark.stream:
        mark.stream.run_to(mark.position)


@_call(frees=True)
def cudaEventDestroy(event: cudaEvent_t):
    _destroy(event, _Event)


@_call()
def cudaStreamBeginCapture(stream: cudaStream_t, mode: cudaStreamCaptureMode):
    queue = machine.stream(stream)
    machine.require(queue.capture is None, "The stream is already being captured")
    queue.capture, queue.capture_is_broken = _Recording(), False


@_call(1)
def cudaStreamEndCapture(stream: cudaStream_t):
    queue = machine.stream(stream)
    machine.require(queue.capture is not None, "The stream is not being captured")
    recording, queue.capture = queue.capture, None
    if queue.capture_is_broken:
        raise _Failure(cudaError_t.cudaErrorStreamCaptureInvalidated)
    return cudaGraph_t(machine.add(recording))


@_call(1)
def cudaGraphInstantiate(graph: cudaGraph_t, flags: int):
    return cudaGraphExec_t(machine.add(_Graph(machine.get(graph, _Recording))))


@_call()
def cudaGraphLaunch(graphExec: cudaGraphExec_t, stream: cudaStream_t):
    for work in machine.get(graphExec, _Graph):
        machine.stream(stream).put(work)


@_call(frees=True)
def cudaGraphDestroy(graph: cudaGraph_t):
    _destroy(graph, _Recording)


@_call(frees=True)
def cudaGraphExecDestroy(graphExec: cudaGraphExec_t):
    _destroy(graphExec, _Graph)
