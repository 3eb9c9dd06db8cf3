"""The decoder's network, with sound for its source."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.whisper.spectrogram import Convolutions, Spectrogram
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.models.prepared import Model
from sparkinfer.models.speech_spec import SpeechSpec
from sparkinfer.sequences import Array, Sequences
from sparkinfer.speech import sample_sound


class WhisperNetwork(DecoderNetwork):
    """A source's tokens are the numbers of its frames, counted through all the sounds that `listen_to` was given.

    So the scheduler treats them as any source, and a sound's features are made only when its turn comes.
    """

    def __init__(
        self, model: Model, weights: Weights, vocabulary_precision: str, upload: Callable[[Array], Tensor]
    ) -> None:
        super().__init__(model, weights, vocabulary_precision, upload)
        self.frames: int = model.spec.config["max_source_positions"]
        self._spectrogram, self._convolutions = Spectrogram(model, self.device), Convolutions(weights)
        self.listen_to([sample_sound(SpeechSpec.read(model.folder).rate)])  # That of the model's sample logits.

    def listen_to(self, sounds: Sequence[Array]) -> Sequences:
        self._sounds = sounds
        return Sequences(np.arange(len(sounds) * self.frames, dtype=np.int32), np.full(len(sounds), self.frames))

    def embed_sources(self, sources: Sequences, ids: Tensor, position_ids: Tensor) -> Tensor:
        x = super().embed_sources(sources, position_ids, position_ids)  # The encoder's only table is of positions.
        # A shorter sequence only fills up the pass.
        for start in sources.starts[sources.lengths == self.frames].tolist():
            samples = self.upload(self._sounds[sources.ids[start] // self.frames])
            x[start : start + self.frames] += self._convolutions(self._spectrogram(samples))
        return x
