"""Products in 8-bit integers, with a scale for each token and each output channel, and no calibration.

A few channels of a transformer's activations are many times the size of the rest, and would set a token's scale.
So the activations and the weights are both rotated first. That leaves their product as it was, spreads those
channels over their neighbours, and cuts the error to about a third.
"""

from functools import cache

import torch
from torch import Tensor

from sparkinfer.backends import cpu
from sparkinfer.backends.packed.layers.linear import ACTIVATE, Linear, fastest_linear, least_seconds

BLOCK = 64
"""The channels of a norm's output that are rotated together. The other inputs are milder, and take half as many."""
_ZERO = 128
# A float32 of this size holds whole numbers only, in its low bits: adding it rounds, and converts.
_ROUNDER = 1.5 * 2**23 + _ZERO


class Int8Linear(Linear):
    """Takes and gives float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        self._block = BLOCK // 2 if bias is None else BLOCK
        self._rounder = torch.full(weight.shape[1:], _ROUNDER)  # A scalar would keep torch from vectorising.
        weight = _rotate(weight, self._block)
        self._scales = _scales(weight).squeeze(1)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        integers = weight.div_(self._scales[:, None]).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(integers, [1024, weight.shape[1]])
        self._bias, self._activate = bias, ACTIVATE[activation]

    def __call__(self, x: Tensor) -> Tensor:
        assert self._bias is not None
        product, scales = self._multiply(x)
        return self._activate(torch.addcmul(self._bias, product, scales, out=product))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.addcmul_(*self._multiply(x))

    def _multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The product, but for each token's scale; and those scales."""
        x = _rotate(x, self._block)
        scales = _scales(x)
        # Unsigned, because oneDNN has only its reference kernel for signed inputs on some processors.
        integers = torch.addcmul(self._rounder, x, scales.reciprocal(), out=x).view(torch.int32).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, _ZERO, self._weight, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product, scales


@cache
def int8_is_fast() -> bool:
    """The operators are private to torch. Without the VNNI instructions they are slow, and their sums saturate."""
    if not cpu.has_int8():
        return False
    x = torch.zeros(64, 768)
    x[::2, ::BLOCK], x[1::2, ::BLOCK] = 1, -1  # These rotate into the largest integers.
    weight, bias = x.repeat(12, 1), torch.zeros(768)
    try:
        ours, exact = Int8Linear(weight, bias), fastest_linear(x.device, x.dtype)(weight, bias)
        if not torch.allclose(ours(x), exact(x), rtol=1e-3):
            return False
    except (AttributeError, RuntimeError):
        return False
    return least_seconds(ours, x) < least_seconds(exact, x)


def _scales(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_()).div_(127).clamp_(min=1e-30)


def _rotate(rows: Tensor, block: int) -> Tensor:
    return _hadamard(block)(rows.reshape(-1, block)).view(rows.shape)


@cache
def _hadamard(block: int) -> Linear:
    matrix = torch.ones(1, 1)
    while len(matrix) < block:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    # Random signs, or a block of like values, such as GELU's, would gather into one channel.
    signs = torch.randint(2, (block,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return fastest_linear(matrix.device, matrix.dtype)(matrix * signs / block**0.5, torch.zeros(block))
