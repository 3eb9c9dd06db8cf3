"""Proves that a folder or a table is an earlier output of the command, before `--overwrite` replaces it.

An output is marked once it is whole. One without a mark, from a checkpointed run or from the first release, is known
by Spark's names for its files, together with the text's and the result's columns of the run that would replace it.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from click import ClickException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import NumericType

from sparkinfer import deletion
from sparkinfer.cli import tables
from sparkinfer.cli.hadoop import HadoopPath
from sparkinfer.cli.paths import escape_glob, first_few, for_display, open_path

PART = re.compile(
    r"part-\d+-(?:tid-\d+-)?(?P<job>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})[-\d]*[-.]c\d{3,}"
    r"(?:\.\w+)?\.(?P<format>parquet|json)(?:\.(?:gz|bz2|deflate|lz4|snappy|zst))?"
)
LEFTOVERS = "_leftovers"
"""Where a resumed run puts the parts that a killed step left."""
_MARK, _PROPERTY = "_sparkinfer_wrote_", "sparkinfer.output"
_BOOKKEEPING = re.compile(
    rf"_SUCCESS|_(started|committed)_\w+|{_MARK}[-0-9a-f]{{36}}|_temporary(/\d+(/.*)?)?"
    r"|_spark_metadata(/(\d+(\.compact)?|\..*\.tmp))?"
)


def mark_folder(folder: Path | HadoopPath) -> None:
    """Spark names the parts of one write after its job, and so does the mark."""
    for job in {part["job"] for part in _parts(deletion.names_in(folder))}:
        (folder / f"{_MARK}{job}").touch()


def mark_table(spark: SparkSession, table: str) -> None:
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('{_PROPERTY}' = 'true')")


def earlier_files(spark: SparkSession, uri: str, columns: Sequence[str]) -> list[str]:
    """Everything in the folder, if it is all ours. `columns` are those to know it by, with the result's last."""
    folder = open_path(spark, uri)
    if folder is None:
        raise ClickException(
            f"{uri} exists, and Spark Connect cannot show what it holds. Delete it yourself, or choose another "
            "--output."
        )
    if not folder.is_dir():
        raise _refusal(for_display(uri), "it is a file, and an output is a folder")
    names = _require_spark_files(for_display(uri), folder)
    marked = {name.rpartition(_MARK)[2] for name in names if _MARK in name}
    if unmarked := [part for part in _parts(names) if part["job"] not in marked]:
        is_one_write = len({part["job"] for part in _parts(names)}) == 1
        is_one_stream = "_SUCCESS" not in names and (folder / "_spark_metadata").exists()
        if not (is_one_write or is_one_stream) or not _parts_have(spark, uri, unmarked, columns):
            raise _refusal(for_display(uri), "it holds another job's rows")
    return names


def check_table(spark: SparkSession, table: str, columns: Sequence[str]) -> None:
    about, name = tables.details(spark, table), f"The table {table}"
    if about.get("Type") != "MANAGED":
        raise _refusal(name, "it is a view or an external table")
    if f"{_PROPERTY}=" not in about.get("Table Properties", "") and not _frame_has(spark.table(table), columns):
        raise _refusal(name, "it holds another job's rows")
    # Spark would delete the table's whole folder.
    uri = tables.location(spark, table) if about.get("Provider") == "parquet" else None
    if uri and (folder := open_path(spark, uri)):
        _require_spark_files(name, folder)


def _require_spark_files(name: str, folder: Path | HadoopPath) -> list[str]:
    names = deletion.names_in(folder)
    if others := [file for file in names if not _is_spark_file(file) or (folder / file).is_symlink()]:
        raise _refusal(name, f"it holds {first_few(others)}")
    return names


def _is_spark_file(name: str) -> bool:
    name = re.sub(r"(^|/)\.([^/]+)\.crc$", r"\1\2", name)
    return bool(PART.fullmatch(name) or _BOOKKEEPING.fullmatch(name)) or deletion.is_scratch(name)


def _parts(names: Iterable[str]) -> list[re.Match[str]]:
    return list(filter(None, map(PART.fullmatch, names)))


def _parts_have(spark: SparkSession, uri: str, parts: list[re.Match[str]], columns: Sequence[str]) -> bool:
    files = [escape_glob(f"{uri}/{part[0]}") for part in parts]
    if parts[0]["format"] == "parquet":
        # A killed step leaves parts that are cut short.
        return _frame_has(spark.read.options(ignoreCorruptFiles=True, mergeSchema=True).parquet(*files), columns)
    for (line,) in spark.read.text(files).head(1):
        row = json.loads(line)
        return _names_fit(list(row), columns) and not isinstance(row[columns[-1]], int | float)
    return True


def _frame_has(frame: DataFrame, columns: Sequence[str]) -> bool:
    """No result is a bare number, as the `prediction` of Spark ML is."""
    return _names_fit(frame.columns, columns) and not isinstance(frame.schema.fields[-1].dataType, NumericType)


def _names_fit(names: list[str], columns: Sequence[str]) -> bool:
    return names[-1:] == [columns[-1]] and set(columns) <= set(names)


def _refusal(name: str, reason: str) -> ClickException:
    return ClickException(
        f"{name} is not just an earlier output of sparkinfer: {reason}. --overwrite replaces nothing else. Choose "
        "another --output, or remove that yourself."
    )
