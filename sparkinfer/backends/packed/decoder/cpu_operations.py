"""The decoder's hot loops on a CPU, compiled once a node."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from sparkinfer.backends.packed.decoder import loops
from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.layers.attention_kernels import Pattern
from sparkinfer.backends.packed.layers.positions import BucketedBias
from sparkinfer.models.filesystem import node_folder

_FLOATS, _HEADS, _INDICES, _IDS = "f4[:, ::1]", "f4[:, :, ::1]", "i4[:, ::1]", "i8[:, ::1]"
_NO_BIAS = np.empty((0, 0), np.float32)


class CpuOperations(Operations):
    """For a step: all the members of a lookup's group must see the same slots."""

    def __init__(self, head_size: int) -> None:
        self._attend = _attention(head_size)
        self._top_k = _compiled(loops.top_k, _FLOATS, _FLOATS, _IDS)
        self._log_sum_exp = _compiled(loops.log_sum_exp, _FLOATS, _FLOATS)
        self._dot_rows = _compiled(loops.dot_rows, _FLOATS, _IDS, _FLOATS, _FLOATS)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, lookup: Lookup, pattern: Pattern, out: Tensor
    ) -> None:
        reach = lookup.slots.shape[1] if pattern.reach is None else pattern.reach
        bias = pattern.bias.by_distance_behind.numpy() if isinstance(pattern.bias, BucketedBias) else _NO_BIAS
        arrays = (tensor.numpy() for tensor in (query.contiguous(), keys, values, *lookup))
        self._attend(*arrays, pattern.scale, reach, bias, out.numpy())

    def top_k(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count > loops.LANES // 2:
            return super().top_k(scores, count)
        best, ids = torch.empty(len(scores), count), torch.empty(len(scores), count, dtype=torch.int64)
        self._top_k(scores.numpy(), best.numpy(), ids.numpy())
        return best, ids

    def log_sum_exp(self, scores: Tensor) -> Tensor:
        out = torch.empty(len(scores), 1)
        self._log_sum_exp(scores.numpy(), out.numpy())
        return out

    def dot_rows(self, table: Tensor, ids: Tensor, vectors: Tensor) -> Tensor:
        if table.dtype != torch.float32:
            return super().dot_rows(table, ids, vectors)
        out = torch.empty(ids.shape)
        self._dot_rows(table.numpy(), ids.numpy(), vectors.numpy(), out.numpy())
        return out


@cache
def _attention(head_size: int) -> Callable[..., None]:
    return _compiled(loops.attention_for(head_size), *[_HEADS] * 3, *[_INDICES] * 3, "f4", "i8", _FLOATS, _HEADS)


@cache
def _compiled(loop: Callable[..., None], *argument_types: str) -> Callable[..., None]:
    """The first worker of a node compiles it, and the others wait and read its work."""
    folder = node_folder() / "kernels"
    folder.mkdir(exist_ok=True)
    config: Any = numba.config
    users_folder, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        with FileLock(folder / "compiling.lock"):
            signature = f"void({', '.join(argument_types)})"
            compile_loop = numba.njit(signature, cache=True, nogil=True, fastmath=loops.FAST_MATH, error_model="numpy")
            compiled: Callable[..., None] = compile_loop(loop)
            return compiled
    finally:
        config.CACHE_DIR = users_folder
