"""CUDA graphs for small batches, where launching the kernels takes longer than running them."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sparkinfer.logs import warn_once
from sparkinfer.sequences import Array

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
    """Captures a graph for each shape of inputs that recurs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._capture_failed = False
        # One pool is safe because each graph's outputs are copied out before the next graph runs.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream(device)

    def run(self, shape: Hashable, arrays: Sequence[Array], compute: Callable[..., Tensor]) -> Tensor | None:
        """What `compute` gives for these integers, good until the next call. None if no graph serves."""
        if shape not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS or self._capture_failed:
                return None
            self._seen[shape] += 1
            if self._seen[shape] < 3:
                return None
        host = torch.empty(sum(array.size for array in arrays), dtype=torch.int32, pin_memory=True)
        np.concatenate(arrays, axis=None, out=host.numpy())
        if shape not in self._graphs:
            try:
                self._graphs[shape] = self._capture(host.to(self._device), arrays, compute)
            except RuntimeError as error:
                self._stop_capturing(error)
                return None
        graph = self._graphs[shape]
        graph.inputs.copy_(host, non_blocking=True)
        graph.graph.replay()
        return graph.outputs

    def _capture(self, inputs: Tensor, arrays: Sequence[Array], compute: Callable[..., Tensor]) -> _Graph:
        parts = inputs.split([array.size for array in arrays])
        views = [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            compute(*views)  # Lets cuBLAS allocate its workspace outside the capture.
            # Nested, because torch.cuda.graph does not put the stream back when a capture fails.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = compute(*views)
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
