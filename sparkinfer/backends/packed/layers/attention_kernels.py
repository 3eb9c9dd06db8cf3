"""Attention within each sequence of a packed batch. Tensors are (tokens, heads, head size)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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


Bias = Callable[[Tensor, Tensor], Tensor]
"""From dense queries and keys to what is added to their scores."""


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, and how they are scored."""

    scale: float
    causal: bool = False
    reach: int | None = None
    bias: Bias | None = None


Kernel = Callable[[Tensor, Tensor, Tensor, Layout, Pattern, bool], Tensor]
"""Takes query, key, value, the layout, the pattern, and whether each sequence has one query, which sees it all."""

_BLOCK = 128
"""The queries that local attention takes at a time."""
_TRIAL_LENGTHS = [133, 37, 37, 1]
"""The first is longer than a kernel's tile."""


def choose_kernel(
    device: torch.device, dtype: torch.dtype, head_size: int, quantized: bool, pattern: Pattern
) -> Kernel:
    if device.type == "cpu":
        # With AMX, torch's own kernel multiplies in bfloat16.
        inexact = quantized or dtype == torch.bfloat16
        return partial(by_length, dense=_mixed) if inexact and cpu.has_bfloat16() and not cpu.has_amx() else by_length
    if head_size % 8 or pattern.bias:
        return by_length
    ampere = torch.cuda.get_device_capability(device)[0] >= 8
    suitable: dict[str, Kernel] = {}
    if ampere and dtype != torch.float32 and head_size <= 256:
        suitable["_flash_attention_forward"] = flash
    if (ampere or dtype != torch.bfloat16) and pattern.reach is None:
        suitable["_efficient_attention_forward"] = memory_efficient
    # Three spare tokens; query, key and value; two heads.
    shapes: list[tuple[int, ...]] = [(sum(_TRIAL_LENGTHS) + 3, 3, 2, head_size)]
    public = partial(_trial, by_length, pattern)
    working = [
        kernel
        for name, kernel in suitable.items()
        if passes_trial(name, partial(_trial, kernel, pattern), public, shapes, device, dtype)
    ]
    if not working:
        return by_length
    return working[0] if len(working) == 1 else fastest


def by_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    pattern: Pattern,
    one_query: bool,
    dense: Callable[..., Tensor] = scaled_dot_product_attention,
) -> Tensor:
    """One dense call for each run of sequences of one length. A sorted batch has few such runs."""
    results = []
    row = token = 0
    for length, run in groupby(layout.lengths):
        count = len(list(run))
        tokens = slice(token, token + count * length)
        parts = (query[row : row + count] if one_query else query[tokens], key[tokens], value[tokens])
        queries, keys, values = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in parts)
        if pattern.reach is not None and length > pattern.reach + 1:
            attended = _local(queries, keys, values, pattern, dense)
        else:
            bias = pattern.bias(queries, keys) if pattern.bias else None
            causal = pattern.causal and not one_query
            attended = dense(queries, keys, values, attn_mask=bias, is_causal=causal, scale=pattern.scale)
        results.append(attended.transpose(1, 2).flatten(0, 1))
        row, token = row + count, tokens.stop
    return torch.cat(results) if len(results) > 1 else results[0]


def _local(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dense: Callable[..., Tensor]) -> Tensor:
    """A block of queries meets only the keys within its reach, so the work grows in step with the length."""
    assert pattern.reach is not None
    behind, ahead = pattern.reach, 0 if pattern.causal else pattern.reach
    places = torch.arange(key.shape[2], device=key.device)
    blocks = []
    for start in range(0, len(places), _BLOCK):
        own, near = slice(start, start + _BLOCK), slice(max(start - behind, 0), start + _BLOCK + ahead)
        offsets = places[near] - places[own, None]
        seen = (offsets >= -behind) & (offsets <= ahead)
        parts = query[:, :, own], key[:, :, near], value[:, :, near]
        blocks.append(dense(*parts, attn_mask=seen, is_causal=False, scale=pattern.scale))
    return torch.cat(blocks, dim=2)


