"""CUDA graphs for small batches, where launching the kernels takes longer than running them."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from sparkinfer.backends.packed.layers.attention_kernels import Layout
from sparkinfer.backends.packed.network import Network
from sparkinfer.logs import warn_once
from sparkinfer.sequences import Array

_MOST_TOKENS = 4096
_MOST_GRAPHS = 32


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen, for the life of the process."""
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor


class CudaGraphs:
    """A graph freezes its shapes, so a batch is rounded up with empty sequences and tokens of no sequence."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network, self._device = network, device
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._seen: Counter[tuple[int, int]] = Counter()
        self._capture_failed = False
        # One pool is safe because each graph's outputs are copied out before the next graph runs.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream(device)

    def run(self, tokens: Array, bounds: Array) -> Tensor | None:
        """The outputs, with spare rows at the end and good until the next call. None if no graph serves."""
        count, rows = tokens.shape[1], len(bounds) - 1
        # There is always a spare token, for the empty sequences to start at.
        shape = max(1 << count.bit_length(), 32), 1 << (rows - 1).bit_length()
        if shape not in self._graphs:
            if shape[0] > _MOST_TOKENS or len(self._graphs) == _MOST_GRAPHS or self._capture_failed:
                return None
            self._seen[shape] += 1
            if self._seen[shape] < 3:
                return None
        size = len(tokens) * shape[0]
        host = torch.empty(size + shape[1] + 1, dtype=torch.int32, pin_memory=True)
        values = host.numpy()
        values[:size], values[size:] = 0, count
        values[:size].reshape(len(tokens), -1)[:, :count] = tokens
        values[size : size + len(bounds)] = bounds
        if shape not in self._graphs:
            try:
                self._graphs[shape] = self._capture(host.to(self._device), size, shape[0])
            except RuntimeError as error:
                self._stop_capturing(error)
                return None
        graph = self._graphs[shape]
        graph.inputs.copy_(host, non_blocking=True)
        graph.graph.replay()
        return graph.outputs

    def _capture(self, inputs: Tensor, size: int, count: int) -> _Graph:
        tokens, layout = inputs[:size].view(-1, count), Layout(inputs[size:], count, [])
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            self._network(tokens, layout)  # Lets cuBLAS allocate its workspace outside the capture.
            # Nested, because torch.cuda.graph does not put the stream back when a capture fails.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = self._network(tokens, layout).float()
        return _Graph(graph, inputs, outputs)

    def _stop_capturing(self, error: RuntimeError) -> None:
        """The graphs that exist still serve. Other batches run without one."""
        self._capture_failed = True
        # A capture that broke off leaves the random state marked as capturing, and another model could not sample.
        generator = torch.cuda.default_generators[self._device.index]
        generator.graphsafe_set_state(generator.clone_state())
        warn_once(
            ("capture", self._device),
            f"Small batches may be slower on {self._device}, because capturing a CUDA graph raised {error!r}.",
        )
