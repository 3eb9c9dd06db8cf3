"""Attention within each sequence of a packed batch. Tensors are (tokens, heads, head size)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class Layout:
    bounds: Tensor
    """Where each sequence starts, and where the last ends: int32, on the device."""
    longest: int
    lengths: list[int]
    """Read only by `by_length`."""


Attention = Callable[[Tensor, Tensor, Tensor, Layout, bool], Tensor]
"""Takes query, key, value, the layout, and whether the queries are only those of the first tokens."""


def choose_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> Attention:
    if device.type != "cuda" or head_size % 8:
        return by_length
    ampere = torch.cuda.get_device_capability(device)[0] >= 8
    if ampere and dtype != torch.float32 and head_size <= 256:
        return fastest
    return memory_efficient if ampere or dtype != torch.bfloat16 else by_length


def by_length(query: Tensor, key: Tensor, value: Tensor, layout: Layout, first_only: bool) -> Tensor:
    """One dense call for each run of sequences of one length. A sorted batch has few such runs."""
    results = []
    row = token = 0
    for length, run in groupby(layout.lengths):
        count = len(list(run))
        tokens = slice(token, token + count * length)
        parts = (query[row : row + count] if first_only else query[tokens], key[tokens], value[tokens])
        attended = scaled_dot_product_attention(*(x.unflatten(0, (count, -1)).transpose(1, 2) for x in parts))
        results.append(attended.transpose(1, 2).flatten(0, 1))
        row, token = row + count, tokens.stop
    return torch.cat(results) if len(results) > 1 else results[0]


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
    """For float32, and for cards before Ampere, such as the T4."""
    bounds, longest = _queries(layout, first_only)
    attended: Tensor = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, bounds, layout.bounds, longest, layout.longest, 0.0, 0
    )[0]
    return attended[0]


def _queries(layout: Layout, first_only: bool) -> tuple[Tensor, int]:
    if first_only:
        return torch.arange(len(layout.bounds), dtype=torch.int32, device=layout.bounds.device), 1
    return layout.bounds, layout.longest
