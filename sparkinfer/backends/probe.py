"""A few real sentences, and what the source model makes of them: the check on every export, engine and int8 model."""

from dataclasses import replace

import numpy as np

from sparkinfer.backends.base import Placement, Setup
from sparkinfer.backends.packed import families
from sparkinfer.models.prepared import Model
from sparkinfer.sequences import Array, Sequences

_TEXTS = [
    "Although the council in Lisbon had promised Maria Santos an answer by March, nothing came until June.",
    "A dull, lifeless and badly acted film that I regret paying for.",
    "Siemens opened a plant near Toronto.",
    "What a wonderful day!",
]
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.1, "int8": 0.05}
"""The distance from the source model that each precision may have. Another model is about 1 away."""


def probe_batch(model: Model, window: int, pair: bool) -> Sequences:
    """Sequences of several lengths, longest first. With `pair`, the later half of each is typed as a second text."""
    before, after = model.card.tokenizer.single.specials
    rows = [before + ids[: window - len(before + after)] + after for ids in model.tokenizer.encode(_TEXTS).tolist()]
    rows.sort(key=len, reverse=True)
    batch = Sequences.of(rows)
    template = model.card.tokenizer.pair
    if not (template and template.text_types):
        return batch
    later = batch.positions() * 2 > batch.lengths.repeat(batch.lengths)
    return replace(batch, types=np.where(later & pair, *template.text_types[::-1]).astype(np.int32))


def in_float32(setup: Setup) -> tuple[str, Setup]:
    """The backend, and its setup, that runs the source model exactly and needs no GPU."""
    name = "transformers" if families.obstacle(setup.model.card) else "packed"
    return name, replace(setup, precision="float32", placement=Placement(None, setup.placement.threads))


def reference_outputs(setup: Setup, batch: Sequences) -> Array:
    from sparkinfer.backends.choice import load

    backend = load(*in_float32(setup), required=True)
    return np.concatenate([backend.start(batch.take(np.array([row])))() for row in range(len(batch))])


def distance(outputs: Array, expected: Array) -> float:
    if outputs.shape != expected.shape or not np.isfinite(outputs).all():
        return float("inf")
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))
