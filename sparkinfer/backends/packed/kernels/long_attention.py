"""Attention of every token of one long sequence to every other, at float32 on AVX-512.

The lanes of a vector are queries, so a softmax never sums across lanes, and keys and values are read one number at
a time as they lie. Each tile of queries keeps a running softmax over blocks of keys.
"""

import math

import numpy as np
from numba.extending import register_jitable

from sparkinfer.backends.packed.kernels.vectors import LANES, Pointer, Vector, at, unrolled
from sparkinfer.sequences import Array

HEAD_SIZE = 0
"""Set on compiling. A multiple of `AT_ONCE`."""
AT_ONCE = 4
"""The keys, or the channels of values, that meet a tile together. Their sums fill half of the registers."""
_TILE, _BLOCK = 4 * LANES, 32
_PEAK, _EARLIER_PEAK, _TOTAL, _FADE = range(0, 4 * _TILE, _TILE)


def attend(query: Array, keys: Array, values: Array, scale: float, out: Array) -> None:
    """All are (tokens, heads, head size), with the channels side by side."""
    length = len(query)
    padded = (length + _BLOCK - 1) // _BLOCK * _BLOCK
    own_keys, own_values = np.empty((padded, HEAD_SIZE), np.float32), np.zeros((padded, HEAD_SIZE), np.float32)
    tile, sums, weights = _aligned_rows(HEAD_SIZE), _aligned_rows(HEAD_SIZE), _aligned_rows(_BLOCK)
    running = _aligned_rows(4).ravel()
    for head in range(query.shape[1]):
        for token in range(padded):  # The spare keys repeat the last, and their values are zero.
            _copy_head(at(own_keys, token), at(keys, min(token, length - 1), head))
        for token in range(length):
            _copy_head(at(own_values, token), at(values, token, head))
        for first in range(0, length, _TILE):
            for lane in range(_TILE):
                for channel in range(HEAD_SIZE):
                    tile[channel, lane] = query[min(first + lane, length - 1), head, channel] * scale
                    sums[channel, lane] = 0
                running[_PEAK + lane] = running[_EARLIER_PEAK + lane] = -math.inf
                running[_TOTAL + lane] = 0
            for start in range(0, length, _BLOCK):
                for key in range(0, _BLOCK, AT_ONCE):
                    _score(at(weights, key), at(running, 0), at(tile, 0), at(own_keys, start + key))
                _fade(at(running, 0))
                for key in range(min(_BLOCK, length - start)):
                    _weigh(at(weights, key), at(running, 0))
                for channel in range(0, HEAD_SIZE, AT_ONCE):
                    _add_values(at(sums, channel), at(running, 0), at(weights, 0), at(own_values, start, channel))
            for lane in range(min(_TILE, length - first)):
                inverse = np.float32(1) / running[_TOTAL + lane]
                for channel in range(HEAD_SIZE):
                    out[first + lane, head, channel] = sums[channel, lane] * inverse


@register_jitable
def _aligned_rows(count: int) -> Array:
    """A vector that straddles two lines of the cache takes two loads."""
    spare = np.empty(count * _TILE + LANES, np.float32)
    start = -np.int64(spare.ctypes.data // 4) % LANES
    return spare[start : start + count * _TILE].reshape(count, _TILE)


def _load(row: Pointer) -> list[Vector]:
    return [(row + start).load() for start in range(0, _TILE, LANES)]


def _store(row: Pointer, parts: list[Vector]) -> None:
    for number, part in enumerate(parts):
        (row + number * LANES).store(part)


@unrolled
def _copy_head(target: Pointer, source: Pointer) -> None:
    target.store(source.load(HEAD_SIZE))


def _accumulate(
    totals: list[list[Vector]], rows: Pointer, count: int, factors: Pointer, strides: tuple[int, int]
) -> None:
    """Adds to each of `totals` so many rows of a tile's width, each times its own factor."""
    for step in range(count):
        parts = _load(rows + step * _TILE)
        for number, total in enumerate(totals):
            factor = parts[0].like(factors[number * strides[0] + step * strides[1]])
            total[:] = [earlier + part * factor for earlier, part in zip(total, parts, strict=True)]


@unrolled
def _score(scores: Pointer, running: Pointer, tile: Pointer, keys: Pointer) -> None:
    totals = [[running.load().like(0)] * (_TILE // LANES) for _ in range(AT_ONCE)]
    _accumulate(totals, tile, HEAD_SIZE, keys, (HEAD_SIZE, 1))
    peaks = _load(running + _PEAK)
    for key, total in enumerate(totals):
        _store(scores + key * _TILE, total)
        peaks = list(map(Vector.larger, total, peaks))
    _store(running + _PEAK, peaks)


@unrolled
def _fade(running: Pointer) -> None:
    """What the new peaks do to the earlier weights."""
    peaks = _load(running + _PEAK)
    fades = [(earlier - peak).exp() for earlier, peak in zip(_load(running + _EARLIER_PEAK), peaks, strict=True)]
    _store(running + _FADE, fades)
    _store(running + _EARLIER_PEAK, peaks)
    _store(running + _TOTAL, list(map(Vector.__mul__, _load(running + _TOTAL), fades)))


@unrolled
def _weigh(scores: Pointer, running: Pointer) -> None:
    weights = [(score - peak).exp() for score, peak in zip(_load(scores), _load(running + _PEAK), strict=True)]
    _store(scores, weights)
    _store(running + _TOTAL, list(map(Vector.__add__, _load(running + _TOTAL), weights)))


@unrolled
def _add_values(sums: Pointer, running: Pointer, weights: Pointer, values: Pointer) -> None:
    fades = _load(running + _FADE)
    totals = [list(map(Vector.__mul__, _load(sums + channel * _TILE), fades)) for channel in range(AT_ONCE)]
    _accumulate(totals, weights, _BLOCK, values, (1, HEAD_SIZE))
    for channel, total in enumerate(totals):
        _store(sums + channel * _TILE, total)
