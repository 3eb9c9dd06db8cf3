"""Attention to keys and values that lie scattered in a cache, a block of 16 slots at a time.

Each query keeps a running softmax. While one block's keys are read, its values are fetched from memory, and while
those are read, the next block's keys.
"""

import math
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numba import float32, uint64

from sparkinfer.backends.packed.kernels.vectors import LANES, Pointer, Vector, at, totals, unrolled
from sparkinfer.sequences import Array

HEAD_SIZE = 0
"""Set on compiling."""
_PEAK, _TOTAL, _FADE, _WEIGHTS = range(0, 4 * LANES, LANES)
"""A running softmax: its largest score, its sums, what the last block did to the earlier weights, and its own."""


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
    """`bias` has a row for each head, which ends with the query's own key and 15 spare entries."""
    heads, key_heads = query.shape[1], keys.shape[1]
    sharing, slot_size = heads // key_heads, keys.strides[0] // keys.itemsize
    running = np.empty((queries.shape[1], heads, 4 * LANES), np.float32)
    block = np.empty(LANES, np.int64)
    # The heads of this block and of the next that are to be fetched, in the order in which they lie.
    unread, next_unread = np.empty(LANES * key_heads, np.int64), np.empty(LANES * key_heads, np.int64)
    next_count = 0
    for group in range(len(queries)):
        members = 1
        while members < queries.shape[1] and queries[group, members] != queries[group, members - 1]:
            members += 1
        for member in range(members):
            for head in range(heads):
                _begin(at(running, member, head), at(out, queries[group, member], head))

        last = visible[group, members - 1]
        for start in range(max(visible[group, 0] - 1 - reach, 0), last, LANES):
            for lane in range(LANES):
                block[lane] = slots[group, start + lane] * slot_size if start + lane < last else 0
            count = next_count
            for place in range(count):
                unread[place] = next_unread[place]
            next_group, next_start = (group, start + LANES) if start + LANES < last else (group + 1, 0)
            next_count = 0
            if next_group < len(queries):
                for place in range(next_start, min(next_start + LANES, visible[next_group, -1])):
                    # A slot that the group before has read, an ancestor's or a prefix's, is still at hand.
                    if next_group == 0 or slots[next_group, place] != slots[next_group - 1, place]:
                        for key_head in range(key_heads):
                            next_unread[next_count] = slots[next_group, place] * slot_size + key_head * HEAD_SIZE
                            next_count += 1
            first, stop = 0, members  # The members that see some of this block.
            while visible[group, first] <= start:
                first += 1
            while visible[group, stop - 1] - 1 - reach >= start + LANES:
                stop -= 1

            for key_head in range(key_heads):
                for place in range(key_head * count // key_heads, (key_head + 1) * count // key_heads):
                    _prefetch(at(values, 0), unread[uint64(place)])
                for member in range(first, stop):
                    own = visible[group, member] - 1 - start
                    bias_start = max(bias.shape[1] - LANES - own, 0)
                    for head in range(key_head * sharing, (key_head + 1) * sharing):
                        source = at(query, queries[group, member], head), at(keys, 0, key_head), at(block, 0)
                        seen = at(bias, head, bias_start), float32(own - reach), float32(own)
                        _score(at(running, member, head), *source, scale, *seen)
            for member in range(first, stop):
                for head in range(heads):
                    _weigh(at(running, member, head))
            for key_head in range(key_heads):
                for place in range(key_head * next_count // key_heads, (key_head + 1) * next_count // key_heads):
                    _prefetch(at(keys, 0), next_unread[uint64(place)])
                for member in range(first, stop):
                    for head in range(key_head * sharing, (key_head + 1) * sharing):
                        target = at(out, queries[group, member], head)
                        _add_values(target, at(running, member, head), at(values, 0, key_head), at(block, 0))

        for member in range(members):
            for head in range(heads):
                _finish(at(running, member, head), at(out, queries[group, member], head))


def _load_head(head: Pointer) -> list[Vector]:
    lanes = math.gcd(HEAD_SIZE, LANES)
    return [(head + start).load(lanes) for start in range(0, HEAD_SIZE, lanes)]


def _store_head(head: Pointer, parts: list[Vector]) -> None:
    for number, part in enumerate(parts):
        (head + number * part.lanes).store(part)


@unrolled
def _prefetch(cache: Pointer, offset: Any) -> None:
    (cache + offset).prefetch(HEAD_SIZE)


@unrolled
def _begin(running: Pointer, out: Pointer) -> None:
    (running + _PEAK).store(running.load().like(-math.inf))
    (running + _TOTAL).store(running.load().like(0))
    _store_head(out, [part.like(0) for part in _load_head(out)])


@unrolled
def _score(
    running: Pointer, query: Pointer, keys: Pointer, block: Pointer, scale: Any, bias: Pointer, first: Any, last: Any
) -> None:
    """The query sees the lanes from `first` to `last`."""
    parts = _load_head(query)
    products = [reduce(add, map(Vector.__mul__, parts, _load_head(keys + block[lane]))) for lane in range(LANES)]
    scores = totals(products) * scale + bias.load()
    lanes = scores.like(list(range(LANES)))
    (running + _WEIGHTS).store(lanes.where("<", first, -math.inf, lanes.where(">", last, -math.inf, scores)))


@unrolled
def _weigh(running: Pointer) -> None:
    scores, earlier_peak = (running + _WEIGHTS).load(), (running + _PEAK).load()
    peak = scores.across(Vector.larger).larger(earlier_peak)
    weights, fade = (scores - peak).exp(), (earlier_peak - peak).exp()
    total = (running + _TOTAL).load() * fade + weights
    for place, vector in {_PEAK: peak, _TOTAL: total, _FADE: fade, _WEIGHTS: weights}.items():
        (running + place).store(vector)


@unrolled
def _add_values(out: Pointer, running: Pointer, values: Pointer, block: Pointer) -> None:
    sums = [part * running[_FADE] for part in _load_head(out)]
    for lane in range(LANES):
        parts, weight = _load_head(values + block[lane]), running[_WEIGHTS + lane]
        sums = [total + part * weight for total, part in zip(sums, parts, strict=True)]
    _store_head(out, sums)


@unrolled
def _finish(running: Pointer, out: Pointer) -> None:
    total = (running + _TOTAL).load().across(add)
    inverse = total.like(1) / total
    _store_head(out, [part * inverse.picked(range(part.lanes)) for part in _load_head(out)])
