"""The factory for any TensorRT engine, on array columns."""

import os
from contextlib import closing
from pathlib import Path
from typing import Literal

import pyarrow as pa
from pyspark.sql.types import DataType

from sparkinfer.backends.onnx.prepare import ENGINE_FILE, is_onnx, user_engine
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.errors import DeviceError, OptionError
from sparkinfer.models.cache import Cache
from sparkinfer.options import Options, check_value
from sparkinfer.runner.job import plan_engine
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.udf import ModelUdf, arrow_type
from sparkinfer.tasks.tensors import output_type


def tensorrt_udf(
    engine: str | os.PathLike[str],
    schema: DataType | str | None = None,
    *,
    batch_size: int | None = None,
    on_error: Literal["raise", "null"] = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
) -> ModelUdf:
    """A UDF from one array column for each of the engine's inputs to its output, or a struct of several.

    A row is one sample: nested arrays of the tensor's shape without its batch axis, or one flat array.

    Args:
        engine: An engine file that the driver can read.
        schema: The result's type, for a driver that cannot open the engine.
    """
    check_value("on_error", on_error, Literal["raise", "null"])
    if is_onnx(engine):
        raise OptionError(f"{engine} is an ONNX file. Make an engine of it with build_engine.")
    entry = user_engine(engine, Cache(cache_dir))
    kind = _read_result_type(entry.local() / ENGINE_FILE) if schema is None else arrow_type(schema)
    return as_udf(plan_engine(str(engine), entry, kind, Options(batch_size=batch_size, on_error=on_error)))


def _read_result_type(file: Path) -> pa.DataType:
    try:
        with closing(Engine(file, 0)) as engine:
            return output_type(engine.outputs)
    except DeviceError as error:
        raise OptionError(
            f"The driver cannot open the engine. Pass schema= with its output, such as 'array<float>'. {error}"
        ) from None
