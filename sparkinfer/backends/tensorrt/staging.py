"""Carries arrays to the GPU and back through a small pool of pinned buffers."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sparkinfer.backends.tensorrt.cuda import DeviceBuffer, Event, PinnedBuffer, Stream
from sparkinfer.backends.tensorrt.native import Layout
from sparkinfer.errors import DeviceError
from sparkinfer.tensors import Arrays

# The host runs ahead of the GPU by this many runs, or this many pinned bytes, before it waits.
MAX_RUNS = 16
MAX_PINNED_BYTES = 256 << 20
# Allocating is slow and stalls the GPU, so a buffer starts large enough for most batches.
_SMALLEST_BUFFER = 1 << 20


def capacity(size: int) -> int:
    """The size to allocate so that a buffer seldom has to grow again."""
    return max(_SMALLEST_BUFFER, 1 << (size - 1).bit_length())


class _Run:
    def __init__(self, layout: Layout, buffer: PinnedBuffer, done: Event) -> None:
        self.layout = layout
        self.buffer = buffer
        self.done = done
        self.outputs: Arrays | None = None


class Staging:
    """Lends each run a pinned buffer, and takes it back as soon as the outputs are copied out of it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._running: deque[_Run] = deque()
        self._buffers: list[PinnedBuffer] = []
        self._events: list[Event] = []

    def submit(
        self, feeds: Arrays, layout: Layout, device: DeviceBuffer, enqueue: Callable[[], None]
    ) -> Callable[[], Arrays]:
        """Queue upload, `enqueue` and download. The function returned waits, and gives the outputs."""
        self._make_room(layout.size)
        if not self._events:
            self._events.append(Event(self._stream))
        host = self._take_buffer(layout.size)
        run = _Run(layout, host, self._events.pop())
        try:
            for tensor, offset in layout.inputs:
                host.view(offset, tensor.shape, tensor.dtype)[...] = feeds[tensor.name]
            split = layout.input_bytes
            self._stream.upload(device.address, host.address, split)
            enqueue()
            self._stream.download(host.address + split, device.address + split, layout.size - split)
            run.done.record()
        except BaseException:
            # A copy that is already queued must end before the buffer is lent again.
            with suppress(DeviceError):
                self._stream.wait()
            self._release(run)
            raise
        self._running.append(run)
        return lambda: self._collect(run)

    def _make_room(self, size: int) -> None:
        while self._running:
            pinned = sum(run.buffer.size for run in self._running) + size
            # However large the runs, two may be queued, so that the GPU always has the next at hand.
            full = len(self._running) >= MAX_RUNS or (pinned > MAX_PINNED_BYTES and len(self._running) > 1)
            if not full and not self._running[0].done.reached():
                return
            self._finish_oldest()

    def _take_buffer(self, size: int) -> PinnedBuffer:
        self._buffers.sort(key=lambda buffer: buffer.size)
        for index, buffer in enumerate(self._buffers):
            if buffer.size >= size:
                return self._buffers.pop(index)
        if self._buffers:
            self._buffers.pop().close()
        return PinnedBuffer(self._stream.gpu, capacity(size))

    def _collect(self, run: _Run) -> Arrays:
        while run.outputs is None:
            if not self._running:
                raise DeviceError("The GPU failed before this batch was done. Run it in a new process.")
            self._stream.gpu.select()
            self._finish_oldest()
        return run.outputs

    def _finish_oldest(self) -> None:
        run = self._running[0]
        run.done.wait()
        run.outputs = {
            tensor.name: run.buffer.view(offset, tensor.shape, tensor.dtype).copy()
            for tensor, offset in run.layout.outputs
        }
        self._release(self._running.popleft())

    def _release(self, run: _Run) -> None:
        self._buffers.append(run.buffer)
        self._events.append(run.done)

    def close(self) -> None:
        """Finish the runs under way, so that their outputs can still be collected, and free the pool."""
        with suppress(DeviceError):
            while self._running:
                self._finish_oldest()
        while self._running:
            self._release(self._running.pop())
        for buffer in self._buffers:
            buffer.close()
        for event in self._events:
            event.close()
