"""The decoder's network, with sound for its source."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparkinfer.backends import cpu
from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.architectures import describe
from sparkinfer.backends.packed.decoder.cache import KeyValueCache
from sparkinfer.backends.packed.decoder.network import CachedContext, DecoderNetwork, Pass
from sparkinfer.backends.packed.decoder.operations import Lookup
from sparkinfer.backends.packed.decoder.whisper.spectrogram import Convolutions, Spectrogram
from sparkinfer.backends.packed.layers import patch_attention
from sparkinfer.backends.packed.layers.attention import SourceAttention
from sparkinfer.backends.packed.layers.attention_kernels import Layout, Pattern, by_length
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.models.prepared import Model
from sparkinfer.models.speech_spec import SpeechSpec
from sparkinfer.sequences import Array, Sequences
from sparkinfer.speech import sample_sound

_Attend = Callable[[Tensor, Tensor, Lookup, float], Tensor]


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
        self._state_attention: Sequence[_Attend] = ()
        if self.device.type == "cpu":
            self._use_cpu_kernels(model, weights)

    @property
    def keeps_only_states(self) -> bool:
        return bool(self._state_attention)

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

    def store_sources(self, hidden: Tensor, slots: Tensor, cache: KeyValueCache) -> None:
        if self._state_attention:  # The states take the place of the first layer's keys.
            self.operations.store(cache.keys[0], slots, hidden[: len(slots)].view(-1, *cache.keys.shape[2:]))
        else:
            super().store_sources(hidden, slots, cache)

    def context(self, work: Pass, cache: KeyValueCache) -> CachedContext:
        if not self._state_attention:
            return super().context(work, cache)
        context = _StateContext(work, cache, self._depths, self.operations)
        context.state_attention = self._state_attention
        return context

    def _use_cpu_kernels(self, model: Model, weights: Weights) -> None:
        from sparkinfer.backends.packed.decoder.whisper import cpu_attention

        config = model.spec.config
        head_size = config["d_model"] // config["encoder_attention_heads"]
        if not cpu_attention.suits(config["d_model"], head_size):
            return
        layers = describe(model.spec).stack.layers
        described = [layer for layer in layers if isinstance(layer, blueprint.Attention) and layer.reads_source]
        self._state_attention = [cpu_attention.StateAttention(layer, weights) for layer in described]
        if patch_attention.suits(weights, head_size, self.frames):
            self._source_kernels = dict.fromkeys(self._source_kernels, _among_frames)
        elif not (cpu.has_amx() and weights.dtype == torch.bfloat16):
            dense = partial(by_length, dense=cpu_attention.attend_densely)
            self._source_kernels = dict.fromkeys(self._source_kernels, dense)


def _among_frames(query: Tensor, key: Tensor, value: Tensor, layout: Layout, pattern: Pattern, one: bool) -> Tensor:
    """The kernel takes sequences of one length, so not the tokens that fill up a pass."""
    spare = len(query) % layout.longest
    query, key, value = (x[: len(x) - spare] for x in (query, key, value))
    return pad(patch_attention.among_patches(query, key, value, layout, pattern, one), (0, 0, 0, 0, 0, spare))


class _StateContext(CachedContext):
    state_attention: Sequence[_Attend]

    def attend_to_source(self, layer: SourceAttention, query: Tensor, one_query: bool) -> Tensor:
        assert self._work.source_lookup is not None
        attend = self.state_attention[self._depths[layer]]
        return attend(query, self._cache.keys[0].flatten(1), self._work.source_lookup, layer.pattern.scale)
