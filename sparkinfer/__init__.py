"""Hugging Face models and TensorRT engines on Spark DataFrames."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkinfer.errors import DeviceError, EngineError, ModelError, OptionError, RowError, SparkInferError

if TYPE_CHECKING:
    from sparkinfer.engines import build_engine, export_onnx
    from sparkinfer.udfs.encoders import classification_udf, embedding_udf, ner_udf
    from sparkinfer.udfs.generators import translation_udf
    from sparkinfer.udfs.metrics import metrics

# Imported on first use, so that the core runs where there is no pyspark.
_MODULES = {
    "build_engine": "engines",
    "export_onnx": "engines",
    "classification_udf": "udfs.encoders",
    "embedding_udf": "udfs.encoders",
    "ner_udf": "udfs.encoders",
    "translation_udf": "udfs.generators",
    "metrics": "udfs.metrics",
}

__all__ = [
    "DeviceError",
    "EngineError",
    "ModelError",
    "OptionError",
    "RowError",
    "SparkInferError",
    "build_engine",
    "classification_udf",
    "export_onnx",
    "embedding_udf",
    "metrics",
    "ner_udf",
    "translation_udf",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sparkinfer' has no attribute {name!r}")
    return getattr(import_module(f"sparkinfer.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
