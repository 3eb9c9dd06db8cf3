"""The factories whose models read a text once: labels, entities, answers, vectors and pieces.

In each, `model` is a Hub name, a folder, an MLflow URI, or a pipeline or model in memory. Images and
recordings are the bytes of their files, in a binary column.
"""

from collections.abc import Sequence
from typing import Unpack

from sparkinfer.models.source import ModelName
from sparkinfer.options import CommonOptions, default
from sparkinfer.runner.job import plan
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.chunking import Chunking
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Aggregation, Ner
from sparkinfer.tasks.question_answering import QuestionAnswering
from sparkinfer.tasks.rerank import Rerank
from sparkinfer.tasks.vectors import PoolingMode
from sparkinfer.tasks.zero_shot import HYPOTHESIS, ZeroShot


def classification_udf(
    model: ModelName, top_k: int | None = default(None), **options: Unpack[CommonOptions]
) -> ModelUdf:
    """A UDF from a text, a pair of texts, an image or a recording to `struct<label, score>`.

    Args:
        top_k: Adds the field `scores`, with this many labels, best first.
    """
    return as_udf(plan(Classification, model, options, top_k=top_k))


def ner_udf(
    model: ModelName,
    aggregation: Aggregation = default("first"),
    *,
    ignore_labels: Sequence[str] = default(("O",)),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a text to `array<struct<word, entity_group, score, start, end>>`.

    Args:
        aggregation: "first", "average" and "max" label whole words. "simple" labels tokens and joins them,
            and "none" gives each token apart.
        ignore_labels: The labels that mark no entity.
    """
    return as_udf(plan(Ner, model, options, aggregation=aggregation, ignore_labels=ignore_labels))


def embedding_udf(
    model: ModelName,
    prompt: str | None = default(None),
    *,
    normalize: bool | None = default(None),
    dimensions: int | None = default(None),
    pooling: PoolingMode | None = default(None),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a text or an image to its vector, an `array<float>`. CLIP's kind takes either.

    Args:
        prompt: Text to put before each row, such as "query: ", or the name of a prompt that the model
            declares. The default is the model's default prompt, if it has one.
        normalize: Whether vectors have a length of 1, after any cut. The default is what the model declares.
        dimensions: Keeps this many of each vector's first numbers.
        pooling: How the tokens' vectors become one, in place of what the model declares.
    """
    arguments = {"normalize": normalize, "dimensions": dimensions, "pooling": pooling}
    return as_udf(plan(Embedding, model, options, prompt=prompt, **arguments))


def zero_shot_udf(
    model: ModelName,
    labels: Sequence[str] | None = default(None),
    *,
    multi_label: bool = default(False),
    hypothesis_template: str = default(HYPOTHESIS),
    top_k: int | None = default(None),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a text or an image to the best of `labels`, as `struct<label, score>`.

    A text needs a model of entailment, and an image one of CLIP's kind.

    Args:
        labels: The names to choose among.
        multi_label: Scores each label alone, and adds the field `scores` with all of them.
        hypothesis_template: The sentence that the text should entail, with `{}` for the label. For an image
            the default is "This is a photo of {}."
        top_k: Adds the field `scores`, with this many labels, best first.
    """
    arguments = {"multi_label": multi_label, "hypothesis_template": hypothesis_template, "top_k": top_k}
    return as_udf(plan(ZeroShot, model, options, labels=labels, **arguments))


def question_answering_udf(
    model: ModelName,
    *,
    max_answer_len: int = default(15),
    handle_impossible_answer: bool = default(False),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a question and a context to `struct<answer, score, start, end>`.

    Args:
        max_answer_len: The longest answer, in tokens.
        handle_impossible_answer: Gives an empty answer where the model finds that likelier than any span.
    """
    arguments = {"max_answer_len": max_answer_len, "handle_impossible_answer": handle_impossible_answer}
    return as_udf(plan(QuestionAnswering, model, options, **arguments))


def rerank_udf(model: ModelName, **options: Unpack[CommonOptions]) -> ModelUdf:
    """A UDF from a query and a document to a cross-encoder's score, a `float`."""
    return as_udf(plan(Rerank, model, options))


def chunk_udf(
    model: ModelName,
    max_tokens: int | None = default(None),
    overlap: int = default(0),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a text to `array<struct<text, start, end>>`: pieces that fit the model, cut at sentence ends.

    Args:
        max_tokens: The most tokens in a piece, special ones included. The default is the model's window.
        overlap: The most tokens that a piece repeats from the end of the one before.
    """
    return as_udf(plan(Chunking, model, options, max_tokens=max_tokens, overlap=overlap))
