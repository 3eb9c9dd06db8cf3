"""From INPUT to a DataFrame that has every row and column as the files do."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from click import ClickException
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.types import StructType

from sparkinfer.cli import json_lines, tables, text_files
from sparkinfer.cli.columns import column, find_column, format_names
from sparkinfer.cli.csv_files import scan_csv
from sparkinfer.cli.input_files import FORMATS, SPREADSHEETS, list_input, suffix_of
from sparkinfer.cli.paths import File, files_of, for_display, to_uri

Load = Callable[..., DataFrame]


@dataclass(frozen=True)
class InputFlags:
    source: str
    column: str
    format: str | None
    encoding: str
    delimiter: str | None
    skip_rows: int
    quotes: bool | None = None
    also_reads: str | None = None
    """The task's attribute of this name. No flag sets it."""

    @property
    def table(self) -> str | None:
        return tables.table_in(self.source)


@dataclass(frozen=True)
class OpenedInput:
    uri: str
    folder: str | None
    """The URI itself, or a table's location."""
    frame: DataFrame
    stream: Callable[[dict[str, Any]], DataFrame]
    """The same rows as a stream, given the source's options."""
    text: str
    """The column that the model reads."""
    files: list[File]
    """Empty for a table."""
    rows: int | None
    """Where the check of the files has counted them."""

    def uris(self) -> set[str]:
        return {file.uri for file in self.files} or files_of(self.frame)


def open_input(spark: SparkSession, given: InputFlags) -> OpenedInput:
    return _open_table(spark, given, given.table) if given.table else _open_files(spark, given)


def _open_table(spark: SparkSession, given: InputFlags, name: str) -> OpenedInput:
    if not spark.catalog.tableExists(name):
        raise ClickException(f"There is no table {name}. Check its name, and Spark's catalogue.")
    frame = spark.table(name)
    return OpenedInput(
        uri=given.source,
        folder=tables.location(spark, name),
        frame=frame,
        stream=lambda options: spark.readStream.options(**options).table(name),
        text=_main_column(frame, given),
        files=[],
        rows=None,
    )


def _open_files(spark: SparkSession, given: InputFlags) -> OpenedInput:
    uri = to_uri(spark, given.source)
    pattern, files = list_input(spark, uri)
    nested = _has_plain_subfolders(uri, files)

    def load_batch(kind: str, schema: StructType | None, **options: Any) -> DataFrame:
        return spark.read.load(pattern, kind, schema, recursiveFileLookup=nested, **options)

    def load_stream(kind: str, schema: StructType | None, **options: Any) -> DataFrame:
        # A stream reads a folder or a glob, and never a plain file. So a.csv becomes the glob a.cs[v].
        watched = re.sub(r"\w(?=\W*$)", r"[\g<0>]", pattern) if files[0].uri == uri else pattern
        schema = load_batch(kind, schema, **options).schema
        return spark.readStream.load(watched, kind, schema, recursiveFileLookup=nested, **options)

    read, rows = _reader(spark, given, files, load_batch)
    frame = read(load_batch)
    return OpenedInput(
        uri=uri,
        folder=uri,
        frame=frame,
        stream=lambda options: read(partial(load_stream, **options)),
        text=_main_column(frame, given),
        files=files,
        rows=rows,
    )


def _reader(
    spark: SparkSession, given: InputFlags, files: list[File], batch: Load
) -> tuple[Callable[[Load], DataFrame], int | None]:
    """Checks the files. Gives a function from a batch or stream loader to the DataFrame, and the number of rows."""
    kind = given.format or _format_of(files)
    if kind != "csv" and (given.skip_rows or given.delimiter or given.quotes is not None):
        raise ClickException(
            f"--skip-rows, --delimiter and --quotes are for CSV, and this is {kind}. Pass --format csv."
        )
    if kind == "parquet":
        return lambda load: load("parquet", None, mergeSchema=True), None

    def texts() -> Iterator[tuple[str, Iterator[str]]]:
        return ((for_display(file.uri), text_files.lines(spark, file.uri, given.encoding)) for file in files)

    encoding = text_files.java_encoding(given.encoding)
    if kind == "csv":
        table = scan_csv(texts, given.column, given.delimiter, given.skip_rows, given.quotes)
        table.confirm(table.read(batch, encoding), given.source)
        return lambda load: table.read(load, encoding).drop(*table.unused()), table.rows
    if encoding != "utf-8" and any(text_files.is_compressed(file.uri) for file in files):
        raise ClickException(f"Spark reads compressed {kind} only as UTF-8. Decompress {given.source} first.")
    if kind == "text":
        rows = sum(1 for _, lines in texts() for _ in lines)
        return lambda load: _lines(load, encoding).withColumnRenamed("value", given.column), rows
    objects = json_lines.JsonLines()
    for text in texts():
        objects.scan(*text)
    if not (schema := objects.schema()):
        raise ClickException(f"{given.source} has no keys, so there is no text to read.")
    return lambda load: json_lines.parse(_lines(load, encoding), schema), objects.rows


def _lines(load: Load, encoding: str) -> DataFrame:
    if encoding == "utf-8":
        return load("text", None)
    # Spark's text reader has no other encoding, so each file is decoded whole.
    whole = load("binaryFile", None)
    text = functions.regexp_replace(functions.decode("content", encoding), r"\A\uFEFF|(\r\n?|\n)\z", "")
    lines = functions.explode(functions.split(text, r"\r\n?|\n"))
    return whole.select(lines.alias("value"), *map(column, whole.columns[4:]))


def _format_of(files: list[File]) -> str:
    suffixes = {suffix_of(file.uri) for file in files}
    if suffixes <= set(SPREADSHEETS):
        raise ClickException("Spark cannot read a spreadsheet. Save the sheet as CSV UTF-8, and pass that file.")
    kinds = {FORMATS.get(suffix) for suffix in suffixes}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        raise ClickException(
            f"The input's names end in {format_names(sorted(suffixes))}, which is not one known format. Pass "
            "--format parquet, jsonl, csv or text, or choose files with a quoted glob such as 'data/*.csv'."
        )
    return kind


def _has_plain_subfolders(uri: str, files: list[File]) -> bool:
    """Spark makes columns of folders such as year=2024, and passes over other folders unless told."""
    depth = len(PurePosixPath(uri).parts)
    # For each way down to a file, whether each of its folders is named key=value.
    layouts = {tuple("=" in part for part in PurePosixPath(file.uri).parts[depth:-1]) for file in files}
    are_partitions = {is_partition for layout in layouts for is_partition in layout}
    if True not in are_partitions:
        return bool(are_partitions)
    if len(layouts) > 1 or False in are_partitions:
        raise ClickException(
            f"{for_display(uri)} mixes folders named key=value with other folders or files. Name one part of it."
        )
    return False


def _main_column(frame: DataFrame, given: InputFlags) -> str:
    flag = "--template" if given.also_reads == "any type" else "--column"
    return text_column(frame, given.source, given.column, flag, given.also_reads)


def text_column(
    frame: DataFrame, source: str, wanted: str, flag: str = "--column", also_reads: str | None = None
) -> str:
    name = find_column(wanted, frame.columns)
    if name is None:
        raise ClickException(
            f"{source} has no column {wanted!r}: it has {format_names(frame.columns)}. Name one of them with {flag}."
        )
    kind = frame.schema[name].dataType.simpleString().partition("<")[0]
    is_read = also_reads == "any type" or (also_reads == "conversations" and kind == "array")
    if not (is_read or kind.startswith(("string", "varchar", "char", "void"))):
        raise ClickException(f"The column {name!r} is {kind}, not text. Name another with {flag}.")
    return name
