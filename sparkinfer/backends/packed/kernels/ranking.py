"""Finds the best of a vocabulary's scores, and sums their softmax.

Unsigned indices spare LLVM the check for a negative one, so that it vectorises plain loops.
"""

import numpy as np
from numba import float32, int32, uint64
from numba.extending import register_jitable

from sparkinfer.backends.packed.kernels.vectors import FAST_MATH
from sparkinfer.sequences import Array

LANES = 272
"""`top_k` deals a row into this many lanes. A power of two would put a lane's values into one set of the cache."""


@register_jitable(fastmath=FAST_MATH, inline="always")
def _exp(x: np.float32) -> np.float32:
    """For x up to 0, within 2e-7. Unlike the library's, it can be vectorised."""
    x = x if x > float32(-80) else float32(-80)
    whole = np.floor(x * float32(1.442695041) + float32(0.5))
    rest = x - whole * float32(0.6931471806)
    series = float32(1 / 120) + rest * float32(1 / 720)
    series = float32(1 / 6) + rest * (float32(1 / 24) + rest * series)
    series = float32(1) + rest * (float32(1) + rest * (float32(1 / 2) + rest * series))
    power_of_two = np.int32((int32(whole) + int32(127)) << int32(23)).view(np.float32)
    return np.float32(series * power_of_two)


@register_jitable(fastmath=FAST_MATH | {"nnan"})
def _largest(values: Array, count: int) -> np.float32:
    """Floats order as the integers of their bits do, once the negative ones are mirrored. Only that is vectorised."""
    bits, best = values.view(np.int32), int32(-(2**31))
    for i in range(uint64(count)):
        best = max(best, int32(bits[i] ^ ((bits[i] >> int32(31)) & int32(0x7FFFFFFF))))
    return np.int32(best ^ ((best >> int32(31)) & int32(0x7FFFFFFF))).view(np.float32)


@register_jitable
def _insert(best: Array, ids: Array, value: np.float32, index: int) -> None:
    """Into a list in descending order, whose last entry makes way."""
    place = len(best) - 1
    while place and best[place - 1] < value:
        best[place], ids[place] = best[place - 1], ids[place - 1]
        place -= 1
    best[place], ids[place] = value, index


def top_k(scores: Array, best: Array, ids: Array) -> None:
    """The k largest lie in the k lanes with the largest maxima, so only those lanes are read one by one."""
    count, width = best.shape[1], scores.shape[1]
    maxima, lane_best, lanes = np.empty(LANES, np.float32), np.empty(count, np.float32), np.empty(count, np.int64)
    for row in range(len(scores)):
        own, own_best, own_ids = scores[row], best[row], ids[row]
        for lane in range(LANES):
            maxima[lane] = -np.inf
        for start in range(0, width, LANES):
            for lane in range(uint64(min(LANES, width - start))):
                value = own[uint64(start) + lane]
                maxima[lane] = value if value > maxima[lane] else maxima[lane]
        for place in range(count):
            lane_best[place], lanes[place], own_best[place], own_ids[place] = -np.inf, width, -np.inf, 0
        for lane in range(LANES):
            if maxima[lane] > lane_best[count - 1]:
                _insert(lane_best, lanes, maxima[lane], lane)
        least = lane_best[count - 1]
        for first in lanes:
            for index in range(first, width, LANES):
                value = own[uint64(index)]
                if value >= least and value > own_best[count - 1]:
                    _insert(own_best, own_ids, value, index)


def log_sum_exp(scores: Array, out: Array) -> None:
    for row in range(len(scores)):
        own = scores[row]
        largest, total = _largest(own, len(own)), float32(0)
        for i in range(uint64(len(own))):
            total += _exp(own[i] - largest)
        out[row, 0] = largest + np.log(total)


def dot_rows(table: Array, ids: Array, vectors: Array, out: Array) -> None:
    for row in range(uint64(len(ids))):
        for place in range(uint64(ids.shape[1])):
            word, total = uint64(ids[row, place]), float32(0)
            for channel in range(uint64(table.shape[1])):
                total += table[word, channel] * vectors[row, channel]
            out[row, place] = total
