"""What the backends that start from an ONNX graph prepare, and what ONNX Runtime runs."""

from dataclasses import replace
from typing import Any, ClassVar

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup, Unsupported
from sparkinfer.backends.compiled import USER_FILE
from sparkinfer.backends.onnx import encoder, prepare
from sparkinfer.backends.probe import probe_media
from sparkinfer.backends.reference import exact_backend
from sparkinfer.errors import OptionError
from sparkinfer.models.cache import Entry
from sparkinfer.models.image_processor import PIXELS
from sparkinfer.models.outputs import ENCODER_OUTPUTS
from sparkinfer.options import Precision


class FromOnnx(Backend):
    outputs = ENCODER_OUTPUTS
    automatic = False
    builds_in_request = True
    default_precision: ClassVar[Precision]

    def prepare(self, order: Order) -> dict[str, Entry]:
        options, medium = order.options, order.model.spec.medium
        if medium == "audio":
            raise Unsupported("it does not take audio")
        if medium == "image" and [list(stack) for stack in probe_media(order.model).stacks] != [[PIXELS]]:
            raise Unsupported("the model's processor does not give pixels alone, of one size")
        if options.engine:
            if options.precision != "auto":
                raise OptionError("An engine has the precision that it was built with. Leave precision out.")
            return {USER_FILE: prepare.user_engine(options.engine, order.cache)}
        setup = self.with_precision(Setup(order.model, options.precision, built_for=order.request))
        return {"onnx": prepare.exported(setup, order.model_key, order.cache)}

    def float32_fallback(self, setup: Setup) -> tuple[Backend, Setup]:
        return exact_backend(setup)

    @classmethod
    def with_precision(cls, setup: Setup) -> Setup:
        """An export's precision is fixed on the driver, which cannot tell whether the workers have bfloat16."""
        if setup.precision not in ("auto", "fast"):
            return setup
        return replace(setup, precision="float32" if setup.model.spec.overflows_float16 else cls.default_precision)


class Onnx(FromOnnx):
    name = "onnx"
    default_precision = "float32"
    requirements = ("onnx", "onnxruntime")

    def runs_engine(self, file: str) -> bool:
        return prepare.is_onnx(file)

    def prepare(self, order: Order) -> dict[str, Entry]:
        if order.options.precision == "bfloat16" and not order.options.engine:
            raise OptionError("ONNX Runtime lacks most bfloat16 operators. Pass 'float16' or 'float32'.")
        return super().prepare(order)

    def load(self, setup: Setup) -> LoadedModel[Any]:
        return encoder.load(self.with_precision(setup))
