"""Attention to an encoder's own states, which serve every head as both keys and values. For AVX-512.

Heads are taken four at a time, and slots a block at a time, with a running softmax. A vector of scores holds four
slots, each with its four heads. The next block is fetched from memory bit by bit while this one is worked on.
"""

import math
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numba import float32
from numba.extending import register_jitable

from sparkinfer.backends.packed.kernels.vectors import LANES, Pointer, Vector, at, totals, unrolled
from sparkinfer.sequences import Array

WIDTH = 0
"""Set on compiling. A multiple of `STRIP`."""
HEADS_AT_ONCE, STRIP = 4, 4 * LANES
_SLOTS_AT_ONCE, _BLOCK = LANES // HEADS_AT_ONCE, 16
_PEAK, _TOTAL, _FADE, _WEIGHTS = range(0, 4 * LANES, LANES)
_SCORES = range(_WEIGHTS, _WEIGHTS + _BLOCK * HEADS_AT_ONCE, LANES)


def attend(query: Array, states: Array, rows: Array, slots: Array, lengths: Array, out: Array) -> None:
    """Query `rows[i]` sees the first `lengths[i]` of `slots[i]`. `query` is scaled, and `out` starts as zeros.

    Both are (tokens, heads, width), with a multiple of `HEADS_AT_ONCE` heads.
    """
    groups, strips = query.shape[1] // HEADS_AT_ONCE, WIDTH // STRIP
    running = np.empty((groups, _WEIGHTS + _BLOCK * HEADS_AT_ONCE), np.float32)
    block = np.empty(_BLOCK, np.int64)
    slot_size = states.strides[0] // states.itemsize
    fetches = -(-_BLOCK * strips // (groups * (strips + _BLOCK // _SLOTS_AT_ONCE)))
    unread = np.empty(_BLOCK * strips, np.int64)
    for number, row in enumerate(rows):
        length = lengths[number]
        running[:, _PEAK:_TOTAL], running[:, _TOTAL:_FADE] = -math.inf, 0
        for start in range(0, length, _BLOCK):
            for place in range(_BLOCK):
                block[place] = slots[number, min(start + place, length - 1)] * slot_size
                following = slots[number, min(start + _BLOCK + place, length - 1)] * slot_size
                for strip in range(strips):
                    unread[place * strips + strip] = following + strip * STRIP
            fetched = 0
            for group in range(groups):
                head = group * HEADS_AT_ONCE
                for place in range(0, _BLOCK, _SLOTS_AT_ONCE):
                    fetched = _fetch(states, unread, fetched, fetches)
                    scores = at(running, group, _WEIGHTS + place * HEADS_AT_ONCE)
                    _score(
                        scores, at(query, row, head), at(states, 0), at(block, place), float32(length - start - place)
                    )
                _weigh(at(running, group))
                for channel in range(0, WIDTH, STRIP):
                    fetched = _fetch(states, unread, fetched, fetches)
                    _add_states(at(out, row, head, channel), at(running, group), at(states, 0, channel), at(block, 0))
        for group in range(groups):
            _finish(at(out, row, group * HEADS_AT_ONCE), at(running, group))


@register_jitable(inline="always")
def _fetch(states: Array, offsets: Array, first: int, count: int) -> int:
    for place in range(first, min(first + count, len(offsets))):
        _prefetch(at(states, 0), offsets[place])
    return first + count


def _across_slots(vector: Vector, combine: Any) -> Vector:
    for distance in (HEADS_AT_ONCE, 2 * HEADS_AT_ONCE):
        vector = combine(vector, vector.swapped(distance))
    return vector


@unrolled
def _prefetch(states: Pointer, offset: Any) -> None:
    (states + offset).prefetch(STRIP)


@unrolled
def _score(scores: Pointer, query: Pointer, states: Pointer, block: Pointer, seen: Any) -> None:
    """Only the first `seen` of these slots count."""
    keys = [states + block[slot] for slot in range(_SLOTS_AT_ONCE)]
    sums = [scores.load().like(0)] * LANES
    for channel in range(0, WIDTH, LANES):
        heads = [(query + (head * WIDTH + channel)).load() for head in range(HEADS_AT_ONCE)]
        pairs = [(part, head) for part in [(key + channel).load() for key in keys] for head in heads]
        sums = [total + part * head for total, (part, head) in zip(sums, pairs, strict=True)]
    places = sums[0].like([lane // HEADS_AT_ONCE for lane in range(LANES)])
    scores.store(places.where("<", seen, totals(sums), -math.inf))


@unrolled
def _weigh(running: Pointer) -> None:
    scores, earlier_peak = [(running + place).load() for place in _SCORES], (running + _PEAK).load()
    peak = _across_slots(reduce(Vector.larger, scores), Vector.larger).larger(earlier_peak)
    weights, fade = [(score - peak).exp() for score in scores], (earlier_peak - peak).exp()
    total = reduce(add, weights, (running + _TOTAL).load() * fade)
    for place, vector in zip([_PEAK, _TOTAL, _FADE, *_SCORES], [peak, total, fade, *weights], strict=True):
        (running + place).store(vector)


@unrolled
def _add_states(out: Pointer, running: Pointer, states: Pointer, block: Pointer) -> None:
    places = [(head, channel) for head in range(HEADS_AT_ONCE) for channel in range(0, STRIP, LANES)]
    sums = [(out + (head * WIDTH + channel)).load() * running[_FADE + head] for head, channel in places]
    for slot in range(_BLOCK):
        parts = {channel: (states + block[slot] + channel).load() for channel in range(0, STRIP, LANES)}
        weights = [parts[0].like(running[_WEIGHTS + slot * HEADS_AT_ONCE + head]) for head in range(HEADS_AT_ONCE)]
        sums = [total + parts[channel] * weights[head] for total, (head, channel) in zip(sums, places, strict=True)]
    for total, (head, channel) in zip(sums, places, strict=True):
        (out + (head * WIDTH + channel)).store(total)


@unrolled
def _finish(out: Pointer, running: Pointer) -> None:
    total = _across_slots((running + _TOTAL).load(), add)
    inverses = total.like(1) / total
    for head in range(HEADS_AT_ONCE):
        inverse = inverses.picked([head] * LANES)
        for channel in range(head * WIDTH, (head + 1) * WIDTH, LANES):
            (out + channel).store((out + channel).load() * inverse)
