"""Where the rows go, and what must not be lost on the way."""

from dataclasses import dataclass
from pathlib import Path

import click
from click import ClickException, UsageError
from pyspark.sql import DataFrame, SparkSession, functions

from sparkinfer.cli.columns import column
from sparkinfer.cli.places import files_of, holds, list_files, literally, local, locate, shown, table_in
from sparkinfer.cli.reading import Opened

# Spark's defaults leave out nulls, and cut times to milliseconds.
_JSON = {
    "ignoreNullFields": "false",
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


@dataclass(frozen=True)
class Output:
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
        return table_in(self.output)

    @property
    def place(self) -> str:
        assert self.output
        return self.output if self.table else locate(self.output)

    @property
    def format(self) -> str:
        as_named = "jsonl" if self.place.endswith((".jsonl", ".json")) else "parquet"
        return "json" if (self.output_format or as_named) == "jsonl" else "parquet"

    @property
    def options(self) -> dict[str, str]:
        return _JSON if self.format == "json" else {}

    def exists(self, spark: SparkSession) -> bool:
        """An empty folder, such as a failed run leaves, does not count."""
        if self.table:
            return spark.catalog.tableExists(self.table)
        if path := local(self.place):
            return any(path.iterdir()) if path.is_dir() else path.exists()
        return list_files(spark, literally(self.place)) is not None

    def check_apart(self, spark: SparkSession, source: Opened, model: str) -> None:
        """Refuses an output that would destroy the input, or become part of it, even with --overwrite."""
        if self.table:
            clash = self.exists(spark) and (
                self.place.lower() == source.place.lower() or files_of(spark.table(self.table)) & source.places()
            )
        else:
            clash = any(holds(self.place, place) for place in {source.place, *source.places()})
            if holds(source.place, self.place) and not clash:
                raise ClickException(
                    f"{self.output} is inside the input, and would be read with it. Choose another --output."
                )
            if any(path.exists() and holds(self.place, locate(str(path))) for path in (Path(), Path(model))):
                raise ClickException(
                    f"{self.output} holds the model or the current folder. Give --output a folder of its own."
                )
        if clash:
            raise ClickException(f"{self.output} is, or holds, the input. Choose another --output.")

    def check_free(self, spark: SparkSession) -> None:
        if not self.overwrite and self.exists(spark):
            fix = "delete it" if self.checkpoint else "pass --overwrite to replace it"
            raise ClickException(f"{shown(self.place)} exists. Choose another --output, or {fix}.")

    def write(self, frame: DataFrame) -> None:
        path = local(self.place)
        is_empty_folder = path and path.is_dir() and not any(path.iterdir())
        writer = frame.write.mode("overwrite" if self.overwrite else "append" if is_empty_folder else "error")
        if self.table:
            writer.saveAsTable(self.table)
        else:
            writer.options(**self.options).save(self.place, self.format)


def print_rows(frame: DataFrame) -> None:
    whole = functions.struct(*map(column, frame.columns))
    for (line,) in frame.select(functions.to_json(whole, _JSON)).collect():
        click.echo(line)
