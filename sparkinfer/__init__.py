"""Hugging Face models and TensorRT engines on Spark DataFrames."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkinfer.errors import DeviceError, EngineError, ModelError, OptionError, RowError, SparkInferError

if TYPE_CHECKING:
    from sparkinfer.engines import build_engine, export_onnx
    from sparkinfer.spark.entities import redact, show_entities
    from sparkinfer.spark.scheduling import rebalance, with_inference
    from sparkinfer.udfs.each import each
    from sparkinfer.udfs.encoders import (
        chunk_udf,
        classification_udf,
        embedding_udf,
        ner_udf,
        question_answering_udf,
        rerank_udf,
        zero_shot_udf,
    )
    from sparkinfer.udfs.generators import generation_udf, summarization_udf, translation_udf
    from sparkinfer.udfs.metrics import metrics
    from sparkinfer.udfs.pipelines import pipeline_udf
    from sparkinfer.udfs.redaction import redaction_udf
    from sparkinfer.udfs.tensorrt import tensorrt_udf
    from sparkinfer.udfs.transcription import transcription_udf

# Imported on first use, so that the core runs where there is no pyspark.
_MODULES = {
    "engines": ("build_engine", "export_onnx"),
    "spark.entities": ("redact", "show_entities"),
    "spark.scheduling": ("rebalance", "with_inference"),
    "udfs.each": ("each",),
    "udfs.encoders": (
        "chunk_udf",
        "classification_udf",
        "embedding_udf",
        "ner_udf",
        "question_answering_udf",
        "rerank_udf",
        "zero_shot_udf",
    ),
    "udfs.generators": ("generation_udf", "summarization_udf", "translation_udf"),
    "udfs.metrics": ("metrics",),
    "udfs.pipelines": ("pipeline_udf",),
    "udfs.redaction": ("redaction_udf",),
    "udfs.tensorrt": ("tensorrt_udf",),
    "udfs.transcription": ("transcription_udf",),
}

__all__ = [
    "DeviceError",
    "EngineError",
    "ModelError",
    "OptionError",
    "RowError",
    "SparkInferError",
    "build_engine",
    "chunk_udf",
    "classification_udf",
    "each",
    "embedding_udf",
    "export_onnx",
    "generation_udf",
    "metrics",
    "ner_udf",
    "pipeline_udf",
    "question_answering_udf",
    "rebalance",
    "redact",
    "redaction_udf",
    "rerank_udf",
    "show_entities",
    "summarization_udf",
    "tensorrt_udf",
    "transcription_udf",
    "translation_udf",
    "with_inference",
    "zero_shot_udf",
]


def __getattr__(name: str) -> Any:
    if name in ("ml", "mlflow"):
        return import_module(f"sparkinfer.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"sparkinfer.{module}"), name)
    raise AttributeError(f"module 'sparkinfer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
