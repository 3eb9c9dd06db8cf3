"""The files of the input: those that Spark will read, and those that it would pass over in silence."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import click
from click import ClickException
from pyspark.sql import SparkSession

from sparkinfer import deletion
from sparkinfer.cli.hadoop import HadoopPath
from sparkinfer.cli.paths import (
    File,
    contains_any_file,
    escape_glob,
    first_few,
    for_display,
    list_files,
    local_path,
    open_path,
)
from sparkinfer.spark.session import is_connect

FORMATS = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".txt": "text",
}
COMPRESSED = (".gz", ".bz2", ".deflate", ".lz4", ".snappy", ".zst")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")

_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_NOT_DATA = re.compile(
    r"/(_SUCCESS|_(started|committed)_\w+|_(common_|spark_)?metadata|_temporary|_sparkinfer[-_][^/]+"
    r"|\.git|\.ipynb_checkpoints|\.DS_Store|\._[^/]+)(/|$)"
)
"""What Spark, and tools on the user's machine, keep beside the data."""


def suffix_of(uri: str) -> str:
    """The one before any of compression."""
    path = PurePosixPath(uri.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix


def list_input(spark: SparkSession, uri: str) -> tuple[str, list[File]]:
    """Gives the pattern for Spark's readers, and the files that they will read."""
    path = open_path(spark, uri)
    pattern = escape_glob(uri) if path and path.exists() else uri
    present = list(_walk(spark, uri))
    if colons := [
        file for file in present if local_path(file) and ":" in PurePosixPath(file).name and _is_visible(file)
    ]:
        raise ClickException(f"Spark cannot read a file with a colon in its name. Rename {first_few(colons)}.")
    files = list_files(spark, pattern)
    if files is None:
        raise ClickException(f"There is nothing at {for_display(uri)}. Check the path, or write table:NAME.")
    if not files:
        raise ClickException(
            f"{for_display(uri)} has no data. Spark ignores empty files, and names that start with _ or a dot."
        )
    if files[0].uri != uri:
        _refuse_tables(spark, uri, present)
        if _exists(spark, f"{uri}/_spark_metadata") and not contains_any_file(spark, uri, [files[0].uri]):
            raise ClickException(
                f"{for_display(uri)} is a copy of a stream's output, and Spark would read the original, which its "
                f"_spark_metadata names. Pass '{for_display(uri)}/part-*' instead."
            )
        if left_out := _left_out(spark, uri, present, files):
            click.echo(
                f"Left out: {first_few(left_out)}. Spark passes over names that start with _ or a dot, and files "
                "that a folder's _spark_metadata does not list. Rename or move them to have them read.",
                err=True,
            )
    return pattern, files


def _walk(spark: SparkSession, uri: str) -> Iterator[str]:
    """Every file that `uri` names, as far as this session can see."""
    path = open_path(spark, uri)
    if path and path.exists():
        roots: list[Path | HadoopPath] = [path]
    else:
        roots = [] if is_connect(spark) else [*HadoopPath.of(spark, uri).matches()]
    for root in roots:
        yield from _files_in(local_path(str(root)) or root)


def _files_in(path: Path | HadoopPath, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Follows links, as Spark does, but not in a circle. An empty folder is given as a file is."""
    if isinstance(path, HadoopPath):
        yield from [f"{path}/{name}" for name in deletion.names_in(path)] or [str(path)]
    elif path.is_dir() and (real := path.resolve()) not in above and (inside := list(path.iterdir())):
        for child in inside:
            yield from _files_in(child, (*above, real))
    else:
        yield f"file:{path}"


def _is_visible(file: str) -> bool:
    return not PurePosixPath(file).name.startswith(("_", "."))


def _refuse_tables(spark: SparkSession, uri: str, present: list[str]) -> None:
    """A table's log may be in the input, or in a folder above it."""
    before_glob = uri if _exists(spark, uri) else re.split(r"/[^/]*[*?\[{]", uri)[0]
    steps = before_glob.split("/")
    scheme_steps = 2 if "://" in before_glob else 1
    above = ["/".join(steps[:depth]) for depth in range(len(steps), scheme_steps, -1)]
    for log, kind in _TABLE_LOGS.items():
        inside = (f"{file}/".partition(f"/{log}/")[0] for file in present if f"/{log}/" in f"{file}/")
        around = (folder for folder in above if _exists(spark, f"{folder}/{log}"))
        if table := next(inside, None) or next(around, None):
            raise ClickException(
                f"{for_display(table)} is a {kind} table, whose files hold old rows too. Name it as table:NAME."
            )


def _exists(spark: SparkSession, uri: str) -> bool:
    with suppress(Exception):  # A folder above the input may be closed to this user. Each filesystem has its own error.
        path = open_path(spark, uri)
        return path.exists() if path else list_files(spark, escape_glob(uri)) is not None
    return False


def _left_out(spark: SparkSession, uri: str, present: list[str], files: list[File]) -> list[str]:
    suffixes = {suffix_of(file.uri) for file in files}
    if not present:  # Spark Connect can tell only whether a glob matches.
        globs = [f"{uri}/{hidden}{suffix}" for suffix in suffixes if suffix for hidden in ("_*", "_*/*")]
        return [glob for glob in globs if "=" not in files[0].uri and list_files(spark, glob) is not None]
    read, start = {file.uri for file in files}, len(uri.rpartition("/")[0])
    return [
        file
        for file in present
        if file not in read
        and (suffix_of(file) in suffixes or suffix_of(file) in FORMATS)
        and not _NOT_DATA.search(file, start)
        and not _is_empty(open_path(spark, file))
    ]


def _is_empty(path: Path | HadoopPath | None) -> bool:
    if isinstance(path, Path):
        return path.is_dir() or (path.exists() and not path.stat().st_size)
    return not (path and path.size())
