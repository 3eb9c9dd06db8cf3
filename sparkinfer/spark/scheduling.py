"""Shapes a DataFrame's plan for a model: evaluated once, on enough partitions, with the GPUs shared."""

import math
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from pyspark.sql import Column, DataFrame, SparkSession, functions

from sparkinfer.errors import OptionError
from sparkinfer.logs import warn_once
from sparkinfer.options import check_positive
from sparkinfer.spark.session import is_connect, is_local, setting

_PARTITIONS_PER_SLOT = 3
_UNLIMITED = 2**31 - 1
_EXECUTOR_GPUS, _TASK_GPUS = "spark.executor.resource.gpu.amount", "spark.task.resource.gpu.amount"

# Two equal profiles that were built apart clash when they meet in one stage.
_profiles: WeakKeyDictionary[object, dict[int, Any]] = WeakKeyDictionary()


def with_inference(df: DataFrame, name: str, expression: Column, tasks_per_gpu: int | None = None) -> DataFrame:
    """`withColumn` for a model: lazy, and evaluated once a row under later filters, joins and explodes.

    Args:
        df: The rows.
        name: The column to add or replace.
        expression: A model's UDF, called on columns.
        tasks_per_gpu: How many tasks of this stage share each GPU. Needs Spark 4 and a cluster.
    """
    check_positive(tasks_per_gpu=tasks_per_gpu)
    if not type(expression).__name__.endswith("Column"):
        raise OptionError("expression must be a column: call the UDF, as in udf('text').")
    # Spark copies a plain expression into each later filter, but never moves one through a generator.
    result = df.withColumn(name, functions.explode(functions.array(expression)))
    if tasks_per_gpu is None:
        return result
    session = df.sparkSession
    if obstacle := _profile_obstacle(session):
        warn_once(
            "tasks_per_gpu",
            f"tasks_per_gpu has no effect, because {obstacle}. Set {_TASK_GPUS}={1 / tasks_per_gpu:.4g} and "
            f"{_EXECUTOR_GPUS} in the cluster's configuration instead.",
        )
        return result
    profile = _profile(session, tasks_per_gpu)
    if df.isStreaming:
        return result.mapInArrow(lambda batches: batches, result.schema, profile=profile)

    def no_rows(batches: Iterator[Any]) -> Iterator[Any]:
        yield from (batch for batch in batches if False)

    # A profile applies to its whole stage. Carried by an empty branch, it copies no row and hinders no filter.
    return result.union(session.range(0, 1, 1, 1).mapInArrow(no_rows, result.schema, profile=profile))


def rebalance(df: DataFrame) -> DataFrame:
    """Repartitions to three times the tasks that the cluster runs at once, if there are too few partitions."""
    slots = _task_slots(df.sparkSession)
    return df if _known_partitions(df) >= slots else df.repartition(_PARTITIONS_PER_SLOT * slots)


def _profile_obstacle(session: SparkSession) -> str | None:
    if int(session.version.partition(".")[0]) < 4:
        return "Spark 3 does not share a GPU through a profile"
    if is_local(session):
        return "local mode has no resource profiles"
    return None if _numeric_setting(session, _EXECUTOR_GPUS) else "the executors declare no GPUs"


def _profile(session: SparkSession, tasks_per_gpu: int) -> Any:
    from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

    profiles = _profiles.setdefault(session if is_connect(session) else session.sparkContext, {})
    if tasks_per_gpu not in profiles:
        cpus, cores = (
            _numeric_setting(session, "spark.task.cpus") or 1,
            _numeric_setting(session, "spark.executor.cores"),
        )
        if cores:  # Each task needs a core as well.
            cpus = max(min(cpus, cores // (tasks_per_gpu * _numeric_setting(session, _EXECUTOR_GPUS))), 1)
        # Rounded down, or six sixths would come to more than one GPU.
        requests = TaskResourceRequests().cpus(int(cpus)).resource("gpu", math.floor(1e4 / tasks_per_gpu) / 1e4)
        profiles[tasks_per_gpu] = ResourceProfileBuilder().require(requests).build
    return profiles[tasks_per_gpu]


def _task_slots(session: SparkSession) -> int:
    """The tasks that run at once, on the executors that are up or that the configuration promises."""
    if is_connect(session):  # A range has as many partitions as the cluster has cores.
        cores = session.range(1 << 16).select(functions.spark_partition_id()).distinct().count()
    else:
        cores = session.sparkContext.defaultParallelism
    executor_cores = _numeric_setting(session, "spark.executor.cores")
    scales = setting(session, "spark.dynamicAllocation.enabled") == "true"
    max_executors = _numeric_setting(session, "spark.dynamicAllocation.maxExecutors")
    promised = max(
        _numeric_setting(session, "spark.executor.instances"),
        max_executors if scales and max_executors != _UNLIMITED else 0,
        _numeric_setting(session, "spark.databricks.clusterUsageTags.clusterMaxWorkers"),
        _numeric_setting(session, "spark.databricks.clusterUsageTags.clusterWorkers"),
        _numeric_setting(session, "spark.cores.max") // executor_cores if executor_cores else 0,
    )
    running = cores // executor_cores if executor_cores else _running_executors(session)
    executors = 1 if is_local(session) else max(promised, running, 1)
    total = cores if is_local(session) else max(executors * (executor_cores or cores // max(running, 1)), cores)
    slots = total // (_numeric_setting(session, "spark.task.cpus") or 1)
    if gpus := _numeric_setting(session, _EXECUTOR_GPUS):
        slots = min(slots, executors * math.floor(gpus / (_numeric_setting(session, _TASK_GPUS) or 1)))
    return max(int(slots), 1)


def _running_executors(session: SparkSession) -> int:
    if is_connect(session):
        return 0
    return len(session.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) - 1


def _known_partitions(df: DataFrame) -> int:
    """As far as can be told without running any part of the query."""
    if df.isStreaming:
        return 0
    if is_connect(df.sparkSession):
        # Spark spreads a scan's files over at least as many partitions as it has cores.
        return len(df.inputFiles())
    plan = df._jdf.queryExecution().executedPlan()
    if plan.nodeName() != "AdaptiveSparkPlan":
        return int(df.rdd.getNumPartitions())
    # Asking an adaptive plan would run its shuffles. Only a count that the user fixed is sure.
    top = df._jdf.queryExecution().optimizedPlan()
    while top.nodeName() in ("Project", "Filter"):
        top = top.child()
    return int(top.numPartitions()) if top.nodeName().startswith("Repartition") else 0


def _numeric_setting(session: SparkSession, name: str) -> float:
    return float(setting(session, name) or 0)