def _mixed(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    """oneDNN's bfloat16 products for long sequences. On short ones, torch's kernel is quickest at float32."""
    count, heads, length, size = query.shape
    if length < 96 or length > 1024 or attn_mask is not None or is_causal:
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.float()
        inputs = query.float(), key.float(), value.float()
        return scaled_dot_product_attention(*inputs, attn_mask, is_causal=is_causal, scale=scale).to(query.dtype)
    # oneDNN compiles a kernel for each shape, so lengths are rounded up.
    padded = torch.empty(3, count, heads, length + -length % 32, size, dtype=torch.bfloat16)
    padded[..., length:, :] = 0
    for target, source in zip(padded, (query, key, value), strict=True):
        target[..., :length, :] = source
    scores = padded[0].mul_(scale) @ padded[1].mT
    scores[..., length:] = -torch.inf
    return (torch.softmax(scores, -1, out=scores) @ padded[2])[..., :length, :].to(query.dtype)


def fastest(query: Tensor, key: Tensor, value: Tensor, layout: Layout, pattern: Pattern, one_query: bool) -> Tensor:
    """Flash attention works in tiles of 128 tokens, which sentences leave mostly empty."""
    kernel = flash if len(key) > 64 * (len(layout.bounds) - 1) else memory_efficient
    return kernel(query, key, value, layout, pattern, one_query)


def flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout, pattern: Pattern, one_query: bool) -> Tensor:
    """The operator behind torch's `varlen_attn`, which torch 2.6 has too. Needs Ampere or later."""
    bounds, longest = _queries(layout, one_query)
    causal = pattern.causal and not one_query
    window = {}
    if pattern.reach is not None:
        window = {"window_size_left": pattern.reach, "window_size_right": 0 if causal else pattern.reach}
    attended: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        bounds,
        layout.bounds,
        longest,
        layout.longest,
        0.0,
        causal,
        False,
        scale=pattern.scale,
        **window,
    )[0]
    return attended


def memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, pattern: Pattern, one_query: bool
) -> Tensor:
    """For float32, and for GPUs before Ampere, such as the T4."""
    bounds, longest = _queries(layout, one_query)
    query, key, value = (x.unsqueeze(0) for x in (query, key, value))
    mask_type = int(pattern.causal and not one_query)
    attended: Tensor = torch.ops.aten._efficient_attention_forward(
        query, key, value, None, bounds, layout.bounds, longest, layout.longest, 0.0, mask_type, scale=pattern.scale
    )[0]
    return attended.squeeze(0)


def _queries(layout: Layout, one_query: bool) -> tuple[Tensor, int]:
    if one_query:
        return torch.arange(len(layout.bounds), dtype=torch.int32, device=layout.bounds.device), 1
    return layout.bounds, layout.longest


def _trial(kernel: Kernel, pattern: Pattern, projected: Tensor) -> Tensor:
    """Both kinds of query, on views of one projection as the network has them, and padded as for a CUDA graph."""
    query, key, value = projected.unbind(1)
    # Small enough for random queries, and not the one that a kernel would assume.
    pattern = replace(pattern, scale=query.shape[-1] ** -0.5 / 2)
    bounds = torch.tensor([0, *accumulate([*_TRIAL_LENGTHS, 0])], dtype=torch.int32, device=projected.device)
    layout = Layout(bounds, len(projected), _TRIAL_LENGTHS)
    every = kernel(query, key, value, layout, pattern, False)[: sum(_TRIAL_LENGTHS)]
    if pattern.reach is not None:
        return every
    first = kernel(query.index_select(0, bounds[:-1]), key, value, layout, pattern, True)
    return torch.cat([every, first[: len(_TRIAL_LENGTHS)]])
