"""Sampling that depends on a row's seed alone, and not on its batch, its device or its backend."""

import numpy as np
import torch
from torch import Tensor

from sparkinfer.sequences import Array

_GOLDEN = -0x61C8864680B583EB
_ROUNDS = (30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)
"""SplitMix64's shifts and factors, the factors as signed numbers."""


def step_keys(seeds: Array, written: Array | int, beams: Array | int = 0) -> Array:
    """A key for each row's draw after it has written this many tokens."""
    places = np.asarray(written, np.int64) << 20 | beams
    keys: Array = _mixed(torch.from_numpy(seeds + places * _GOLDEN)).numpy()
    return keys


def gumbel_noise(keys: Tensor, ids: Tensor) -> Tensor:
    """For each key, the noise of these tokens. The best score with the noise added is a draw from the softmax.

    It goes by the token and not by its rank, so two near-equal scores that change places change no draw.
    """
    bits = _mixed(keys[:, None] + (ids + 1) * _GOLDEN) & (1 << 52) - 1
    return -((bits.double() + 0.5) / 2**52).log_().neg_().log_().float()


def _mixed(numbers: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        numbers = (numbers ^ (numbers >> shift & (1 << 64 - shift) - 1)) * factor
    return numbers
