"""Products in 8-bit integers, with a scale for each token and each output channel, and no calibration.

A few channels of a transformer's activations are many times the size of the rest, and would set a token's scale.
So the activations and the weights are both rotated first. That leaves their product as it was, spreads those
channels over their neighbours, and cuts the error to about a third.
"""

from functools import cache

import torch
from torch import Tensor

from sparkinfer.backends import cpu
from sparkinfer.backends.packed.layers.linear import ACTIVATE, Linear
from sparkinfer.backends.packed.layers.trial import passes_trial

BLOCK = 64
"""The channels of a norm's output that are rotated together."""
SMALL_BLOCK = 32
"""For the outputs of attention and of activations, which are milder."""


class Int8Linear(Linear):
    """Takes and gives float32. `integers`, `scales` and `factors` are from `quantize`, with the same `block`.

    It reads the integers where they lie, which may be a mapped file.
    """

    _zero = 0

    def __init__(
        self,
        integers: Tensor,
        scales: Tensor,
        factors: Tensor,
        block: int,
        bias: Tensor | None,
        activation: str = "none",
    ) -> None:
        self._block, self._scales, self._factors = block, scales, factors
        self._weight = self._lay_out(integers)
        self._bias, self._activate = bias, ACTIVATE[activation]
        self._fuses_gelu = activation.startswith("gelu") and len(scales) % SMALL_BLOCK == 0

    def __call__(self, x: Tensor) -> Tensor:
        product, scales = self._multiply(x)
        if self._bias is None:
            return self._activate(product.mul_(scales))
        if self._fuses_gelu and torch.get_num_threads() == 1:  # The kernel has one thread.
            return _scale_and_gelu(product, scales, self._bias)
        return self._activate(torch.addcmul(self._bias, product, scales, out=product))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.addcmul_(*self._multiply(x))

    def _multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The product, but for each token's scale; and those scales."""
        integers, scales = _rotate_and_round(x, self._factors, self._block, self._zero)
        return self._integer_product(integers), scales

    def _lay_out(self, integers: Tensor) -> Tensor:
        return integers

    def _integer_product(self, integers: Tensor) -> Tensor:
        sums = torch._int_mm(integers.view(torch.int8), self._weight)
        return sums.view(torch.float32).copy_(sums).mul_(self._scales)


class PrepackedInt8Linear(Int8Linear):
    """With a private copy of the integers, laid out once for a kernel that also applies their scales."""

    # Its inputs are unsigned, because oneDNN has only its reference kernel for signed ones on some processors.
    _zero = 128

    def _lay_out(self, integers: Tensor) -> Tensor:
        self._zeros = torch.zeros(integers.shape[1], dtype=torch.int64)
        packed: Tensor = torch.ops.onednn.qlinear_prepack(integers.t().contiguous(), [1024, len(integers)])
        return packed

    def _integer_product(self, integers: Tensor) -> Tensor:
        weight = self._weight, self._scales, self._zeros
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, self._zero, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product


def quantize(weight: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated weight as integers, shaped (inputs, outputs); each output's scale; and each input's factor."""
    weight = weight.float()
    # A model tends to give small weights to a channel whose activations are large, so the two trade some of their size.
    sizes = torch.linalg.vector_norm(weight, dim=0)
    sizes = (sizes / sizes.mean().clamp(min=1e-30)).clamp_(min=1e-4).sqrt_()
    signs = random_signs(block).repeat(weight.shape[1] // block) / block**0.5
    integers, scales = _rotate_and_round(weight, signs / sizes, block, 0)
    return integers.view(torch.int8).t().contiguous(), scales.squeeze(1), signs * sizes


def int8_works() -> bool:
    """Without the VNNI instructions the operators are slow, and their sums saturate."""
    return (
        cpu.has_int8()
        and _passes_trial(Int8Linear, "_int_mm")
        and _passes_trial(PrepackedInt8Linear, "qlinear_pointwise")
    )


@cache
def _passes_trial(linear: type[Int8Linear], operator: str) -> bool:
    x = torch.zeros(64, 768)
    x[::2, ::BLOCK], x[1::2, ::BLOCK] = 1, -1  # These rotate into the largest integers.

    def ours() -> Tensor:
        return linear(*quantize(x, BLOCK), BLOCK, None)(x)

    return passes_trial(operator, ours, lambda: x @ x.T, [], x.device, x.dtype)


def _rotate_and_round(rows: Tensor, factors: Tensor, block: int, zero: int) -> tuple[Tensor, Tensor]:
    """Bytes, in which `zero` stands for 0, and each row's scale."""
    from sparkinfer.backends.packed.kernels.compiling import compiled
    from sparkinfer.backends.packed.kernels.rows import rotate_and_round

    integers, scales = torch.empty(rows.shape, dtype=torch.uint8), torch.empty(len(rows), 1)
    kernel = compiled(rotate_and_round, "f4[:, ::1], f4[::1], f4, u1[:, ::1], f4[:, ::1]", BLOCK=block)
    kernel(rows.contiguous().numpy(), factors.numpy(), zero, integers.numpy(), scales.numpy())
    return integers, scales


def _scale_and_gelu(product: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    """In one pass, in place. Either form of GELU is nearer to the other than int8 can tell."""
    from sparkinfer.backends.packed.kernels.compiling import compiled
    from sparkinfer.backends.packed.kernels.rows import scale_and_gelu

    compiled(scale_and_gelu, "f4[:, ::1], f4[:, ::1], f4[::1]")(product.numpy(), scales.numpy(), bias.numpy())
    return product


def random_signs(block: int) -> Tensor:
    """Without them a block of like values, such as GELU's, would gather into one channel."""
    return torch.randint(2, (block,), generator=torch.Generator().manual_seed(0)) * 2 - 1
