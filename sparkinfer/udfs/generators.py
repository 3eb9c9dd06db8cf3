"""The factories whose models write text."""

from typing import Unpack

from sparkinfer.models.source import ModelName
from sparkinfer.options import GeneratingOptions
from sparkinfer.runner.job import plan
from sparkinfer.spark.udf import ModelUdf, as_udf
from sparkinfer.tasks.translation import Translation


def translation_udf(
    model: ModelName,
    source_lang: str | None = None,
    target_lang: str | None = None,
    *,
    prefix: str | None = None,
    **options: Unpack[GeneratingOptions],
) -> ModelUdf:
    """A UDF that translates a text sentence by sentence, and keeps its line breaks.

    Args:
        model: A Hub name or a folder.
        source_lang: An ISO code, or the model's own. Without it, the UDF takes each row's language as a
            second column, which a model with one source language does not need.
        target_lang: Likewise. A model with one target language does not need it.
        prefix: The instruction to put before each sentence, for a model that declares no languages.
    """
    return as_udf(
        plan(Translation, model, options, source_lang=source_lang, target_lang=target_lang, prefix=prefix)
    )
