"""Runs arrays that fit a profile: directly, or through a CUDA graph once a small shape recurs."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

from sparkinfer.backends.tensorrt.cuda import DeviceBuffer, Graph
from sparkinfer.backends.tensorrt.native import ExecutionContext, Layout, NativeEngine
from sparkinfer.backends.tensorrt.staging import Staging, capacity
from sparkinfer.errors import DeviceError, EngineError
from sparkinfer.tensors import Arrays, Shape

_log = logging.getLogger(__name__)

# A graph saves the cost of launching kernels, which matters only while the kernels are short. Each costs
# an execution context, so only shapes that keep coming back get one.
MAX_GRAPH_ELEMENTS = 2048
MAX_GRAPHS = 16
RUNS_BEFORE_GRAPH = 2

_Key = tuple[int, tuple[Shape, ...]]


class _Replay(NamedTuple):
    layout: Layout
    buffer: DeviceBuffer
    graph: Graph


class Launcher:
    """Queues runs of one engine on its stream."""

    def __init__(self, engine: NativeEngine) -> None:
        self._engine = engine
        self._stream = engine.stream
        self._staging = Staging(engine.stream)
        self._contexts: dict[int, ExecutionContext] = {}
        self._buffer: DeviceBuffer | None = None
        self._replays: dict[_Key, _Replay] = {}
        self._replay_resources = ExitStack()
        self._seen: Counter[_Key] = Counter()
        self._can_capture = True

    def reshape(self, profile: int, shapes: Mapping[str, Shape]) -> Layout:
        """Ready the profile's context for these shapes."""
        if profile not in self._contexts:
            self._contexts[profile] = ExecutionContext(self._engine, profile)
        return self._contexts[profile].reshape(shapes)

    def start(self, profile: int, feeds: Arrays) -> Callable[[], Arrays]:
        shapes = {name: array.shape for name, array in feeds.items()}
        key = (profile, tuple(shapes.values()))
        if replay := self._replays.get(key):
            return self._staging.submit(feeds, replay.layout, replay.buffer, replay.graph.launch)
        if self._wants_graph(key):
            try:
                return self._start_and_capture(key, shapes, feeds)
            except (DeviceError, EngineError, MemoryError) as error:
                _log.info("Going on without new CUDA graphs: %s", error)
                self._can_capture = False
        layout = self.reshape(profile, shapes)
        buffer = self._reserve(layout.size)
        self._contexts[profile].bind(layout, buffer)
        collect = self._staging.submit(feeds, layout, buffer, self._contexts[profile].enqueue)
        if self._suits_graph(profile, feeds):
            self._seen[key] += 1
        return collect

    def _reserve(self, size: int) -> DeviceBuffer:
        # One buffer serves all queued runs: the stream downloads one's outputs before the next uploads.
        if self._buffer and self._buffer.size < size:
            self._stream.wait()
            self._buffer.close()
            self._buffer = None
        if not self._buffer:
            self._buffer = DeviceBuffer(self._stream.gpu, capacity(size))
        return self._buffer

    def _suits_graph(self, profile: int, feeds: Arrays) -> bool:
        fixed = all(limits.min == limits.max for limits in self._engine.profiles[profile].values())
        return fixed or all(array.size <= MAX_GRAPH_ELEMENTS for array in feeds.values())

    def _wants_graph(self, key: _Key) -> bool:
        return self._can_capture and len(self._replays) < MAX_GRAPHS and self._seen[key] >= RUNS_BEFORE_GRAPH

    def _start_and_capture(self, key: _Key, shapes: Mapping[str, Shape], feeds: Arrays) -> Callable[[], Arrays]:
        # A graph freezes its context's state and every address, and changing either is undefined. So it
        # has a context and a buffer of its own, which nothing else reshapes or moves.
        with ExitStack() as resources:
            context = ExecutionContext(self._engine, key[0], one_shape=True)
            resources.callback(context.close)
            layout = context.reshape(shapes)
            buffer = DeviceBuffer(self._stream.gpu, layout.size)
            resources.callback(buffer.close)
            context.bind(layout, buffer)
            # A context's first run does deferred set-up, which cannot be captured.
            collect = self._staging.submit(feeds, layout, buffer, context.enqueue)
            self._stream.wait()
            if not context.can_be_captured():
                raise EngineError("The engine has layers that a CUDA graph cannot hold.")
            graph = Graph(self._stream, context.enqueue)
            resources.callback(graph.close)
            self._replays[key] = _Replay(layout, buffer, graph)
            self._replay_resources.push(resources.pop_all())
        return collect

    def close(self) -> None:
        with suppress(DeviceError):
            self._stream.wait()
        self._staging.close()
        self._replay_resources.close()
        for context in self._contexts.values():
            context.close()
        if self._buffer:
            self._buffer.close()
