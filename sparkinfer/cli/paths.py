"""Paths as the user names them, on any filesystem that Spark reads."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession, functions

from sparkinfer.cli.hadoop import HadoopPath
from sparkinfer.models import filesystem
from sparkinfer.spark.session import is_connect

_URI = re.compile(r"(?!file:)([a-z][a-z0-9+.-]*):(?://([^/]*)|(?=/))(.*)", re.IGNORECASE | re.DOTALL)
_SAME_STORE = {"s3a": "s3", "s3n": "s3", "abfss": "abfs", "wasbs": "wasb", "webhdfs": "hdfs", "swebhdfs": "hdfs"}


class File(NamedTuple):
    uri: str
    size: int
    modified: int


def to_uri(spark: SparkSession, name: str) -> str:
    """The URI as Spark writes it in its listings. A name without a scheme is on the driver's own filesystem."""
    if not (parts := _URI.match(name)):
        path = Path(re.sub("(?i)^file:(//localhost)?/+", "/", name)).expanduser()
        return f"file:{os.path.realpath(path)}"
    name = parts[1].lower() + name[parts.end(1) :]
    return name.rstrip("/") if is_connect(spark) else str(HadoopPath.of(spark, name))


def unquote_uri(uri: str) -> str:
    """Spark percent-encodes the files that it names in its logs and plans."""
    return re.sub("^([^/]+):///", r"\1:/", unquote(uri))


def local_path(uri: str) -> Path | None:
    return Path(uri.removeprefix("file:")) if uri.startswith("file:") else None


def open_path(spark: SparkSession, uri: str) -> Path | HadoopPath | None:
    """None for a URI under Spark Connect, whose client has no way to the filesystem."""
    return local_path(uri) or (None if is_connect(spark) else HadoopPath.of(spark, uri))


def target_of(spark: SparkSession, uri: str) -> str:
    """The URI behind any mounts and links."""
    path = open_path(spark, uri)
    target = path.target() if isinstance(path, HadoopPath) else uri
    return to_uri(spark, target) if local_path(target) else target


def for_display(uri: str) -> str:
    return uri.removeprefix("file:")


def contains(spark: SparkSession, outer: str, *inner: str) -> bool:
    """Whether any of `inner` is `outer` or lies in it, however each is spelt."""
    outers = {outer, target_of(spark, outer)}
    inners = (spelling for uri in inner for spelling in {uri, target_of(spark, uri)})
    return any(_contains(one, other) for other in inners for one in outers)


def contains_any_file(spark: SparkSession, folder: str, files: Iterable[str]) -> bool:
    """A local file may itself be a link. Elsewhere its folder tells, with far fewer requests."""
    return contains(spark, folder, *{file if local_path(file) else file.rpartition("/")[0] for file in files})


def escape_glob(uri: str) -> str:
    """For Spark's readers, which take every path for a glob."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", uri)


def list_files(spark: SparkSession, pattern: str) -> list[File] | None:
    """Without the empty and hidden files that Spark passes over. None where there is no such path."""
    if (found := _listing(spark, pattern)) is None:
        return None
    rows = found.select("path", "length", functions.unix_millis("modificationTime")).collect()
    return sorted(File(*row) for row in rows if row[1])


def list_names(spark: SparkSession, pattern: str) -> set[str]:
    """Opens no file, so for a stream's output it gives what the log says, even of a file that is gone."""
    found = _listing(spark, pattern)
    return set() if found is None else {PurePosixPath(file).name for file in files_of(found)}


def files_of(frame: DataFrame) -> set[str]:
    return set(map(unquote_uri, frame.inputFiles()))


def first_few(uris: Iterable[str]) -> str:
    names = sorted(map(for_display, uris))
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def _listing(spark: SparkSession, pattern: str) -> DataFrame | None:
    try:
        found = spark.read.format("binaryFile").load(pattern, recursiveFileLookup=True)
        return found if found.columns else None  # Spark Connect looks only when it is asked something.
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        raise


def _contains(outer: str, inner: str) -> bool:
    if (outer_path := local_path(outer)) and (inner_path := local_path(inner)):
        return filesystem.contains(outer_path, inner_path)
    return _comparable(inner).is_relative_to(_comparable(outer))


def _comparable(uri: str) -> PurePosixPath:
    """A port may be left out, and one store answers to several schemes."""
    if not (parts := _URI.match(uri)):
        return PurePosixPath(uri)
    scheme, authority, path = parts.groups("")
    host = re.sub(r":\d+$", "", authority).lower()
    return PurePosixPath(os.path.normpath(f"{_SAME_STORE.get(scheme, scheme)}:{host}/{path}"))
