"""The operators that have only CUDA kernels: their arithmetic, written out, and what they refuse."""

from itertools import pairwise

import torch


def flash_attention(
    capability, query, key, value, query_bounds, key_bounds, most_queries, most_keys, *switches, **keywords
):
    _require(capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    _require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16.")
    _require(query.shape[-1] <= 256, "FlashAttention only supports head sizes up to 256.")
    dropout, causal, debug = switches
    assert (dropout, debug) == (0.0, False), "Dropout and the debug mask are not simulated."
    return (_attend(query, key, value, query_bounds, key_bounds, most_queries, most_keys, causal, **keywords),)


def efficient_attention(capability, query, key, value, bias, *rest, scale):
    *layout, dropout, mask_type = rest
    _require(capability >= (8, 0) or query.dtype != torch.bfloat16, "cutlassF: no kernel found to launch!")
    _require(query.ndim == 4 and len(query) == 1, "cu_seqlen only supports batch_size=1")
    assert (bias, dropout) == (None, 0.0) and mask_type in (0, 1), "A bias, dropout and other masks are not simulated."
    return (_attend(query[0], key[0], value[0], *layout, mask_type, scale)[None],)


CUDA_ONLY = {
    torch.ops.aten._flash_attention_forward: flash_attention,
    torch.ops.aten._efficient_attention_forward: efficient_attention,
}


def _attend(query, key, value, query_bounds, key_bounds, most_queries, most_keys, causal, scale, **window):
    _require(query.shape[-1] % 8 == 0, "The head size must be a multiple of 8.")
    _require(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "The last axis must be contiguous.")
    _require(query_bounds.dtype == key_bounds.dtype == torch.int32, "The bounds must be int32.")
    _require(query_bounds[-1] <= len(query) and key_bounds[-1] <= len(key), "An illegal memory access.")
    attended = torch.full(query.shape, torch.nan, dtype=query.dtype)  # What a kernel does not write holds anything.
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        _require(0 <= b - a <= most_queries and 0 <= d - c <= most_keys, "A sequence's length is out of range.")
        if d > c:
            scores = torch.einsum("qhs,khs->hqk", query[a:b].float(), key[c:d].float()) * scale
            if causal or window:
                assert b - a == d - c, "The kernels align a mask differently when there are fewer queries than keys."
                ahead = torch.arange(d - c) - torch.arange(b - a)[:, None]
                scores[:, ahead > (0 if causal else window["window_size_right"])] = -torch.inf
                scores[:, -ahead > window.get("window_size_left", d - c)] = -torch.inf
            attended[a:b] = torch.einsum("hqk,khs->qhs", scores.softmax(-1).to(value.dtype).float(), value[c:d].float())
    return attended


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)
