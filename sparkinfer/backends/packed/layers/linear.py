"""A matrix product with its bias, and the activation or residual that follows, in as few passes as possible."""

import time
import timeit
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from sparkinfer.backends.packed.layers.trial import passes_trial

ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        self._weight, self._bias = weight.t(), bias
        self._activate = ACTIVATE[activation]

    def __call__(self, x: Tensor) -> Tensor:
        assert self._bias is not None
        return self._activate(torch.addmm(self._bias, x, self._weight))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """`residual` plus the product, with no bias. May overwrite `residual`."""
        return residual.addmm_(x, self._weight)


class FusedGeluLinear(Linear):
    """cuBLAS fuses only GELU's tanh form, which is as close to the exact one as half precision can tell."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        super().__init__(weight, bias, activation)
        self._is_gelu = activation.startswith("gelu")

    def __call__(self, x: Tensor) -> Tensor:
        if not self._is_gelu:
            return super().__call__(x)
        assert self._bias is not None
        return torch._addmm_activation(self._bias, x, self._weight, use_gelu=True)


class PrepackedLinear(Linear):
    """oneDNN, with the weight laid out once for its kernels. Twice as fast as MKL on AMD processors."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 1024), bias
        self._post = {"gelu": ("gelu", [], "none"), "gelu_tanh": ("gelu", [], "tanh")}.get(
            activation, (activation, list[float](), "")
        )

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *self._post)
        return product

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        total: Tensor = torch.ops.mkldnn._linear_pointwise.binary(x, residual, self._weight, None, "add")
        return total


def fastest_linear(device: torch.device, dtype: torch.dtype) -> type[Linear]:
    if device.type == "cpu":
        return _fastest_on_cpu(dtype)
    if dtype == torch.float32:
        return Linear
    trials = partial(_gelu_trial, FusedGeluLinear), partial(_gelu_trial, Linear)
    fuses = passes_trial("_addmm_activation", *trials, [(24, 64), (128, 64), (128,)], device, dtype)
    return FusedGeluLinear if fuses else Linear


def _gelu_trial(linear: type[Linear], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # Scaled so that the products are near zero, where GELU differs from other activations.
    return linear(weight / weight.shape[1] ** 0.5, bias, "gelu")(x)


@cache
def _fastest_on_cpu(dtype: torch.dtype) -> type[Linear]:
    """The prepacked operators are private to torch, and may be missing or slower. So they are tried once."""
    x, weight = torch.ones(256, 768, dtype=dtype), torch.ones(768, 768, dtype=dtype)
    try:
        prepacked = PrepackedLinear(weight, weight[0])
        prepacked.add_to(prepacked(x), x)
    except (AttributeError, RuntimeError):
        return Linear
    # The margin stands for the fused activation, which this trial leaves out.
    faster = least_seconds(prepacked, x) <= 1.15 * least_seconds(Linear(weight, weight[0]), x)
    return PrepackedLinear if faster else Linear


def least_seconds(linear: Linear, x: Tensor) -> float:
    return min(timeit.repeat(partial(linear, x), timer=time.thread_time, repeat=4, number=1))
