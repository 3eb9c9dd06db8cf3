"""A strict pass over each text file before Spark reads it.

Spark's readers replace bytes that they cannot decode, let an unclosed quote swallow the rows below it, and
ignore what follows a line's first JSON object, all in silence.
"""

import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from click import ClickException
from pyspark.sql import SparkSession, functions

from sparkinfer.cli.input_files import COMPRESSED
from sparkinfer.cli.paths import escape_glob, for_display, local_path

_UNDECODED = re.compile("[\udc80-\udcff]+")
_ADVICE = "Name its encoding, as in --encoding cp1252 (Excel on Windows) or --encoding utf-16."


def is_compressed(uri: str) -> bool:
    return PurePosixPath(uri).suffix in COMPRESSED


def lines(spark: SparkSession, uri: str, encoding: str) -> Iterator[str]:
    """The file's lines, with their ends."""
    wrong = f"{for_display(uri)} is not {encoding.upper()} text"
    with io.TextIOWrapper(_open(spark, uri), encoding, "surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(file, 1):
                if found := _UNDECODED.search(line):
                    seen = found[0][:4].encode(errors="surrogateescape").hex(" ").upper()
                    raise ClickException(f"{wrong}: line {number} has the bytes {seen}. {_ADVICE}")
                if number == 1 and "\0" in line:
                    raise ClickException(
                        f"{wrong}: line 1 has zero bytes, as UTF-16 does. {_ADVICE} If that is right, remove them."
                    )
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError as error:
            raise ClickException(f"{wrong}: {getattr(error, 'reason', error)}. {_ADVICE}") from None


def _open(spark: SparkSession, uri: str) -> IO[bytes]:
    if (path := local_path(uri)) and not is_compressed(uri):
        return path.open("rb")
    # Only Spark has the cluster's credentials and codecs.
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    raw = spark.read.text(escape_glob(uri), lineSep="\n").select(functions.col("value").cast("binary"))
    for number, (line,) in enumerate(raw.toLocalIterator()):
        copy.write(b"\n" + line if number else line)
    copy.seek(0)
    return copy


def java_encoding(name: str) -> str:
    """Java's name for one of Python's codecs."""
    return {"mac-roman": "MacRoman", "cp932": "MS932", "cp949": "MS949"}.get(name, re.sub("-(le|be)$", r"\1", name))
