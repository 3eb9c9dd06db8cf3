"""Attention in which every token of a sequence sees all the others, on AVX-512's bfloat16 instruction.

That instruction multiplies pairs. Any pairing will do that both sides share, so two vectors are paired lane by lane,
and nothing is shuffled. A head's keys and values, and the scores of a few queries, stay in the first-level cache.
"""

import math
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import float32
from numba.core import cgutils

from sparkinfer.backends.packed.kernels.vectors import LANES, Pointer, Vector, at, unrolled
from sparkinfer.sequences import Array

HEAD_SIZE = 0
LENGTH = 0
"""Both are set on compiling. The head's size is a multiple of `PAIRED`."""
PAIRED = 2 * LANES
_QUERIES = 12
"""Their sums, two vectors for each, fill most of the registers."""


def attend(query: Array, key: Array, value: Array, scale: float, out: Array) -> None:
    """All are (tokens, heads, head size), with sequences of `LENGTH` end to end. Pairs are held as float32."""
    padded, channels = -(-LENGTH // PAIRED) * PAIRED, HEAD_SIZE // 2
    key_pairs = LENGTH // PAIRED * LANES + min(LENGTH % PAIRED, LANES)
    keys, values = np.zeros((channels, padded), np.float32), np.empty((key_pairs, HEAD_SIZE), np.float32)
    queries, scores = np.zeros((_QUERIES, channels), np.float32), np.empty((_QUERIES, padded), np.float32)
    weights, sums = np.zeros((_QUERIES, padded // 2), np.float32), np.empty((_QUERIES, HEAD_SIZE), np.float32)
    inverses = np.empty(_QUERIES, np.float32)
    for first in range(0, len(query), LENGTH):
        for head in range(query.shape[1]):
            for token in range(LENGTH):
                _pair_channels(at(key, first + token, head), float32(1), at(queries, 0))
                for channel in range(channels):
                    keys[channel, token] = queries[0, channel]
            for pair in range(key_pairs):
                token = first + pair // LANES * PAIRED + pair % LANES
                partner = min(token + LANES, first + LENGTH - 1)  # Past the end, its weight is 0.
                _pair_tokens(at(value, token, head), at(value, partner, head), at(values, pair))

            for start in range(first, first + LENGTH, _QUERIES):
                count = min(_QUERIES, first + LENGTH - start)
                for row in range(count):
                    _pair_channels(at(query, start + row, head), scale, at(queries, row))
                for column in range(0, padded, PAIRED):
                    _multiply(at(queries, 0), channels, at(keys, 0, column), padded, channels, at(scores, 0, column))
                for row in range(count):
                    _softmax(at(scores, row), at(weights, row), at(inverses, row))
                for column in range(0, HEAD_SIZE, PAIRED):
                    _multiply(
                        at(weights, 0), padded // 2, at(values, 0, column), HEAD_SIZE, key_pairs, at(sums, 0, column)
                    )
                for row in range(count):
                    _rescale(at(sums, row), inverses[row], at(out, start + row, head))


def _paired(low: Vector, high: Vector) -> Vector:
    """Each lane holds both, rounded to bfloat16."""
    code, integers = low.code, ir.VectorType(ir.IntType(32), LANES)
    low_bits, high_bits = (code.add(code.bitcast(x.value, integers), integers([0x8000] * LANES)) for x in (low, high))
    both = code.or_(code.lshr(low_bits, integers([16] * LANES)), code.and_(high_bits, integers([-0x10000] * LANES)))
    return Vector(code, code.bitcast(both, low.value.type))


def _add_products(total: Vector, left: Vector, right: Vector) -> Vector:
    """As assembly, since LLVM's own name for it has other types in each version."""
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(total.value.type, [total.value.type] * 3)
    operands = [total.value, left.value, right.value]
    return Vector(total.code, total.code.asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, False))


@unrolled
def _pair_channels(head: Pointer, scale: Any, out: Pointer) -> None:
    for start in range(0, HEAD_SIZE, PAIRED):
        (out + start // 2).store(_paired((head + start).load() * scale, (head + (start + LANES)).load() * scale))


@unrolled
def _pair_tokens(first: Pointer, second: Pointer, out: Pointer) -> None:
    for start in range(0, HEAD_SIZE, LANES):
        (out + start).store(_paired((first + start).load(), (second + start).load()))


@unrolled
def _multiply(left: Pointer, left_width: Any, right: Pointer, width: Any, depth: Any, out: Pointer) -> None:
    """`_QUERIES` rows of `left` by `PAIRED` columns of `right`, whose rows are as wide as those of `out`."""
    code, zero = left.code, right.load().like(0)
    places = [(row, part) for row in range(_QUERIES) for part in (0, LANES)]
    sums = {place: cgutils.alloca_once_value(code, zero.value) for place in places}
    with cgutils.for_range(code, depth) as loop:
        columns = {part: (right + code.mul(loop.index, width) + part).load() for part in (0, LANES)}
        for row, part in places:
            factor = zero.like((left + code.mul(left_width, left_width.type(row)) + loop.index)[0])
            total = _add_products(Vector(code, code.load(sums[row, part])), factor, columns[part])
            code.store(total.value, sums[row, part])
    for row, part in places:
        (out + code.mul(width, width.type(row)) + part).store(Vector(code, code.load(sums[row, part])))


@unrolled
def _softmax(scores: Pointer, weights: Pointer, inverse: Pointer) -> None:
    """The weights are left for `inverse` to divide."""
    parts = [(scores + start).load() for start in range(0, LENGTH, LANES)]
    parts[-1] = parts[-1].like(list(range(LANES))).where(">", (LENGTH - 1) % LANES, -math.inf, parts[-1])
    peak = reduce(Vector.larger, parts).across(Vector.larger)
    parts = [(part - peak).exp() for part in parts]
    for number, (low, high) in enumerate(zip(parts[::2], [*parts[1::2], peak.like(0)], strict=False)):
        (weights + number * LANES).store(_paired(low, high))
    inverse.store((peak.like(1) / reduce(add, parts).across(add)).picked([0]))


@unrolled
def _rescale(sums: Pointer, factor: Any, out: Pointer) -> None:
    for start in range(0, HEAD_SIZE, LANES):
        (out + start).store((sums + start).load() * factor)
