"""The factory for speech to text."""

from typing import Unpack

from sparkinfer.models.source import ModelName
from sparkinfer.options import CommonOptions, default
from sparkinfer.runner.job import plan
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.transcription import Transcription


def transcription_udf(
    model: ModelName,
    language: str | None = default(None),
    timestamps: bool = default(False),
    **options: Unpack[CommonOptions],
) -> ModelUdf:
    """A UDF from the bytes of a recording, or of a video with sound, to `struct<text, language>`.

    Args:
        language: The spoken one, as an ISO code or an English name. Without it, Whisper detects each recording's.
        timestamps: Whether to add `segments`, an array of `struct<text, start, end>` in seconds.
    """
    return as_udf(plan(Transcription, model, options, language=language, timestamps=timestamps))
