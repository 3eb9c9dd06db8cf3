"""The other ways to run a model on Spark, each as a UDF at its best batch size."""

import json
from functools import partial

import numpy as np
import pandas as pd
from pyspark import TaskContext
from pyspark.sql import functions as F

from benchmarks import chat_experts, experts
from benchmarks.cases import CASES
from benchmarks.recipes import SCHEMAS, recipe
from benchmarks.timing import fastest, seconds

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


def remembered(name, peer, tune):
    """Tuning takes minutes, so its outcome is kept between runs."""
    file = experts.FOLDER / f"{name}, {peer}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(tune()))
    return json.loads(file.read_text())


def plain_udf(make, name, size):
    schema = SCHEMAS[CASES[name].factory]

    def run(*columns):
        results = make(name)(size, *(column.tolist() for column in columns))
        return pd.DataFrame(results) if schema.startswith("struct") else pd.Series(results)

    return F.pandas_udf(run, schema)


def expert_udfs(name, rows, servers):
    """`servers` is an ExitStack, which stops those that the UDFs call."""
    makers, sizes = {}, experts.SIZES
    if name == "chat":
        kinds, sizes = {"expert": "float32", "CTranslate2 at int8": "int8"}, chat_experts.SIZES
        makers = {label: partial(chat_experts.static_prompt, compute_type=kind) for label, kind in kinds.items()}
    elif name in experts.CASE_NAMES:
        experts.convert(name)
        makers = {"expert": experts.expert}
        if CASES[name].factory == "translation_udf":
            makers["CTranslate2 at int8"] = partial(experts.expert, compute_type="int8")
        else:
            makers["OpenVINO"] = partial(experts.expert, openvino=True)
    udfs = {
        label: plain_udf(make, name, remembered(name, label, partial(best_size, make, name, sizes, rows)))
        for label, make in makers.items()
    }
    experts.expert.cache_clear()
    chat_experts.static_prompt.cache_clear()
    if name == "chat":
        for label, kind in {"llama.cpp": "F32", "llama.cpp at int8": "Q8_0"}.items():
            slots = remembered(name, label, partial(_best_slots, name, kind, [text for (text,) in rows]))
            ports = [servers.enter_context(chat_experts.llama_server(name, kind, slots)) for _ in range(2)]
            udfs[label] = _client_udf(name, ports)
    return udfs


def _best_slots(name, kind, texts):
    times = {}
    for slots in chat_experts.SIZES:
        with chat_experts.llama_server(name, kind, slots) as port:
            chat_experts.ask(name, port, texts[:slots])
            times[slots] = seconds(chat_experts.ask, name, port, texts[-max(chat_experts.SIZES) :])
    return min(times, key=times.get)


def _client_udf(name, ports):
    def run(texts):
        return pd.Series(chat_experts.ask(name, ports[TaskContext.get().partitionId()], texts.tolist()))

    return F.pandas_udf(run, "string")


def recipe_udfs(spark, name, rows, folder, wrappers):
    """The recipe's pipeline behind each wrapper. Where they cannot return its structs, they return JSON."""
    import mlflow.pyfunc
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import DataType

    size = remembered(name, "recipe", partial(best_size, recipe, name, BATCH_SIZES.get(name, (1, 4, 16)), rows))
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
