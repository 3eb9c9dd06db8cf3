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
        return columns if ARROW_UDF or task.reads == "binary" else list(map(_as_bytes, columns, names))

    kind, compute = result_type(task, job.options.on_error), partial(run_job, job, channel)
    return wrap(task.name, kind, compute, prepare, model_info=job.info(), channel=channel, job=job)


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
    fix = "Cast it, or pass another column."
    if wanted == "binary":
        fix = "Read the files with spark.read.format('binaryFile'), and pass its column `content`."
    return f"The column `{name}` is {found}, and this model reads {wanted}. {fix}"


def run_job(job: Job, channel: DriverChannel, batches: Batches, names: Sequence[str]) -> Iterator[pa.Array]:
    """One Spark task, on a worker."""
    runner = Runner(replace(job, files=channel.open()), task_placement(job.device))
    reads = runner.task.reads
    for batch in batches:
        if reads == "array":
            results = runner.run(*batch)
        else:
            _check_types(batch, names, reads)
            results = runner.run(*(_values(column, reads == "binary") for column in batch))
        channel.add(runner.counters)
        runner.counters = Counters()
        yield results


def _check_types(columns: Sequence[pa.Array], names: Sequence[str], wanted: str) -> None:
    text_came_as_bytes = names and not ARROW_UDF
    accepted = _BINARIES if wanted == "binary" or text_came_as_bytes else _STRINGS
    for index, column in enumerate(columns):
        if column.type not in accepted and column.null_count < len(column):
            raise OptionError(_wrong_type(names[index] if names else f"argument {index + 1}", column.type, wanted))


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
