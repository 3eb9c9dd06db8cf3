"""The one wrapper that makes a job a Spark UDF."""

import functools
from collections.abc import Iterator
from typing import Any, Protocol, cast

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, functions
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import DataType

from sparkinfer.errors import OptionError
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.job import Job
from sparkinfer.runner.rows import result_type
from sparkinfer.runner.runner import Runner, check_columns
from sparkinfer.spark.devices import task_placement
from sparkinfer.spark.metering import Meter
from sparkinfer.spark.session import share_interpreter


class ModelUdf(Protocol):
    """A Spark UDF that runs a model."""

    model_info: dict[str, Any]
    returnType: DataType
    job: Job
    meter: Meter

    def __call__(self, *columns: Column | str) -> Column: ...


def as_udf(job: Job) -> ModelUdf:
    share_interpreter()
    task, meter = job.task(), Meter()
    spark_type = from_arrow_type(result_type(task, job.options.on_error))

    # Spark reads the kind of a UDF from its type hints. Either kind takes any number of columns.
    def through_arrow(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return _run(job, meter, batches)

    def through_pandas(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        return map(_to_pandas, _run(job, meter, batches))

    # Where Spark has Arrow UDFs, vectors and entity lists need not become Python objects.
    arrow_udf = getattr(functions, "arrow_udf", None)
    function = through_arrow if arrow_udf else through_pandas
    function.__name__ = task.name
    udf: Any = (arrow_udf or functions.pandas_udf)(function, spark_type)  # type: ignore[call-overload, unused-ignore]

    @functools.wraps(udf)
    def checked(*columns: Column | str) -> Any:
        check_columns(task, len(columns))
        share_interpreter()
        return udf(*columns)

    vars(checked).update(model_info=job.info(), job=job, meter=meter)
    return cast(ModelUdf, checked)


def _run(job: Job, meter: Meter, batches: Iterator[Any]) -> Iterator[pa.Array]:
    runner = Runner(job, task_placement(job.options.device))
    for batch in batches:
        results = runner.run(*map(_texts, batch if isinstance(batch, tuple) else (batch,)))
        meter.add(runner.counters)
        runner.counters = Counters()
        yield results


def _texts(column: Any) -> list[str | None]:
    if isinstance(column, pd.DataFrame):
        raise OptionError("A model takes string columns, but was given a struct. Pass one of its fields.")
    array = pa.Array.from_pandas(column) if isinstance(column, pd.Series) else column
    if array.null_count < len(array) and array.type not in (pa.string(), pa.large_string()):
        raise OptionError(f"A model takes string columns, but was given {array.type}. Cast it to a string.")
    return list(array.to_pylist())


def _to_pandas(results: pa.Array) -> Any:
    if pa.types.is_struct(results.type):
        fields = zip(results.type, results.flatten(), strict=True)
        return pd.DataFrame({field.name: _to_series(values) for field, values in fields})
    return _to_series(results)


def _to_series(values: pa.Array) -> Any:
    # pandas would turn the integers within structs into floats wherever there is a null.
    holds_structs = "struct" in str(values.type)
    return pd.Series(values.to_pylist(), dtype=object) if holds_structs else values.to_pandas()
