"""A job as a Spark UDF: what the driver checks at a call, and what a worker does with its task."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, functions

from sparkinfer.errors import OptionError
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.job import Job
from sparkinfer.runner.rows import result_type
from sparkinfer.runner.runner import Runner, check_columns
from sparkinfer.spark.devices import task_placement
from sparkinfer.spark.driver_channel import DriverChannel
from sparkinfer.spark.udf import ARROW_UDF, Batches, ModelUdf, wrap

_STRINGS, _BINARIES = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())


def as_udf(job: Job) -> ModelUdf:
    task, channel = job.task(), DriverChannel(job.files)

    def prepare(columns: list[Column], names: list[str]) -> list[Column]:
        check_columns(task, len(columns))
        return columns if ARROW_UDF or task.binary else list(map(_as_bytes, columns, names))

    kind = result_type(task, job.options.on_error)
    return wrap(task.name, kind, partial(_run, job, channel), prepare, model_info=job.info(), channel=channel, job=job)


def job_of(udf: ModelUdf) -> Job:
    job = getattr(udf, "job", None)
    if not isinstance(job, Job):
        raise OptionError("Pass the UDF that one of sparkinfer's model factories returned, before calling it.")
    return job


def _as_bytes(column: Column, name: str) -> Column:
    """pandas fails a whole batch on one string that is not UTF-8, so on that path text travels as bytes."""
    kind = functions.typeof(column)
    before, after = map(functions.lit, _wrong_type(name, "\0", "string").split("\0"))
    refusal = functions.raise_error(functions.concat(before, kind, after))
    is_text = kind.rlike("^(string|void|char|varchar)")
    return functions.when(is_text, column.cast("string").cast("binary")).otherwise(refusal)


def _wrong_type(name: str, found: object, wanted: str) -> str:
    return f"The column `{name}` is {found}, and this model reads {wanted}. Cast it, or pass another column."


def _run(job: Job, channel: DriverChannel, batches: Batches, names: Sequence[str]) -> Iterator[pa.Array]:
    runner = Runner(replace(job, files=channel.open()), task_placement(job.device))
    binary = runner.task.binary
    accepted = _BINARIES if binary or (names and not ARROW_UDF) else _STRINGS
    for batch in batches:
        for i, column in enumerate(batch):
            if column.type not in accepted and column.null_count < len(column):
                name = names[i] if names else f"argument {i + 1}"
                raise OptionError(_wrong_type(name, column.type, "binary" if binary else "string"))
        results = runner.run(*(_values(column, binary) for column in batch))
        channel.add(runner.counters)
        runner.counters = Counters()
        yield results


def _values(column: pa.Array, binary: bool) -> list[Any]:
    """Text that is not UTF-8 stays bytes, for the runner to fail that row alone."""
    if column.null_count == len(column):
        return [None] * len(column)
    raw = column.cast(pa.large_binary())
    if not binary:
        try:
            return list(raw.cast(pa.large_string()).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            return list(map(_decoded, raw.to_pylist()))
    return list(raw.to_pylist())


def _decoded(value: bytes | None) -> str | bytes | None:
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return value
