"""The factory for any TensorRT engine, on array columns."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal

import pyarrow as pa
from pyspark.sql.types import DataType

from sparkinfer.backends.compiled import USER_FILE
from sparkinfer.backends.onnx.prepare import ENGINE_FILE, is_onnx, user_engine
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.errors import DeviceError, OptionError
from sparkinfer.models.cache import Cache
from sparkinfer.options import check_positive, check_value
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.loaded import get_or_load
from sparkinfer.runner.tensors import EngineRunner, output_type
from sparkinfer.spark.devices import task_placement
from sparkinfer.spark.driver_channel import DriverChannel
from sparkinfer.spark.udf import Batches, ModelUdf, arrow_type, wrap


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
    check_positive(batch_size=batch_size)
    check_value("on_error", on_error, Literal["raise", "null"])
    if is_onnx(engine):
        raise OptionError(f"{engine} is an ONNX file. Make an engine of it with build_engine.")
    entry = user_engine(engine, Cache(cache_dir))
    channel = DriverChannel({USER_FILE: entry})
    if schema is not None:
        kind = arrow_type(schema)
    else:
        try:
            with closing(Engine(entry.local() / ENGINE_FILE, 0)) as opened:
                kind = output_type(opened.outputs)
        except DeviceError as error:
            raise OptionError(
                f"The driver cannot open the engine. Pass schema= with its output, such as 'array<float>'. {error}"
            ) from None

    def compute(batches: Batches, _: Sequence[str]) -> Iterator[pa.Array]:
        file, gpu = channel.open()[USER_FILE].path / ENGINE_FILE, task_placement(0).gpu or 0
        for columns in batches:
            counters = Counters(backends={"tensorrt"}, devices={f"cuda:{gpu}"})
            loaded = get_or_load(entry.key, gpu, lambda: Engine(file, gpu))
            results = EngineRunner(loaded, kind, batch_size, on_error == "raise", counters).run(columns)
            channel.add(counters)
            yield results

    options = {"batch_size": batch_size, "on_error": on_error}
    info = {"task": "tensorrt", "model": str(engine), "revision": None, "backend": "tensorrt", "options": options}
    return wrap("tensorrt", kind, compute, lambda columns, _: columns, model_info=info, channel=channel)
