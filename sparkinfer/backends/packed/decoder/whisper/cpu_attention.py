"""Attention over a window's 1,500 frames on a processor with AVX-512, within the encoder and from the decoder."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.decoder.operations import Lookup
from sparkinfer.backends.packed.kernels import long_attention, state_attention
from sparkinfer.backends.packed.kernels.compiling import compiled
from sparkinfer.backends.packed.layers.weights import Weights

_HEADS, _STRIDED_HEADS = "f4[:, :, ::1]", "f4[:, :, :]"


def suits(width: int, head_size: int) -> bool:
    """With narrower registers, the kernels' sums would not stay in them."""
    fits = width % state_attention.STRIP == 0 and head_size % long_attention.AT_ONCE == 0
    return fits and torch.backends.cpu.get_cpu_capability() == "AVX512"


def attend_densely(query: Tensor, key: Tensor, value: Tensor, attn_mask: None, is_causal: bool, scale: float) -> Tensor:
    """In place of torch's kernel for an encoder, where that has no more than one thread either."""
    if torch.get_num_threads() > 1:
        return scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=scale).to(query.dtype)
    count, heads, length, size = query.shape
    kernel = compiled(long_attention.attend, f"{_STRIDED_HEADS}, " * 3 + f"f4, {_HEADS}", HEAD_SIZE=size)
    out = torch.empty(count, length, heads, size)
    for row in range(count):
        kernel(*(x[row].float().transpose(0, 1).numpy() for x in (query, key, value)), scale, out[row].numpy())
    return out.transpose(1, 2).to(query.dtype)


class StateAttention:
    """A layer's attention to the encoder, with no keys and values ever made.

    The keys' projection is moved onto the query, and the values' onto the result, so that every layer reads the
    encoder's own states. That is more arithmetic in a step, but half as much to read, which is what a step waits
    for. A key's bias would add the same to all its scores, so it is left out.
    """

    def __init__(self, described: blueprint.Attention, weights: Weights) -> None:
        _, key, value = described.projections
        by_head = described.heads, described.head_size
        self._keys, self._values = (
            weights.read(f"{name}.weight").float().unflatten(0, by_head) for name in (key, value)
        )
        self._bias = weights.bias(value).view(by_head)

    def __call__(self, query: Tensor, states: Tensor, lookup: Lookup, scale: float) -> Tensor:
        """Each of the lookup's groups is one query, as in a greedy search."""
        heads, stored = query.shape[1], "f4[:, :]"
        if states.dtype == torch.bfloat16:
            stored, states = "i2[:, :]", states.view(torch.int16)
        widened = torch.bmm((query.float() * scale).transpose(0, 1), self._keys).transpose(0, 1)
        widened = pad(widened, (0, 0, 0, -heads % state_attention.HEADS_AT_ONCE)).contiguous()
        mixed = torch.zeros_like(widened)
        types = f"{_HEADS}, {stored}, i4[:], i4[:, :], i4[:], {_HEADS}"
        arguments = widened, states, lookup.queries[:, 0], lookup.slots, lookup.visible[:, 0], mixed
        compiled(state_attention.attend, types, WIDTH=states.shape[1])(*(x.numpy() for x in arguments))
        attended = torch.bmm(mixed[:, :heads].transpose(0, 1), self._values.mT).transpose(0, 1)
        return (attended + self._bias).to(query.dtype)
