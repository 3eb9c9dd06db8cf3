"""A generating model's passes: over the source, over a prompt, and a step. Each leaves its keys in the cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.architectures import describe
from sparkinfer.backends.packed.decoder.cache import KeyValueCache, slot_bytes
from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.decoder.vocabulary import Vocabulary
from sparkinfer.backends.packed.layers.attention import Context, SelfAttention, SourceAttention
from sparkinfer.backends.packed.layers.attention_kernels import Layout
from sparkinfer.backends.packed.layers.feed_forward import FeedForward
from sparkinfer.backends.packed.layers.packed_context import PackedContext, choose_kernels, rounded_up
from sparkinfer.backends.packed.layers.stack import Stack
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.models.prepared import Model
from sparkinfer.sequences import Array, Sequences


class Pass(NamedTuple):
    """Tokens on their way through the decoder."""

    tokens: Tensor
    """Its rows: each token's id, its row in the positions' table, its place in its sequence, and its slot."""
    lookups: list[Lookup]
    source_lookup: Lookup | None = None


class DecoderNetwork:
    def __init__(
        self, model: Model, weights: Weights, vocabulary_precision: str, upload: Callable[[Array], Tensor]
    ) -> None:
        blueprint = describe(model.spec)
        assert blueprint.vocabulary is not None
        self.device, self.upload = weights.device, upload
        self._stack = Stack(blueprint.stack, weights)
        self._source_stack = Stack(blueprint.source_stack, weights) if blueprint.source_stack else None
        self._source_kernels = choose_kernels(filter(None, [self._source_stack]), weights)
        own = [layer for layer in self._stack.layers if isinstance(layer, SelfAttention)]
        self._source_layers = [layer for layer in self._stack.layers if isinstance(layer, SourceAttention)]
        # A source token and a written token never have the same slot, so both kinds of layer count from 0.
        self._depths: dict[SelfAttention | SourceAttention, int] = {layer: depth for depth, layer in enumerate(own)}
        self._depths |= {layer: depth for depth, layer in enumerate(self._source_layers)}
        self._last_attention = own[-1]
        self._slot_shape = len(own), own[0].key_heads, own[0].head_size
        self.operations, self._cache_dtype = Operations(), weights.dtype
        if self.device.type == "cpu":
            from sparkinfer.backends.packed.decoder.cpu_operations import CpuOperations

            exact = weights.arithmetic.precision == "float32"
            self.operations, self._cache_dtype = CpuOperations(), torch.float32 if exact else torch.bfloat16
        narrow = Weights(model, replace(weights.arithmetic, precision=vocabulary_precision))
        self.vocabulary = Vocabulary(blueprint.vocabulary, narrow, self.operations)
        self.slot_bytes = slot_bytes(self._slot_shape, self.device, self._cache_dtype)

    @property
    def has_encoder(self) -> bool:
        return self._source_stack is not None

    def new_cache(self, slots: int) -> KeyValueCache:
        return KeyValueCache(slots, self._slot_shape, self.device, self._cache_dtype)

    def token_rows(self, ids: Array, places: Array, slots: Array) -> Array:
        return np.array([ids, self._stack.embeddings.position_ids_at(ids, places), places, slots], np.int32)

    def encode(self, sources: Sequences, slots: Array, cache: KeyValueCache) -> None:
        assert self._source_stack is not None
        if self.device.type == "cpu":
            sources = rounded_up(sources)
        embeddings = self._source_stack.embeddings
        ids, position_ids, places = self.upload(
            np.array([sources.ids, embeddings.position_ids(sources), sources.positions()], np.int32)
        )
        bounds = self.upload(sources.bounds())
        layout = Layout(bounds, int(sources.lengths.max()), sources.lengths.tolist())
        embedded = self.embed_sources(sources, ids, position_ids)
        hidden = self._source_stack(embedded, PackedContext(places, layout, self._source_kernels))
        self.store_sources(hidden, self.upload(slots.astype(np.int64)), cache)

    def store_sources(self, hidden: Tensor, slots: Tensor, cache: KeyValueCache) -> None:
        for depth, layer in enumerate(self._source_layers):
            key, value = layer.keys_and_values(hidden)
            self.operations.store(cache.keys[depth], slots, key[: len(slots)])
            self.operations.store(cache.values[depth], slots, value[: len(slots)])

    def context(self, work: Pass, cache: KeyValueCache) -> "CachedContext":
        return CachedContext(work, cache, self._depths, self.operations)

    def embed_sources(self, sources: Sequences, ids: Tensor, position_ids: Tensor) -> Tensor:
        assert self._source_stack is not None
        return self._source_stack.embeddings(ids, position_ids)

    def read_prompts(self, work: Pass, cache: KeyValueCache) -> None:
        """Nothing reads what follows the last layer's keys and values, so it is not computed."""
        # Our kernel has one thread. With many queries to each key, torch's is about as quick, and uses them all.
        operations = self.operations if torch.get_num_threads() == 1 else Operations()
        context = CachedContext(work, cache, self._depths, operations)
        x, last = self._stack.embeddings(work.tokens[0], work.tokens[1]), self._last_attention
        for layer in self._stack.layers[: self._stack.layers.index(last)]:
            x = layer(x) if isinstance(layer, FeedForward) else layer(x, context)
        context.store(last, *last.project(x, context)[2:])

    def step(self, work: Pass, cache: KeyValueCache) -> Tensor:
        """The last hidden states."""
        embedded = self._stack.embeddings(work.tokens[0], work.tokens[1])
        return self._stack(embedded, self.context(work, cache))


class CachedContext(Context):
    def __init__(
        self,
        work: Pass,
        cache: KeyValueCache,
        depths: dict[SelfAttention | SourceAttention, int],
        operations: Operations,
    ) -> None:
        super().__init__(places=work.tokens[2])
        self._work, self._slots = work, work.tokens[3].long()
        self._cache, self._depths, self._operations = cache, depths, operations

    def attend(self, layer: SelfAttention, query: Tensor, key: Tensor, value: Tensor, one_query: bool) -> Tensor:
        self.store(layer, key, value)
        return self._look_up(layer, query, self._work.lookups)

    def store(self, layer: SelfAttention, key: Tensor, value: Tensor) -> None:
        self._operations.store(self._cache.keys[self._depths[layer]], self._slots, key)
        self._operations.store(self._cache.values[self._depths[layer]], self._slots, value)

    def attend_to_source(self, layer: SourceAttention, query: Tensor, one_query: bool) -> Tensor:
        assert self._work.source_lookup is not None
        return self._look_up(layer, query, [self._work.source_lookup])

    def _look_up(self, layer: SelfAttention | SourceAttention, query: Tensor, lookups: list[Lookup]) -> Tensor:
        keys, values = self._cache.keys[self._depths[layer]], self._cache.values[self._depths[layer]]
        wide = query if query.is_cuda else query.float()
        out = wide.new_zeros(query.shape)  # The tokens that only fill up a pass are in no lookup.
        for lookup in lookups:
            self._operations.attend(wide, keys, values, lookup, layer.pattern, out)
        return out.to(query.dtype)
