"""The ways in which attention learns where tokens stand."""

import math

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.layers.weights import Weights

Rotation = tuple[Tensor, Tensor]


class Rotary:
    def __init__(self, rotary: blueprint.Rotary, weights: Weights) -> None:
        self._frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32).to(weights.device)
        self._dtype = weights.dtype

    def rotation(self, places: Tensor) -> Rotation:
        """The cosines and sines for tokens at these places, which all the layers share."""
        angles = places[:, None, None] * self._frequencies
        return angles.cos().repeat(1, 1, 2).to(self._dtype), angles.sin().to(self._dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turns each channel of a head's first half with its partner in the second."""
    cosines, sines = rotation
    turned = x * cosines
    (first, second), (turned_first, turned_second) = x.chunk(2, -1), turned.chunk(2, -1)
    turned_first.addcmul_(second, sines, value=-1)
    turned_second.addcmul_(first, sines)
    return turned


class BucketedBias:
    def __init__(self, bias: blueprint.BucketedBias, weights: Weights) -> None:
        self._farthest = bias.max_distance
        ahead = torch.arange(-self._farthest, self._farthest + 1)
        half = bias.buckets // 2
        if bias.causal:
            buckets = _log_buckets((-ahead).clamp(min=0), bias.buckets, bias.max_distance)
        else:
            buckets = _log_buckets(ahead.abs(), half, bias.max_distance) + half * (ahead > 0)
        table = weights.read(f"{bias.table}.weight")[buckets]
        self.by_distance_behind = table[: self._farthest + 1].flip(0).to(weights.device, torch.float32)
        """Each head's score for a key so far behind its query. The last row is also for those farther."""
        self._by_offset = weights.place(table.T)
        self._scores = self._by_offset[:, :0, None]

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        """The scores of the first queries of a sequence, for all its keys. Tensors are (rows, heads, tokens, size)."""
        if key.shape[2] > self._scores.shape[1]:
            offsets = _offsets(key.shape[2], key.device).clamp_(-self._farthest, self._farthest)
            self._scores = self._by_offset[:, offsets + self._farthest]
        return self._scores[None, :, : query.shape[2], : key.shape[2]]


def _log_buckets(distances: Tensor, buckets: int, max_distance: int) -> Tensor:
    """Half of the buckets hold one distance each. The others grow by equal factors."""
    exact = buckets // 2
    growth = torch.log(distances.clamp(min=1) / exact) / math.log(max_distance / exact)
    far = (exact + (growth * (buckets - exact)).long()).clamp(max=buckets - 1)
    return torch.where(distances < exact, distances, far)


class DisentangledBias:
    """Each relative position has a key and a query in each layer. They are projected once, on loading."""

    def __init__(self, attention: blueprint.Attention, weights: Weights) -> None:
        bias = attention.bias
        assert isinstance(bias, blueprint.DisentangledBias) and attention.scale

        def parameters(name: str) -> tuple[Tensor, Tensor]:
            return weights.read(f"{name}.weight").float(), weights.bias(name)

        table = weights.read(f"{bias.table}.weight").float()
        if bias.norm:
            table = layer_norm(table, table.shape[1:], *parameters(bias.norm.name), bias.norm.epsilon)
        projected = (linear(table, *parameters(name)) * attention.scale for name in attention.projections[:2])
        self._queries, self._keys = (
            weights.place(x.unflatten(1, (attention.heads, -1)).transpose(0, 1).contiguous()) for x in projected
        )
        self._farthest = bias.max_distance
        rows = _deberta_rows(torch.arange(-self._farthest, self._farthest + 1), bias)
        self._row_list: list[int] = rows.tolist()
        self._rows = rows.to(weights.device)

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        (count, heads, queries, _), length = query.shape, key.shape[2]
        # Short sequences meet few of the relative positions.
        reach = min(length - 1, self._farthest)
        met = slice(self._row_list[self._farthest - reach], self._row_list[self._farthest + reach] + 1)
        behind = _offsets(length, key.device)[:queries].neg_().clamp_(-reach, reach)
        rows = (self._rows[behind + self._farthest] - met.start).expand(count, heads, -1, -1)
        from_queries = _for_each_head(query, self._keys[:, met]).gather(3, rows)
        from_keys = _for_each_head(key, self._queries[:, met]).gather(3, rows.mT).mT
        return from_queries.add_(from_keys)


def _for_each_head(tokens: Tensor, positions: Tensor) -> Tensor:
    """One product for each head, where broadcasting would copy the positions for each sequence."""
    products = tokens.transpose(0, 1).flatten(1, 2) @ positions.mT
    return products.view(len(products), len(tokens), tokens.shape[2], -1).transpose(0, 1)


def _deberta_rows(behind: Tensor, bias: blueprint.DisentangledBias) -> Tensor:
    """The row of the table for a key that is so many tokens behind its query."""
    exact = bias.buckets // 2
    growth = torch.log(behind.abs().clamp(min=1) / exact) / torch.log(torch.tensor((bias.max_distance - 1) / exact))
    far = (torch.ceil(growth * (exact - 1)).long() + exact) * behind.sign()
    return (torch.where(behind.abs() <= exact, behind, far) + bias.buckets).clamp(0, 2 * bias.buckets - 1)


def _offsets(length: int, device: torch.device) -> Tensor:
    """How far each key is ahead of each query."""
    places = torch.arange(length, device=device)
    return places - places[:, None]
