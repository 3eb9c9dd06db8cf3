"""The loops of `Operations`, written for Numba to compile.

They are plain loops over unsigned indices, which spare LLVM the check for a negative one, so that it vectorises them.
"""

from collections.abc import Callable

import numpy as np
from numba import float32, int32, uint64
from numba.extending import register_jitable

from sparkinfer.sequences import Array

FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
"""Sums may be reordered. Infinities keep their meaning."""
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


def attention_for(size: int) -> Callable[..., None]:
    """The loop for one head size, which as a constant lets the compiler unroll it.

    The members of a group see the same slots. Four slots are taken at a time, so that each load serves four sums.
    """

    def attend(
        query: Array,
        keys: Array,
        values: Array,
        queries: Array,
        slots: Array,
        visible: Array,
        scale: float,
        reach: int,
        bias: Array,
        out: Array,
    ) -> None:
        heads, key_heads = uint64(query.shape[1]), uint64(keys.shape[1])
        sharing = heads // key_heads
        width = (slots.shape[1] + 15) // 16 * 16
        scores, seen = np.empty((queries.shape[1], heads, width), np.float32), np.empty(width, np.uint64)
        for group in range(len(queries)):
            members = 1
            while members < queries.shape[1] and queries[group, members] != queries[group, members - 1]:
                members += 1
            length = min(visible[group, 0], reach + 1)
            padded = (length + 15) // 16 * 16
            for i in range(padded):
                seen[i] = slots[group, visible[group, 0] - length + i] if i < length else 0

            for i in range(0, length, 4):
                a, b, c, d = seen[i], seen[i + 1], seen[i + 2], seen[i + 3]
                for member in range(uint64(members)):
                    row = uint64(queries[group, member])
                    for key_head in range(key_heads):
                        for head in range(key_head * sharing, key_head * sharing + sharing):
                            first = second = third = fourth = float32(0)
                            for channel in range(uint64(size)):
                                x = query[row, head, channel]
                                first += x * keys[a, key_head, channel]
                                second += x * keys[b, key_head, channel]
                                third += x * keys[c, key_head, channel]
                                fourth += x * keys[d, key_head, channel]
                            scores[member, head, uint64(i)] = first * scale
                            scores[member, head, uint64(i + 1)] = second * scale
                            scores[member, head, uint64(i + 2)] = third * scale
                            scores[member, head, uint64(i + 3)] = fourth * scale

            for member in range(uint64(members)):
                for head in range(heads):
                    weights = scores[member, head]
                    if len(bias):
                        for i in range(length):
                            weights[uint64(i)] += bias[uint64(min(length - 1 - i, len(bias) - 1)), head]
                    for i in range(length, padded):
                        weights[uint64(i)] = -np.inf
                    largest, total = _largest(weights, padded), float32(0)
                    for i in range(uint64(padded)):
                        weights[i] = _exp(weights[i] - largest)
                        total += weights[i]
                    for i in range(uint64(padded)):
                        weights[i] /= total
                    for channel in range(uint64(size)):
                        out[uint64(queries[group, member]), head, channel] = 0

            for i in range(0, length, 4):
                a, b, c, d = seen[i], seen[i + 1], seen[i + 2], seen[i + 3]
                for member in range(uint64(members)):
                    row = uint64(queries[group, member])
                    for key_head in range(key_heads):
                        for head in range(key_head * sharing, key_head * sharing + sharing):
                            first, second = scores[member, head, uint64(i)], scores[member, head, uint64(i + 1)]
                            third, fourth = scores[member, head, uint64(i + 2)], scores[member, head, uint64(i + 3)]
                            for channel in range(uint64(size)):
                                out[row, head, channel] += (
                                    first * values[a, key_head, channel]
                                    + second * values[b, key_head, channel]
                                    + third * values[c, key_head, channel]
                                    + fourth * values[d, key_head, channel]
                                )

    return attend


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
