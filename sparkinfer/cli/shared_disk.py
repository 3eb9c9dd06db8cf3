"""Executors write a `file:` path each to its own disk, and Spark reports success wherever the parts have gone."""

import os
import tempfile
from pathlib import Path

from click import ClickException
from pyspark.sql import SparkSession, functions

from sparkinfer.cli.paths import for_display, local_path, target_of
from sparkinfer.models.filesystem import is_networked
from sparkinfer.spark.session import is_connect, is_local, setting


def check_shared(spark: SparkSession, uri: str) -> None:
    if (is_local(spark) and not is_connect(spark)) or not (path := local_path(target_of(spark, uri))):
        return
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    # An executor that has yet to start cannot be asked.
    may_grow = setting(spark, "spark.dynamicAllocation.enabled") == "true" and not is_local(spark)
    if (may_grow and not is_networked(folder)) or not _executors_see(spark, folder):
        raise ClickException(
            f"{for_display(uri)} is on this machine's disk, which the executors do not all share, so each would "
            "write to its own. Name a place that they share, such as hdfs:///..., s3a://... or a network mount."
        )


def _executors_see(spark: SparkSession, folder: Path) -> bool:
    with tempfile.NamedTemporaryFile(dir=folder, prefix="_sparkinfer_probe_") as probe:
        name = probe.name
        exists = functions.udf(lambda: os.access(name, os.F_OK), "boolean")
        # A range has a partition for each of the cluster's cores.
        return all(row[0] for row in spark.range(1 << 14).select(exists()).distinct().collect())
