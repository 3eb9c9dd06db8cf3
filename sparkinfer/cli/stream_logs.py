"""How far a stream has come, by the logs that Spark keeps in its checkpoint and beside its output."""

import json
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from pyspark.sql import SparkSession

from sparkinfer.cli.paths import escape_glob, list_files, list_names, open_path, unquote_uri


def last_step(spark: SparkSession, log: str) -> int:
    """The number of the last entry in one of the checkpoint's logs, or -1."""
    names = (PurePosixPath(file.uri).name for file in list_files(spark, escape_glob(log)) or ())
    return max((int(found[1]) for name in names if (found := re.fullmatch(r"(\d+)(\.compact)?", name))), default=-1)


def has_written(spark: SparkSession, output: str, step: int | str) -> bool:
    """`step` may be a glob. Spark lists nothing in a sink's log, but does tell whether a name is there."""
    return list_files(spark, f"{escape_glob(output)}/_spark_metadata/{{{step},{step}.compact}}") is not None


def lost_parts(spark: SparkSession, output: str, last: int) -> set[str]:
    """Those of the steps up to `last` that are gone, or have another size than they had."""
    present = f"{escape_glob(output)}/part-*"
    # Spark reads the folder by its log, and a glob by what is there.
    lost = list_names(spark, escape_glob(output)) - list_names(spark, present)
    if lost or not (log := open_path(spark, f"{output}/_spark_metadata")):
        return lost
    sizes = {PurePosixPath(file.uri).name: file.size for file in list_files(spark, present) or ()}
    for step in range(last, -1, -1):
        is_compact = (log / f"{step}.compact").exists()  # It repeats all the steps before it.
        entry = log / (f"{step}.compact" if is_compact else str(step))
        for part in _parsed(entry.read_bytes().decode().splitlines()):
            if sizes.get(name := PurePosixPath(part["path"]).name, 0) != part["size"]:
                lost.add(name)
        if is_compact:
            break
    return lost


def files_read(spark: SparkSession, checkpoint: str, step: int) -> dict[str, int]:
    """The input files of the steps up to `step`, with the times at which they had been modified."""
    if step < 0 or last_step(spark, f"{checkpoint}/sources/0") < 0:  # A Delta table keeps no such log.
        return {}
    offset = _entries(spark, f"{checkpoint}/offsets/{step}")[-1]["logOffset"]
    entries = _entries(spark, f"{checkpoint}/sources/0")
    return {unquote_uri(entry["path"]): entry["timestamp"] for entry in entries if entry["batchId"] <= offset}


def _entries(spark: SparkSession, log: str) -> list[dict[str, Any]]:
    return _parsed(line for (line,) in spark.read.text(escape_glob(log)).collect())


def _parsed(lines: Iterable[str]) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines if line.startswith("{")]
