"""The decoder's hot loops on a CPU, compiled."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.kernels import attention, ranking
from sparkinfer.backends.packed.kernels.compiling import compiled
from sparkinfer.backends.packed.kernels.vectors import LANES
from sparkinfer.backends.packed.layers.attention_kernels import Bias, Pattern
from sparkinfer.backends.packed.layers.positions import BucketedBias

_FLOATS, _HEADS, _INDICES, _IDS = "f4[:, ::1]", "f4[:, :, ::1]", "i4[:, ::1]", "i8[:, ::1]"


class CpuOperations(Operations):
    def __init__(self) -> None:
        self._bias_rows = cache(_bias_rows)

    def store(self, cache: Tensor, slots: Tensor, new: Tensor) -> None:
        """NumPy copies a row at a time, and torch a number."""
        target, source = (x.flatten(1).view(torch.int16).numpy() for x in (cache, new.to(cache.dtype)))
        target[slots.numpy()] = source

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, lookup: Lookup, pattern: Pattern, out: Tensor
    ) -> None:
        """No member of a group may see fewer slots than the one before it."""
        stored = "f4[:, :, :]"
        if keys.dtype == torch.bfloat16:
            stored, keys, values = "i2[:, :, :]", keys.view(torch.int16), values.view(torch.int16)
        types = f"{_HEADS}, {stored}, {stored}, {_INDICES}, {_INDICES}, {_INDICES}, f4, i8, {_FLOATS}, {_HEADS}"
        reach = lookup.slots.shape[1] if pattern.reach is None else pattern.reach
        arrays = (tensor.numpy() for tensor in (query.contiguous(), keys, values, *map(Tensor.int, lookup)))
        bias = self._bias_rows(pattern.bias, query.shape[1]).numpy()
        compiled(attention.attend, types, HEAD_SIZE=query.shape[2])(*arrays, pattern.scale, reach, bias, out.numpy())

    def top_k(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count > ranking.LANES // 2:
            return super().top_k(scores, count)
        best, ids = torch.empty(len(scores), count), torch.empty(len(scores), count, dtype=torch.int64)
        compiled(ranking.top_k, f"{_FLOATS}, {_FLOATS}, {_IDS}")(scores.numpy(), best.numpy(), ids.numpy())
        return best, ids

    def log_sum_exp(self, scores: Tensor) -> Tensor:
        out = torch.empty(len(scores), 1)
        compiled(ranking.log_sum_exp, f"{_FLOATS}, {_FLOATS}")(scores.numpy(), out.numpy())
        return out

    def dot_rows(self, table: Tensor, ids: Tensor, vectors: Tensor) -> Tensor:
        if table.dtype != torch.float32:
            return super().dot_rows(table, ids, vectors)
        out = torch.empty(ids.shape)
        kernel = compiled(ranking.dot_rows, f"{_FLOATS}, {_IDS}, {_FLOATS}, {_FLOATS}")
        kernel(table.numpy(), ids.numpy(), vectors.numpy(), out.numpy())
        return out


def _bias_rows(bias: Bias | None, heads: int) -> Tensor:
    """Laid out so that a block of slots reads its biases side by side, however far behind the query it is."""
    by_distance = bias.by_distance_behind if isinstance(bias, BucketedBias) else torch.zeros(1, heads)
    return pad(by_distance.flip(0).T, (LANES, LANES - 1), "replicate").contiguous()
