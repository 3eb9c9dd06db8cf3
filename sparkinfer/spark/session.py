"""The Spark session: starting one on a fresh machine, and reaching the one that runs."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import pyspark
from pyspark.sql import SparkSession

from sparkinfer.errors import SparkInferError


def get_session(master: str | None = None, **conf: str) -> SparkSession:
    """The running session, or a new one. Under spark-submit, leave `master` out."""
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(Path(home, "bin", "java") if home else "java"):
        found = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no java on the PATH"
        raise SparkInferError(
            f"Spark needs Java 17 or later, and {found}. Install it with `apt install openjdk-17-jre-headless` "
            "or `brew install openjdk@17`, or set JAVA_HOME."
        )
    builder = SparkSession.builder.config(map=dict(conf))
    session = (builder.master(master) if master else builder).getOrCreate()
    share_interpreter()
    return session


def active_context() -> Any:
    """The SparkContext. None before the session starts, and under Spark Connect."""
    return getattr(getattr(pyspark, "SparkContext", None), "_active_spark_context", None)


def share_interpreter() -> None:
    """Local workers get the driver's Python. Spark's default, the python3 on the PATH, may lack our packages."""
    context = active_context()
    if context and context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable
