"""Runs an encoder's ONNX graph on ONNX Runtime."""

from collections.abc import Callable

from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.compiled import USER_FILE, CompiledEncoder
from sparkinfer.backends.compiled_images import CompiledImageEncoder
from sparkinfer.backends.onnx.graph import OnnxGraph
from sparkinfer.errors import EngineError
from sparkinfer.tensors import Arrays

MODEL_FILE = "model.onnx"
_UNLIMITED_LENGTH = 1 << 20


class OnnxEncoder(CompiledEncoder):
    backend = "onnx"

    def __init__(self, setup: Setup, graph: OnnxGraph, precision: str) -> None:
        self._graph, self.precision = graph, precision
        if any(len(tensor.shape) != 2 for tensor in graph.inputs):
            raise EngineError("The ONNX file's inputs are not batches of token ids. Pass a text model's export.")
        length = max(graph.inputs[0].shape[1], 0)
        longest = length or setup.model.spec.max_positions or _UNLIMITED_LENGTH
        super().__init__(setup, [tensor.name for tensor in graph.inputs], [range(length or 1, longest + 1)])

    def limits(self, request: Request) -> BatchLimits:
        placement = self._setup.placement
        tokens = 1024 * placement.threads if placement.gpu is None else 16384
        return BatchLimits(tokens, None if self._spec.ignores_padding else 1)

    def submit(self, feeds: Arrays, profile: int | None) -> Callable[[], Arrays]:
        return self._graph.start(feeds)

    def close(self) -> None:
        self._graph.close()


class OnnxImageEncoder(CompiledImageEncoder):
    backend = "onnx"


def load(setup: Setup) -> OnnxEncoder | OnnxImageEncoder:
    is_users = USER_FILE in setup.files
    graph = OnnxGraph(setup.files[USER_FILE if is_users else "onnx"] / MODEL_FILE, setup.placement)
    kind = OnnxImageEncoder if setup.model.spec.medium == "image" else OnnxEncoder
    encoder = kind(setup, graph, "as exported" if is_users else setup.precision)
    if is_users:
        encoder.check()
    return encoder
