"""Saves a UDF as an MLflow model, and is that model's loader."""

import inspect
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import schema as types
from pyspark import TaskContext

from sparkinfer.backends.registry import BACKENDS
from sparkinfer.errors import OptionError
from sparkinfer.models.filesystem import node_folder
from sparkinfer.models.registry import LOADER
from sparkinfer.options import OnError
from sparkinfer.runner import saving
from sparkinfer.runner.elements import array_type
from sparkinfer.runner.job import Job
from sparkinfer.runner.rows import result_type
from sparkinfer.runner.runner import Runner
from sparkinfer.spark.delivery import PACKAGE
from sparkinfer.spark.model_udf import batch_results, job_of, task_runner
from sparkinfer.spark.prompt_columns import cast_to_string
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.prompts import Conversation

_RESULT, _MESSAGES = "result", "messages"
# Our own code goes inside the model: the name sparkinfer on PyPI is another project's.
_REQUIREMENTS = [
    *("ctranslate2", "filelock", "huggingface-hub", "langcodes", "linkify-it-py", "markdown-it-py", "numba", "numpy"),
    *("packaging", "pandas", "phonenumbers", "protobuf", "psutil", "pyarrow", "pyspark", "python-stdnum"),
    *("regex", "safetensors", "sentencepiece", "sentencex", "tokenizers", "torch", "transformers"),
    *("jinja2", "llguidance"),
]
_BY_MEDIUM = {"image": ["pillow"], "audio": ["av"]}
_SCALARS = {
    "string": "string",
    "float": "float",
    "double": "double",
    "int32": "integer",
    "int64": "long",
    "bool": "boolean",
    "binary": "binary",
}


def log_model(udf: ModelUdf, name: str, *, pairs: bool = False, conversations: bool = False, **keywords: Any) -> Any:
    """Logs the model's weights, its options and its signature to the active run, and returns MLflow's ModelInfo.

    Args:
        udf: What one of the model factories returned.
        name: The model's name within the run.
        pairs: For a UDF that takes one column or two, whether the model is to take two.
        conversations: For `generation_udf`, whether it is to take a column `messages` in place of `text`.
        keywords: For `mlflow.pyfunc.log_model`, such as `registered_model_name`.
    """
    job = job_of(udf)
    if pairs and job.array_depth:
        raise OptionError("each(udf) takes one column of arrays. Leave pairs out.")
    if conversations and (job.task().also_reads != "conversations" or job.array_depth):
        raise OptionError("Only generation_udf with a chat model and no template takes conversations. Leave it out.")
    needed = (
        _REQUIREMENTS
        + list(BACKENDS[job.backend].requirements if job.backend else ())
        + _BY_MEDIUM.get(job.task().spec.medium, [])
    )
    naming = "name" if "name" in inspect.signature(mlflow.pyfunc.log_model).parameters else "artifact_path"
    with tempfile.TemporaryDirectory(dir=node_folder()) as temporary:
        saving.save(job, Path(temporary, "job"), always_weights=True)
        ours: dict[str, Any] = {
            naming: name,
            "loader_module": LOADER,
            "data_path": str(Path(temporary, "job")),
            "code_paths": [str(PACKAGE), *keywords.pop("code_paths", [])],
            "signature": _signature(job, pairs, conversations),
            "pip_requirements": [*map(_pinned, needed), *keywords.pop("extra_pip_requirements", [])],
        }
        return mlflow.pyfunc.log_model(**ours | keywords)


