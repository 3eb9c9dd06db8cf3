"""A UDF of values as a UDF of arrays."""

from dataclasses import replace

from sparkinfer.errors import OptionError
from sparkinfer.spark.model_udf import as_udf, job_of
from sparkinfer.spark.udf import ModelUdf


def each(udf: ModelUdf) -> ModelUdf:
    """A UDF from an array to the array of `udf`'s results, element by element.

    The elements of many rows are batched together. `metrics` counts them as rows, and gives one total for both UDFs.

    Args:
        udf: What a factory returned, if it can be called on one column.
    """
    job = job_of(udf)
    task = job.task()
    if task.signatures and 1 not in map(len, task.signatures):
        raise OptionError(
            f"each takes a UDF of one column, and this {task.name} UDF takes ({', '.join(task.signatures[0])}). "
            "Explode the array, and call the UDF on its rows."
        )
    return as_udf(replace(job, array_depth=job.array_depth + 1), udf.channel)
