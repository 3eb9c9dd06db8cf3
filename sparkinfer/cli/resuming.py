"""A run that survives being killed: a stream over the input's files, with Spark's exactly-once file sink."""

import inspect
import json
from dataclasses import asdict
from typing import Any

import click
from click import ClickException
from pyspark.sql import DataFrame, SparkSession, functions

from sparkinfer import deletion
from sparkinfer.cli import earlier_output, stream_logs
from sparkinfer.cli.checkpoint_migration import with_recorded_number_types
from sparkinfer.cli.columns import column
from sparkinfer.cli.paths import (
    contains,
    escape_glob,
    first_few,
    for_display,
    list_files,
    list_names,
    open_path,
    to_uri,
    unquote_uri,
)
from sparkinfer.cli.reading import InputFlags, OpenedInput
from sparkinfer.cli.shared_disk import check_shared
from sparkinfer.cli.tables import details, table_in
from sparkinfer.cli.writing import Destination
from sparkinfer.options import Options
from sparkinfer.runner.job import Job

FORMAT = 1
"""Of the records in a checkpoint's `sparkinfer` folder. A run may add one, and never changes one."""

# These change how fast the rows come, and not what they are: a job killed for memory may need them changed.
_FREE_TO_CHANGE = ("batch_size", "device")
_ABSENT = [0, 0]
"""The stamp of a file that is gone, in place of its size and time."""
_START_OVER = "use a new --checkpoint and --output"


