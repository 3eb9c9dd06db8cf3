"""What TensorRT runs."""

from dataclasses import replace
from typing import Any

from sparkinfer.backends.base import LoadedModel, Order, Setup
from sparkinfer.backends.onnx.backend import FromOnnx, Onnx
from sparkinfer.errors import OptionError
from sparkinfer.models.cache import Entry


class TensorRT(FromOnnx):
    name = "tensorrt"
    default_precision = "float16"
    needs_gpu = True
    requirements = (*Onnx.requirements, "tensorrt", "cuda-bindings")

    def runs_engine(self, file: str) -> bool:
        """An ONNX file is built into an engine on each node."""
        return True

    def prepare(self, order: Order) -> dict[str, Entry]:
        if order.options.device in ("cpu", -1):
            raise OptionError("TensorRT runs only on a GPU. Leave device out, or pass backend='onnx'.")
        return super().prepare(order)

    def load(self, setup: Setup) -> LoadedModel[Any]:
        from sparkinfer.backends.tensorrt import encoder

        return encoder.load(replace(setup, precision=self.precision(setup.precision)))
