"""Attention among an image's patches or a sound's frames, at a narrow precision on a processor with bfloat16."""

import torch
from torch import Tensor

from sparkinfer.backends import cpu
from sparkinfer.backends.packed.layers.attention_kernels import Layout, Pattern, by_length
from sparkinfer.backends.packed.layers.weights import Weights

_PAIRED_CHANNELS = 32
_MOST_TOKENS = 1536
"""The kernel's softmax is unrolled, and its keys must stay in a core's cache."""


def suits(weights: Weights, head_size: int, length: int) -> bool:
    """The kernel has one thread. With AMX, torch's own multiplies in bfloat16."""
    is_narrow = weights.device.type == "cpu" and (weights.quantized or weights.dtype == torch.bfloat16)
    fits = head_size % _PAIRED_CHANNELS == 0 and length <= _MOST_TOKENS and torch.get_num_threads() == 1
    return is_narrow and fits and cpu.has_bfloat16() and not cpu.has_amx()


def among_patches(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, pattern: Pattern, one_query: bool
) -> Tensor:
    """A `Kernel` for sequences of one length, with no mask."""
    if one_query:
        return by_length(query, key, value, layout, pattern, one_query)
    from sparkinfer.backends.packed.kernels import compiling, dense_attention

    stored, kind = (torch.int16, "i2") if query.dtype == torch.bfloat16 else (torch.float32, "f4")
    types = f"{kind}[:, :, :], " * 3 + "f4, f4[:, :, ::1]"
    attend = compiling.compiled(dense_attention.attend, types, HEAD_SIZE=query.shape[2], LENGTH=layout.longest)
    out = torch.empty(query.shape)
    attend(*(x.view(stored).numpy() for x in (query, key, value)), pattern.scale, out.numpy())
    return out.to(query.dtype)