class Checkpoint:
    def __init__(self, spark: SparkSession, source: OpenedInput, output: Destination, kept: list[str]) -> None:
        """`kept` are the input's columns that go to the output."""
        assert output.given.checkpoint
        self._spark, self._source, self._output, self._kept = spark, source, output, kept
        self._uri = to_uri(spark, output.given.checkpoint)
        self._stream = f"{self._uri}/stream"
        self._name = f"The checkpoint {for_display(self._uri)}"
        for other in filter(None, (source.folder, output.folder())):
            if contains(spark, other, self._uri) or contains(spark, self._uri, other):
                raise ClickException(f"{self._name} overlaps {for_display(other)}. Give it a folder of its own.")
        check_shared(spark, self._uri)
        self._records = self._read_records()
        self._stamps = {uri: stamp for record in self._records for uri, stamp in record["files"].items()}
        self.is_resumed = bool(self._records)
        if not self.is_resumed:
            output.check_free()
        elif "run" not in self._records[0]:
            began = self._records[0]["job"]
            self._source = with_recorded_number_types(source, began["columns"])
            if not output.given.output_format:  # The first release knew fewer endings for JSON Lines.
                output.format = began["output_format"]
        last_step = self._check_output() if self.is_resumed else -1
        self.has_rows = last_step >= 0
        self._finished = stream_logs.files_read(spark, self._stream, last_step)
        self._check_input()

    def record_run(self, given: InputFlags, job: Job, model_version: object, asked: dict[str, str]) -> None:
        """Records what this run is, and refuses it if its rows would not belong with those that are written."""
        source, output, info = self._source, self._output, job.info()
        settings = {
            "input": for_display(source.uri),
            "columns": source.frame.schema.simpleString(),
            "column": source.text,
            **{name: getattr(given, name) for name in ("encoding", "delimiter", "skip_rows")},
            **asked,
            "output": for_display(output.uri),
            "output_format": output.format,
            "result_column": output.given.result_column,
            "task": info["task"],
            "model": info["model"],
            "model's version": model_version,
            **{name: value for name, value in info["options"].items() if name not in _FREE_TO_CHANGE},
        }
        settings = _as_json(settings)
        earlier = self._records[-1]["job"] if self._records else None
        if earlier:
            defaults = _as_json(_defaults(job))
            self._check_settings(defaults | earlier, defaults | settings)
        # A failed step that runs again without one of its files still counts that file as read.
        files = dict.fromkeys(self._stamps.keys() - self._finished.keys(), _ABSENT)
        files |= {file.uri: [file.size, file.modified] for file in source.files}
        if settings != earlier or not files.items() <= self._stamps.items():
            record = json.dumps({"format": FORMAT, "run": len(self._records), "job": settings, "files": files})
            one_row = self._spark.range(0, 1, 1, 1).select(functions.lit(record))
            one_row.write.mode("append").text(f"{self._uri}/sparkinfer")

    def rows(self) -> DataFrame:
        # By default Spark passes over a file that is a week older than the newest.
        return self._source.stream({"maxFilesPerTrigger": self._output.given.files_per_step, "maxFileAge": "36500d"})

    def write(self, frame: DataFrame) -> list[str]:
        """Gives the names of the parts that it found in the output, and has set aside."""
        output = self._output
        writer = frame.writeStream.trigger(availableNow=True).option("checkpointLocation", self._stream)
        if output.table:
            query = writer.toTable(output.table)
        else:
            query = writer.options(**output.options).start(output.uri, output.format)
        try:
            query.awaitTermination()
        finally:
            query.stop()
        if output.table:
            self._spark.catalog.refreshTable(output.table)
        return self._set_leftovers_aside()

    def _check_settings(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        for name in ("input", "output"):  # The first release recorded a URI as it was typed.
            if not table_in(earlier[name]):
                earlier[name] = for_display(to_uri(self._spark, earlier[name]))
        # A table has its columns from the start. Until a folder has rows, only the input and output must match.
        is_bound = self.has_rows or self._output.table
        for name in now | earlier if is_bound else ("input", "output"):
            was, new = earlier.get(name), now.get(name)
            if was != new and not _may_change(name, earlier, now):
                # A JSON column's type spells out its keys, which may be anyone's names.
                change = "were others" if name == "columns" else f"was {was!r}, not {new!r}"
                raise ClickException(
                    f"{self._name} belongs to a run whose {name.replace('_', '-')} {change}. Run it as before, or "
                    f"{_START_OVER}."
                )

    def _check_output(self) -> int:
        """Gives the last step whose rows are in the output, which must still have them all."""
        spark, output = self._spark, self._output
        begun, committed = (stream_logs.last_step(spark, f"{self._stream}/{log}") for log in ("offsets", "commits"))
        folder = output.folder()
        if output.table and folder and not self._is_parquet_table():
            return committed
        # The sink logs a step just before the checkpoint does.
        steps = (step for step in (begun, committed) if folder and stream_logs.has_written(spark, folder, step))
        if (written := next(steps, -1)) < committed:
            raise ClickException(
                f"{self._name} has finished files, and {for_display(output.uri)} does not have their rows, or has lost "
                f"its _spark_metadata. Name the same --output as before, or {_START_OVER}."
            )
        if folder and stream_logs.has_written(spark, folder, begun + 1 if begun >= 0 else "[0-9]*"):
            raise ClickException(
                f"{self._name} has lost the steps that wrote {for_display(output.uri)}: {_START_OVER}."
            )
        if folder and written >= 0 and (lost := stream_logs.lost_parts(spark, folder, written)):
            raise ClickException(
                f"{for_display(output.uri)} has lost rows: {first_few(lost)} was deleted or changed. Put it back, or "
                f"{_START_OVER}."
            )
        return written

    def _is_parquet_table(self) -> bool:
        """Other formats, such as Delta, keep their own account of what is written."""
        return details(self._spark, str(self._output.table)).get("Provider") == "parquet"

    def _check_input(self) -> None:
        """A file that is not finished may change, so that the row that stopped the run can be mended."""
        finished, present = self._finished, self._source.uris()
        for uri, size, modified in self._source.files:
            if uri in finished and self._stamps.get(uri, [size, finished[uri]]) != [size, modified]:
                raise ClickException(
                    f"{for_display(uri)} has changed since its step was finished, and Spark reads each name only once. "
                    f"Put new rows in files with new names, or {_START_OVER}."
                )
        gone = {uri for uri in finished.keys() - present if self._stamps.get(uri) != _ABSENT}
        new = present - finished.keys()
        if not (gone and new):
            return
        if self._kept:
            renamed = self._already_written(new)
        else:  # The output has nothing of the input's to compare.
            sizes = {self._stamps[uri][0] for uri in gone if uri in self._stamps}
            renamed = {file.uri for file in self._source.files if file.uri in new and file.size in sizes}
        if renamed:
            raise ClickException(
                f"The rows of {first_few(renamed)} are already in the output, and the finished {first_few(gone)} is "
                f"gone: it was renamed or rewritten. Give it its old name, take it out of the input, or {_START_OVER}."
            )
        click.echo(f"Finished, and no longer in the input: {first_few(gone)}. Their rows stay in the output.", err=True)

    def _already_written(self, files: set[str]) -> set[str]:
        """Those of the files whose every row is in the output, as far as the columns that it kept can tell."""
        spark, rows, output = self._spark, self._source.frame, self._output
        if output.table:
            written = spark.table(output.table)
        else:
            schema = rows.select(*map(column, self._kept)).schema
            written = spark.read.load(escape_glob(output.uri), output.format, schema, **output.options)
        digest = functions.sha2(functions.to_json(functions.struct(*map(column, self._kept))), 256).alias("digest")
        known = written.select(digest, functions.lit(1).alias("known")).distinct()
        by_file = rows.select(functions.input_file_name().alias("file"), digest).join(known, "digest", "left")
        whole = by_file.groupBy("file").agg(functions.count("known") == functions.count("*"))
        return files & {unquote_uri(file) for file, is_whole in whole.collect() if is_whole}

    def _set_leftovers_aside(self) -> list[str]:
        """Spark reads only the parts in the sink's log. Other readers would also take a killed step's."""
        uri = self._output.folder()
        folder = open_path(self._spark, uri) if uri else None
        # A stream leaves no _SUCCESS. Beside one, a part that is not in the log may be another job's.
        if not (uri and folder and (folder / "_spark_metadata").exists()) or (folder / "_SUCCESS").exists():
            return []
        kept = list_names(self._spark, escape_glob(uri))
        left = [
            part.name for part in folder.iterdir() if earlier_output.PART.fullmatch(part.name) and part.name not in kept
        ]
        # Nothing proves that such a part is ours, so it is only moved to where no reader of Parquet looks.
        for part in left:
            deletion.move(folder / part, folder / earlier_output.LEFTOVERS / part)
        deletion.remove(folder, [f".{part}.crc" for part in left])
        return left

    def _has(self, folder: str) -> bool:
        return bool(list_files(self._spark, escape_glob(f"{self._uri}/{folder}")))

    def _read_records(self) -> list[dict[str, Any]]:
        """In the order of their runs. The first release did not number its records, which never disagree."""
        if not self._has("sparkinfer"):
            if self._has(""):
                raise ClickException(f"{self._name} has files that sparkinfer did not write. Name a new folder.")
            return []
        lines = self._spark.read.text(escape_glob(f"{self._uri}/sparkinfer")).collect()
        try:
            records = [json.loads(line) for (line,) in lines]
            if all(record["format"] == FORMAT for record in records):
                return sorted(records, key=lambda record: record.get("run", -1))
        except (ValueError, KeyError, TypeError):
            pass
        raise ClickException(
            f"{self._name} is damaged, or from a release with another format. Finish it with the release "
            f"that began it, or {_START_OVER}."
        )


def _may_change(name: str, earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    """What a failed row's message advises leaves the finished rows as they would have been."""
    if name == "on_error":
        return "report" not in (earlier[name], now[name])  # That one changes the column's type.
    return name == "long_text" and earlier[name] == "error"


def _defaults(job: Job) -> dict[str, Any]:
    """An option that a record lacks was at its default, or did not yet exist."""
    own = inspect.signature(job.task_type).parameters.values()
    return asdict(Options()) | {option.name: option.default for option in own if option.default is not option.empty}


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """As a record gives them back: a tuple becomes a list."""
    return dict(json.loads(json.dumps(settings)))
