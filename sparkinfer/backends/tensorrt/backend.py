"""What TensorRT runs."""

from typing import Any

from sparkinfer.backends.base import LoadedModel, Order, Setup
from sparkinfer.backends.compiled import USER_FILE
from sparkinfer.backends.onnx.backend import FromOnnx, Onnx
from sparkinfer.backends.onnx.prepare import ENGINE_FILE
from sparkinfer.errors import OptionError
from sparkinfer.models.cache import Entry
from sparkinfer.models.prepared import NO_MODEL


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
        from sparkinfer.backends.tensorrt.tensor_model import TensorModel

        if setup.model is NO_MODEL:
            return TensorModel(setup.files[USER_FILE] / ENGINE_FILE, setup.placement.gpu or 0)
        return encoder.load(self.with_precision(setup))
