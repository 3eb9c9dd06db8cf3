"""A stack of layers, built from its blueprint."""

from functools import cache

from torch import Tensor

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.layers import positions
from sparkinfer.backends.packed.layers.attention import Context, SelfAttention, SourceAttention
from sparkinfer.backends.packed.layers.attention_kernels import Bias, Pattern
from sparkinfer.backends.packed.layers.embeddings import Embeddings
from sparkinfer.backends.packed.layers.feed_forward import FeedForward
from sparkinfer.backends.packed.layers.norms import ResidualNorm, load_norm
from sparkinfer.backends.packed.layers.weights import Weights


class Stack:
    def __init__(
        self, described: blueprint.Stack, weights: Weights, reads: blueprint.Reads = blueprint.Reads.EVERY
    ) -> None:
        if described.embeddings:
            self.embeddings = Embeddings(described.embeddings, weights)
        norms = [layer.norm for layer in described.layers]
        # A norm that follows a layer is run as the start of the next.
        *norms, final_norm = [*norms, described.final_norm] if described.norms_first else [None, *norms]
        self._final_norm = load_norm(final_norm, weights) if final_norm else None
        narrowing = _narrowing_layer(described, reads)
        rotary = cache(lambda settings: positions.Rotary(settings, weights))
        bucketed_bias = cache(lambda settings: positions.BucketedBias(settings, weights))

        self.layers: list[SelfAttention | SourceAttention | FeedForward] = []
        for layer, norm in zip(described.layers, norms, strict=True):
            start = ResidualNorm(norm, described.norms_first, layer.output, weights)
            if isinstance(layer, blueprint.FeedForward):
                self.layers.append(FeedForward(layer, start, weights))
                continue
            bias: Bias | None = None
            if isinstance(layer.bias, blueprint.BucketedBias):
                bias = bucketed_bias(layer.bias)
            elif layer.bias:
                bias = positions.DisentangledBias(layer, weights)
            pattern = Pattern(layer.scale or layer.head_size**-0.5, layer.causal, layer.reach, bias)
            if layer.reads_source:
                self.layers.append(SourceAttention(layer, start, weights, pattern))
            else:
                turns = rotary(layer.rotary) if layer.rotary else None
                self.layers.append(SelfAttention(layer, start, weights, pattern, turns, narrows=layer is narrowing))

    def __call__(self, x: Tensor, context: Context, read: Tensor | None = None) -> Tensor:
        """From embeddings to the last hidden states: of every token, or of the one a sequence that `read` names."""
        narrowed = False
        for layer in self.layers:
            if isinstance(layer, FeedForward):
                x = layer(x)
            elif isinstance(layer, SourceAttention):
                x = layer(x, context, one_query=narrowed)
            else:
                narrowed = layer.narrows
                x = layer(x, context, read if narrowed else None)
        if read is not None and not narrowed:
            x = x.index_select(0, read)
        return self._final_norm(x) if self._final_norm else x


def _narrowing_layer(stack: blueprint.Stack, reads: blueprint.Reads) -> blueprint.Attention | None:
    """The last self-attention, if the one token that is read sees its whole sequence there.

    From that layer on, the other tokens need no computing.
    """
    last = [layer for layer in stack.layers if isinstance(layer, blueprint.Attention) and not layer.reads_source][-1]
    if reads is blueprint.Reads.FIRST:
        sees_all = not last.causal
    else:
        sees_all = reads is blueprint.Reads.LAST and last.bias is None  # A bias is made for the first queries.
    return last if sees_all and last.reach is None else None
