"""The keys and values of the tokens in flight."""

import numpy as np
import torch

from sparkinfer.sequences import Array

_CPU_GAP = 64
"""Bytes between slots. A power of two apart, they would crowd into a few sets of the processor's cache."""


def slot_bytes(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> int:
    layers, key_heads, head_size = shape
    return 2 * layers * (key_heads * head_size * dtype.itemsize + _CPU_GAP * (device.type == "cpu"))


class KeyValueCache:
    """A fixed pool of slots. Each holds one token's keys and values for every layer.

    A slot is written once and never moved. Sequences list their slots, so beams and prompts can share them.
    Slot 0 pads those lists. It is never given out, and whatever finite values it holds get no weight.
    """

    def __init__(self, slots: int, shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> None:
        """`shape` is the layers, the key heads and the head size."""
        layers, key_heads, head_size = shape
        size = (2, layers, slots + 1, slot_bytes(shape, device, dtype) // (2 * layers * dtype.itemsize))
        # NumPy asks Linux for huge pages, and torch does not. Attention reads from all over the pool.
        pool = (
            torch.from_numpy(np.empty(size, f"i{dtype.itemsize}")).view(dtype)
            if device.type == "cpu"
            else torch.empty(size, device=device, dtype=dtype)
        )
        self.keys, self.values = pool[..., : key_heads * head_size].unflatten(3, (key_heads, head_size))
        self.keys[:, 0] = self.values[:, 0] = 0
        self.capacity = self.free = slots
        # A stack, so that the same memory is used again. On a CPU the rest is then never touched.
        self._unused = np.arange(slots, 0, -1, dtype=np.int32)
        self._users = np.zeros(slots + 1, np.int32)

    def take(self, count: int) -> Array:
        assert count <= self.free
        self.free -= count
        slots = self._unused[self.free : self.free + count][::-1].copy()
        self._users[slots] = 1
        return slots

    def share(self, slots: Array) -> Array:
        self._users[slots] += 1
        return slots

    def release(self, slots: Array) -> None:
        self._users[slots] -= 1
        unused = slots[self._users[slots] == 0]
        self._unused[self.free : self.free + len(unused)] = unused[::-1]
        self.free += len(unused)
