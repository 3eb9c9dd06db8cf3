"""The factories whose models write text."""

from collections.abc import Sequence
from typing import Any, Unpack

from sparkinfer.models.source import ModelName
from sparkinfer.options import Default, GeneratingOptions, default
from sparkinfer.runner.job import plan
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.schemas import Schema, as_json_schema
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.rich_text.keep import Keep, keep_as_json
from sparkinfer.tasks.summarization import Summarization
from sparkinfer.tasks.translation import Translation


def translation_udf(
    model: ModelName,
    source_lang: str | None = default(None),
    target_lang: str | None = default(None),
    *,
    prefix: str | None = default(None),
    keep: Keep | None = default(None),
    **options: Unpack[GeneratingOptions],
) -> ModelUdf:
    """A UDF that translates a text sentence by sentence, and keeps its layout and markup.

    Links, paths, placeholders, code, emoji and what the model cannot spell come through unchanged.

    Args:
        source_lang: An ISO code, or the model's own. Without it, the UDF takes each row's language as a
            second column, which a model with one source language does not need.
        target_lang: Likewise. A model with one target language does not need it.
        prefix: The instruction to put before each sentence, for a model that declares no languages.
        keep: More that must not change: terms, which match whole words in their own case, and compiled patterns.
    """
    saved_keep = keep if keep is None or isinstance(keep, Default) else keep_as_json(keep)
    languages = {"source_lang": source_lang, "target_lang": target_lang}
    return as_udf(plan(Translation, model, options, **languages, prefix=prefix, keep=saved_keep))


def summarization_udf(
    model: ModelName, *, prefix: str | None = default(None), **options: Unpack[GeneratingOptions]
) -> ModelUdf:
    """A UDF from a text to its summary. A text longer than the window is summarised in parts.

    Args:
        prefix: The instruction to put before each text. The default is the one that the model declares.
    """
    return as_udf(plan(Summarization, model, options, prefix=prefix))


def generation_udf(
    model: ModelName,
    *,
    system: str | None = default(None),
    template: str | None = default(None),
    choices: Sequence[str] | None = default(None),
    schema: Schema | None = default(None),
    stop: str | Sequence[str] | None = default(None),
    seed: int | None = default(None),
    usage: bool = default(False),
    chat: bool | None = default(None),
    chat_options: dict[str, Any] | None = default(None),
    **options: Unpack[GeneratingOptions],
) -> ModelUdf:
    """A UDF from a prompt, or from a conversation, to the model's answer. It is greedy unless `do_sample=True`.

    Args:
        system: The system message.
        template: The prompt, with `{fields}`. The UDF takes a column for each, in the order of first appearance.
        choices: The answer is one of these, as `struct<label, score>`.
        schema: The answer is this struct: DDL, a `StructType`, a JSON Schema or a Pydantic class.
        stop: Strings that end the text, and are left out of it.
        seed: For sampling. Rows draw apart, and a retried task draws the same again.
        usage: Whether to give `struct<result, input_tokens, output_tokens>`.
        chat: Whether to send the prompt as a user's message. The default is to, if the model has a chat template.
        chat_options: Arguments of the chat template. `enable_thinking` is off unless it is given.
    """
    saved_schema = schema if schema is None or isinstance(schema, Default) else as_json_schema(schema)
    prompt = {"system": system, "template": template, "chat": chat, "chat_options": chat_options}
    answer = {"choices": choices, "schema": saved_schema, "stop": stop, "seed": seed, "usage": usage}
    return as_udf(plan(Generation, model, options, **prompt, **answer))
