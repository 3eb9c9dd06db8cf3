"""Where the rows go, and what must not be lost on the way."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import click
from click import ClickException, UsageError
from pyspark.sql import DataFrame, SparkSession, functions

from sparkinfer import deletion
from sparkinfer.cli import earlier_output, tables
from sparkinfer.cli.columns import column
from sparkinfer.cli.hadoop import HadoopPath
from sparkinfer.cli.input_files import COMPRESSED, FORMATS, SPREADSHEETS
from sparkinfer.cli.paths import contains, contains_any_file, escape_glob, for_display, list_files, open_path, to_uri
from sparkinfer.cli.reading import OpenedInput
from sparkinfer.cli.shared_disk import check_shared

# Spark's defaults leave out nulls, cut times to milliseconds, and drop the seconds of an old time zone's offset.
_JSON = {
    "ignoreNullFields": "false",
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    "timeZone": "UTC",
}
_FILE_SUFFIXES = {
    *FORMATS,
    *COMPRESSED,
    *SPREADSHEETS,
    *(".arrow", ".avro", ".db", ".delta", ".duckdb", ".feather", ".h5", ".npy", ".npz", ".orc", ".pickle", ".pkl"),
    *(".doc", ".docx", ".htm", ".html", ".md", ".pdf", ".psv", ".sql", ".sqlite", ".tab", ".text", ".xml"),
    *(".7z", ".tar", ".tgz", ".xz", ".yaml", ".yml", ".zip"),
}


@dataclass(frozen=True)
class OutputFlags:
    """The flags as given."""

    output: str | None
    output_format: str | None
    result_column: str
    overwrite: bool
    checkpoint: str | None
    files_per_step: int
    rows: int

    def __post_init__(self) -> None:
        if any(name in ("", "table:") for name in (self.output, self.checkpoint, self.result_column)):
            raise UsageError("--output, --checkpoint and --result-column cannot be empty.")
        if self.output is None and (self.checkpoint or self.output_format or self.overwrite):
            raise UsageError("--checkpoint, --output-format and --overwrite need --output.")
        if self.table and self.output_format:
            raise UsageError("A table has its catalogue's format. Leave --output-format out.")
        if self.checkpoint and self.overwrite:
            raise UsageError(
                "--checkpoint adds to its output, and --overwrite would clear it. To start again, delete "
                "both the output and the checkpoint."
            )

    @property
    def table(self) -> str | None:
        return tables.table_in(self.output)


class Destination:
    """The folder or the table that `--output` names."""

    def __init__(self, spark: SparkSession, given: OutputFlags, text_column: str | None = None) -> None:
        """`text_column` is the input's, if the output is to have it."""
        assert given.output
        self._expected_columns = [text_column, given.result_column] if text_column else [given.result_column]
        self._spark, self.given, self.table = spark, given, given.table
        self.uri = given.output if self.table else to_uri(spark, given.output)
        self._suffix = "" if self.table else PurePosixPath(given.output.lower()).suffix
        self.format = "json" if (given.output_format or FORMATS.get(self._suffix)) == "jsonl" else "parquet"

    @property
    def options(self) -> dict[str, str]:
        return _JSON if self.format == "json" else {}

    def exists(self) -> bool:
        """An empty folder, such as a failed run leaves, does not count."""
        if self.table:
            return self._spark.catalog.tableExists(self.table)
        if path := open_path(self._spark, self.uri):
            return any(path.iterdir()) if path.is_dir() else path.exists()
        return list_files(self._spark, escape_glob(self.uri)) is not None

    def folder(self) -> str | None:
        """Where the files are. A table that is yet to be made has none."""
        if not self.table:
            return self.uri
        return tables.location(self._spark, self.table) if self.exists() else None

    def check_safe(self, source: OpenedInput, model: str | None) -> None:
        """Refuses, even with --overwrite, an output that overlaps the input or that the executors cannot reach."""
        spark, name, folder = self._spark, self.given.output, self.folder()
        if self._contains(source):
            raise ClickException(f"{name} is, or holds, the input. Choose another --output.")
        if folder and source.folder and contains(spark, source.folder, folder):
            raise ClickException(f"{name} is inside the input, and would be read with it. Choose another --output.")
        needed = [to_uri(spark, str(path)) for path in (Path(), Path(model or "")) if path.exists()]
        if folder and contains(spark, folder, *needed):
            raise ClickException(f"{name} holds the model or the current folder. Give --output a folder of its own.")
        if written := folder or tables.database_location(spark, str(self.table)):
            check_shared(spark, written)

    def check_free(self) -> None:
        """For an output that this run begins."""
        if self._suffix in _FILE_SUFFIXES and FORMATS.get(self._suffix) != self.format.replace("json", "jsonl"):
            raise ClickException(
                f"This run cannot write a {self._suffix} file. The formats are parquet and jsonl, each as a folder: "
                "end --output in .parquet or .jsonl to match --output-format, or give it no ending."
            )
        if not self.exists():
            return
        if not self.given.overwrite:
            fix = "delete it" if self.given.checkpoint else "pass --overwrite to replace an earlier output"
            raise ClickException(f"{for_display(self.uri)} exists. Choose another --output, or {fix}.")
        self._earlier_files()

    def write(self, frame: DataFrame) -> None:
        replaces = self.given.overwrite and self.exists()
        earlier = self._earlier_files() if replaces else []
        if self.table:
            if replaces:
                deletion.replace_table(frame, self.table)
            else:
                frame.write.saveAsTable(self.table)
            earlier_output.mark_table(self._spark, self.table)
        elif not (folder := open_path(self._spark, self.uri)):
            frame.write.options(**self.options).save(self.uri, self.format)
        elif replaces:
            with deletion.replacing(folder, earlier) as new:
                self._fill(new, frame)
        else:
            self.check_free()  # Preparing the model may have taken minutes.
            self._fill(folder, frame)

    def _fill(self, empty: Path | HadoopPath, frame: DataFrame) -> None:
        uri = f"file:{empty}" if isinstance(empty, Path) else str(empty)
        frame.write.options(**self.options).save(uri, self.format, "append")
        earlier_output.mark_folder(empty)

    def _contains(self, source: OpenedInput) -> bool:
        spark = self._spark
        if self.table and self.uri.lower() == source.uri.lower():
            return True
        if not (folder := self.folder()):
            return False
        if source.folder and contains(spark, folder, source.folder):
            return True
        if contains_any_file(spark, folder, source.uris()):
            return True
        # One store may have unrelated URIs, such as by host name and by address. But a part file's name is unique.
        parts = {(PurePosixPath(file.uri).name, file.modified) for file in source.files}
        found = list_files(spark, f"{escape_glob(folder)}/part-*") if self.given.overwrite else None
        names = ((PurePosixPath(file.uri).name, file.modified) for file in found or ())
        return any(earlier_output.PART.fullmatch(name) and (name, modified) in parts for name, modified in names)

    def _earlier_files(self) -> list[str]:
        """Refuses what is not an earlier output. A table's files are left to its catalogue."""
        if not self.table:
            return earlier_output.earlier_files(self._spark, self.uri, self._expected_columns)
        earlier_output.check_table(self._spark, self.table, self._expected_columns)
        return []


def print_rows(frame: DataFrame) -> None:
    whole = functions.struct(*map(column, frame.columns))
    for (line,) in frame.select(functions.to_json(whole, _JSON)).collect():
        click.echo(line)
