"""A matrix product with its bias, and the activation or residual that follows, in as few passes as possible."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from sparkinfer.backends import cpu
from sparkinfer.backends.packed.layers.trial import passes_trial

ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": partial(functional.silu, inplace=True),
}
_ONEDNN_ACTIVATIONS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh"), "silu": ("swish", "")}
_TRIAL_SHAPES: list[tuple[int, ...]] = [(24, 64), (128, 64), (128,)]


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        self._weight, self._bias = weight.t(), bias
        self._activate = ACTIVATE[activation]

    def __call__(self, x: Tensor) -> Tensor:
        return self._activate(x @ self._weight if self._bias is None else torch.addmm(self._bias, x, self._weight))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """`residual` plus the product, with no bias. May overwrite `residual`."""
        return residual.addmm_(x, self._weight)


class FusedGeluLinear(Linear):
    """cuBLAS fuses only GELU's tanh form, which is as close to the exact one as half precision can tell."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        super().__init__(weight, bias, activation)
        self._is_gelu = activation.startswith("gelu")

    def __call__(self, x: Tensor) -> Tensor:
        if not self._is_gelu or self._bias is None:
            return super().__call__(x)
        return torch._addmm_activation(self._bias, x, self._weight, use_gelu=True)


class OneDnnLinear(Linear):
    """Up to twice as fast as MKL on AMD processors. It reads the weight where it lies, which may be a mapped file."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        self._weight, self._bias = weight, bias
        name, algorithm = _ONEDNN_ACTIVATIONS.get(activation, (activation, ""))
        self._post = (name, list[float](), algorithm)

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *self._post)
        return product

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        total: Tensor = torch.ops.mkldnn._linear_pointwise.binary(x, residual, self._weight, None, "add")
        return total


class PrepackedLinear(OneDnnLinear):
    """With a private copy of the weight, laid out once for oneDNN's kernels. That pays most on few rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, 1024), bias, activation)


def fastest_linear(device: torch.device, dtype: torch.dtype, prepacked: bool = True) -> type[Linear]:
    """Without `prepacked`, one that makes no copy of its weight."""
    if device.type == "cpu":
        native = cpu.has_bfloat16() if dtype == torch.bfloat16 else dtype == torch.float32 and cpu.has_avx2()
        linear = PrepackedLinear if prepacked else OneDnnLinear
        return linear if native and _onednn_works(linear, dtype) else Linear
    if dtype == torch.float32:
        return Linear
    trials = partial(_gelu_trial, FusedGeluLinear), partial(_gelu_trial, Linear)
    return FusedGeluLinear if passes_trial("_addmm_activation", *trials, _TRIAL_SHAPES, device, dtype) else Linear


@cache
def _onednn_works(linear: type[Linear], dtype: torch.dtype) -> bool:
    trials = partial(_residual_trial, linear), partial(_residual_trial, Linear)
    return passes_trial("_linear_pointwise", *trials, _TRIAL_SHAPES, torch.device("cpu"), dtype)


def _gelu_trial(linear: type[Linear], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # Scaled so that the products are near zero, where GELU differs from other activations.
    return linear(weight / weight.shape[1] ** 0.5, bias, "gelu")(x)


def _residual_trial(linear: type[Linear], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(weight / weight.shape[1] ** 0.5, None).add_to(_gelu_trial(linear, x, weight, bias), x)
