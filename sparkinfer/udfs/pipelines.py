"""The factory for any transformers pipeline."""

from collections.abc import Mapping
from typing import Any, Unpack

from pyspark.sql.types import DataType

from sparkinfer.errors import OptionError
from sparkinfer.models.pipeline_settings import languages_of
from sparkinfer.models.source import ModelName
from sparkinfer.options import CommonOptions, check_keywords, default, suggest
from sparkinfer.runner.job import plan
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.udf import ModelUdf, arrow_type
from sparkinfer.tasks.catalogue import BY_PIPELINE
from sparkinfer.tasks.inherited_arguments import with_pipeline_settings
from sparkinfer.tasks.pipeline import Pipeline, spell_schema


def pipeline_udf(
    task: str,
    model: ModelName,
    schema: DataType | str | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a text, or the bytes of an image or a recording, to the pipeline's output.

    A task that has a factory of its own here goes to that factory, and gives its result.

    Args:
        task: transformers' name for it, such as "image-classification" or "translation_en_to_fr".
        schema: The type of one row's output, for a task with no built-in one.
        parameters: The keywords to call the pipeline with, such as `{"top_k": 3}`.
    """
    languages = languages_of(task)
    own = BY_PIPELINE.get("translation" if languages else task)
    if own is None:
        for name in options.keys() - CommonOptions.__annotations__.keys():
            hint = suggest(name, CommonOptions.__annotations__)
            raise OptionError(f"Unknown option {name!r}. The pipeline's own settings go in parameters=. {hint}")
        spelt = spell_schema(arrow_type(schema)) if schema else default(None)
        parameters = default(None) if parameters is None else parameters
        return as_udf(plan(Pipeline, model, options, task=task, schema=spelt, parameters=parameters))
    if schema is not None:
        raise OptionError(f"{task} runs as {own.name}_udf, which has its own schema. Leave schema out.")
    check_keywords(options, own.keywords)
    return as_udf(plan(own, model, options, **with_pipeline_settings(own, languages | dict(parameters or {}), {})))
