"""The session that a command runs in."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pyspark.sql import SparkSession

from sparkinfer.logs import log
from sparkinfer.spark.session import active_session, get_session, setting

_LOSSLESS_SETTINGS = {
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # So that id=007 stays 007.
    "spark.sql.legacy.javaCharsets": "true",  # Spark 4 otherwise refuses cp1252 and most other encodings.
    # Other readers take Spark's default, INT96, for nanoseconds, which overflow outside the years 1678 to 2262.
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    # Spark 3 otherwise stops at a date before 1582, or a time before 1900.
    **{
        f"spark.sql.parquet.{kind}RebaseModeIn{way}": "CORRECTED"
        for kind in ("datetime", "int96")
        for way in ("Read", "Write")
    },
}


@contextmanager
def session(master: str | None, conf: dict[str, str], tables: bool) -> Iterator[SparkSession]:
    """A session that was already running is left running, with its settings as they were."""
    with ExitStack() as stack:
        spark = active_session()
        if spark is None:
            spark = _start(master, conf, tables)
            stack.callback(spark.stop)
            conf = {}
        for name, value in (_LOSSLESS_SETTINGS | conf).items():
            before = setting(spark, name)
            if name in conf or spark.conf.isModifiable(name):
                spark.conf.set(name, value)
                if before is None:
                    stack.callback(spark.conf.unset, name)
                else:
                    stack.callback(spark.conf.set, name, before)
        yield spark


def _start(master: str | None, conf: dict[str, str], tables: bool) -> SparkSession:
    if tables and "SPARK_REMOTE" not in os.environ:  # Spark's default catalogue ends with the process.
        conf = {"spark.sql.catalogImplementation": "hive"} | conf
    if log.isEnabledFor(logging.INFO):
        return get_session(master, **conf)
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
    # The JVM inherits this stderr, and would print a stack trace there for every error that we explain.
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return get_session(master, **conf)
    finally:
        os.dup2(saved, 2)
        os.close(saved)
