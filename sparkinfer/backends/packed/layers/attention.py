"""Attention within each sequence of a packed batch. Tensors are (tokens, heads, head size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparkinfer.backends import cpu
from sparkinfer.backends.packed.layers.trial import passes_trial


@dataclass(frozen=True)
class Layout:
    bounds: Tensor
    """Where each sequence starts, and where the last ends: int32, on the device."""
    longest: int
    lengths: list[int]
    """Read only by `by_length`."""


Attention = Callable[[Tensor, Tensor, Tensor, Layout, bool], Tensor]
"""Takes query, key, value, the layout, and whether the queries are only those of the first tokens."""

_TRIAL_LENGTHS = [133, 37, 37, 1]
"""The first is longer than a kernel's tile."""


def choose_attention(device: torch.device, dtype: torch.dtype, head_size: int, quantized: bool) -> Attention:
    if device.type == "cpu":
        # With AMX, torch's own kernel multiplies in bfloat16.
        inexact = quantized or dtype == torch.bfloat16
        return partial(by_length, dense=_mixed) if inexact and cpu.has_bfloat16() and not cpu.has_amx() else by_length
    if head_size % 8:
        return by_length
    ampere = torch.cuda.get_device_capability(device)[0] >= 8
    suitable: dict[str, Attention] = {}
    if ampere and dtype != torch.float32 and head_size <= 256:
        suitable["_flash_attention_forward"] = flash
    if ampere or dtype != torch.bfloat16:
        suitable["_efficient_attention_forward"] = memory_efficient
    # Three spare tokens; query, key and value; two heads.
    shapes: list[tuple[int, ...]] = [(sum(_TRIAL_LENGTHS) + 3, 3, 2, head_size)]
    working = [
        kernel
        for name, kernel in suitable.items()
        if passes_trial(name, partial(_trial, kernel), partial(_trial, by_length), shapes, device, dtype)
    ]
    if not working:
        return by_length
    return working[0] if len(working) == 1 else fastest


def by_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    first_only: bool,
    dense: Callable[..., Tensor] = scaled_dot_product_attention,
) -> Tensor:
    """One dense call for each run of sequences of one length. A sorted batch has few such runs."""
    results = []
    row = token = 0
    for length, run in groupby(layout.lengths):
        count = len(list(run))
        tokens = slice(token, token + count * length)
        parts = (query[row : row + count] if first_only else query[tokens], key[tokens], value[tokens])
        attended = dense(*(x.unflatten(0, (count, -1)).transpose(1, 2) for x in parts))
        results.append(attended.transpose(1, 2).flatten(0, 1))
        row, token = row + count, tokens.stop
    return torch.cat(results) if len(results) > 1 else results[0]


def _mixed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """oneDNN's bfloat16 products for long sequences. On short ones, torch's kernel is quickest at float32."""
    count, heads, length, size = query.shape
    if length < 96:
        return scaled_dot_product_attention(query.float(), key.float(), value.float()).to(query.dtype)
    # oneDNN compiles a kernel for each shape, so lengths are rounded up.
    padded = torch.empty(3, count, heads, length + -length % 32, size, dtype=torch.bfloat16)
    padded[..., length:, :] = 0
    for target, source in zip(padded, (query, key, value), strict=True):
        target[..., :length, :] = source
    scores = padded[0].mul_(size**-0.5) @ padded[1].mT
    scores[..., length:] = -torch.inf
    return (torch.softmax(scores, -1, out=scores) @ padded[2])[..., :length, :].to(query.dtype)


def fastest(query: Tensor, key: Tensor, value: Tensor, layout: Layout, first_only: bool) -> Tensor:
    """Flash attention works in tiles of 128 tokens, which sentences leave mostly empty."""
    kernel = flash if len(key) > 64 * (len(layout.bounds) - 1) else memory_efficient
    return kernel(query, key, value, layout, first_only)


def flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout, first_only: bool) -> Tensor:
    """The operator behind torch's `varlen_attn`, which torch 2.6 has too. Needs Ampere or later."""
    bounds, longest = _queries(layout, first_only)
    attended: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, bounds, layout.bounds, longest, layout.longest, 0.0, False, False
    )[0]
    return attended


def memory_efficient(query: Tensor, key: Tensor, value: Tensor, layout: Layout, first_only: bool) -> Tensor:
    """For float32, and for GPUs before Ampere, such as the T4."""
    bounds, longest = _queries(layout, first_only)
    query, key, value = (x.unsqueeze(0) for x in (query, key, value))
    attended: Tensor = torch.ops.aten._efficient_attention_forward(
        query, key, value, None, bounds, layout.bounds, longest, layout.longest, 0.0, 0
    )[0]
    return attended.squeeze(0)


def _queries(layout: Layout, first_only: bool) -> tuple[Tensor, int]:
    if first_only:
        return torch.arange(len(layout.bounds), dtype=torch.int32, device=layout.bounds.device), 1
    return layout.bounds, layout.longest


def _trial(attention: Attention, projected: Tensor) -> Tensor:
    """Both kinds of query, on views of one projection as the network has them, and padded as for a CUDA graph."""
    query, key, value = projected.unbind(1)
    bounds = torch.tensor([0, *accumulate([*_TRIAL_LENGTHS, 0])], dtype=torch.int32, device=projected.device)
    layout = Layout(bounds, len(projected), _TRIAL_LENGTHS)
    every = attention(query, key, value, layout, False)
    first = attention(query.index_select(0, bounds[:-1]), key, value, layout, True)
    return torch.cat([every[: sum(_TRIAL_LENGTHS)], first[: len(_TRIAL_LENGTHS)]])
