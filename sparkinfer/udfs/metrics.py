"""What a UDF has done so far."""

from sparkinfer.runner.counters import Counters
from sparkinfer.spark.udf import ModelUdf


def metrics(udf: ModelUdf) -> Counters:
    """The counts of every finished task that ran `udf`."""
    return udf.meter.total()
