"""The factories whose models read a text once: labels, entities and vectors."""

from typing import Unpack

from sparkinfer.models.source import ModelName
from sparkinfer.options import CommonOptions
from sparkinfer.runner.job import plan
from sparkinfer.spark.udf import ModelUdf, as_udf
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Aggregation, Ner


def classification_udf(
    model: ModelName, top_k: int | None = None, **options: Unpack[CommonOptions]
) -> ModelUdf:
    """A UDF from a text, or a pair of texts, to `struct<label, score>`.

    Args:
        model: A Hub name or a folder.
        top_k: Adds the field `scores`, with this many labels, best first.
    """
    return as_udf(plan(Classification, model, options, top_k=top_k))


def ner_udf(
    model: ModelName, aggregation: Aggregation = "first", **options: Unpack[CommonOptions]
) -> ModelUdf:
    """A UDF from a text to `array<struct<word, entity_group, score, start, end>>`.

    Args:
        model: A Hub name or a folder.
        aggregation: "first", "average" and "max" label whole words. "simple" labels tokens and joins them,
            and "none" gives each token apart.
    """
    return as_udf(plan(Ner, model, options, aggregation=aggregation))


def embedding_udf(model: ModelName, prompt: str | None = None, **options: Unpack[CommonOptions]) -> ModelUdf:
    """A UDF from a text to its vector, an `array<float>`.

    Args:
        model: A Hub name or a folder.
        prompt: Text to put before each row, such as "query: ", or the name of a prompt that the model
            declares. The default is the model's default prompt, if it has one.
    """
    return as_udf(plan(Embedding, model, options, prompt=prompt))
