"""The decoder's hot loops on a CPU, compiled."""

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends.packed.decoder import loops
from sparkinfer.backends.packed.decoder.compiling import compiled_loops
from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.layers.attention_kernels import Pattern
from sparkinfer.backends.packed.layers.positions import BucketedBias

_NO_BIAS = np.empty((0, 0), np.float32)


class CpuOperations(Operations):
    """For a step: all the members of a lookup's group must see the same slots."""

    def __init__(self, head_size: int) -> None:
        self._loops = compiled_loops(head_size)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, lookup: Lookup, pattern: Pattern, out: Tensor
    ) -> None:
        reach = lookup.slots.shape[1] if pattern.reach is None else pattern.reach
        bias = pattern.bias.by_distance_behind.numpy() if isinstance(pattern.bias, BucketedBias) else _NO_BIAS
        arrays = (tensor.numpy() for tensor in (query.contiguous(), keys, values, *lookup))
        self._loops.attend(*arrays, pattern.scale, reach, bias, out.numpy())

    def top_k(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count > loops.LANES // 2:
            return super().top_k(scores, count)
        best, ids = torch.empty(len(scores), count), torch.empty(len(scores), count, dtype=torch.int64)
        self._loops.top_k(scores.numpy(), best.numpy(), ids.numpy())
        return best, ids

    def log_sum_exp(self, scores: Tensor) -> Tensor:
        out = torch.empty(len(scores), 1)
        self._loops.log_sum_exp(scores.numpy(), out.numpy())
        return out

    def dot_rows(self, table: Tensor, ids: Tensor, vectors: Tensor) -> Tensor:
        if table.dtype != torch.float32:
            return super().dot_rows(table, ids, vectors)
        out = torch.empty(ids.shape)
        self._loops.dot_rows(table.numpy(), ids.numpy(), vectors.numpy(), out.numpy())
        return out
