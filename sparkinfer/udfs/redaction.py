"""The factory that masks personal data."""

from collections.abc import Sequence
from typing import Unpack

from sparkinfer.models.source import ModelName
from sparkinfer.options import CommonOptions, default
from sparkinfer.runner.job import plan
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.redaction import Redaction


def redaction_udf(
    model: ModelName | None = None,
    labels: Sequence[str] | str | None = default(None),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from a text to that text with its personal data replaced by labels, such as `[PER]` and `[EMAIL]`.

    A row that fails is null, unless `on_error` says otherwise.

    Args:
        model: An entity tagger. Without one, only EMAIL, PHONE, CARD, IBAN, IP and SSN are found.
        labels: Which of those, and of the model's, to mask. The default is all.
    """
    return as_udf(plan(Redaction, model, options, labels=labels))
