"""Whisper: BART's layers with their norms first, over frames of sound."""

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures import bart
from sparkinfer.backends.packed.blueprint import Blueprint, Embeddings, Vocabulary
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

CONVOLUTIONS = {"model.encoder.conv1": 1, "model.encoder.conv2": 2}
"""From the spectrogram to the frames, with their strides."""
_WORDS = ("model.decoder.embed_tokens", "proj_out")
_POSITIONS = "model.decoder.embed_positions"


def describe(spec: ModelSpec) -> Blueprint:
    if spec.output is not Output.TRANSCRIPT:
        raise Unsupported("the packed backend runs whisper only for transcription")
    # The encoder has no words: a frame looks up its position, and the sound is added to that.
    frames, words = Embeddings(("model.encoder.embed_positions",)), Embeddings(_WORDS, positions=_POSITIONS)
    return Blueprint(
        bart.stack(spec.config, "decoder", words),
        source_stack=bart.stack(spec.config, "encoder", frames),
        vocabulary=Vocabulary(_WORDS[::-1]),
    )
