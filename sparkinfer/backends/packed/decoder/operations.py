"""The decoder's hot loops, in torch. These are the definitions, and run on any device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparkinfer.backends.packed.layers.attention_kernels import Pattern
from sparkinfer.backends.packed.layers.positions import BucketedBias

_MOST_GATHERED = 1 << 17
"""The keys that attention copies out of the cache at a time."""


class Lookup(NamedTuple):
    """Which slots of the cache each query reads. The queries of a group read from one list of slots."""

    queries: Tensor
    """(groups, members): indices of queries. A group that is short repeats its last."""
    slots: Tensor
    """(groups, length)"""
    visible: Tensor
    """(groups, members): how many of its group's slots each query sees. In self-attention, the last is its own."""


class Operations:
    def store(self, cache: Tensor, slots: Tensor, new: Tensor) -> None:
        cache.index_copy_(0, slots, new.to(cache.dtype))

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, lookup: Lookup, pattern: Pattern, out: Tensor
    ) -> None:
        """`query` and `out` are (tokens, heads, size), and `keys` and `values` are (slots, key heads, size)."""
        step = max(_MOST_GATHERED // lookup.slots.shape[1], 1)
        for queries, slots, visible in zip(*(part.split(step) for part in lookup), strict=True):
            (groups, members), (key_heads, size) = queries.shape, keys.shape[1:]
            # The heads that share a key head attend as so many more queries.
            grouped = query[queries].view(groups, members, key_heads, -1, size).transpose(1, 2)
            mask = _mask(visible.repeat_interleave(grouped.shape[3], dim=1), slots.shape[1], pattern)
            key, value = (
                x.index_select(0, slots.flatten()).view(*slots.shape, key_heads, size).to(query.dtype)
                for x in (keys, values)
            )
            attended = scaled_dot_product_attention(
                grouped.flatten(2, 3),
                key.transpose(1, 2),
                value.transpose(1, 2),
                mask.to(query.dtype) if mask.is_floating_point() else mask,
                scale=pattern.scale,
            )
            out[queries] = attended.unflatten(2, (members, -1)).transpose(1, 2).flatten(2, 3)

    def top_k(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The largest of each row, in descending order, and their indices."""
        best, ids = scores.topk(count)
        return best, ids

    def log_sum_exp(self, scores: Tensor) -> Tensor:
        return scores.logsumexp(1, keepdim=True)

    def dot_rows(self, table: Tensor, ids: Tensor, vectors: Tensor) -> Tensor:
        """Each vector's product with the rows of the table that its row of `ids` names."""
        return torch.bmm(table[ids].float(), vectors[:, :, None]).squeeze(2)


def _mask(visible: Tensor, length: int, pattern: Pattern) -> Tensor:
    behind = (visible - 1)[:, None, :, None] - torch.arange(length, device=visible.device)
    seen = behind >= 0 if pattern.reach is None else (behind >= 0) & (behind <= pattern.reach)
    if not isinstance(pattern.bias, BucketedBias):
        return seen
    by_distance = pattern.bias.by_distance_behind
    bias = by_distance[behind[:, 0].clamp(0, len(by_distance) - 1)].permute(0, 3, 1, 2)
    return bias.masked_fill(~seen, -torch.inf).contiguous()
