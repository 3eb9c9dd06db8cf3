"""The Spark session: starting one on a fresh machine, and asking the one that runs, classic or Connect."""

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
    started = any(name in os.environ for name in ("SPARK_REMOTE", "PYSPARK_GATEWAY_PORT"))
    if not started and not shutil.which(Path(home, "bin", "java") if home else "java"):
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


def active_session() -> SparkSession | None:
    try:
        return SparkSession.active()
    except Exception:  # Its class differs between versions.
        return None


def is_connect(session: SparkSession) -> bool:
    return ".connect." in type(session).__module__


def setting(session: SparkSession, name: str) -> str | None:
    """None where it is not set, and where a serverless cluster hides it."""
    try:
        return session.conf.get(name, None)
    except pyspark.errors.PySparkException:
        return None


def is_local(session: SparkSession) -> bool:
    """Whether tasks run in the driver's own JVM."""
    return (setting(session, "spark.master") or "").partition("[")[0] == "local"


def share_interpreter() -> None:
    """Local workers get the driver's Python. Spark's default, the python3 on the PATH, may lack our packages."""
    context = active_context()
    if context and context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable
