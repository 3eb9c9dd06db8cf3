"""Paths and tables as the user names them, on any filesystem that Spark reads."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession, functions


class File(NamedTuple):
    place: str
    size: int
    modified: int


def table_in(name: str | None) -> str | None:
    return name.removeprefix("table:") if name and name.startswith("table:") else None


def locate(name: str) -> str:
    """One spelling for each place. A name without a scheme is on the driver's own filesystem."""
    if re.match(r"(?!file:)[a-z][a-z0-9+.-]*:/", name):
        return name.rstrip("/")
    return f"file:{os.path.realpath(Path(re.sub('^file:/+', '/', name)).expanduser())}"


def local(place: str) -> Path | None:
    return Path(place.removeprefix("file:")) if place.startswith("file:") else None


def shown(place: str) -> str:
    return place.removeprefix("file:")


def holds(outer: str, inner: str) -> bool:
    """Also true when they are the same."""
    return PurePosixPath(inner).is_relative_to(outer)


def literally(place: str) -> str:
    """For Spark's readers, which take every path for a glob."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", place)


def list_files(spark: SparkSession, pattern: str) -> list[File] | None:
    """Without the empty and hidden files that Spark passes over. None where there is no such path."""
    try:
        found = spark.read.format("binaryFile").load(pattern, recursiveFileLookup=True)
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        raise
    rows = found.select("path", "length", functions.unix_millis("modificationTime")).collect()
    return sorted(File(*row) for row in rows if row[1])


def files_of(frame: DataFrame) -> set[str]:
    return {locate(unquote(uri)) for uri in frame.inputFiles()}