class _Model:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._running: tuple[int, Runner] | None = None

    def _runner(self) -> Runner:
        """`spark_udf` calls for each batch. Within a task, seeded rows must go on from where the last batch ended."""
        context = TaskContext.get()
        if context is None:
            return task_runner(self._job)
        if self._running is None or self._running[0] != context.taskAttemptId():
            self._running = context.taskAttemptId(), task_runner(self._job)
        return self._running[1]

    def predict(self, model_input: pd.DataFrame, params: object = None) -> pd.DataFrame:
        runner = self._runner()
        names = [name for name in runner.task.signatures[-1] if name in model_input] or [_MESSAGES]
        columns = [model_input[name].astype(object).where(model_input[name].notna(), None).tolist() for name in names]
        if runner.task.also_reads == "any type" and not self._job.array_depth:
            columns = [cast_to_string(pa.array(column), from_pandas=True).to_pylist() for column in columns]
        elif names == [_MESSAGES]:
            columns = [[None if messages is None else Conversation.of(messages) for messages in columns[0]]]
        if self._job.array_depth:
            results = pa.concat_arrays(list(batch_results(runner, [pa.array(columns[0], from_pandas=True)], ())))
        else:
            results = runner.run(*columns)
        values = results.to_pylist()
        if TaskContext.get():
            show = partial(_with_failure_shown, kind=runner.task.result_type, on_error=self._job.options.on_error)
            rows = zip(values, *columns, strict=True)
            values = [_where_given(show, self._job.array_depth, *row) for row in rows]
            values = [_without_null_arrays(value, results.type) for value in values]
        return pd.DataFrame({_RESULT: pd.Series(values, model_input.index, dtype=object)})


def _where_given(change: Callable[[Any], Any], depth: int, result: Any, *inputs: Any) -> Any:
    """`result`, changed wherever its inputs are not null, within this many levels of arrays."""
    if any(value is None for value in inputs):
        return result
    if not depth:
        return change(result)
    return [_where_given(change, depth - 1, *element) for element in zip(result, *inputs, strict=True)]


def _with_failure_shown(value: Any, kind: pa.DataType, on_error: OnError) -> Any:
    """A list that failed gets one item of nulls. Left empty, it would say that the text has no entities to mask."""
    if on_error == "report":
        return value | {"result": _with_failure_shown(value["result"], kind, "null")}
    return [None] if value is None and pa.types.is_list(kind) and pa.types.is_struct(kind.value_type) else value


def _without_null_arrays(value: Any, kind: pa.DataType) -> Any:
    """`spark_udf` fails the whole job on a null struct, and on a null array of structs or of arrays."""
    if pa.types.is_struct(kind):
        return {field.name: _without_null_arrays((value or {}).get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind) and pa.types.is_nested(kind.value_type):
        return [_without_null_arrays(item, kind.value_type) for item in value or []]
    return value


def _load_pyfunc(data_path: str) -> _Model:
    """Runs on executors and in serving containers, whose home folder may not be writable."""
    return _Model(saving.load(Path(data_path), cache_dir=node_folder()))


def _signature(job: Job, pairs: bool, conversations: bool) -> ModelSignature:
    task = job.task()
    # MLflow would refuse a null array, spell a null element "None", and strip the zeros from the end of a file.
    kind = types.AnyType() if job.array_depth else task.reads
    result = array_type(result_type(task, job.options.on_error), job.array_depth)
    if task.also_reads == "any type" and not job.array_depth:
        kind = types.AnyType()
    # No column is optional: `spark_udf` would fill a missing one with nulls, which make every result null.
    inputs = [types.ColSpec(kind, name) for name in task.signatures[-1 if pairs else 0]]
    if conversations:
        message = pa.struct([("role", pa.string()), ("content", pa.string())])
        inputs = [types.ColSpec(_mlflow_type(pa.list_(message)), _MESSAGES)]
    # Only within a struct does `spark_udf` keep a result as it is.
    output = types.ColSpec(_mlflow_type(pa.struct([(_RESULT, result)])), "output")
    return ModelSignature(types.Schema(list(inputs)), types.Schema([output]))


def _mlflow_type(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return types.Object([types.Property(f.name, _mlflow_type(f.type), required=False) for f in kind])
    if pa.types.is_list(kind):
        return types.Array(_mlflow_type(kind.value_type))
    if str(kind) not in _SCALARS:
        raise OptionError(f"An MLflow signature has no {kind}. Give the UDF a schema without it.")
    return types.DataType[_SCALARS[str(kind)]]


def _pinned(package: str) -> str:
    try:
        return f"{package}=={version(package).partition('+')[0]}"
    except PackageNotFoundError:  # A driver without a GPU may lack TensorRT.
        return package
