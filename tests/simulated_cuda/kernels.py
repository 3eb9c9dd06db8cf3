"""The operators that have only CUDA kernels: their arithmetic, written out, and what they refuse."""

from itertools import pairwise

import torch


def flash_attention(capability, query, key, value, query_bounds, key_bounds, most_queries, most_keys, *switches):
    _require(capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    _require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16.")
    _require(query.shape[-1] <= 256, "FlashAttention only supports head sizes up to 256.")
    assert switches == (0.0, False, False), "Dropout, causal attention and the debug mask are not simulated."
    return (_attend(query, key, value, query_bounds, key_bounds, most_queries, most_keys),)


def efficient_attention(capability, query, key, value, bias, *rest):
    *layout, dropout, mask_type = rest
    _require(capability >= (8, 0) or query.dtype != torch.bfloat16, "cutlassF: no kernel found to launch!")
    _require(query.ndim == 4 and len(query) == 1, "cu_seqlen only supports batch_size=1")
    assert (bias, dropout, mask_type) == (None, 0.0, 0), "A bias, dropout and causal attention are not simulated."
    return (_attend(query[0], key[0], value[0], *layout)[None],)


CUDA_ONLY = {
    torch.ops.aten._flash_attention_forward: flash_attention,
    torch.ops.aten._efficient_attention_forward: efficient_attention,
}


def _attend(query, key, value, query_bounds, key_bounds, most_queries, most_keys):
    _require(query.shape[-1] % 8 == 0, "The head size must be a multiple of 8.")
    _require(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "The last axis must be contiguous.")
    _require(query_bounds.dtype == key_bounds.dtype == torch.int32, "The bounds must be int32.")
    _require(query_bounds[-1] <= len(query) and key_bounds[-1] <= len(key), "An illegal memory access.")
    attended = torch.full(query.shape, torch.nan, dtype=query.dtype)  # What a kernel does not write holds anything.
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        _require(0 <= b - a <= most_queries and 0 <= d - c <= most_keys, "A sequence's length is out of range.")
        if d > c:
            scores = torch.einsum("qhs,khs->hqk", query[a:b].float(), key[c:d].float()) / query.shape[-1] ** 0.5
            attended[a:b] = torch.einsum("hqk,khs->qhs", scores.softmax(-1).to(value.dtype).float(), value[c:d].float())
    return attended


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)
