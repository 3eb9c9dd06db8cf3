"""The other ways to run a model on Spark, each as a UDF at its best batch size."""

import json
from functools import partial

import numpy as np
import pandas as pd
from pyspark.sql import functions as F

from benchmarks import experts
from benchmarks.cases import CASES
from benchmarks.recipes import SCHEMAS, recipe
from benchmarks.timing import fastest

BATCH_SIZES = {
    "summarization": (2, 6),
    "translation": (4, 16),
    **dict.fromkeys(("embedding", "mpnet", "modernbert"), (16, 32, 64)),
    "bart_mnli": (3, 12, 24),
    **dict.fromkeys(("generation", "flan"), (16, 64)),
    "t5_base": (4, 8),
    "bart_cnn": (1, 2),
    "chat": (4, 16),
}


def best_size(make, name, sizes, rows):
    """Found on one core of the driver. `make(name)` takes a size and columns."""
    return fastest({s: lambda r, s=s: make(name)(s, *map(list, zip(*r, strict=True))) for s in sizes}, rows)


def plain_udf(make, name, size):
    schema = SCHEMAS[CASES[name].factory]

    def run(*columns):
        results = make(name)(size, *(column.tolist() for column in columns))
        return pd.DataFrame(results) if schema.startswith("struct") else pd.Series(results)

    return F.pandas_udf(run, schema)


def expert_udfs(name, rows):
    factory, udfs = CASES[name].factory, {}
    if name in experts.CASE_NAMES:
        experts.convert(name)
        for label, openvino in {"expert": False, "OpenVINO": True}.items():
            if not (openvino and factory == "translation_udf"):
                make = partial(experts.expert, openvino=openvino)
                udfs[label] = plain_udf(make, name, best_size(make, name, experts.SIZES, rows))
        experts.expert.cache_clear()
    return udfs


def recipe_udfs(spark, name, rows, folder, wrappers):
    """The recipe's pipeline behind each wrapper. Where they cannot return its structs, they return JSON."""
    import mlflow.pyfunc
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import DataType

    size = best_size(recipe, name, BATCH_SIZES.get(name, (1, 4, 16)), rows)
    recipe.cache_clear()
    if not wrappers:
        return {"recipe": plain_udf(recipe, name, size)}
    schema = SCHEMAS[CASES[name].factory]
    nested = "struct" in schema
    schema = "string" if nested else schema

    def predict(*columns):
        results = recipe(name)(size, *(column.tolist() for column in columns))
        return np.array(list(map(json.dumps, results)) if nested else results)

    class Logged(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return predict(*(column for _, column in model_input.items()))

    # It counts a function's parameters to tell one column from two.
    function = (lambda a: predict(a)) if len(CASES[name].columns) == 1 else (lambda a, b: predict(a, b))
    mlflow.pyfunc.save_model(str(folder), python_model=Logged(), pip_requirements=[])
    return {
        "recipe": plain_udf(recipe, name, size),
        "predict_batch_udf": predict_batch_udf(lambda: function, return_type=DataType.fromDDL(schema), batch_size=4096),
        "spark_udf": mlflow.pyfunc.spark_udf(spark, str(folder), result_type=schema),
    }
