"""A job as a Spark UDF: what the driver checks at a call, and what a worker does with its task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, functions

from sparkinfer.errors import OptionError
from sparkinfer.logs import warn_once
from sparkinfer.runner.batching import chunks
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.elements import BYTES_AT_ONCE, Elementwise, array_type
from sparkinfer.runner.job import Job
from sparkinfer.runner.rows import result_type
from sparkinfer.runner.runner import Runner, check_columns
from sparkinfer.spark import prompt_columns
from sparkinfer.spark.devices import task_placement
from sparkinfer.spark.driver_channel import DriverChannel
from sparkinfer.spark.udf import ARROW_UDF, Batches, ModelUdf, Prepare, wrap

_STRINGS, _BINARIES = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())


def as_udf(job: Job, channel: DriverChannel | None = None, null_warning: str | None = None) -> ModelUdf:
    """UDFs that share a `channel` share their counts. A worker logs `null_warning` if it gives a null result."""
    task, channel = job.task(), channel or DriverChannel(job.files)

    def prepare(columns: list[Column], names: list[str]) -> list[Column]:
        check_columns(task, len(columns))
        if task.also_reads == "any type":
            _check_order(names, list(task.signatures[0]))
            columns = [column.cast("string") for column in columns]
        if ARROW_UDF or task.reads != "string":
            return columns
        texts = list(map(_as_bytes, columns, names))
        if task.also_reads == "conversations":
            return list(map(prompt_columns.conversation_as_bytes, columns, texts))
        return texts

    return wrap(
        task.name,
        array_type(result_type(task, job.options.on_error), job.array_depth),
        partial(_run_job, job, channel, null_warning),
        partial(_prepare_elements, prepare, job.array_depth) if job.array_depth else prepare,
        is_random=task.samples,
        model_info=job.info(),
        channel=channel,
        job=job,
    )


def job_of(udf: ModelUdf) -> Job:
    job = getattr(udf, "job", None)
    if not isinstance(job, Job):
        raise OptionError("Pass the UDF that one of sparkinfer's model factories returned, before calling it.")
    return job


def _prepare_elements(prepare: Prepare, depth: int, columns: list[Column], names: list[str]) -> list[Column]:
    """Does to each element what `prepare` does to a column."""
    _check_one_column(len(columns))
    if prepare(columns, names) is columns:
        return columns

    def prepared(column: Column, depth: int) -> Column:
        if not depth:
            return prepare([column], [f"{names[0]}[]"])[0]
        return functions.transform(column, lambda element: prepared(element, depth - 1))

    return [prepared(columns[0], depth)]


def _check_order(names: list[str], fields: list[str]) -> None:
    if names != fields and sorted(names) == sorted(fields):
        raise OptionError(
            f"The template takes its columns in the order ({', '.join(fields)}), and was given ({', '.join(names)}). "
            "Reorder them. To swap them on purpose, swap the fields in the template."
        )


def _check_one_column(count: int) -> None:
    if count != 1:
        raise OptionError(f"each(udf) takes one column of arrays, but was given {count}.")


def _as_bytes(column: Column, name: str) -> Column:
    """pandas fails a whole batch on one string that is not UTF-8, so on that path text travels as bytes."""
    kind = functions.typeof(column)
    before, after = map(functions.lit, _wrong_type(name, "\0", "string").split("\0"))
    refusal = functions.raise_error(functions.concat(before, kind, after))
    is_text = kind.rlike("^(string|void|char|varchar)")
    return functions.when(is_text, column.cast("string").cast("binary")).otherwise(refusal)


def _wrong_type(name: str, found: object, wanted: str) -> str:
    fix = (
        "Cast it, or pass another column. An array needs each(udf), a struct a field, as in 'chunks.text', and the "
        "bytes of an image or a recording a model that reads those."
    )
    if "role" in str(found):
        fix = "A conversation is array<struct<role, content>>, for generation_udf with a chat model and no template."
    if wanted == "binary":
        fix = "Read the files with spark.read.format('binaryFile'), and pass its column `content`."
        fix += " The format 'image' will not do: it gives bare pixels." * str(found).startswith("struct<origin")
    return f"The column `{name}` is {found}, and this model reads {wanted}. {fix}"


def task_runner(job: Job) -> Runner:
    """For the Spark task that is running, if one is. A stream's partitions are numbered anew in each micro-batch."""
    context = TaskContext.get()
    partition = (context.partitionId(), int(context.getLocalProperty("streaming.sql.batchId") or 0)) if context else ()
    return Runner(job, task_placement(job.device), partition)


def _run_job(
    job: Job, channel: DriverChannel, null_warning: str | None, batches: Batches, names: Sequence[str]
) -> Iterator[pa.Array]:
    """One Spark task, on a worker."""
    runner = task_runner(replace(job, files=channel.open()))
    for batch in batches:
        for results in batch_results(runner, batch, names):
            channel.add(runner.counters)
            runner.counters = Counters()
            if null_warning and results.null_count:
                warn_once(null_warning, null_warning)
            yield results


def batch_results(runner: Runner, batch: Sequence[pa.Array], names: Sequence[str]) -> Iterable[pa.Array]:
    """Spark takes a batch's results in any number of parts."""
    if not runner.job.array_depth:
        return (_run_batch(runner, part, names) for part in _parts(batch, runner.task.reads == "binary"))
    _check_one_column(len(batch))
    elements = Elementwise(
        lambda values: _run_batch(runner, [values], [f"{name}[]" for name in names]),
        result_type(runner.task, runner.job.options.on_error),
    )
    return elements.results(batch[0], runner.job.array_depth)


def _parts(batch: Sequence[pa.Array], holds_files: bool) -> list[Sequence[pa.Array]]:
    """Files are copied as they are read, so only so many bytes of them are taken at once."""
    if not holds_files or batch[0].type not in _BINARIES or batch[0].nbytes <= BYTES_AT_ONCE:
        return [batch]
    sizes = pc.binary_length(batch[0]).fill_null(0).to_pylist()
    return [[column[rows] for column in batch] for rows in chunks(sizes, BYTES_AT_ONCE)]


def _run_batch(runner: Runner, batch: Sequence[pa.Array], names: Sequence[str]) -> pa.Array:
    reads = runner.task.reads
    if reads == "array":
        return runner.run(*batch)
    if runner.task.also_embeds_text and [column.type in _STRINGS for column in batch] == [True]:
        return runner.run_text_tower(_values(batch[0], binary=False))
    also_reads = runner.task.also_reads
    if also_reads == "conversations" and len(batch) == 1 and prompt_columns.holds_messages(batch[0].type):
        return runner.run(prompt_columns.conversations(batch[0]))
    if also_reads == "any type" and not names:
        batch = [prompt_columns.cast_to_string(column, from_pandas=not ARROW_UDF) for column in batch]
    _check_types(batch, names, reads)
    columns = [_values(column, reads == "binary") for column in batch]
    if also_reads == "conversations" and not ARROW_UDF:
        columns = [list(map(prompt_columns.unmarked, column)) for column in columns]
    return runner.run(*columns)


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
