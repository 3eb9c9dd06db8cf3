"""What a UDF has done so far."""

from sparkinfer.errors import OptionError
from sparkinfer.runner.counters import Counters
from sparkinfer.spark.udf import ModelUdf


def metrics(udf: ModelUdf) -> Counters:
    """The counts of every finished task that ran `udf`. Print them, or log `.numbers()` to MLflow."""
    if not hasattr(udf, "model_info"):
        raise OptionError("metrics takes the UDF that a sparkinfer factory returned.")
    return udf.channel.total()
