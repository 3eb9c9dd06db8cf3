"""A few inputs, on which every export, engine and narrow precision is checked against the source model."""

from dataclasses import replace

import numpy as np

from sparkinfer.models.image_processor import sample_images
from sparkinfer.models.prepared import Model
from sparkinfer.models.sound_processor import sample_sound
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tensors import Tensors

TEXTS = [
    "Although the council in Lisbon had promised Maria Santos an answer by March, nothing came until June.",
    "A dull, lifeless and badly acted film that I regret paying for.",
    "Siemens opened a plant near Toronto.",
    "What a wonderful day!",
]
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.1, "int8": 0.05}
"""The distance from the source model that each precision may have. Another model is about 1 away."""


def probe_batch(model: Model, window: int, pair: bool) -> Sequences:
    """Sequences of several lengths, longest first. With `pair`, the later half of each is typed as a second text."""
    before, after = model.spec.tokenizer.single.specials
    rows = [before + ids[: window - len(before + after)] + after for ids in model.tokenizer.encode(TEXTS).tolist()]
    rows.sort(key=len, reverse=True)
    if model.spec.pads_to_window:
        rows = [row + [model.spec.pad_id] * (window - len(row)) for row in rows]
    batch = Sequences.of(rows)
    template = model.spec.tokenizer.pair
    if not (template and template.text_types):
        return batch
    later = batch.positions() * 2 > batch.lengths.repeat(batch.lengths)
    return replace(batch, types=np.where(later & pair, *template.text_types[::-1]).astype(np.int32))


def probe_media(model: Model) -> Tensors:
    """Made-up images, or a made-up sound."""
    if model.spec.medium == "image":
        return Tensors.of_rows(list(map(model.image_processor, sample_images())))
    return Tensors.of_rows([model.sound_processor(sample_sound(model.sound_processor.rate))])


def distance(outputs: Array, expected: Array) -> float:
    if outputs.shape != expected.shape or not np.isfinite(outputs).all():
        return float("inf")
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))
