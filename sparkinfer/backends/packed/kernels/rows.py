"""Passes over each token's activations, which torch would take in several steps."""

from functools import reduce
from typing import Any

import numpy as np
from numba import float32, uint64

from sparkinfer.backends.packed.kernels.vectors import LANES, ROUNDER, Pointer, Vector, at, unrolled
from sparkinfer.sequences import Array

BLOCK = 0
"""The channels that are rotated together. Set on compiling."""
_GELU = (-1.245189e-09, 1.00624e-07, -3.564912e-06, 7.361895e-05, -0.0009973599, 0.00946916, -0.06581906, 0.3986284)
"""Up to 4, the normal distribution function is 1/2 plus x times this polynomial in x squared. GELU is within 2e-4."""


def rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    for row in range(uint64(len(x))):
        squares = float32(0)
        for channel in range(uint64(len(weight))):
            squares += x[row, channel] * x[row, channel]
        scale = float32(1) / np.sqrt(squares / float32(len(weight)) + epsilon)
        for channel in range(uint64(len(weight))):
            out[row, channel] = x[row, channel] * scale * weight[channel]


def rotate_and_round(x: Array, factors: Array, zero: float, integers: Array, scales: Array) -> None:
    """A row is multiplied by `factors`, and then each of its blocks by a Hadamard matrix."""
    rotated, sizes = np.empty(x.shape[1], np.float32), np.empty(LANES, np.float32)
    for row in range(len(x)):
        for lane in range(LANES):
            sizes[lane] = 1e-28
        for start in range(0, x.shape[1], BLOCK):
            _rotate(at(x, row, start), at(factors, start), at(rotated, start), at(sizes, 0))
        _scale(at(sizes, 0), at(scales, row))
        for start in range(0, x.shape[1], LANES):
            _round(at(rotated, start), float32(1) / scales[row, 0], float32(ROUNDER) + zero, at(integers, row, start))


@unrolled
def _rotate(x: Pointer, factors: Pointer, out: Pointer, sizes: Pointer) -> None:
    """The fast Walsh-Hadamard transform: sums and differences of pairs, within the vectors and then between them."""
    parts = [(x + start).load() * (factors + start).load() for start in range(0, BLOCK, LANES)]
    for distance in (1, 2, 4, 8):
        signs = [-1 if lane & distance else 1 for lane in range(LANES)]
        parts = [part * signs + part.swapped(distance) for part in parts]
    for level in range(len(parts).bit_length() - 1):
        partners = [parts[number ^ (1 << level)] for number in range(len(parts))]
        parts = [
            b - a if number >> level & 1 else a + b for number, (a, b) in enumerate(zip(parts, partners, strict=True))
        ]
    for number, part in enumerate(parts):
        (out + number * LANES).store(part)
    largest = reduce(Vector.larger, [part.larger(part * -1) for part in parts])
    # The product with 0 carries NaN and infinity on to the scale.
    sizes.store(largest.larger(sizes.load()) + largest * 0)


@unrolled
def _scale(sizes: Pointer, out: Pointer) -> None:
    largest = sizes.load().across(lambda a, b: a.larger(b) + a * 0)
    out.store(largest.picked([0]) / 127)


@unrolled
def _round(x: Pointer, factor: Any, rounder: Any, out: Pointer) -> None:
    out.store(x.load() * factor + rounder)


def scale_and_gelu(x: Array, scales: Array, bias: Array) -> None:
    """In place: GELU of each row times its scale, plus `bias`. A row is a whole number of vectors."""
    for row in range(len(x)):
        for start in range(0, x.shape[1], LANES):
            _gelu(at(x, row, start), scales[row, 0], at(bias, start))


@unrolled
def _gelu(x: Pointer, scale: Any, bias: Pointer) -> None:
    inputs = x.load() * scale + bias.load()
    squares = inputs * inputs
    series = reduce(lambda total, coefficient: total * squares + coefficient, _GELU[1:], squares.like(_GELU[0]))
    x.store(inputs * squares.where(">", 16, inputs.where(">", 0, 1, 0), series * inputs + 0.5))
