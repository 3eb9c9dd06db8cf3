"""Attention within each sequence of a packed batch, with nothing kept for later."""

from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from sparkinfer.backends.packed.layers.attention import Context, SelfAttention, SourceAttention
from sparkinfer.backends.packed.layers.attention_kernels import Kernel, Layout, Pattern, choose_kernel
from sparkinfer.backends.packed.layers.feed_forward import FeedForward
from sparkinfer.backends.packed.layers.stack import Stack
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.sequences import Sequences


def choose_kernels(stacks: Iterable[Stack], weights: Weights) -> dict[Pattern, Kernel]:
    layers = [layer for stack in stacks for layer in stack.layers if not isinstance(layer, FeedForward)]
    head_sizes = {layer.pattern: layer.head_size for layer in layers}
    return {
        pattern: choose_kernel(weights.device, weights.dtype, size, weights.quantized, pattern)
        for pattern, size in head_sizes.items()
    }


class PackedContext(Context):
    def __init__(
        self, places: Tensor, layout: Layout, kernels: Mapping[Pattern, Kernel], source: Tensor | None = None
    ) -> None:
        """`source` is an encoder's output for sequences of the same lengths."""
        super().__init__(places)
        self._layout, self._kernels, self._source = layout, kernels, source

    def attend(self, layer: SelfAttention, query: Tensor, key: Tensor, value: Tensor, one_query: bool) -> Tensor:
        if layer.key_heads < layer.heads:
            key, value = (x.repeat_interleave(layer.heads // layer.key_heads, dim=1) for x in (key, value))
        return self._kernels[layer.pattern](query, key, value, self._layout, layer.pattern, one_query)

    def attend_to_source(self, layer: SourceAttention, query: Tensor, one_query: bool) -> Tensor:
        assert self._source is not None
        key, value = layer.keys_and_values(self._source)
        return self._kernels[layer.pattern](query, key, value, self._layout, layer.pattern, one_query)


def rounded_up(batch: Sequences) -> Sequences:
    """oneDNN compiles its kernels for each count of tokens. A spare sequence keeps the counts few."""
    spare = -len(batch.ids) % 8
    if not spare:
        return batch
    types = None if batch.types is None else np.pad(batch.types, (0, spare))
    return Sequences(np.pad(batch.ids, (0, spare)), np.append(batch.lengths, spare), types)
